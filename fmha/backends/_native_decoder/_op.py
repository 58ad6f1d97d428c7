"""What the native decoder can run, and its launch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch

from fmha._core.decoding import SplitKOp
from fmha._core.problem import Problem, Resources
from fmha._core.quantization import CacheFormat, cache_format
from fmha._core.target import Target, target_of
from fmha.backends._native_decoder import _plan, _variants
from fmha.native import _hip, _load
from fmha.native._compile import Selection, Unit
from fmha.native._streams import current_stream

if TYPE_CHECKING:
    from fmha.native._launcher import Kernel

_CAPACITY = 1024
_launches: dict[tuple[Any, ...], tuple[Kernel, bytes, int]] = {}
_OpT = TypeVar("_OpT", bound="NativeDecoderOp")


class NativeDecoderOp(SplitKOp):
    """A backend adds its name and the GPUs that it runs on."""

    SUPPORTED_DEVICES = frozenset({"cuda"})
    SUPPORTED_MAX_K = max(_variants.HEAD_SIZES)
    _GPUS: ClassVar[str]

    @classmethod
    def get_operator(cls: type[_OpT], splitk: int | None) -> type[_OpT]:
        """The op that cuts every sequence into `splitk` pieces, whatever else is in the batch."""
        return cls._with_splits(splitk)

    @classmethod
    def _runs_on(cls, target: Target) -> bool:
        raise NotImplementedError

    @classmethod
    def _native_units(cls, target: Target, selection: Selection) -> list[Unit]:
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
        reasons = super().problem_reasons(problem, target)
        size, format = problem.q.shape[-1], cache_format(problem)
        multiple = 16 if format is CacheFormat.FP8 else 8
        if size % multiple:
            reasons.append(f"head size is {size}; needs a multiple of {multiple}")
        if format is CacheFormat.INT4 and cls.NUM_GROUPS != 1:
            reasons.append(f"NUM_GROUPS is {cls.NUM_GROUPS}; needs 1 (triton_splitk takes more)")
        has_variant = problem.q.dtype in cls.SUPPORTED_DTYPES and size <= max(_variants.HEAD_SIZES)
        if has_variant and not target.hypothetical and not cls.unavailable_reasons(target):
            reasons += _load.unit_reasons(_variants.unit(_plan.variant_of(problem, target), target))
        return reasons

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        plan = _plan.plan(problem, target, _plan.variant_of(problem, target), cls.SPLIT_K)
        return Resources(_plan.copies(problem), 4 * plan.workspace_words)

    @classmethod
    def run(cls, problem: Problem, needs_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
        problem = _plan.readable(problem)
        signature = (cls.SPLIT_K, _plan.signature(problem))
        launch = _launches.get(signature)
        if launch is None:
            if len(_launches) >= _CAPACITY:
                _launches.clear()
            launch = _launches[signature] = _prepare(problem, cls.SPLIT_K)
        kernel, sizes, workspace_words = launch
        out, lse, workspace = _plan.allocate(problem, workspace_words)
        stream = current_stream(out.get_device())
        kernel.launch(sizes, _plan.addresses(problem, out, lse, workspace), stream)
        return out, lse


class HipDecoderOp(NativeDecoderOp):
    """The same source, hipified as it is built. It uses no matrix instruction of AMD's."""

    _GPUS = "an AMD GPU"

    @classmethod
    def _runs_on(cls, target: Target) -> bool:
        return target.vendor == "amd"


def _prepare(problem: Problem, splits: int | None) -> tuple[Kernel, bytes, int]:
    target = target_of(problem.q.device)
    variant = _plan.variant_of(problem, target)
    plan = _plan.plan(problem, target, variant, splits)
    kernel = _load.load(_variants.unit(variant, target), _variants.SYMBOL)
    return kernel, plan.sizes.pack(), plan.workspace_words
