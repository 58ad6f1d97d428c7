"""What it takes to run one of PyTorch's own fused kernels under our contract for results.

Those kernels share their habits: one dtype in and out, one axis of heads, aligned rows, no
gradient for the LSE, and dropout drawn from torch's generator at launch.
"""

import functools
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import torch

from fmha._ops import steps
from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, AttentionOpBase
from fmha._ops.draft import Draft
from fmha._spec.addressing import VECTOR, VECTOR_BYTES, contiguous_copy, is_readable
from fmha._spec.cost import Card, Estimate
from fmha._spec.problem import BackwardInputs, Problem, ProblemGradients, Resources
from fmha._spec.target import Target
from fmha.backends._coarse_lse import guarded
from fmha.backends._division import undivided
from fmha.backends._seen_keys import narrow, narrowed, widen

Tensor = torch.Tensor
Triple = tuple[Tensor, Tensor, Tensor]

_NEWEST_GPU = (12, 1)
_MAX_GRID = 65535  # The batch and the heads each take one of the grid's short axes.
# Past this, cuDNN's plans and some offsets in the other two kernels overflow.
MAX_ELEMENTS = 2**31
# The backwards pad every sequence and head in their scratch tensors, by no more than to these.
_PADDED_ROWS, _PADDED_SIZE = 128, 64


class Operands(NamedTuple):
    """``[B, rows, heads, size]``, readable by the kernels. The query's heads are ``G * H``."""

    q: Tensor
    k: Tensor
    v: Tensor

    @classmethod
    def of(cls, problem: Problem) -> "Operands":
        q = problem.q.flatten(2, 3)
        return cls(
            q if _is_readable(q) and _is_in_order(q) else contiguous_copy(q),
            *(x if _is_readable(x) else contiguous_copy(x) for x in problem[1:3]),
        )


def _is_readable(x: Tensor) -> bool:
    """These kernels also look at the strides of broadcast axes, and of those with one element."""
    return is_readable(x) and all(step and not step % VECTOR for step in x.stride()[:-1])


def _is_in_order(q: Tensor) -> bool:
    """The kernels lay their output out as the query is, and ours must be contiguous."""
    order = [step for size, step in zip(q.shape, q.stride(), strict=True) if size > 1]
    return order == sorted(order, reverse=True)


def _dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.to(dtype)
    return x if x.is_contiguous() and _is_readable(x) else contiguous_copy(x)


class WrappedOp(AttentionOpBase):
    SUPPORTED_DEVICES = frozenset({"cuda"})
    SUPPORTED_DTYPES = frozenset({torch.float16, torch.bfloat16})
    SUPPORTED_MAX_K = 256
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (8, 0)
    CUDA_MAXIMUM_COMPUTE_CAPABILITY = _NEWEST_GPU
    SUPPORTS_CUSTOM_SCALE = True
    SUPPORTS_BMGHK = True
    SUPPORTS_PARTIAL = True
    SUPPORTS_OUTPUT_DTYPE = True  # By widening a rounded result, so dispatch prefers other ops.
    DROPOUT_FOLLOWS_SEED = False
    _SPEED: ClassVar[float]  # Times that of our CUDA kernels on the same instructions.
    _HAS_NEWEST_INSTRUCTIONS: ClassVar[bool] = False
    _TILE: ClassVar[tuple[int, int]] = 128, 128  # Queries and keys.

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        if target.capability is None:
            return [f"the target is {target}; needs an NVIDIA GPU"]
        oldest = cls.CUDA_MINIMUM_COMPUTE_CAPABILITY
        if not oldest <= target.capability <= _NEWEST_GPU:
            return [f"GPU is {target}; needs sm{oldest[0]}{oldest[1]} to sm121"]
        return [] if target.hypothetical else cls._missing()

    @classmethod
    def _missing(cls) -> list[str]:
        """What this build of torch lacks."""
        return []

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        return list(cls._obstacles(narrowed(problem), target))

    @classmethod
    def _obstacles(cls, problem: Problem, target: Target) -> Iterator[str]:
        batch, _, groups, heads, size = problem.q.shape
        for each in sorted({size, problem.v.shape[-1]}):
            if each % VECTOR:
                yield f"head size is {each}; needs a multiple of {VECTOR}"
        if problem.scale <= 0:  # The kernels take the row's maximum before they scale it.
            yield f"scale is {problem.scale:g}; needs a positive one"
        if problem.p == 1:
            yield "p is 1; needs less"
        layout = problem.mask.layout
        counts = {"sequences": layout.num_sequences if layout else batch, "heads": groups * heads}
        for name, count in counts.items():
            if count > _MAX_GRID:
                yield f"there are {count} {name}; needs at most {_MAX_GRID}"
        if (count := cls._most_elements(problem)) >= MAX_ELEMENTS:
            yield f"its largest tensor has {count} elements; needs fewer than {MAX_ELEMENTS}"

    @classmethod
    def _most_elements(cls, problem: Problem) -> int:
        """Of the tensors that the kernels address, results and scratch included."""
        out = problem.q.shape[:-1].numel() * problem.v.shape[-1]
        return max(out, *(x.numel() for x in problem[:3]))

    @classmethod
    def _estimate(cls, problem: Problem, target: Target) -> Estimate:
        card = Card.of(target)
        speed = cls._SPEED * (card.newest if cls._HAS_NEWEST_INSTRUCTIONS else 1)
        return undivided(problem, card, cls._TILE, speed, cls._DIRECTION)

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        # On the meta device, so that merging the head axes copies nothing.
        q = torch.empty_strided(problem.q.shape, problem.q.stride(), device="meta")
        merged = q.flatten(2, 3)
        copies = [
            f"{name} (not in aligned runs of {VECTOR_BYTES} bytes)"
            for name, x in {"query": problem.q, "key": problem.k, "value": problem.v}.items()
            if x.storage_offset() % VECTOR or not _is_readable(merged if x is problem.q else x)
        ]
        if merged._base is None or not _is_in_order(merged):
            copies.append("query (its axes do not lie in the order batch, length, heads)")
        return Resources(tuple(copies), cls._workspace_bytes(problem))

    @classmethod
    def _workspace_bytes(cls, problem: Problem) -> int:
        return 0


