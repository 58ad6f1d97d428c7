"""The families of kernels. A call runs on the one with the least estimate."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from fmha._ops.draft import Draft
from fmha._spec.cost import Estimate
from fmha._spec.problem import Problem, Resources
from fmha.backends.cutlass._machine import SMALL, Machine, Needs
from fmha.backends.cutlass._short_keys import backward as short_backward
from fmha.backends.cutlass._short_keys import forward as short_forward
from fmha.backends.cutlass._short_keys import variants as short_variants
from fmha.backends.cutlass._sm80 import backward as sm80_backward
from fmha.backends.cutlass._sm80 import forward as sm80_forward
from fmha.backends.cutlass._sm80 import tuning as sm80_tuning
from fmha.backends.cutlass._sm80 import variants as sm80_variants
from fmha.backends.cutlass._sm90 import backward as sm90_backward
from fmha.backends.cutlass._sm90 import forward as sm90_forward
from fmha.backends.cutlass._sm90 import tuning as sm90_tuning
from fmha.backends.cutlass._sm90 import variants as sm90_variants
from fmha.backends.cutlass._sm90_wide import forward as wide_forward
from fmha.backends.cutlass._sm90_wide import variants as wide_variants

_SHORT_PAGE_RUN = 8  # Pages that are no multiple of this come to TMA in small pieces.


class Pass(Protocol):
    """The module for a family's forward or backward."""

    def plan(self, draft: Draft, variant: Any, machine: Machine) -> None: ...

    def resources(self, problem: Problem, variant: Any, machine: Machine) -> Resources: ...

    def estimate(self, problem: Problem, variant: Any, machine: Machine) -> Estimate | None:
        """None for lengths that the family does not serve."""


class Family(NamedTuple):
    """Kernels that are written together, for one generation of instructions or one kind of call.

    A variant is one compiled form of them. It has `scores`, `forward_unit()` and, unless the
    family has no backward, `backward_unit(deterministic)`.
    """

    variant_for: Callable[[Needs, Machine], Any]  # None where the family cannot serve.
    head_sizes: Sequence[tuple[int, int]]  # Those that it has variants of.
    forward: Pass
    backward: Pass | None
    always_wins: tuple[str, ...] = ()  # The directions in which later families need not be asked.
    head_start: float = 1.0  # By this factor another must be faster, to be worth its compile.


HOPPER = Family(
    sm90_variants.variant_for,
    tuple(sm90_tuning.FORWARD),
    sm90_forward,
    sm90_backward,
    always_wins=("forward",),
    head_start=1.08,
)
HOPPER_WIDE = Family(
    wide_variants.variant_for, wide_variants.HEAD_SIZES, wide_forward, None, head_start=1.08
)
MMA_SYNC = Family(
    sm80_variants.variant_for,
    tuple(row[1:] for row in sm80_tuning.FORWARD[SMALL]),
    sm80_forward,
    sm80_backward,
)
SHORT_KEYS = Family(
    short_variants.variant_for,
    tuple((size, size) for size in short_variants.FORWARD),
    short_forward,
    short_backward,
)


def able(
    families: Sequence[Family], needs: Needs, machine: Machine, direction: str
) -> Iterator[tuple[Family, Any]]:
    """Those that could run a call of some length, each with its variant."""
    for family in families:
        if getattr(family, direction) and (variant := family.variant_for(needs, machine)):
            yield family, variant
            is_usual = needs.page_size % _SHORT_PAGE_RUN == 0
            # Under a forced split count, the rest of the batch may not decide the kernel.
            if machine.forced_splits or (direction in family.always_wins and is_usual):
                return


class Choice(NamedTuple):
    estimate: Estimate
    family: Family
    variant: Any


def fastest(
    families: Sequence[Family], problem: Problem, machine: Machine, direction: str
) -> Choice | None:
    choices = [
        Choice(estimate, family, variant)
        for family, variant in able(families, Needs.of(problem, direction), machine, direction)
        if (estimate := getattr(family, direction).estimate(problem, variant, machine))
    ]
    return min(choices, key=lambda x: x.estimate.microseconds / x.family.head_start, default=None)
