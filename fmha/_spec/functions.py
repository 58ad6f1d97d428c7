"""A call's score function: an expression, and the tensors that it has captured."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fmha._expressions.evaluate import Evaluation
from fmha._expressions.faults import always_used
from fmha._expressions.graph import INDICES, Expression
from fmha._expressions.trace import trace_score_function

Tensor = torch.Tensor
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
CAPTURED = "captured"  # With its number, the name of each such tensor in a call.
_COUNTED = {"batch": "sequences", "head": "heads", "query": "queries", "key": "keys"}


class ScoreFunction(NamedTuple):
    """It can be called as the user's function was, on tensors that broadcast."""

    expression: Expression
    captured: tuple[Tensor, ...] = ()  # Of any strides.
    trained: tuple[int, ...] = ()  # The numbers of those that are owed a gradient.
    # In a backward with any of those, a zeroed vector in the LSE's dtype, to which the op adds
    # their gradients: each contiguous, and end to end.
    dcaptured: Tensor | None = None

    @staticmethod
    def traced(score_mod: Any, device: torch.device) -> "ScoreFunction":
        if isinstance(score_mod, ScoreFunction):
            return score_mod
        check_is_function(score_mod)
        return ScoreFunction(*trace_score_function(score_mod, device))

    @staticmethod
    def of(
        expression: Expression, tensors: Mapping[str, Tensor], trained: tuple[int, ...] = ()
    ) -> "ScoreFunction":
        """The inverse of `tensors`."""
        count = sum(map(is_captured, tensors))
        captured = tuple(tensors[f"{CAPTURED}{number}"] for number in range(count))
        return ScoreFunction(expression, captured, trained, tensors.get("dcaptured"))

    def tensors(self) -> dict[str, Tensor]:
        named = {f"{CAPTURED}{number}": x for number, x in enumerate(self.captured)}
        return named if self.dcaptured is None else {**named, "dcaptured": self.dcaptured}

    def __call__(self, score: Tensor, *indices: Tensor) -> Tensor:
        return self.at(score, indices).value()

    def at(self, scores: Tensor, indices: Sequence[Tensor], dtype: Any = None) -> Evaluation:
        """`dtype` is the call's LSE's, if the `scores` are wider."""
        return Evaluation(self.expression, self.captured, indices, scores, dtype or scores.dtype)

    @property
    def changes_nothing(self) -> bool:
        """A model's one function often does not, under its own settings."""
        return self.expression.nodes[-1].op == "score"

    @property
    def starts(self) -> list[int]:
        """Where each gradient starts in `dcaptured`, and then that vector's length."""
        return [*itertools.accumulate((self.captured[i].numel() for i in self.trained), initial=0)]

    def gradients(self) -> dict[int, Tensor]:
        """Views of `dcaptured`, by the number of their tensors."""
        if self.dcaptured is None:
            return {}
        return {
            i: self.dcaptured.narrow(0, start, self.captured[i].numel()).view(
                self.captured[i].shape
            )
            for i, start in zip(self.trained, self.starts, strict=False)
        }


def is_captured(name: str) -> bool:
    return name.startswith(CAPTURED)


def captured_numbers(names: Sequence[str]) -> tuple[int, ...]:
    return tuple(sorted([int(name[len(CAPTURED) :]) for name in names if is_captured(name)]))


def check_is_function(score_mod: object, *_: object) -> None:
    if not (callable(score_mod) or isinstance(score_mod, Expression)):
        raise TypeError(
            "score_mod must be a function of (score, batch, head, query, key) or None, not "
            f"{type(score_mod).__name__}. Pass a tensor or a mask as attn_bias."
        )


def check_indices(function: ScoreFunction, counts: Mapping[str, int]) -> None:
    """Refuses an axis that is too short for a constant index, or for one that `counts` bound."""
    nodes = function.expression.nodes
    for load in (x for x in always_used(nodes) if x.op == "load"):
        shape = function.captured[load.value].shape
        for axis, index in enumerate(nodes[i] for i in load.args):
            if index.op in INDICES and shape[axis] < counts.get(index.op, 0):
                found = f"{index.op}, and the call has {counts[index.op]} {_COUNTED[index.op]}"
            elif index.op == "constant" and not -shape[axis] <= index.value < shape[axis]:
                found = str(index.value)
            else:
                continue
            raise ValueError(
                f"score_mod indexes axis {axis} of a tensor of shape {list(shape)} with {found}. "
                "Make the tensor longer, or clamp the index."
            )