class WrappedFwOp(WrappedOp, AttentionFwOpBase):
    @classmethod
    def _forward(cls, problem: Problem, operands: Operands) -> Triple:
        """The output, the LSE ``[B, heads, M]`` and, with dropout, int64 generator state."""
        raise NotImplementedError

    @classmethod
    def _plan(cls, draft: Draft, needs_gradient: bool) -> None:
        narrow(draft)
        draft.then(steps.forward_step(draft, cls._results))

    @classmethod
    def _results(cls, problem: Problem) -> tuple[Tensor, Tensor]:
        out, lse, state = cls._forward(problem, Operands.of(problem))
        if problem.seed is not None:
            problem.seed.set_(state)  # type: ignore[call-overload]
        heads = problem.q.shape[2:4]
        out = out.to(problem.out_dtype).contiguous().unflatten(2, heads)
        return out, lse.contiguous().unflatten(1, heads) if problem.wants_lse else out


class WrappedBwOp(WrappedOp, AttentionBwOpBase):
    IS_DETERMINISTIC = False

    @classmethod
    def _backward(
        cls, problem: Problem, operands: Operands, out: Tensor, lse: Tensor, grad_out: Tensor
    ) -> Triple:
        """dq, dk and dv, laid out as the operands. The other tensors are contiguous."""
        raise NotImplementedError

    @classmethod
    def _most_elements(cls, problem: Problem) -> int:
        batch, queries, groups, heads, size = problem.q.shape
        rows = -(-max(queries, problem.k.shape[1]) // _PADDED_ROWS) * batch
        if problem.mask.layout is not None:
            rows += problem.mask.layout.num_sequences
        columns = -(-max(size, problem.v.shape[-1]) // _PADDED_SIZE)
        return rows * _PADDED_ROWS * groups * heads * columns * _PADDED_SIZE

    @classmethod
    def _workspace_bytes(cls, problem: Problem) -> int:
        """dq in float32, and with grouped heads dk and dv for each query head."""
        heads = problem.q.shape[3]
        repeated = heads * (problem.k.numel() + problem.v.numel()) * (heads > 1)
        return 4 * problem.q.numel() + 2 * repeated

    @classmethod
    def _plan(cls, draft: Draft) -> None:
        problem = draft.problem
        narrow(draft)
        draft.then(steps.backward_step(draft, functools.partial(guarded, cls._gradients)))
        widen(draft, problem)

    @classmethod
    def _gradients(cls, problem: Problem, saved: BackwardInputs) -> ProblemGradients:
        operands, dtype = Operands.of(problem), problem.q.dtype
        out, grad_out = (_dense(x.flatten(2, 3), dtype) for x in (saved.out, saved.grad_out))
        lse = saved.lse.flatten(1, 2).contiguous()
        lse = lse if not lse.data_ptr() % VECTOR_BYTES else lse.clone()
        dq, dk, dv = cls._backward(problem, operands, out, lse, grad_out)
        if saved.grad_lse is not None:
            # The kernel forms dS = P * (dO.V - dO.O). With V = 0, O = -e and dO = grad_lse * e for
            # a unit vector e, that is the LSE's own term, P * grad_lse.
            minus_unit, scaled_unit = torch.zeros_like(out), torch.zeros_like(out)
            minus_unit[..., 0] = -1
            scaled_unit[..., 0] = saved.grad_lse.flatten(1, 2).transpose(1, 2)
            operands = operands._replace(v=operands.v.new_zeros(operands.v.shape))
            more_dq, more_dk, _ = cls._backward(problem, operands, minus_unit, lse, scaled_unit)
            dq, dk = dq.add_(more_dq), dk.add_(more_dk)
        return ProblemGradients(dq.unflatten(2, problem.q.shape[2:4]), dk, dv)
