"""What the Triton decoder can run."""

from typing import ClassVar

from fmha._ops.draft import Draft
from fmha._spec.addressing import is_readable
from fmha._spec.cost import Card, Estimate
from fmha._spec.formats import output_size
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem, Resources
from fmha._spec.target import Target
from fmha.backends import _triton_programs
from fmha.backends._division import Rates
from fmha.backends._split_count import with_splits
from fmha.backends._split_k import SplitKOp
from fmha.backends.triton_splitk import _plan
from fmha.backends.triton_splitk._plan import WIDEST_VALUE, Tuning
from fmha.native import _triton_support

_RATES = Rates(speed=0.35, start=0.1, set_up=10.5, turn=0.5)
_CHOICES = {
    "BLOCK_M": (16, 32, 64),
    "BLOCK_N": (16, 32, 64, 128, 256),
    "NUM_WARPS": (1, 2, 4, 8),
    "NUM_STAGES": (1, 2, 3, 4),
}


class FwOp(SplitKOp):
    """Decoding with any mask, tensor biases included, latent heads, and int4 rows in groups."""

    NAME = "triton_splitKF"
    SUPPORTED_DEVICES = frozenset({"cuda", "cpu"})
    SUPPORTED_MAX_K = 576
    SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_SCORE_MOD = True
    SUPPORTS_MAX_SCORES = True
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
    ) -> type["FwOp"]:
        """The op that cuts every sequence into `splitk` pieces, whatever else is in the batch.

        `split_k_early_exit` has no effect: a piece without keys always exits at once.
        """
        given = zip(_CHOICES, (block_m, block_n, num_warps, num_stages), strict=True)
        tunables = {name: value for name, value in given if value is not None}
        for name, value in tunables.items():
            if value not in _CHOICES[name]:
                raise ValueError(f"{name.lower()} is {value!r}; needs one of {_CHOICES[name]}.")
        return with_splits(cls, splitk, **tunables)

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        return _triton_support.unavailable_reasons(target)

    @classmethod
    def shape_not_supported_reasons(cls, Mq: int, Mkv: int, K: int, Kv: int) -> list[str]:
        reasons = super().shape_not_supported_reasons(Mq, Mkv, K, Kv)
        if Kv > WIDEST_VALUE:
            reasons.append(f"value head size is {Kv}; needs at most {WIDEST_VALUE}")
        return reasons

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        return [
            *super().problem_reasons(problem, target),
            *_triton_support.dtype_reasons(problem.q.dtype, target),
            *_triton_programs.reasons(problem, "forward"),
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
            if not is_readable(tensor, 1)
        )
        ways = _plan.tilings(problem, target, cls._tuning())
        return Resources(copies, 4 * max(way.split.workspace_words(problem) for way in ways))

    @classmethod
    def _estimate(cls, problem: Problem, target: Target) -> Estimate | None:
        sizes = problem.q.shape[-1], output_size(problem.q, problem.v)
        if max(sizes) > cls.SUPPORTED_MAX_K or cls.problem_reasons(problem, target):
            return None
        config, split, *_ = _plan.tilings(problem, target, cls._tuning())[-1]
        tile = config.block_rows, config.block_keys
        return split.estimate(problem, Card.of(target), tile, _RATES)

    @classmethod
    def _plan(cls, draft: Draft, needs_gradient: bool) -> None:
        _plan.plan(draft, cls._tuning())

    @classmethod
    def _tuning(cls) -> Tuning:
        tiles = cls.BLOCK_M, cls.BLOCK_N, cls.NUM_WARPS, cls.NUM_STAGES
        return Tuning(cls.SPLIT_K, cls.NUM_GROUPS, *tiles)
