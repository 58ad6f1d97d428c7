"""A call in float8 throughout, or with scales for blocks, as an op that takes neither gets it."""

import torch

from fmha._spec.addressing import unexpanded
from fmha._spec.extents import CACHES, is_decoding
from fmha._spec.float8 import ALL_SCALES, WIDE_DTYPE, by_row
from fmha._spec.formats import kernel_output_dtype
from fmha._spec.problem import Problem, Tensors

Tensor = torch.Tensor


def widened_names(problem: Problem, may_keep_keys: bool = True) -> tuple[str, ...]:
    """Which of "q", "k" and "v" are widened.

    A cache is not, since the call may read little of it. Nor are the keys of a step of decoding,
    whose time is that of reading them once, unless the op that must run it cannot read them.
    """
    if problem.q_scale is None:
        return ()
    layout = problem.mask.layout
    is_cache = layout is not None and layout.kind in CACHES
    return ("q",) if is_cache or (may_keep_keys and is_decoding(problem)) else ("q", "k", "v")


def spread_scales(problem: Problem, widened: tuple[str, ...]) -> list[str]:
    """The scales that are left, and that must be repeated for each row of their blocks."""
    tensors = problem.tensors()
    left = (name for name in ALL_SCALES if name in tensors and name[0] not in widened)
    return [name for name in left if tensors[name].shape[1] != tensors[name[0]].shape[1]]


def widen(codes: Tensor, scale: Tensor, block: int, is_example: bool = False) -> Tensor:
    """``codes * scale``, for a scale in the rank of the rows. What both repeat is stored once.

    An example has only the shape and the strides, and launches nothing.
    """
    stored, factor = unexpanded(codes), unexpanded(scale)
    shape = list(stored.shape)
    for axis, size in enumerate(factor.shape):
        shape[axis] = shape[axis] if size == 1 else codes.shape[axis]
    wide = codes.new_empty(shape, dtype=WIDE_DTYPE)
    if not is_example:  # Every code is exact in the wide dtype, so only the product is rounded.
        wide.copy_(stored).mul_(by_row(factor, codes.shape[1], block).unsqueeze(-1))
    return wide.expand(codes.shape)


def spread(scale: Tensor, rows: int, block: int) -> Tensor:
    """A problem's scale for blocks, as one for rows."""
    return by_row(unexpanded(scale), rows, block).expand(scale.shape[0], rows, *scale.shape[2:])


def with_wide_options(problem: Problem) -> Problem:
    """All of the widening but its tensors."""
    if problem.q_scale is not None:
        problem = problem._replace(out_dtype=kernel_output_dtype(WIDE_DTYPE, problem.out_dtype))
    return problem._replace(scale_block=1, precision=None)


def example(problem: Problem, widened: tuple[str, ...]) -> Problem:
    """The problem after the widening. Its new tensors are on the meta device."""
    tensors, block = problem.tensors(), problem.scale_block
    changed: Tensors = {}
    for name in widened:
        codes, scale = _on_meta(tensors[name]), tensors[f"{name}_scale"]
        changed |= {name: widen(codes, scale, block, is_example=True), f"{name}_scale": None}
    for name in spread_scales(problem, widened):
        changed[name] = spread(_on_meta(tensors[name]), tensors[name[0]].shape[1], block)
    return with_wide_options(problem)._replace(**changed)


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
