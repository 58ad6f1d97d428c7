"""What the two families of kernels can run, and which of them runs a call.

Hopper's takes half precision with heads up to 256 on sm90. The one on mma.sync takes the rest.
"""

from __future__ import annotations

import itertools
from typing import ClassVar

import torch

from fmha._core.binding import BoundBackward, BoundForward
from fmha._core.geometry import Geometry
from fmha._core.mask import MaskPart
from fmha._core.ops import AttentionBwOpBase, AttentionFwOpBase, AttentionOpBase
from fmha._core.problem import BackwardInputs, Problem, ProblemGradients, Resources
from fmha._core.target import Target, target_of
from fmha.backends._native_training import _alignment
from fmha.backends._native_training._extras import ScoreKind, must_copy_bias
from fmha.backends._native_training._params import MAX_LENGTH, Signature
from fmha.backends.cutlass import _backward, _bias_grad, _bound, _forward, _tuning
from fmha.backends.cutlass import _variants as hopper
from fmha.backends.cutlass._sm80 import backward as sm80_backward
from fmha.backends.cutlass._sm80 import forward as sm80_forward
from fmha.backends.cutlass._sm80 import tuning as sm80_tuning
from fmha.backends.cutlass._sm80 import variants as sm80
from fmha.native import _load
from fmha.native._compile import Selection, Unit
from fmha.native._nvidia import OLDEST_NVCC, compiler_reasons

_HOPPER = (9, 0)
_HOPPER_MAX_HEAD = 256
_HEAD_MULTIPLE = 8
# Tiles are counted in 32 bits, and the smallest have 16 rows.
_MAX_TILES = 1 << 30
_SMALLEST_TILE = 16
_UNIT_PREFIX = "cutlass-"

_Variant = hopper.Variant | sm80.Variant


class _NativeOp(AttentionOpBase):
    SUPPORTED_DEVICES = frozenset({"cuda"})
    SUPPORTED_DTYPES = frozenset(sm80.ELEMENTS)
    SUPPORTED_MAX_K = sm80_tuning.MAX_HEAD
    SUPPORTED_MASK_PARTS = frozenset(MaskPart) - {MaskPart.PAGED}
    CUDA_MINIMUM_COMPUTE_CAPABILITY = min(OLDEST_NVCC)
    CUDA_MAXIMUM_COMPUTE_CAPABILITY = max(OLDEST_NVCC)
    SUPPORTS_DROPOUT = True
    SUPPORTS_CUSTOM_SCALE = True
    SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_OUTPUT_DTYPE = True
    SUPPORTS_BMGHK = True
    SUPPORTS_PARTIAL = True
    SUPPORTS_ATTN_BIAS_GRAD = True
    SUPPORTS_SOFTCAP = True
    SUPPORTS_ALIBI = True
    FUSES_SINKS = True

    _USES_HOPPER_KERNELS: ClassVar[bool] = True

    @classmethod
    def _machine(cls, target: Target) -> sm80.Machine:
        return sm80.Machine.of(target)

    @classmethod
    def _is_hoppers(cls, target: Target, dtype: torch.dtype, key_dim: int, value_dim: int) -> bool:
        return (
            cls._USES_HOPPER_KERNELS
            and target.capability == _HOPPER
            and dtype in hopper.ELEMENTS
            and max(key_dim, value_dim) <= _HOPPER_MAX_HEAD
        )

    @classmethod
    def _runs_on_hopper(cls, problem: Problem, target: Target) -> bool:
        q = problem.q
        # Dropout counts positions from a sequence's first key, which those kernels may move.
        return cls._is_hoppers(target, q.dtype, q.shape[-1], problem.v.shape[-1]) and not (
            problem.p and _backward.trims_keys(problem.mask)
        )

    @classmethod
    def _variant(cls, problem: Problem, target: Target) -> _Variant:
        call = Signature.of(problem)
        if cls._runs_on_hopper(problem, target):
            return hopper.Variant.of(call)
        return sm80.Variant.of(call, cls._machine(target))

    @classmethod
    def _units(cls, variant: _Variant, deterministic: bool) -> list[Unit]:
        raise NotImplementedError

    @classmethod
    def _native_units(cls, target: Target, selection: Selection) -> list[Unit]:
        if target.capability not in OLDEST_NVCC:
            return []
        machine = cls._machine(target)
        all_sizes = [*_tuning.FORWARD, *(row[1:] for row in sm80_tuning.FORWARD[sm80_tuning.SMALL])]
        masks = [(ScoreKind.PLAIN, False)]
        if selection.masks:
            masks += [(ScoreKind.STAGED_BIAS, False), *((kind, True) for kind in ScoreKind)]
        units = []
        for dtype, sizes, dropout, (scores, sparse) in itertools.product(
            selection.dtypes,
            selection.head_sizes or all_sizes,
            (False, True)[: 1 + selection.dropout],
            masks,
        ):
            variant: _Variant
            if cls._is_hoppers(target, dtype, *sizes):
                variant = hopper.Variant.serving(dtype, *sizes, dropout, scores, sparse)
            elif max(sizes) <= cls.SUPPORTED_MAX_K:
                variant = sm80.Variant.serving(machine, dtype, sizes, dropout, scores, sparse)
            else:
                continue
            for deterministic in (False, True)[: 1 + selection.deterministic]:
                units += cls._units(variant, deterministic)
            if scores and cls._DIRECTION == "backward":
                units += _bias_grad.units_for(dtype, max(sizes), dropout, scores, machine)
        return units

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        if target.capability not in OLDEST_NVCC:
            return [f"the target is {target}; needs an NVIDIA GPU from sm80 to sm121"]
        if target.hypothetical:
            return []
        return _load.unavailable_reasons(_UNIT_PREFIX) + compiler_reasons(target, _UNIT_PREFIX)

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        call = Signature.of(problem)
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
        has_variant = (
            call.dtype in cls.SUPPORTED_DTYPES
            and max(call.key_dim, call.value_dim) <= _NativeOp.SUPPORTED_MAX_K
        )
        if has_variant and not target.hypothetical and not cls.unavailable_reasons(target):
            units = cls._units(cls._variant(problem, target), problem.deterministic)
            if cls._DIRECTION == "backward" and problem.mask.needs_gradient:
                size, machine = max(call.key_dim, call.value_dim), cls._machine(target)
                units += _bias_grad.units_for(call.dtype, size, call.p > 0, call.scores, machine)
            reasons += [reason for unit in units for reason in _load.unit_reasons(unit)]
        return reasons

    @classmethod
    def _copies(cls, problem: Problem, variant: _Variant) -> tuple[str, ...]:
        copies = _alignment.copies(query=problem.q, key=problem.k, value=problem.v)
        bias = problem.mask.bias
        if bias is not None and must_copy_bias(bias, variant.scores):
            copies += ("attn_bias (its rows are not aligned runs; broadcast axes are not copied)",)
        return copies


