"""The operators. The kernels align every band to the bottom right, and mark empty rows by +inf."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import pad

from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem
from fmha._spec.target import Target, target_of
from fmha.backends._confined import Confined
from fmha.backends._seen_keys import effective_band
from fmha.backends._wrapped import Operands, Triple, WrappedBwOp, WrappedFwOp, WrappedOp

Tensor = torch.Tensor

_FORWARD = torch.ops.aten._flash_attention_forward.default
_BACKWARD = torch.ops.aten._flash_attention_backward.default

_DROPOUT_LEVELS = 256  # The kernels draw one byte for a score.
# The backward of wide heads needs the shared memory of a data-centre card.
_ROOMY_SHARED_MEMORY = 144 * 1024
_WIDEST_WITHOUT_IT = 192
_TILE_QUERIES = 64


def _arguments(problem: Problem) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those that the forward and backward share, from ``max_q`` on."""
    layout, band = problem.mask.layout, effective_band(problem)
    options: dict[str, Any] = {"scale": problem.scale}
    # They scale by the p that they are given, which is unbiased only if they can drop at that rate.
    p = round(problem.p * _DROPOUT_LEVELS) / _DROPOUT_LEVELS
    causal = band is not None and band.left is None and band.right == 0
    if band is not None and not causal:
        options["window_size_left"] = -1 if band.left is None else band.left
        options["window_size_right"] = -1 if band.right is None else band.right
    if layout is None:
        return (problem.q.shape[1], problem.k.shape[1], p, causal), options
    # Told that no sequence has more than one query, the kernel assumes that each has exactly one.
    max_q = max(layout.max_q, 2)
    return (max_q, max(layout.max_k, 1), p, causal), options


def _attends_to_itself(problem: Problem) -> bool:
    """Whether each sequence has as many keys as queries, so that no row is empty."""
    layout = problem.mask.layout
    if layout is None:
        return problem.q.shape[1] == problem.k.shape[1]
    return layout.kind is MaskPart.PACKED and layout.k_start is layout.q_start


def _without_unseen_keys(problem: Problem, operands: Operands, confined: Confined) -> Operands:
    """Zeros in place of packed keys that lie behind every window, and may hold NaN.

    The backward cannot be told to skip them, and dropout must number keys alike in both passes.
    """
    band = effective_band(problem)
    if band is None or band.left is None or _attends_to_itself(problem):
        return operands
    unseen = confined.unseen_keys(operands.k.shape[1])
    return Operands(operands.q, *(x.masked_fill(unseen, 0) for x in operands[1:]))


def _may_have_empty_rows(problem: Problem) -> bool:
    if problem.mask.layout is None:
        return problem.mask.band is not None and problem.q.shape[1] > problem.k.shape[1]
    return not _attends_to_itself(problem)


