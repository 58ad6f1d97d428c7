"""What the Triton decoder can run, and its launch."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import ClassVar

import torch

from fmha._core import triton_support
from fmha._core.decoding import SplitKOp
from fmha._core.mask import MaskPart
from fmha._core.problem import Problem, Resources
from fmha._core.target import Target, target_of
from fmha.backends.triton_splitk import _plan
from fmha.native import building

_CHOICES = {
    "BLOCK_M": (16, 32, 64),
    "BLOCK_N": (16, 32, 64, 128, 256),
    "NUM_WARPS": (1, 2, 4, 8),
    "NUM_STAGES": (1, 2, 3, 4),
}


@functools.cache
def _kernels() -> ModuleType:
    return importlib.import_module("fmha.backends.triton_splitk._kernels.attention")


def _start(launch: _plan.Launch) -> None:
    """One call of Triton's both builds and launches, so a failure is told apart afterwards."""
    name, programs, arguments, options = launch
    kernel = getattr(_kernels(), name)
    try:
        kernel[(programs,)](*arguments, **options)
    except Exception:
        with building(f"the Triton kernel {name}"):
            compiled = kernel.warmup(*arguments, grid=(programs,), **options)
            if compiled is not None:  # The interpreter builds nothing.
                compiled[programs, 1, 1]  # Builds Triton's launcher and loads the code.
        raise


class FwOp(SplitKOp):
    """Decoding with any mask, tensor biases included, and int4 rows in several groups."""

    NAME = "triton_splitKF"
    SUPPORTED_DEVICES = frozenset({"cuda", "cpu"})
    SUPPORTED_MAX_K = 512
    SUPPORTED_MASK_PARTS = SplitKOp.SUPPORTED_MASK_PARTS | {MaskPart.DENSE, MaskPart.BIAS}
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (8, 0)

    BLOCK_M: ClassVar[int] = 16  # The fewest rows of a tile. It grows to hold a group's.
    BLOCK_N: ClassVar[int] = 64  # The most keys of a tile. It shrinks to fit shared memory.
    NUM_WARPS: ClassVar[int] = 4  # The largest tiles take 8 whatever this says.
    NUM_STAGES: ClassVar[int] = 3
    AUTOTUNE: ClassVar[bool] = False  # Has no effect: tiles follow a rule, so results repeat.

    @classmethod
    def get_operator(
        cls,
        splitk: int | None,
        *,
        block_m: int | None = None,
        block_n: int | None = None,
        num_warps: int | None = None,
        num_stages: int | None = None,
        split_k_early_exit: bool | None = None,
    ) -> type[FwOp]:
        """The op that cuts every sequence into `splitk` pieces, whatever else is in the batch.

        `split_k_early_exit` has no effect: a piece without keys always exits at once.
        """
        given = zip(_CHOICES, (block_m, block_n, num_warps, num_stages), strict=True)
        tunables = {name: value for name, value in given if value is not None}
        for name, value in tunables.items():
            if value not in _CHOICES[name]:
                raise ValueError(f"{name.lower()} is {value!r}; needs one of {_CHOICES[name]}.")
        return cls._with_splits(splitk, **tunables)

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        return triton_support.unavailable_reasons(target)

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        return [
            *super().problem_reasons(problem, target),
            *triton_support.dtype_reasons(problem.q.dtype, target),
            *(
                f"{name} is {getattr(cls, name)!r}; needs one of {choices}"
                for name, choices in _CHOICES.items()
                if getattr(cls, name) not in choices
            ),
        ]

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        copies = tuple(
            f"{name}: its last axis is not contiguous"
            for name, tensor in zip(("query", "key", "value"), problem[:3], strict=True)
            if _plan.needs_copy(tensor)
        )
        return Resources(copies, cls._planned(problem, target).workspace_bytes)

    @classmethod
    def run(cls, problem: Problem, needs_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
        launches, results = _plan.launches(
            problem, cls._planned(problem, target_of(problem.q.device))
        )
        for launch in launches:
            _start(launch)
        return results.out, results.lse

    @classmethod
    def _planned(cls, problem: Problem, target: Target) -> _plan.Plan:
        tiles = cls.BLOCK_M, cls.BLOCK_N, cls.NUM_WARPS, cls.NUM_STAGES
        return _plan.plan(problem, target, _plan.Tuning(cls.SPLIT_K, cls.NUM_GROUPS, *tiles))