class FwOp(_NativeOp, AttentionFwOpBase):
    """On TMA and wgmma where Hopper allows, else on mma.sync. Results repeat bit for bit."""

    NAME = "cutlassF"

    @classmethod
    def _units(cls, variant: _Variant, deterministic: bool) -> list[Unit]:
        return [variant.forward_unit]

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        variant = cls._variant(problem, target)
        negates = isinstance(variant, hopper.Variant) and problem.scale <= 0
        return Resources(
            cls._copies(problem, variant) + ("query (the scale is not positive)",) * negates
        )

    @classmethod
    def run(cls, problem: Problem, needs_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
        target = target_of(problem.q.device)
        if cls._runs_on_hopper(problem, target):
            return _forward.forward(problem, needs_gradient)
        return sm80_forward.forward(problem, needs_gradient, cls._machine(target))

    @classmethod
    def _bind(
        cls, problem: Problem, geometry: Geometry, needs_gradient: bool
    ) -> BoundForward | None:
        if cls._runs_on_hopper(problem, target_of(problem.q.device)):
            return _bound.forward(problem, geometry, needs_gradient)
        return None


class BwOp(_NativeOp, AttentionBwOpBase):
    """It adds up every gradient in a fixed order when torch asks for determinism."""

    NAME = "cutlassB"

    @classmethod
    def _units(cls, variant: _Variant, deterministic: bool) -> list[Unit]:
        if isinstance(variant, sm80.Variant) and deterministic:
            return [variant.deterministic_backward_unit]
        return [variant.backward_unit]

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
    def resources(cls, problem: Problem, target: Target) -> Resources:
        call = Signature.of(problem)
        variant = cls._variant(problem, target)
        sums_bias = problem.mask.needs_gradient
        if isinstance(variant, sm80.Variant):
            workspace = sm80_backward.divide(call, variant, problem.deterministic).workspace_bytes
        else:
            division = _backward.divide(call, problem.deterministic, target.multiprocessors)
            workspace = division.scratch_bytes + division.accumulator_bytes
            sums_bias = sums_bias and not _backward.sums_key_bias_gradient(problem)
        if sums_bias:
            workspace += _bias_grad.workspace_bytes(problem, cls._machine(target))
        return Resources(cls._copies(problem, variant), workspace)

    @classmethod
    def run(cls, problem: Problem, saved: BackwardInputs) -> ProblemGradients:
        target = target_of(problem.q.device)
        if cls._runs_on_hopper(problem, target):
            return _backward.backward(problem, saved)
        return sm80_backward.backward(problem, saved, cls._machine(target))

    @classmethod
    def _bind(
        cls, problem: Problem, saved: BackwardInputs, geometry: Geometry
    ) -> BoundBackward | None:
        if cls._runs_on_hopper(problem, target_of(problem.q.device)):
            return _bound.backward(problem, saved, geometry)
        return None