def _may_split_keys(problem: Problem) -> bool:
    """Whether the batched forward has too few tiles to fill the card."""
    batch, queries, groups, heads, _ = problem.q.shape
    tiles = batch * groups * -(-queries * heads // _TILE_QUERIES)
    return not problem.p and tiles < 2 * target_of(problem.q.device).multiprocessors


def _forward_as_packed(problem: Problem, operands: Operands) -> Triple:
    """A batch through the kernel for packed sequences, which never splits keys.

    The parts of a split are weighed by their float32 LSEs, so large scores would not add up to 1.
    """
    (batch, queries), keys = problem.q.shape[:2], problem.k.shape[1]
    (_, *arguments), options = _arguments(problem)
    entries = torch.arange(batch + 1, dtype=torch.int32, device=problem.q.device)
    tensors = (*(x.flatten(0, 1) for x in operands), entries * queries, entries * keys)
    # With a maximum of one query, it would split again.
    out, lse, state, _, _ = _FORWARD(*tensors, max(queries, 2), *arguments, False, **options)
    return out.unflatten(0, (batch, -1)), lse.unflatten(1, (batch, -1)).transpose(0, 1), state


class _FlashOp(WrappedOp):
    _SPEED = 0.9
    VERSION = "2"
    SUPPORTS_DROPOUT = True
    DROPOUT_GENERATOR = "flash"
    _DROPOUT_LEVELS = _DROPOUT_LEVELS

    @classmethod
    def _missing(cls) -> list[str]:
        if torch.backends.cuda.is_flash_attention_available():
            return []
        return [f"torch {torch.__version__} was built without FlashAttention"]

    @classmethod
    def _obstacles(cls, problem: Problem, target: Target) -> Iterator[str]:
        yield from super()._obstacles(problem, target)
        if 0 < problem.p < 1 and round(problem.p * _DROPOUT_LEVELS) % _DROPOUT_LEVELS == 0:
            yield f"p is {problem.p:g}; needs 1/{_DROPOUT_LEVELS} to 1 - 1/{_DROPOUT_LEVELS}"
        band, layout = effective_band(problem), problem.mask.layout
        if band is None or _attends_to_itself(problem):
            return
        queries, keys = problem.q.shape[1], problem.k.shape[1]
        if layout is not None:
            queries, keys = layout.max_q, layout.max_k
        if not band.bottom_right:
            yield "the band is aligned to the top left; needs as many keys as queries for that"
        elif (queries - 1 if band.right is None else band.right) >= max(keys, 1):
            # The kernel takes such a reach for unbounded, and an unbounded one for `keys`.
            yield f"the window reaches {keys} keys or more to the right; needs fewer than there are"


class FwOp(_FlashOp, WrappedFwOp):
    """PyTorch's FlashAttention-2 forward. It needs no compiler."""

    NAME = "flashF"
    OPERATOR = _FORWARD
    SUPPORTED_MASK_PARTS = frozenset(
        {MaskPart.PACKED, MaskPart.PADDED, MaskPart.GAPPY, MaskPart.BAND}
    )

    @classmethod
    def _forward(cls, problem: Problem, operands: Operands) -> Triple:
        layout, (arguments, options) = problem.mask.layout, _arguments(problem)
        confined = None if layout is None else Confined.of(problem, layout)
        if confined is None and _may_split_keys(problem):
            out, lse, state = _forward_as_packed(problem, operands)
        elif confined is None:
            out, lse, state, _, _ = _FORWARD(*operands, None, None, *arguments, False, **options)
        else:
            if (k_start := confined.packed_k_start) is None:
                k_start, options["seqused_k"] = pad(confined.k_begin, (0, 1)), confined.k_count
            else:
                operands = _without_unseen_keys(problem, operands, confined)
            tensors = (*(x[0] for x in operands), confined.q_start, k_start)
            out, lse, state, _, _ = _FORWARD(*tensors, *arguments, False, **options)
            out, lse = out[None], lse[None]
        if _may_have_empty_rows(problem):
            lse.nan_to_num_(torch.nan, -torch.inf, -torch.inf)
        if confined is not None:
            out, lse = confined.correct(out, 1), confined.correct(lse, 2, -torch.inf)
        return out, lse, state.view(torch.int64) if problem.p else state


class BwOp(_FlashOp, WrappedBwOp):
    """PyTorch's FlashAttention-2 backward. A gradient for the LSE costs a second pass."""

    NAME = "flashB"
    OPERATOR = _BACKWARD
    SUPPORTED_MASK_PARTS = frozenset({MaskPart.PACKED, MaskPart.BAND})

    @classmethod
    def _obstacles(cls, problem: Problem, target: Target) -> Iterator[str]:
        yield from super()._obstacles(problem, target)
        size = problem.q.shape[-1]
        if size > _WIDEST_WITHOUT_IT and 0 < target.shared_memory < _ROOMY_SHARED_MEMORY:
            yield f"head size is {size}; needs at most {_WIDEST_WITHOUT_IT} on {target}"

    @classmethod
    def _backward(
        cls, problem: Problem, operands: Operands, out: Tensor, lse: Tensor, grad_out: Tensor
    ) -> Triple:
        arguments, options = _arguments(problem)
        if _may_have_empty_rows(problem):
            lse = lse.nan_to_num(torch.nan, torch.inf, torch.inf)
        seed = lse.new_empty(2, dtype=torch.int64) if problem.seed is None else problem.seed
        arguments += (seed.view(torch.uint64),) * 2
        if problem.mask.layout is None:
            return _BACKWARD(grad_out, *operands, out, lse, None, None, *arguments, **options)
        confined = Confined.of(problem, problem.mask.layout)
        tensors = (grad_out, *_without_unseen_keys(problem, operands, confined), out, lse)
        offsets = confined.q_start, confined.packed_k_start
        dq, dk, dv = _BACKWARD(*(x[0] for x in tensors), *offsets, *arguments, **options)
        unseen = confined.unseen_keys(dk.shape[0])
        dk, dv = dk.masked_fill_(unseen, 0), dv.masked_fill_(unseen, 0)
        return confined.correct(dq, 0)[None], dk[None], dv[None]
