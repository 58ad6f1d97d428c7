"""Checks the ops of this machine against attention computed from its definition in float64."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fmha import attn_bias
from fmha._api import measure
from fmha._api.attention import memory_efficient_attention
from fmha._api.explain import explain
from fmha._ops.base import AttentionOpBase
from fmha._ops.xformers.inputs import bias_tensor
from fmha._spec import dropout
from fmha._spec.float8 import ALL_SCALES, WIDE_DTYPE, is_float8, working_dtype
from fmha.attn_bias._base import Bias
from fmha.dispatch._registry import Backend

Tensor = torch.Tensor

# Beyond twice plain PyTorch's error, in units of eps times a result's largest entry. Half-precision
# kernels round once; float32 also rounds at each step of its sums.
_FLOOR = {torch.float16: 2, torch.bfloat16: 2, torch.float32: 16}
_GROUPS, _HEADS, _SIZE = 2, 2, 64
_BLOCK = 128  # Tokens that share a scale.
_SEED = 0


class Case(NamedTuple):
    """The lengths end inside a tile, and most cases share their kernels with the first."""

    name: str
    bias: Callable[[torch.device], Bias] = lambda device: None
    batch: int = 2
    queries: int = 200
    keys: int = 200
    dtype: torch.dtype = torch.float16
    size: int = _SIZE
    p: float = 0.0
    trains: bool = True


def _pages(device: torch.device) -> Bias:
    table = torch.randperm(24, dtype=torch.int32, device=device).view(3, 8)
    paged = attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
    return paged.from_seqlens([1, 1, 1], [500, 1, 130], table, 64, device=device)


CASES = (
    Case("no mask", keys=333),
    Case("causal", lambda device: attn_bias.LowerTriangularMask()),
    Case("window", lambda device: attn_bias.LocalAttentionFromBottomRightMask(70, 9), keys=333),
    Case(
        "documents",
        lambda device: attn_bias.BlockDiagonalCausalMask.from_seqlens([130, 1, 69], device=device),
        batch=1,
    ),
    Case("bool mask", lambda device: torch.rand(2, 1, 1, 200, 200, device=device) < 0.5),
    Case("bias", lambda device: torch.randn(1, _GROUPS, _HEADS, 200, 200, device=device).half()),
    Case("dropout", p=0.25),
    Case(
        "bfloat16", lambda device: attn_bias.LowerTriangularMask(), dtype=torch.bfloat16, size=128
    ),
    Case("float32", lambda device: attn_bias.LowerTriangularMask(), dtype=torch.float32),
    Case(
        "float8",
        lambda device: attn_bias.LowerTriangularMask(),
        dtype=torch.float8_e4m3fn,
        size=128,
        trains=False,
    ),
    Case("decoding", queries=1, keys=1500, trains=False),
    Case("paged cache", _pages, batch=1, queries=3, keys=24 * 64, trains=False),
)


class Outcome(NamedTuple):
    """`status` is "passed", "FAILED" or "skipped"."""

    status: str
    detail: str = ""
    share: float | None = None  # The worst error, as a share of what is allowed.


def check(backend: Backend, case: Case, device: torch.device) -> Outcome:
    """Runs the backend's forward and, where it can, its own backward. Never raises."""
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return _check(backend, case, device)
    except Exception as error:
        return Outcome("FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")


