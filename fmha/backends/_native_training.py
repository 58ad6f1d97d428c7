"""How calls reach the native training kernels, CUDA and HIP alike: csrc/include/fmha_params.h."""

import enum
import math
from typing import Any

import torch

from fmha._ops import steps
from fmha._ops.draft import Draft
from fmha._spec import addressing, dropout
from fmha._spec.addressing import VECTOR, VECTOR_BYTES, Operand, is_readable, unexpanded
from fmha._spec.extents import Extents
from fmha._spec.mask import TILE_TENSORS, MaskPart
from fmha._spec.pages import page_stride
from fmha._spec.problem import Problem
from fmha._spec.scores import scores_of
from fmha.backends._native_launch import Source, new_params

Tensor = torch.Tensor
# Lengths and window reaches stay below this, so that kernels can add any three in 32 bits.
MAX_LENGTH = 1 << 29
# Batch entries that share a larger bias would each fetch it from memory, not the L2 cache.
_CACHED_BIAS_BYTES = 16 << 20
_BY_ROW = ("q", "k", "v", "out", "grad_out")
_BY_HEAD = ("grad_key_bias", *TILE_TENSORS, "range_bounds", "range_reach")


class ScoreKind(enum.IntEnum):
    """What a kernel can do to its scores, as in csrc/cuda/common/modifiers.cuh."""

    PLAIN = 0
    STAGED_BIAS = 1
    ANY_TERMS = 2
    CAPPED = 3
    FUNCTION = 4
    FUNCTION_AND_TERMS = 5

    @property
    def has_terms(self) -> bool:
        return self >= ScoreKind.ANY_TERMS and self is not ScoreKind.FUNCTION


def score_kind(problem: Problem, has_function: bool = False) -> ScoreKind:
    """The least that a variant must be able to do."""
    bias = problem.mask.bias
    has_others = problem.alibi_slopes is not None or steps.is_small_row_mask(problem)
    if has_function:
        has_terms = has_others or bias is not None
        return ScoreKind.FUNCTION_AND_TERMS if has_terms else ScoreKind.FUNCTION
    if problem.softcap is not None:
        return ScoreKind.CAPPED
    if has_others:
        return ScoreKind.ANY_TERMS
    if bias is None:
        return ScoreKind.PLAIN
    # Tiles of it must start at aligned addresses, which those of a ragged sequence do not.
    stageable = problem.mask.layout is None and bias.dtype == problem.q.dtype
    is_matrix = all(addressing.steps(bias)[3:])
    return ScoreKind.STAGED_BIAS if stageable and is_matrix else ScoreKind.ANY_TERMS


def must_copy_bias(bias: Tensor, scores: ScoreKind) -> bool:
    if scores is ScoreKind.STAGED_BIAS:
        return not is_readable(bias)
    return addressing.steps(bias)[4] > 1  # Readable, but each lane would fetch a sector of its own.


def copies(problem: Problem) -> tuple[str, ...]:
    """Which of the query, key and value the kernels cannot read in place."""
    named = zip(("query", "key", "value"), problem[:3], strict=True)
    why = f"not in aligned runs of {VECTOR_BYTES} bytes"
    return tuple(f"{name} ({why})" for name, x in named if not is_readable(x))


def prepare_inputs(draft: Draft, scores: ScoreKind | None = None) -> None:
    """Adds the steps that make all inputs readable. Given `scores`, the mask's too."""
    if "grad_out" in draft.examples:
        draft.cast("grad_out", draft.problem.q.dtype)
        draft.make_dense("lse", torch.float32)
        draft.make_dense("grad_lse", torch.float32)
    draft.make_readable(*[name for name in _BY_ROW if name in draft.examples])
    if scores is None:
        return
    if (bias := draft.problem.mask.bias) is not None and must_copy_bias(bias, scores):
        draft.prepare("bias", _aligned_copy)
    if not steps.is_small_row_mask(draft.problem):
        steps.classify(draft, reads_pool=True)
    steps.summarize(draft)


def _aligned_copy(bias: Tensor) -> Tensor:
    bias = unexpanded(bias)
    *outer, columns = bias.shape
    padded = bias.new_empty((*outer, columns + -columns % VECTOR))
    return padded[..., :columns].copy_(bias)


def sources(draft: Draft) -> dict[str, Source]:
    """A boolean mask that was left unclassified takes the place of the bias."""
    return {"bias": "dense"} if "dense" in draft.operands else {}


def params_of(draft: Draft, multiprocessors: int, p: float | None = None, **fields: Any) -> Any:
    """An ``fmha_problem`` for the draft's tensors as they are now, with `fields` on top."""
    problem, operands, extents = draft.problem, draft.operands, Extents.of(draft.problem)
    p = problem.p if p is None else p
    threshold = dropout.threshold(p)
    own: dict[str, Any] = {
        "device": draft.device.index or 0,
        "multiprocessors": multiprocessors,
        "scale": problem.scale,
        "window_left": -1 if extents.window_left >= MAX_LENGTH else extents.window_left,
        "window_right": -1 if extents.window_right >= MAX_LENGTH else extents.window_right,
        # The kernels compare in 16 bits, so dropping everything is done by the scale.
        "dropout_threshold": min(threshold, 0xFFFF),
        "keep_scale": dropout.keep_scale(p) if threshold <= 0xFFFF else 0.0,
        "key_limit": extents.max_keys if MaskPart.PADDED in problem.mask.parts else 0,
        "out_is_float32": operands["out"].dtype == torch.float32,
        **{name: operands[name].steps[:-1] for name in _BY_ROW if name in operands},
        **{name: _by_head(operands[name]) for name in _BY_HEAD if name in operands},
        **{name: x for name, x in scores_of(problem).items() if isinstance(x, int | float)},
    }
    if (layout := problem.mask.layout) is not None and layout.pages is not None:
        own |= {"page_size": layout.page_size, "table_width": layout.pages.shape[1]}
        for x in operands["k"], operands["v"]:
            own[x.name] = (page_stride(x.shape, x.strides, layout.page_size), *own[x.name][1:])
    if "out" in draft.allocated:  # A tensor map that is stored through needs every stride.
        own["out"] = operands["out"].strides[:-1]
    if bias := operands.get("bias") or operands.get("dense"):
        stored = math.prod(n for n, step in zip(bias.shape, bias.steps, strict=True) if step)
        own["bias"] = (*_by_head(bias), bias.steps[4])
        own["bias_is_float32"] = bias.dtype == torch.float32
        own["bias_is_mask"] = bias.dtype == torch.bool
        own["batch_fastest"] = (
            not bias.steps[0] and stored * bias.dtype.itemsize > _CACHED_BIAS_BYTES
        )
    if key_mask := operands.get("key_mask"):
        own["key_mask"] = (*_by_head(key_mask), key_mask.steps[4])
    if slopes := operands.get("alibi_slopes"):
        own["alibi_sequence_stride"] = slopes.steps[0]
    if start := operands.get("range_start"):
        own["ranges"], own["range_count"] = _by_head(start), start.shape[-1]
    return new_params("fmha_problem", extents._asdict(), **own | fields)


def bound_limits(extents: Extents) -> dict[str, int]:
    """For a grid that is sized by the layout's bounds: a longer sequence then counts as broken."""
    return {"query_limit": max(extents.max_queries, 1), "key_limit": max(extents.max_keys, 1)}


def _by_head(x: Operand) -> tuple[int, int, int, int]:
    """The ``fmha_strides`` of a tensor that starts with ``[B|1, G|1, H|1, rows]``."""
    batch, group, head, row = x.steps[:4]
    return batch, row, group, head
