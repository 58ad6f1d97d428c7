"""Chooses the ops for a call: the first, in the order for that call, with no reason against it."""

import functools
from collections.abc import Callable
from typing import Any

from fmha._ops.base import AttentionOpBase, BwOpType, FwOpType
from fmha._ops.capability import Question, hardware_reasons
from fmha._spec import float8, widening
from fmha._spec.cost import Card, Estimate
from fmha._spec.extents import is_decoding
from fmha._spec.request import Request
from fmha.backends._native_functions import function_estimate
from fmha.dispatch import _failures, _float8, _overrides, _registry
from fmha.dispatch._decision import Candidate, Decision
from fmha.dispatch._summary import CallSummary

_Op = type[AttentionOpBase]
ONLY_WHEN_FORCED = "runs only when forced"


def reasons_against(op: _Op, question: Question) -> list[str]:
    """A faulty op is passed over, with its error as the reason, so that the others still run."""
    try:
        return op._reasons(question)
    except Exception as error:
        return [f"its capability check raised {type(error).__name__}: {error}"]


def _estimate(op: _Op, question: Question) -> Estimate | None:
    problem, target = question.problem, question.target
    is_known = target.vendor == "nvidia" and problem.q.dtype in op.SUPPORTED_DTYPES
    has_work = problem.q.numel() and problem.v.numel()
    own = op._estimate(problem, target) if is_known and has_work else None
    if own is None or problem.score_mod is None:
        return own
    return own.then(function_estimate(problem, op._DIRECTION, Card.of(target)))


def _pairing_reasons(forward: _Op, backward: _Op, question: Question) -> list[str]:
    reasons = backward._lse_reasons(question, forward.VARLEN_LSE_PACKED)
    if question.problem.p and forward._dropout_generator() != backward._dropout_generator():
        reasons.append(f"cannot repeat the dropout of {forward.NAME}")
    return reasons


def _question_for(question: Question, wide: Question, names: tuple[str, ...], op: _Op) -> Question:
    """The call as `op` would get it. In `wide`, the inputs of these `names` are widened."""
    if wide is question or op.SUPPORTS_FLOAT8_QUERY or op._DIRECTION == "backward":
        return question
    if op._style.has_own_reasons:
        return wide._replace(inputs=question.inputs._widened(names, True))
    return wide


