"""Plans the native decoder's launch. Reads shapes and strides, never values."""

from collections.abc import Iterator

import torch

from fmha._ops.draft import Draft
from fmha._spec.addressing import VECTOR_BYTES, contiguous_copy, is_readable, steps
from fmha._spec.cost import Card, Estimate
from fmha._spec.extents import Extents
from fmha._spec.formats import Format, format_of
from fmha._spec.problem import Problem
from fmha._spec.scores import MODIFIERS, scores_of
from fmha._spec.target import Target
from fmha.backends import _split_k
from fmha.backends._division import Rates
from fmha.backends._native_decoder import _variants
from fmha.backends._native_decoder._variants import Variant
from fmha.backends._native_launch import Source, launch, new_params
from fmha.backends._split_k import Split

_WORD = 4
_MAX_ROW_STRIDE = 2**31 - 1  # In bytes.
_NAMES = {"q": "query", "k": "key", "v": "value"}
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


def plan(draft: Draft, target: Target, splits: int | None) -> None:
    for name, _ in list(_unreadable(draft.problem)):
        draft.prepare(name, contiguous_copy)
    problem, operands = draft.problem, draft.operands
    variant, split = variant_of(problem, target), split_of(problem, target, splits)
    draft.allocate_results(problem.q.shape[-1])
    if words := split.workspace_words(Extents.of(problem)):
        draft.allocate("workspace", [words], torch.float32)

    in_bytes = {name: [n * x.dtype.itemsize for n in x.steps] for name, x in operands.items()}
    strides = {name: tuple(in_bytes[name][:3]) for name in "qkv"}
    pointers: dict[str, Source] = {}
    for name in "kv" * (variant.format is not Format.PLAIN):
        source = f"{name}_scale_shift"
        if variant.format is Format.INT4:  # A row's coefficients come before its codes.
            source, pointers[name] = name, (name, _WORD)
        pointers[f"{name}_coefficients"] = source
        strides[f"{name}_coefficients"] = tuple(in_bytes[source][:3])
    slopes = operands.get("alibi_slopes")
    params = new_params(
        "fmha_decode_problem",
        _split_k.kernel_sizes(problem, split),
        {name: x for name, x in scores_of(problem).items() if not MODIFIERS[name].is_tensor},
        **strides,
        q_head_stride=in_bytes["q"][3],
        slope_stride=0 if slopes is None else slopes.steps[0],
        device=draft.device.index or 0,
        head_dim=problem.q.shape[-1],
        out_is_float32=problem.out_dtype == torch.float32,
        scale=problem.scale,
    )
    follows = problem.k.itemsize if variant.format is Format.PLAIN else None
    unit = _variants.unit(variant, target)
    launch(draft, unit, _variants.SYMBOL, params, pointers, stride_unit=follows)
