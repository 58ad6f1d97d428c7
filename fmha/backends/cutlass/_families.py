"""The families of kernels. A call runs on the first that has a variant for it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fmha._ops.draft import Draft
from fmha._spec.problem import Problem, Resources
from fmha.backends.cutlass._machine import SMALL, Machine, Needs
from fmha.backends.cutlass._sm80 import backward as sm80_backward
from fmha.backends.cutlass._sm80 import forward as sm80_forward
from fmha.backends.cutlass._sm80 import tuning as sm80_tuning
from fmha.backends.cutlass._sm80 import variants as sm80_variants
from fmha.backends.cutlass._sm90 import backward as sm90_backward
from fmha.backends.cutlass._sm90 import forward as sm90_forward
from fmha.backends.cutlass._sm90 import tuning as sm90_tuning
from fmha.backends.cutlass._sm90 import variants as sm90_variants


class Family(NamedTuple):
    """Kernels that are written together, for one generation of instructions.

    A variant is one compiled form of them. It has `scores`, `forward_unit()` and
    `backward_unit(deterministic)`. The last four functions take the variant and the machine too.
    """

    variant_for: Callable[[Needs, Machine], Any]  # None where the family cannot serve.
    head_sizes: Sequence[tuple[int, int]]  # Those that it has variants of.
    plan_forward: Callable[[Draft, Any, Machine], None]
    plan_backward: Callable[[Draft, Any, Machine], None]
    forward_cost: Callable[[Problem, Any, Machine], Resources]
    backward_cost: Callable[[Problem, Any, Machine], Resources]


HOPPER = Family(
    sm90_variants.variant_for,
    list(sm90_tuning.FORWARD),
    sm90_forward.plan,
    sm90_backward.plan,
    sm90_forward.cost,
    sm90_backward.cost,
)
MMA_SYNC = Family(
    sm80_variants.variant_for,
    [row[1:] for row in sm80_tuning.FORWARD[SMALL]],
    sm80_forward.plan,
    sm80_backward.plan,
    lambda *_: Resources(),
    sm80_backward.cost,
)