class Selection:
    """One run of the dispatcher. With `exhaustive` it asks every op, not only until one accepts."""

    def __init__(self, question: Question, request: Request, exhaustive: bool = False) -> None:
        self.question, self._request = question, request
        forward, backward = request.forward, request.backward
        self._exhaustive = exhaustive
        self._rules = _overrides.parse(request.overrides)
        # An op that the call itself names is never replaced.
        self._forced: dict[str, Any] = {
            "forward": forward or self._rules.forward,
            "backward": backward or self._rules.backward,
        }
        self.forced_by = _overrides.OP_ARGUMENT if forward or backward else None
        if self.forced_by is None and any(self._forced.values()):
            self.forced_by = self._rules.forced_by
        forced = self._forced["forward"]
        reads_codes = forced is None or (forced.SUPPORTS_FLOAT8_KV and not forced._style.has_apply)
        self._widened = widening.widened_names(question.problem, reads_codes)
        self._wide = _float8.widened_question(question, self._widened)
        # Not a method: the caches would then keep the call's tensors until a garbage collection.
        self.question_for = asked = functools.partial(
            _question_for, question, self._wide, self._widened
        )
        self._own_reasons = functools.cache(lambda op: reasons_against(op, asked(op)))
        self.estimate = functools.cache(lambda op: _estimate(op, asked(op)))
        self.candidates: list[Candidate] = []

    def is_forced(self, direction: str) -> bool:
        return self._forced[direction] is not None

    def decide(self) -> Decision:
        """An op that could not be found is None in the result."""
        question, trains = self.question, self._request.needs_gradient
        forward = backward = None
        if self._request.is_backward:
            forward, backward = self._after_the_forward()
        elif question.problem.directions:
            forward = self._with_tangents()
        elif (forward := self.choose("forward", self._unpaired)) and trains:
            backward = self.choose("backward", lambda op: _pairing_reasons(forward, op, question))
        summary, (_, problem, target, *_) = CallSummary.of(question), question
        native: list[Any] = [op for op in (forward, backward) if hasattr(op, "_units_for")]
        has_work = problem.q.numel() and problem.v.numel()
        given = [(op, self.question_for(op).problem) for op in native if has_work]
        units = tuple(x.name for op, own in given for x in op._units_for(own, target))
        decision = Decision(
            summary, target, forward, backward, self.candidates, self.forced_by, units
        )
        if forward and not forward.SUPPORTS_FLOAT8_QUERY and _float8.asks_for_float8(problem):
            decision._widened = self._widened
            decision.without_fp8 = _float8.note(problem, self._widened, self._why_wide(forward))
        return decision

    def _why_wide(self, chosen: _Op) -> str:
        if self.is_forced("forward"):
            return f"{chosen.NAME} is forced"
        refusals = []
        for op in (op for op in _registry.ALL_FW_OPS if op.SUPPORTS_FLOAT8_QUERY):
            if not (reasons := hardware_reasons(op, self.question.target) or self._reasons(op)):
                is_faster = is_decoding(self.question.problem)
                return (
                    f"{chosen.NAME} {'decodes faster than' if is_faster else 'precedes'} {op.NAME}"
                )
            refusals.append(f"{op.NAME} does not take the call ({'; '.join(reasons)})")
        return " and ".join(refusals)

    def insist(self) -> Decision:
        """`decide`, but raises unless the call can run."""
        if self._request.needs_gradient and self.question.problem.q_scale is not None:
            float8.refuse_gradient(self.question.problem.q.dtype)
        decision, request = self.decide(), self._request
        if decision.forward is None and not request.is_backward:
            raise self.refusal("forward")
        if request.needs_gradient and decision.backward is None:
            forward = None if request.is_backward else decision.forward
            pins_its_own = forward and request.p and forward._dropout_generator() is None
            if self.is_forced("backward") or not pins_its_own:
                raise self.refusal("backward")
        return decision

    def _with_tangents(self) -> FwOpType | None:
        """The backward, and the same call without tangents, must drop the same weights."""
        problem, usual = self.question.problem, None
        if problem.p:
            usual = self.choose("forward", self._unpaired)
            self.candidates.clear()

        def more_reasons(op: Any) -> list[str]:
            reasons = op._tangent_reasons(problem)
            if usual and usual._dropout_generator() != op._dropout_generator():
                reasons.append(f"cannot repeat the dropout of {usual.NAME}")
            return reasons

        return self.choose("forward", more_reasons)

    def differentiable_backward(self) -> BwOpType | None:
        """For second derivatives. It need not be the op that ran the backward."""
        return self._after_the_forward(is_differentiated=True)[1]

    def _after_the_forward(
        self, is_differentiated: bool = False
    ) -> tuple[FwOpType | None, BwOpType | None]:
        request, question = self._request, self.question
        forward, earlier = request.chosen
        if request.p and forward is None and earlier is None:
            forward = self.choose("forward", self._unpaired)  # A compiled graph does not say.

        def more_reasons(op: Any) -> list[str]:
            if is_differentiated and (op._style.has_apply or not op._DIFFERENTIABLE):
                return ["has no second derivatives"]
            reasons = [] if op is earlier else op._lse_reasons(question, request.has_packed_lse)
            if request.p and (drew := earlier or forward) and op is not drew:
                generator = drew._dropout_generator()
                if generator is None or generator != op._dropout_generator():
                    reasons.append(f"cannot repeat the dropout of {drew.NAME}")
            return reasons

        return forward, self.choose("backward", more_reasons)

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
        inputs, name = self.question.inputs, f"memory_efficient_attention_{direction}"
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
        asks_for_float8 = direction == "forward" and _float8.asks_for_float8(self.question.problem)
        if (forced := self._forced[direction]) is not None:
            twin = forced._FLOAT8_TWIN if asks_for_float8 else None
            return [(op, True) for op in (twin, forced) if op]
        _, problem, target, *_ = self._wide
        if asks_for_float8:  # The others are ordered as for the call that they would get.
            problem = problem._replace(precision="fp8")
        tried, others = _registry.ordered(target, problem, direction, self.estimate)
        pairs = [(getattr(backend, direction), backend in tried) for backend in tried + others]
        earlier = self._request.chosen[1] if direction == "backward" else None
        first = [] if earlier is None else [(earlier, True)]
        return first + [pair for pair in pairs if pair[0] not in (None, earlier)]

    def _reasons(self, op: _Op) -> list[str]:
        if self.is_forced(op._DIRECTION):
            return self._own_reasons(op)
        if op is self._request.chosen[1] and not op._style.has_run:
            return _failures.reasons_against(op, self.question)  # Its forward may have pinned it.
        if op in self._rules.disabled:
            return [f"disabled by {self._rules.disabled[op]}"]
        return (
            self._own_reasons(op)
            or _failures.reasons_against(op, self.question)
            or self._stand_in_reasons(op)
        )

    def _stand_in_reasons(self, op: _Op) -> list[str]:
        """A forward that fails has drawn its seed, and checkpointing will draw only that again."""
        if not self.question.problem.p or op._DIRECTION != "forward":
            return []
        if op._dropout_generator() == AttentionOpBase.DROPOUT_GENERATOR:
            return []
        return [
            f"its dropout cannot stand in for that of {other.NAME}"
            for other, _ in self.candidates
            if _failures.reasons_against(other, self.question)
        ][:1]

    def _unpaired(self, forward: _Op) -> list[str]:
        """Passes over a forward op that none of the capable backward ops can follow."""
        if self.is_forced("forward") or not self._request.needs_gradient:
            return []
        if self.question.problem.p and forward._dropout_generator() is None:
            return []
        blocked = []
        for op, is_automatic in self._ops("backward"):
            if is_automatic and not self._reasons(op):
                if not (reasons := _pairing_reasons(forward, op, self.question)):
                    return []
                blocked.append(f"{op.NAME}: {reasons[0]}")
        return [f"no backward op can follow it ({blocked[0]})"] if blocked else []
