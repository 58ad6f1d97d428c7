"""What our CUDA kernels can run. `_families` has the kernels that run it."""

import itertools
from typing import Any, ClassVar

from typing_extensions import Self

from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, GeneralOp
from fmha._ops.draft import Draft
from fmha._spec.cost import Estimate
from fmha._spec.extents import Extents
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem, Resources
from fmha._spec.target import Target
from fmha.backends._native_functions import finish_gradient, function_reasons, gradient_bytes
from fmha.backends._native_training import MAX_LENGTH, ScoreKind, copies, must_copy_bias
from fmha.backends._split_count import split_count_faults, with_splits
from fmha.backends.cutlass import _agenda, _bias_grad, _caches, _families
from fmha.backends.cutlass._families import (
    HOPPER,
    HOPPER_WIDE,
    MMA_SYNC,
    SHORT_KEYS,
    Choice,
    Family,
)
from fmha.backends.cutlass._machine import ELEMENTS, Machine, Needs, has_key_mask
from fmha.native import _load
from fmha.native._compile import BuildScope, Unit
from fmha.native._nvidia import OLDEST_NVCC, compiler_reasons

_HEAD_MULTIPLE = 8
# Tiles are counted in 32 bits, and the smallest have 16 rows.
_MAX_TILES = 1 << 30
_SMALLEST_TILE = 16
_UNIT_PREFIX = "cutlass-"


