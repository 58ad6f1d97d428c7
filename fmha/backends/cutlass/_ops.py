"""What our CUDA kernels can run. `_families` has the kernels that run it."""

import itertools
from typing import Any, ClassVar

from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, GeneralOp
from fmha._ops.draft import Draft
from fmha._spec.cost import Estimate
from fmha._spec.extents import Extents
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem, Resources
from fmha._spec.target import Target
from fmha.backends._native_training import MAX_LENGTH, ScoreKind, copies, must_copy_bias
from fmha.backends.cutlass import _bias_grad, _families
from fmha.backends.cutlass._families import HOPPER, MMA_SYNC, SHORT_KEYS, Choice, Family
from fmha.backends.cutlass._machine import ELEMENTS, Machine, Needs
from fmha.native import _load
from fmha.native._compile import BuildScope, Unit
from fmha.native._nvidia import OLDEST_NVCC, compiler_reasons

_HEAD_MULTIPLE = 8
# Tiles are counted in 32 bits, and the smallest have 16 rows.
_MAX_TILES = 1 << 30
_SMALLEST_TILE = 16
_UNIT_PREFIX = "cutlass-"


class _NativeOp(GeneralOp):
    SUPPORTED_DEVICES = frozenset({"cuda"})
    SUPPORTED_DTYPES = frozenset(ELEMENTS)
    SUPPORTED_MAX_K = max(max(MMA_SYNC.head_sizes))
    SUPPORTED_MASK_PARTS = frozenset(MaskPart) - {MaskPart.PAGED}
    CUDA_MINIMUM_COMPUTE_CAPABILITY = min(OLDEST_NVCC)
    CUDA_MAXIMUM_COMPUTE_CAPABILITY = max(OLDEST_NVCC)
    SUPPORTS_ATTN_BIAS_GRAD = True
    FUSES_SINKS = True

    _FAMILIES: ClassVar[tuple[Family, ...]] = (SHORT_KEYS, HOPPER, MMA_SYNC)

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
        more = _bias_grad.units_for(*kind, variant.scores, family is SHORT_KEYS) if bias else []
        return [variant.backward_unit(deterministic), *more]

    @classmethod
    def _units_at_any_length(cls, needs: Needs, machine: Machine, *options: bool) -> list[Unit]:
        families = _families.able(cls._FAMILIES, needs, machine, cls._DIRECTION)
        return [x for family, _ in families for x in cls._units(family, needs, machine, *options)]

    @classmethod
    def _units_for(cls, problem: Problem, target: Target) -> list[Unit]:
        """A program that is built for from a record may meet other lengths later."""
        options = problem.deterministic, problem.mask.needs_gradient
        return cls._units_at_any_length(Needs.of(problem), cls._machine(target), *options)

    @classmethod
    def _native_units(cls, target: Target, selection: BuildScope) -> list[Unit]:
        if target.capability not in OLDEST_NVCC:
            return []
        masks = [(ScoreKind.PLAIN, False)]
        if selection.masks:
            masks += [(ScoreKind.STAGED_BIAS, False), *((kind, True) for kind in ScoreKind)]
        every = itertools.product(
            selection.dtypes,
            selection.head_sizes or [size for x in cls._FAMILIES for size in x.head_sizes],
            (False, True)[: 1 + selection.dropout],
            masks,
            (False, True)[: 1 + selection.deterministic],
        )
        return [
            unit
            for dtype, sizes, dropout, mask, is_ordered in every
            for needs in [Needs(dtype, sizes, dropout, *mask)]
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
        call = Extents.of(problem)
        reasons = [
            f"head size is {size}; needs a multiple of {_HEAD_MULTIPLE}"
            for size in sorted({call.key_dim, call.value_dim})
            if size % _HEAD_MULTIPLE
        ]
        length = max(call.queries, call.keys)
        if length >= MAX_LENGTH:
            reasons.append(f"length is {length}; needs less than {MAX_LENGTH}")
        tiles = call.groups * call.heads * (call.batch * length // _SMALLEST_TILE + call.sequences)
        if tiles >= _MAX_TILES:
            reasons.append(f"the call has {tiles} tiles; needs fewer than {_MAX_TILES}")
        is_here = not target.hypothetical and not cls.unavailable_reasons(target)
        if is_here and (choice := cls._choice(problem, target)):
            options = cls._machine(target), problem.deterministic, problem.mask.needs_gradient
            units = cls._units(choice.family, Needs.of(problem), *options)
            reasons += [reason for unit in units for reason in _load.unit_reasons(unit)]
        return reasons

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        machine, bias = cls._machine(target), problem.mask.bias
        _, family, variant = cls._choice(problem, target)
        more, workspace_bytes = getattr(family, cls._DIRECTION).resources(problem, variant, machine)
        if bias is not None and must_copy_bias(bias, variant.scores):
            more += ("attn_bias (its rows are not aligned runs; broadcast axes are not copied)",)
        return Resources(copies(problem) + more, workspace_bytes)


class FwOp(_NativeOp, AttentionFwOpBase):
    """On TMA and wgmma where Hopper allows, else on mma.sync. Results repeat bit for bit."""

    NAME = "cutlassF"
    _TAKES_ANY_KEY_LENGTH = _MAY_SKIP_LSE = True

    @classmethod
    def _plan(cls, draft: Draft, needs_gradient: bool) -> None:
        problem, target = draft.problem, draft.target
        if needs_gradient and (later := cls._choice(problem, target, "backward")):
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
