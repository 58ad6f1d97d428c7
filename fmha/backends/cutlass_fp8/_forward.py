"""Plans the FP8 forward. Its works are divided as those of the 16-bit Hopper forward are."""

from collections.abc import Iterator

import torch

from fmha._ops import steps
from fmha._ops.draft import Draft
from fmha._spec.addressing import VECTOR_BYTES, is_readable
from fmha._spec.cost import Traffic
from fmha._spec.extents import Extents
from fmha._spec.float8 import is_float8
from fmha._spec.problem import Problem, Resources
from fmha.backends._division import (
    MOST_SPLITS,
    Division,
    Rates,
    by_queries,
    piece_bytes,
    piece_rows,
    shares_sparse_mask,
)
from fmha.backends._native_launch import launch, new_params
from fmha.backends._native_training import ScoreKind, params_of
from fmha.backends.cutlass import _agenda
from fmha.backends.cutlass._agenda import Agenda, Tiling
from fmha.backends.cutlass._caches import has_agenda
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._sm90.forward import copy_time, has_neighbouring_heads
from fmha.backends.cutlass._sm90.tuning import WARP_ROWS, drain_rounds
from fmha.backends.cutlass_fp8 import _quantize, _scales
from fmha.backends.cutlass_fp8._variants import SMALL_TILE_KEYS, Variant, head_sizes
from fmha.native._source import symbol

# By the number of warpgroups. A third hides some of the others' changes from one work to the next.
_RATES = {
    count: Rates(speed=1.01, start=start, set_up=11.4, least=2.0, idle=0.77)
    for count, start in ((2, 2.5), (3, 1.8))
}


def variant_for(problem: Problem) -> Variant:
    variant = Variant(
        torch.float16 if problem.out_dtype == torch.float16 else torch.bfloat16,
        *head_sizes(problem.q.shape[-1], problem.v.shape[-1]),
        scores=ScoreKind.PLAIN if problem.softcap is None else ScoreKind.CAPPED,
        sparse=not problem.mask.is_positional,
        cache=has_agenda(problem),
    )
    if _scales.are_shared_by_tiles(problem, SMALL_TILE_KEYS):
        return variant._replace(writes_lse=problem.wants_lse)
    return variant._replace(scales_by_key=True)


def plan(draft: Draft, machine: Machine) -> None:
    variant, processors = variant_for(draft.problem), machine.multiprocessors
    given = [name for name in "qkv" if is_float8(draft.examples[name])]
    draft.make_readable(*given, vector=VECTOR_BYTES)
    steps.classify(draft, reads_pool=True)
    steps.summarize(draft)
    if "q" not in given:
        _quantize.plan(draft)
    problem = draft.problem
    draft.allocate_results(problem.v.shape[-1], any_strides=True)

    scale_fields, pointers = _scales.arguments(draft)
    drain = drain_rounds(problem.mask) * processors
    if variant.cache:
        agenda = _agenda_of(problem, variant, machine)
        agenda.allocate(draft)
        row, fields = agenda.tiling.entry, dict[str, object](agenda.fields)
    else:
        (_, packed_heads, splits, *_), row = _divide(problem, variant, machine)
        if rows := piece_rows(problem, splits):
            draft.allocate("workspace", [piece_bytes(problem, rows)], torch.uint8)
        fields = {"packed_heads": packed_heads, "key_splits": splits, "piece_rows": rows}
        pointers["counters"], drain = "counters", drain * splits
    for name in {*"qkv"} - {*given}:
        codes = draft.operands[f"{name}_codes"]
        pointers[name], fields[name] = codes.name, codes.steps[:-1]
        fields["value_dim" if name == "v" else "key_dim"] = codes.shape[-1]
    attention = params_of(draft, processors, None, drain_tiles=drain, **fields)
    params = new_params(
        "fmha_fp8_problem", scale_fields, device=attention.device, attention=attention
    )
    launch(draft, variant.unit(), symbol(row), params, pointers)


def resources(problem: Problem, machine: Machine) -> Resources:
    copies = tuple(
        f"{name} (not in aligned runs of {VECTOR_BYTES} bytes)"
        for name, x in zip(("query", "key", "value"), problem[:3], strict=True)
        if is_float8(x) and not is_readable(x, VECTOR_BYTES)
    )
    variant = variant_for(problem)
    codes = 0 if is_float8(problem.q) else _quantize.workspace_bytes(problem)
    if variant.cache:
        return Resources(copies, codes + _agenda_of(problem, variant, machine).workspace_bytes)
    rows = piece_rows(problem, _divide(problem, variant, machine)[0].splits)
    return Resources(copies, codes + piece_bytes(problem, rows))


def _tilings(problem: Problem, variant: Variant, machine: Machine) -> Iterator[Tiling]:
    """Of ways that are estimated alike, the most packed comes first."""
    card, pairs = machine.card, (variant.key_dim + variant.value_dim) // 2
    may_pack = has_neighbouring_heads(problem) and shares_sparse_mask(problem)
    for index, row in enumerate(variant.tunings):
        if variant.scales_by_key or _scales.are_shared_by_tiles(problem, row.tile_keys):
            tile, speed = (row.tile_queries, row.tile_keys), card.newest / row.cost
            pace = _RATES[row.warpgroups].pace(card, tile, pairs, speed)
            pace = pace._replace(step=max(pace.step, copy_time(problem, row.tile_keys, pairs)))
            warps = row.tile_queries // WARP_ROWS if may_pack else 1
            for pack in range(warps, 0, -1):
                if warps % pack == 0 and pack < 2 * problem.q.shape[3]:
                    yield Tiling(pace, pack, machine.multiprocessors, index)


def _agenda_of(problem: Problem, variant: Variant, machine: Machine) -> Agenda:
    # It counts what is read for a key in elements of the query.
    columns = (problem.k.shape[-1] + problem.v.shape[-1]) // problem.q.itemsize
    return _agenda.of(problem, machine, _tilings(problem, variant, machine), columns)


def _divide(problem: Problem, variant: Variant, machine: Machine) -> tuple[Division, int]:
    """The fastest way, and the index of its tuning."""
    call, tilings = Extents.of(problem), list(_tilings(problem, variant, machine))
    traffic, ways = Traffic.of(call, 1).forward, []
    for row, pace in {x.entry: x.pace for x in tilings}.items():
        packs = tuple(x.packed_heads for x in tilings if x.entry == row)
        ways.append((by_queries(call, machine.card, pace, traffic, packs, MOST_SPLITS), row))
    return min(ways)
