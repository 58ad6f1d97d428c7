"""Plans the native decoder's launch. Reads shapes and strides, never values."""

from collections.abc import Iterator

import torch

from fmha._ops.draft import Draft
from fmha._spec.addressing import VECTOR_BYTES, Operand, contiguous_copy, is_readable, steps
from fmha._spec.cost import Card, Estimate
from fmha._spec.extents import Extents
from fmha._spec.float8 import SCALE_TENSORS
from fmha._spec.formats import Format, format_of, is_quantized
from fmha._spec.problem import Problem
from fmha._spec.scores import MODIFIERS, scores_of
from fmha._spec.target import Target
from fmha.backends import _split_k
from fmha.backends._division import Rates
from fmha.backends._native_decoder import _variants
from fmha.backends._native_decoder._variants import Variant
from fmha.backends._native_functions import Function, arguments_of, with_function
from fmha.backends._native_launch import Source, launch, new_params
from fmha.backends._split_k import Split
from fmha.native._compile import Unit

_WORD = 4
_MAX_ROW_STRIDE = 2**31 - 1  # In bytes.
_NAMES = {"q": "query", "k": "key", "v": "value"}
_FLOAT8_KINDS = {torch.float8_e4m3fn: 0, torch.float8_e4m3fnuz: 1, torch.float8_e5m2: 2}
_COEFFICIENTS = {Format.FLOAT8: "{}_scale", Format.FP8: "{}_scale_shift", Format.INT4: "{}"}
_RATES = Rates(speed=0.85, start=0.37, set_up=8.5, turn=0.16, alone=1.4)


def _unreadable(problem: Problem) -> Iterator[tuple[str, int]]:
    """Each input that the kernel cannot read in place, and the alignment that it needs."""
    cache = _WORD if format_of(problem) is Format.INT4 else VECTOR_BYTES
    for name, x, alignment in zip("qkv", problem[:3], (_WORD, cache, cache), strict=True):
        if (
            not is_readable(x, alignment // x.itemsize)
            or steps(x)[1] * x.itemsize > _MAX_ROW_STRIDE
        ):
            yield name, alignment


def copies(problem: Problem) -> tuple[str, ...]:
    return tuple(
        f"{_NAMES[name]}: its rows are not contiguous and {alignment}-byte aligned"
        for name, alignment in _unreadable(problem)
    )


def variant_of(problem: Problem, target: Target) -> Variant:
    return _variants.choose(problem.q.dtype, format_of(problem), problem.q.shape[-1], target)


def unit_of(problem: Problem, target: Target) -> Unit:
    unit = _variants.unit(variant_of(problem, target), target)
    return with_function(unit, Function.of(problem, "forward"))


def split_of(problem: Problem, target: Target, splits: int | None) -> Split:
    extents, variant = Extents.of(problem), variant_of(problem, target)
    # A processor gets another block only if there are tiles to fill the stages of those it has.
    tiles = _split_k.strips(extents, variant.block_rows) * extents.sequences
    tiles *= -(-extents.visible_keys // variant.tile_keys)
    resident = min(-(-tiles // (target.multiprocessors * variant.stages)), variant.resident)
    blocks = target.multiprocessors * resident
    split, whole = (
        Split.of(extents, count, blocks, variant.block_rows, variant.tile_keys)
        for count in (splits, 1)
    )
    # Only plain tensors have lengths that the host knows, and only NVIDIA's kernel has rates.
    if split.splits or problem.mask.layout is not None or target.vendor != "nvidia":
        return split
    return min(split, whole, key=lambda way: estimate(problem, target, way).microseconds)


def estimate(problem: Problem, target: Target, split: Split) -> Estimate:
    variant = variant_of(problem, target)
    tile = variant.block_rows, variant.tile_keys
    return split.estimate(problem, Card.of(target), tile, _RATES, variant.resident)


def _in_bytes(x: Operand, strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([stride * x.dtype.itemsize for stride in strides])


def _cache_strides(x: Operand, problem: Problem) -> tuple[int, ...]:
    """The fields of ``fmha_decode_strides``. Under a layout, the batch entry is always 0."""
    entry, row, group = _split_k.cache_steps(x, problem)
    return _in_bytes(x, (entry, row, group, 0 if problem.mask.layout is None else entry))


def plan(draft: Draft, target: Target, splits: int | None) -> None:
    for name, _ in list(_unreadable(draft.problem)):
        draft.prepare(name, contiguous_copy)
    variant, split = variant_of(draft.problem, target), split_of(draft.problem, target, splits)
    pointers: dict[str, Source] = {}
    caches = {"k": "k", "v": "v"}
    for name in "kv" * (variant.format is not Format.PLAIN):
        source = _COEFFICIENTS[variant.format].format(name)
        pointers[f"{name}_coefficients"] = caches[f"{name}_coefficients"] = source
        if variant.format is Format.INT4:  # A row's coefficients come before its codes.
            pointers[name] = name, _WORD
        if draft.operands[source].steps[1] * _WORD > _MAX_ROW_STRIDE:
            draft.prepare(source, contiguous_copy)
    problem, operands = draft.problem, draft.operands
    draft.allocate_results(problem.q.shape[-1])
    if words := split.workspace_words(problem):
        draft.allocate("workspace", [words], torch.float32)

    q_strides = _in_bytes(operands["q"], operands["q"].steps)
    slopes = operands.get("alibi_slopes")
    params = new_params(
        "fmha_decode_problem",
        _split_k.kernel_sizes(problem, split),
        {name: x for name, x in scores_of(problem).items() if not MODIFIERS[name].is_tensor},
        **{field: _cache_strides(operands[name], problem) for field, name in caches.items()},
        q=q_strides[:3],
        q_head_stride=q_strides[3],
        slope_stride=0 if slopes is None else slopes.steps[0],
        device=draft.device.index or 0,
        head_dim=problem.q.shape[-1],
        out_is_float32=problem.out_dtype == torch.float32,
        float8_kind=_FLOAT8_KINDS.get(problem.k.dtype, 0),
        scale=problem.scale,
    )
    # As a cache grows, only the strides of the key and the value are renewed.
    has_row_scales = any(operands[name].steps[1] for name in SCALE_TENSORS if name in operands)
    follows = None if is_quantized(problem.k) or has_row_scales else problem.k.itemsize
    unit, function = unit_of(problem, target), arguments_of(draft, Function.of(problem, "forward"))
    if function is not None:
        params.softcap = 0  # The function includes it.
    launch(draft, unit, _variants.SYMBOL, params, pointers, stride_unit=follows, function=function)
