"""How the kernel finds a call's scales: the caller's, or those that the quantizer leaves."""

from typing import Any

from fmha._ops.draft import Draft
from fmha._spec import addressing
from fmha._spec.float8 import is_float8
from fmha._spec.pages import page_stride
from fmha._spec.problem import Problem
from fmha.backends.cutlass_fp8._quantize import BLOCK


def are_shared_by_tiles(problem: Problem, tile_keys: int) -> bool:
    """Whether all the keys of a tile have one scale, and all its values."""
    if problem.k_scale is None or problem.v_scale is None:
        return BLOCK % tile_keys == 0
    for scale in problem.k_scale, problem.v_scale:
        entry, row, _ = addressing.steps(scale)
        # A ragged sequence's tiles begin at any row, and its first axis can only be the pages.
        if problem.mask.layout is not None and (entry or row):
            return False
        if row and _block(problem, scale.shape[1], problem.k.shape[1]) % tile_keys:
            return False
    return True


def arguments(draft: Draft) -> tuple[dict[str, Any], dict[str, str]]:
    """The fields of ``fmha_fp8_problem`` that describe them, and the sources of their pointers."""
    problem, layout = draft.problem, draft.problem.mask.layout
    fields: dict[str, Any] = {"blocks_by_sequence": layout is not None and not is_float8(problem.k)}
    sources = {}
    for name, x in zip("qkv", problem[:3], strict=True):
        scale = draft.operands[f"{name}_scale" if is_float8(x) else f"{name}_scales"]
        entry, *others = scale.steps
        if name != "q" and layout is not None and layout.pages is not None:
            entry = page_stride(scale.shape, scale.strides, layout.page_size)
        own_block = 1 if name == "q" else BLOCK
        block = _block(problem, scale.shape[1], x.shape[1]) if is_float8(x) else own_block
        fields |= {f"{name}_scale": (entry, *others), f"{name}_block": block}
        sources[f"{name}_scale"] = scale.name
    return fields, sources


def _block(problem: Problem, entries: int, rows: int) -> int:
    return min(problem.scale_block, rows) if entries < rows else 1
