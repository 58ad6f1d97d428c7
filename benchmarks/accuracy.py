"""Error against float64 beside FlashAttention-2's, by the spread of the scores and on a model."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import contenders, gpt2
from benchmarks.workload import Shape, Workload

MOST_ERROR = 1.05  # Times FlashAttention-2's.
_LAYERS = (0, 5, 11)
_SPREADS = (1e-3, 0.03, 0.3, 1, 1.15, 1.5, 3, 9, 30, 1e3)
_DTYPES = (torch.bfloat16, torch.float16)
_PEER = "FA2"
_TRAINERS = ("cutlass", "cutlass_sm80", "triton")
_DECODERS = ("decoder", "triton_splitk")

Activations = dict[int, list[torch.Tensor]]  # By layer: q, k, v and the output's gradient.


def model_activations(source: str) -> Activations:
    """From one training step on English prose. It needs no GPU."""
    seen: list[list[torch.Tensor]] = []

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        query, key, value = (x.transpose(1, 2) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        out = out.transpose(1, 2)
        out.retain_grad()
        seen.append([q.detach(), k.detach(), v.detach(), out])
        return out

    model = gpt2.Model(source, torch.float32, "cpu")
    model.loss(model.windows[0], attend).backward()
    activations = {}
    for layer in _LAYERS:
        *inputs, out = seen[layer]
        assert out.grad is not None
        scaled = out.grad / out.grad.std()  # As a loss scale would, for float16.
        activations[layer] = [x.contiguous().half() for x in (*inputs, scaled)]
    return activations


def _workloads(activations: Activations) -> Iterator[tuple[str, Workload, Sequence[str]]]:
    for dtype in _DTYPES:
        shapes = {
            Shape(2, 2048, 8, 128, causal=True, dtype=dtype): _TRAINERS,
            Shape(2, 2048, 8, 64, dtype=dtype): _TRAINERS,
            Shape(64, 1, 32, 128, keys=4096, kv_heads=8, dtype=dtype): _DECODERS,
        }
        for shape, names in shapes.items():
            for spread in _SPREADS:
                workload = Workload(shape)
                workload.q *= spread
                yield f"{shape}, q times {spread:g}", workload, names
        for layer, tensors in activations.items():
            workload = Workload(Shape(*tensors[0].shape, causal=True, dtype=dtype))  # type: ignore[misc]
            workload.q, workload.k, workload.v, workload.grad_out = (
                x.to(workload.q) for x in tensors
            )
            yield f"{workload.shape}, layer {layer} of {gpt2.NAME}", workload, _TRAINERS


def exact_results(workload: Workload) -> list[torch.Tensor]:
    """The output, dq, dk and dv in float64."""
    shape = workload.shape
    leaves = [x.double().requires_grad_() for x in (workload.q, workload.k, workload.v)]
    q = leaves[0].unflatten(2, (shape.kv_heads, -1))
    scores = torch.einsum("bmghk,bngk->bghmn", q, leaves[1]) * shape.size**-0.5
    queries, keys = (torch.arange(n, device=q.device) for n in (shape.queries, shape.keys))
    weights = scores.where(workload.visible(queries[:, None], keys), -torch.inf).softmax(-1)
    out = torch.einsum("bghmn,bngk->bmghk", weights, leaves[2]).flatten(2, 3)
    return [out.detach(), *torch.autograd.grad(out, leaves, workload.grad_out.double())]


def error_ratios(workload: Workload, names: Sequence[str]) -> dict[str, list[float]]:
    """By contender, the L2 error of each result over the peer's. Decoders have only the output."""
    exact = exact_results(workload)

    def errors(name: str) -> torch.Tensor:
        calls = contenders.prepare(name, workload)
        results = calls.forward() if name in _DECODERS else calls.training()
        pairs = zip(map(calls.to_bmhk, results), exact, strict=False)
        return torch.stack([(result.detach() - expected).norm() for result, expected in pairs])

    peer = errors(_PEER)
    return {name: ((own := errors(name)) / peer[: len(own)]).tolist() for name in names}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "--activations",
        type=Path,
        default=Path("activations.pt"),
        help=f"those of {gpt2.NAME}, recorded there unless the file exists (default: %(default)s)",
    )
    gpt2.add_option(parser)
    arguments = parser.parse_args(argv)
    if not (path := arguments.activations).exists():
        torch.save(model_activations(arguments.model), path)
    if not torch.cuda.is_available():
        sys.exit(f"The comparison needs a GPU. The activations are in {path}.")
    print(f"L2 error against float64, over {_PEER}'s: the output, dq, dk and dv.")
    ratios = []
    for row, workload, names in _workloads(torch.load(path)):
        print(row)
        for name, own in error_ratios(workload, names).items():
            print(f"  {name:<14}", *(f"{ratio:.3f}" for ratio in own), flush=True)
            ratios += own
    worst = torch.tensor(ratios).max().item()
    print(f"The largest is {worst:.3f}; at most {MOST_ERROR} is wanted.")
    return int(not worst <= MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
