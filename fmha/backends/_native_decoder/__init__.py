"""The op of ``csrc/cuda/decoder``, shared by the backends that run it on NVIDIA and AMD."""

from typing import ClassVar

from typing_extensions import Self

from fmha._ops.draft import Draft
from fmha._spec.cost import Estimate
from fmha._spec.formats import Format, format_of
from fmha._spec.problem import Problem, Resources
from fmha._spec.target import Target
from fmha.backends._native_decoder import _plan, _variants
from fmha.backends._native_functions import function_reasons
from fmha.backends._split_count import with_splits
from fmha.backends._split_k import SplitKOp
from fmha.native import _hip, _load
from fmha.native._compile import BuildScope, Unit


class NativeDecoderOp(SplitKOp):
    """A backend adds its name and the GPUs that it runs on."""

    SUPPORTED_DEVICES = frozenset({"cuda"})
    SUPPORTED_MAX_K = max(_variants.HEAD_SIZES)
    SUPPORTS_SCORE_MOD = SUPPORTS_MAX_SCORES = True
    _MAY_SKIP_LSE = True
    _GPUS: ClassVar[str]

    @classmethod
    def get_operator(cls, splitk: int | None) -> type[Self]:
        """The op that cuts every sequence into `splitk` pieces, whatever else is in the batch."""
        return with_splits(cls, splitk)

    @classmethod
    def _runs_on(cls, target: Target) -> bool:
        raise NotImplementedError

    @classmethod
    def _units_for(cls, problem: Problem, target: Target) -> list[Unit]:
        return [_plan.unit_of(problem, target)]

    @classmethod
    def _native_units(cls, target: Target, selection: BuildScope) -> list[Unit]:
        return _variants.units(target, selection) if cls._runs_on(target) else []

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        if not cls._runs_on(target):
            return [f"the target is {target}; needs {cls._GPUS}"]
        if target.hypothetical:
            return []
        toolchain = _hip.find_toolchain(False) if target.vendor == "amd" else None
        return _load.unavailable_reasons(_variants.prefix(target), toolchain)

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        reasons = super().problem_reasons(problem, target) + function_reasons(problem, "forward")
        size, format = problem.q.shape[-1], format_of(problem)
        multiple = 16 if format in (Format.FP8, Format.FLOAT8) else 8
        if size % multiple:
            reasons.append(f"head size is {size}; needs a multiple of {multiple}")
        if format is Format.INT4 and cls.NUM_GROUPS != 1:
            reasons.append(f"NUM_GROUPS is {cls.NUM_GROUPS}; needs 1 (triton_splitk takes more)")
        has_variant = problem.q.dtype in cls.SUPPORTED_DTYPES and size <= max(_variants.HEAD_SIZES)
        if has_variant and not target.hypothetical and not cls.unavailable_reasons(target):
            reasons += _load.unit_reasons(*cls._units_for(problem, target))
        return reasons

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        words = _plan.split_of(problem, target, cls.SPLIT_K).workspace_words(problem)
        return Resources(_plan.copies(problem), 4 * words)

    @classmethod
    def _estimate(cls, problem: Problem, target: Target) -> Estimate | None:
        if problem.q.shape[-1] > cls.SUPPORTED_MAX_K:
            return None
        return _plan.estimate(problem, target, _plan.split_of(problem, target, None))

    @classmethod
    def _plan(cls, draft: Draft, needs_gradient: bool) -> None:
        _plan.plan(draft, draft.target, cls.SPLIT_K)


class HipDecoderOp(NativeDecoderOp):
    """The same source, hipified as it is built. It uses no matrix instruction of AMD's."""

    _GPUS = "an AMD GPU"

    @classmethod
    def _runs_on(cls, target: Target) -> bool:
        return target.vendor == "amd"