def _check(backend: Backend, case: Case, device: torch.device) -> Outcome:
    torch.manual_seed(_SEED)
    q_shape = (case.batch, case.queries, _GROUPS, _HEADS, case.size)
    k_shape = (case.batch, case.keys, _GROUPS, 1, case.size)
    shapes = (q_shape, k_shape, k_shape, q_shape)
    *leaves, grad_out = (torch.randn(shape, device=device).to(case.dtype) for shape in shapes)
    bias, op = case.bias(device), (backend.forward, backend.backward)
    if (held := bias_tensor(bias)) is not None and held.is_floating_point():
        leaves.append(held)
    trains = case.trains and backend.backward is not None
    for leaf in leaves:
        leaf.requires_grad_(trains)
    q, k, v = leaves[:3]
    options = _float8_options(backend, q, k)
    decision = explain(q, k, v, bias, case.p, op=op, **options)
    if decision.forward is None:
        return Outcome("skipped", "; ".join(decision.candidates[0].reasons))
    if case.p and decision.forward.DROPOUT_GENERATOR != AttentionOpBase.DROPOUT_GENERATOR:
        return Outcome("skipped", "it draws its dropout from a generator of its own")

    def results(out: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        gradients = torch.autograd.grad(out, inputs, grad_out.to(out)) if out.requires_grad else ()
        return [x.detach().double() for x in (out, *gradients)]

    with torch.set_grad_enabled(decision.backward is not None):
        torch.manual_seed(_SEED)
        found = results(memory_efficient_attention(q, k, v, bias, case.p, op=op, **options), leaves)
        wide = [x.detach().double().requires_grad_() for x in leaves]
        if is_float8(q):
            scales = (options[name].repeat_interleave(_BLOCK, 1) for name in ALL_SCALES)
            wide = [
                x * each[:, : x.shape[1], ..., None] for x, each in zip(wide, scales, strict=True)
            ]
            leaves = [x.to(WIDE_DTYPE) for x in wide]
        exact, plain = (results(_by_definition(x, bias, case.p), x) for x in (wide, leaves))
    shares = {}
    for name, ours, theirs, truth in zip(
        ("out", "dq", "dk", "dv", "dbias"), found, plain, exact, strict=False
    ):
        dtype = working_dtype(case.dtype)
        floor = _FLOOR[dtype] * torch.finfo(dtype).eps * truth.abs().max()
        share = float((ours - truth).abs().max() / (2 * (theirs - truth).abs().max() + floor))
        if name == "out" and case.dtype in decision.forward.ERROR_L2:
            share = measure.l2_error(ours, truth) / decision.forward.ERROR_L2[case.dtype]
        shares[name] = math.inf if math.isnan(share) else share
    if wrong := [
        f"{name} errs by {x:.3g} times what is allowed" for name, x in shares.items() if x > 1
    ]:
        return Outcome("FAILED", "; ".join(wrong))
    return Outcome("passed", ", ".join(shares), max(shares.values()))


def _float8_options(backend: Backend, q: Tensor, k: Tensor) -> dict[str, Any]:
    """Scales for float8 inputs. From wider ones, an op with FP8 products is allowed to use them."""
    if not is_float8(q):
        return (
            {"precision": "fp8"}
            if backend.forward and backend.forward.SUPPORTS_FLOAT8_QUERY
            else {}
        )
    shapes = [(x.shape[0], -(-x.shape[1] // _BLOCK), *x.shape[2:-1]) for x in (q, k, k)]
    scales = [0.5 + torch.rand(shape, device=q.device) for shape in shapes]
    return dict(zip(ALL_SCALES, scales, strict=True)) | {"scale_block": _BLOCK}


def _by_definition(inputs: list[Tensor], bias: Bias, p: float) -> Tensor:
    """In plain PyTorch, in the dtype of `inputs`: q, k, v and perhaps an additive bias."""
    q, k, v, *added = inputs
    scores = q.movedim(1, 3) @ k.movedim(1, 4) * q.shape[-1] ** -0.5
    if added:
        scores = scores + added[0]
    elif isinstance(bias, Tensor):
        scores = scores.where(bias, -math.inf)
    elif bias is not None:
        scores = scores + bias.materialize(scores.shape, q.dtype, q.device)
    weights = scores.softmax(-1)
    if p:
        torch.manual_seed(_SEED)
        axes = map(range, weights.flatten(1, 2).shape)
        keep = dropout.keep_mask(dropout.draw_seed(q.device), p, *axes)
        weights = weights * keep.view(weights.shape) * dropout.keep_scale(p)
    return (weights @ v.movedim(1, 3)).movedim(3, 1)
