"""Chooses the ops for a call: the first, in the target's order, with no reason against it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fmha._core import capability
from fmha._core.capability import Call
from fmha._core.ops import AttentionOpBase, BwOpType, FwOpType
from fmha._core.target import assume_target
from fmha.dispatch import _failures, _overrides, _registry
from fmha.dispatch._decision import Candidate, Decision
from fmha.dispatch._summary import CallSummary

_Op = type[AttentionOpBase]
ONLY_WHEN_FORCED = "runs only when forced"


def reasons_against(op: _Op, call: Call) -> list[str]:
    """A faulty op is passed over, with its error as the reason, so that the others still run."""
    try:
        if not op._overrides_reasons:
            return capability.declared_reasons(op, call)
        with assume_target(call.target):
            reasons = list(op.not_supported_reasons(call.inputs))
            if not reasons and "supports" in op._overridden and not op.supports(call.inputs):
                reasons.append("its supports() returns False")
        # A check that was written for xFormers cannot know to refuse these.
        return list(dict.fromkeys([*reasons, *capability.modifier_reasons(op, call.problem)]))
    except Exception as error:
        return [f"its capability check raised {type(error).__name__}: {error}"]


def dropout_generator(op: _Op) -> str | None:
    """None for an op in xFormers' style, which names its backward op only once it has run."""
    return op.DROPOUT_GENERATOR if op._implements_run else None


def lse_reasons(backward: _Op, call: Call, is_packed: bool) -> list[str]:
    layout = call.problem.mask.layout
    if backward._implements_run or layout is None or layout.num_sequences < 2:
        return []
    given, wanted = ("packed" if x else "padded" for x in (is_packed, backward.VARLEN_LSE_PACKED))
    return [] if given == wanted else [f"the forward's LSE is {given}; needs it {wanted}"]


def _pairing_reasons(forward: _Op, backward: _Op, call: Call) -> list[str]:
    reasons = lse_reasons(backward, call, forward.VARLEN_LSE_PACKED)
    if call.problem.p and dropout_generator(forward) != dropout_generator(backward):
        reasons.append(f"cannot repeat the dropout of {forward.NAME}")
    return reasons


class Selection:
    """One run of the dispatcher. With `exhaustive` it asks every op, not only until one accepts."""

    def __init__(
        self,
        call: Call,
        forward: FwOpType | None,
        backward: BwOpType | None,
        overrides: str,
        exhaustive: bool = False,
    ) -> None:
        self.call = call
        self._exhaustive = exhaustive
        self._rules = _overrides.parse(overrides)
        # An op that the call itself names is never replaced.
        self._forced: dict[str, Any] = {
            "forward": forward or self._rules.forward,
            "backward": backward or self._rules.backward,
        }
        self.forced_by = _overrides.OP_ARGUMENT if forward or backward else None
        if self.forced_by is None and any(self._forced.values()):
            self.forced_by = self._rules.forced_by
        self._own_reasons = functools.cache(functools.partial(reasons_against, call=call))
        self.candidates: list[Candidate] = []

    def is_forced(self, direction: str) -> bool:
        return self._forced[direction] is not None

    def decide(self, needs_gradient: bool) -> Decision:
        forward = self.choose("forward", self._unpaired if needs_gradient else lambda op: [])
        backward = None
        if needs_gradient and forward is not None:
            backward = self.choose("backward", lambda op: _pairing_reasons(forward, op, self.call))
        return self.decision(forward, backward)

    def decision(self, forward: FwOpType | None, backward: BwOpType | None) -> Decision:
        summary, target = CallSummary.of(self.call), self.call.target
        return Decision(summary, target, forward, backward, self.candidates, self.forced_by)

    def choose(self, direction: str, more_reasons: Callable[[_Op], list[str]]) -> Any:
        chosen = None
        for op, is_automatic in self._ops(direction):
            reasons = [*self._reasons(op), *more_reasons(op)]
            if not is_automatic and not reasons:
                reasons = [ONLY_WHEN_FORCED]
            self.candidates.append(Candidate(op, reasons))
            if not reasons and chosen is None:
                chosen = op
                if not self._exhaustive:
                    break
        return chosen

    def refusal(self, direction: str) -> Exception:
        """What to raise when `choose` found nothing. Programs catch these types and texts."""
        inputs, name = self.call.inputs, f"memory_efficient_attention_{direction}"
        lines = [f"No operator found for `{name}` with inputs:"]
        if self.is_forced(direction):
            lines = [f"Operator `{name.removesuffix('_forward')}` does not support inputs:"]
        for label in ("query", "key", "value"):
            tensor = getattr(inputs, label)
            lines.append(f"     {label:<12}: shape={tuple(tensor.shape)} ({tensor.dtype})")
        lines += [f"     attn_bias   : {type(inputs.attn_bias)}", f"     p           : {inputs.p}"]
        for op, reasons in self.candidates:
            if direction == op._DIRECTION:
                lines.append(f"`{op.NAME}` is not supported because:")
                lines += [f"    {reason}" for reason in reasons]
        if not self.is_forced(direction):
            return NotImplementedError("\n".join(lines))
        lines.append(f"It was forced by {self.forced_by}; without that, fmha chooses an op itself.")
        return ValueError("\n".join(lines))

    def _ops(self, direction: str) -> list[tuple[_Op, bool]]:
        """Each op to ask, and whether it may be chosen."""
        if self.is_forced(direction):
            return [(self._forced[direction], True)]
        tried, others = _registry.ordered(self.call.target, self.call.problem, direction)
        pairs = [(getattr(backend, direction), backend in tried) for backend in tried + others]
        return [(op, is_automatic) for op, is_automatic in pairs if op is not None]

    def _reasons(self, op: _Op) -> list[str]:
        if self.is_forced(op._DIRECTION):
            return self._own_reasons(op)
        if op in self._rules.disabled:
            return [f"disabled by {self._rules.disabled[op]}"]
        return (
            self._own_reasons(op)
            or _failures.reasons_against(op, self.call)
            or self._stand_in_reasons(op)
        )

    def _stand_in_reasons(self, op: _Op) -> list[str]:
        """A forward that fails has drawn its seed, and checkpointing will draw only that again."""
        if not self.call.problem.p or op._DIRECTION != "forward":
            return []
        if dropout_generator(op) == AttentionOpBase.DROPOUT_GENERATOR:
            return []
        return [
            f"its dropout cannot stand in for that of {other.NAME}"
            for other, _ in self.candidates
            if _failures.reasons_against(other, self.call)
        ][:1]

    def _unpaired(self, forward: _Op) -> list[str]:
        """Passes over a forward op that none of the capable backward ops can follow."""
        if self.is_forced("forward"):
            return []
        if self.call.problem.p and dropout_generator(forward) is None:
            return []
        blocked = []
        for op, is_automatic in self._ops("backward"):
            if is_automatic and not self._reasons(op):
                if not (reasons := _pairing_reasons(forward, op, self.call)):
                    return []
                blocked.append(f"{op.NAME}: {reasons[0]}")
        return [f"no backward op can follow it ({blocked[0]})"] if blocked else []