def size_reasons(call: Extents, head_multiple: int) -> list[str]:
    reasons = [
        f"head size is {size}; needs a multiple of {head_multiple}"
        for size in sorted({call.key_dim, call.value_dim})
        if size % head_multiple
    ]
    length = max(call.queries, call.keys)
    if length >= MAX_LENGTH:
        reasons.append(f"length is {length}; needs less than {MAX_LENGTH}")
    tiles = call.groups * call.heads * (call.batch * length // _SMALLEST_TILE + call.sequences)
    if tiles >= _MAX_TILES:
        reasons.append(f"the call has {tiles} tiles; needs fewer than {_MAX_TILES}")
    return reasons


class _NativeOp(GeneralOp):
    SUPPORTED_DEVICES = frozenset({"cuda"})
    SUPPORTED_DTYPES = frozenset(ELEMENTS)
    SUPPORTED_MAX_K = max(max(MMA_SYNC.head_sizes))
    SUPPORTED_MASK_PARTS = frozenset(MaskPart) - {MaskPart.PAGED}
    CUDA_MINIMUM_COMPUTE_CAPABILITY = min(OLDEST_NVCC)
    CUDA_MAXIMUM_COMPUTE_CAPABILITY = max(OLDEST_NVCC)
    SUPPORTS_ATTN_BIAS_GRAD = True
    SUPPORTS_SCORE_MOD = True
    FUSES_SINKS = True

    _FAMILIES: ClassVar[tuple[Family, ...]] = (SHORT_KEYS, HOPPER, HOPPER_WIDE, MMA_SYNC)

    @classmethod
    def _machine(cls, target: Target) -> Machine:
        return Machine.of(target)

    @classmethod
    def _choice(cls, problem: Problem, target: Target, direction: str = "") -> Any:
        """A `Choice`, or None for a call that no family has a variant for."""
        direction = direction or cls._DIRECTION
        return _families.fastest(cls._FAMILIES, problem, cls._machine(target), direction)

    @classmethod
    def _estimate(cls, problem: Problem, target: Target) -> Estimate | None:
        choice: Choice | None = cls._choice(problem, target)
        return None if choice is None else choice.estimate

    @classmethod
    def _units(
        cls, family: Family, needs: Needs, machine: Machine, deterministic: bool, bias: bool
    ) -> list[Unit]:
        """The libraries that a call on this family loads. With `bias`, one that is trained."""
        variant = family.variant_for(needs, machine)
        if cls._DIRECTION == "forward":
            return [variant.forward_unit()]
        kind = needs.dtype, max(needs.sizes), needs.dropout, needs.scores, machine
        is_short = family is SHORT_KEYS
        more = _bias_grad.units_for(*kind, variant.scores, is_short, needs.function) if bias else []
        return [variant.backward_unit(deterministic), *more]

    @classmethod
    def _units_at_any_length(cls, needs: Needs, machine: Machine, *options: bool) -> list[Unit]:
        families = _families.able(cls._FAMILIES, needs, machine, cls._DIRECTION)
        return [x for family, _ in families for x in cls._units(family, needs, machine, *options)]

    @classmethod
    def _units_for(cls, problem: Problem, target: Target) -> list[Unit]:
        """A program that is built for from a record may meet other lengths later."""
        options = problem.deterministic, problem.mask.needs_gradient
        needs = Needs.of(problem, cls._DIRECTION)
        every = {needs._replace(has_short_key_mask=x): None for x in (has_key_mask(problem), False)}
        units = (cls._units_at_any_length(x, cls._machine(target), *options) for x in every)
        return list(dict.fromkeys(itertools.chain(*units)))

    @classmethod
    def _native_units(cls, target: Target, selection: BuildScope) -> list[Unit]:
        if target.capability not in OLDEST_NVCC:
            return []
        # The kind of scores, whether a mask may be sparse, and whether the keys are a cache.
        masks = [(ScoreKind.PLAIN, False, False), (ScoreKind.PLAIN, False, True)]
        if selection.masks:
            masks += [(ScoreKind.STAGED_BIAS, False, False)]
            masks += [(x, True, False) for x in ScoreKind if x < ScoreKind.FUNCTION]
            masks += [(ScoreKind.ANY_TERMS, False, True), (ScoreKind.CAPPED, False, True)]
        every = itertools.product(
            selection.dtypes,
            selection.head_sizes or [size for x in cls._FAMILIES for size in x.head_sizes],
            (False, True)[: 1 + selection.dropout],
            masks,
            (False, True)[: 1 + selection.deterministic],
        )
        return [
            unit
            for dtype, sizes, dropout, (scores, sparse, cache), is_ordered in every
            if not (cache and (dropout or cls._DIRECTION == "backward"))
            for by_key in (False, True)[: 1 + (sparse and scores is ScoreKind.STAGED_BIAS)]
            for needs in [
                Needs(dtype, sizes, dropout, scores, sparse, cache=cache, has_short_key_mask=by_key)
            ]
            for unit in cls._units_at_any_length(
                needs, cls._machine(target), is_ordered, bool(needs.scores)
            )
        ]

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        if target.capability not in OLDEST_NVCC:
            return [f"the target is {target}; needs an NVIDIA GPU from sm80 to sm121"]
        if target.hypothetical:
            return []
        return _load.unavailable_reasons(_UNIT_PREFIX) + compiler_reasons(target, _UNIT_PREFIX)

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        reasons = size_reasons(Extents.of(problem), _HEAD_MULTIPLE)
        if refusals := function_reasons(problem, cls._DIRECTION):
            return reasons + refusals
        is_here = not target.hypothetical and not cls.unavailable_reasons(target)
        if is_here and (choice := cls._choice(problem, target)):
            options = cls._machine(target), problem.deterministic, problem.mask.needs_gradient
            units = cls._units(choice.family, Needs.of(problem, cls._DIRECTION), *options)
            reasons += [reason for unit in units for reason in _load.unit_reasons(unit)]
        return reasons

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        machine, bias = cls._machine(target), problem.mask.bias
        _, family, variant = cls._choice(problem, target)
        more, workspace_bytes = getattr(family, cls._DIRECTION).resources(problem, variant, machine)
        if bias is not None and must_copy_bias(bias, variant.scores):
            more += ("attn_bias (its rows are not aligned runs; broadcast axes are not copied)",)
        if cls._DIRECTION == "backward":
            workspace_bytes += gradient_bytes(problem)
        return Resources(copies(problem) + more, workspace_bytes)


class FwOp(_NativeOp, AttentionFwOpBase):
    """On TMA and wgmma where Hopper allows, else on mma.sync. Results repeat bit for bit."""

    NAME = "cutlassF"
    SUPPORTED_MASK_PARTS = frozenset(MaskPart)
    SUPPORTS_PAGE_AXIS = SUPPORTS_MAX_SCORES = True
    # The most pieces of every sequence in a cache. With None, the cuts follow the whole batch.
    SPLIT_K: ClassVar[int | None] = None
    _TAKES_ANY_KEY_LENGTH = _MAY_SKIP_LSE = True

    @classmethod
    def get_operator(cls, splitk: int | None) -> type[Self]:
        """The op that cuts every sequence into `splitk` pieces, whatever else is in the batch."""
        return with_splits(cls, splitk)

    @classmethod
    def _machine(cls, target: Target) -> Machine:
        return super()._machine(target)._replace(forced_splits=cls.SPLIT_K or 0)

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        reasons = _caches.paging_reasons(problem) + split_count_faults("SPLIT_K", cls.SPLIT_K)
        if cls.SPLIT_K and not reasons:
            reasons += _agenda.forced_split_reasons(problem, cls.SPLIT_K)
        if reasons or (reasons := super().problem_reasons(problem, target)):
            return reasons
        if _caches.has_agenda(problem) and cls._choice(problem, target) is None:
            sizes = f"{problem.q.shape[-1]} and {problem.v.shape[-1]}"
            return [f"head sizes are {sizes}; too wide here for pages or a split count"]
        return []

    @classmethod
    def _plan(cls, draft: Draft, needs_gradient: bool) -> None:
        problem, target = draft.problem, draft.target
        may_follow = needs_gradient and problem.mask.parts <= BwOp.SUPPORTED_MASK_PARTS
        may_follow = may_follow and not function_reasons(problem, "backward")
        if may_follow and (later := cls._choice(problem, target, "backward")):
            _load.build_in_background(later.variant.backward_unit(problem.deterministic))
        _, family, variant = cls._choice(problem, target)
        family.forward.plan(draft, variant, cls._machine(target))


class BwOp(_NativeOp, AttentionBwOpBase):
    """It adds up every gradient in a fixed order when torch asks for determinism."""

    NAME = "cutlassB"

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        reasons = super().problem_reasons(problem, target)
        if problem.deterministic and MaskPart.GAPPY in problem.mask.parts:
            reasons.append(
                "deterministic algorithms are on, and gappy sequences may share keys, "
                "whose gradients it adds in any order"
            )
        return reasons

    @classmethod
    def _plan(cls, draft: Draft) -> None:
        _, family, variant = cls._choice(draft.problem, draft.target)
        family.backward.plan(draft, variant, cls._machine(draft.target))
        finish_gradient(draft)
