"""The outcome of dispatch, as data and as text."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fmha._ops.base import AttentionOpBase, BwOpType, FwOpType
from fmha._spec.cost import Estimate
from fmha._spec.target import Target
from fmha.dispatch._summary import CallSummary
from fmha.dispatch._text import byte_size, table


class Candidate(NamedTuple):
    """An op that was considered. With no reasons it can run the call."""

    op: type[AttentionOpBase]
    reasons: list[str]


@dataclass(repr=False)
class Decision:
    """Which ops run a call, and why the others do not. Print it."""

    call: CallSummary
    target: Target
    forward: FwOpType | None  # None if no op can run.
    backward: BwOpType | None  # None too if no gradient is wanted.
    candidates: list[Candidate]  # In the order tried: forward ops, then backward ops.
    forced_by: str | None = None
    _kernels: tuple[str, ...] = ()  # The names of the native libraries that the two ops load.
    # For a call that asks for FP8 products and gets none: what happens in their place, and why.
    without_fp8: str | None = None
    _widened: tuple[str, ...] = ()  # The float8 inputs that the forward op gets in a wider dtype.
    copies: list[str] = field(default_factory=list)
    workspace_bytes: int = 0
    estimates: dict[type[AttentionOpBase], Estimate] = field(default_factory=dict)  # Of able ops.
    _unavailable: dict[type[AttentionOpBase], list[str]] = field(default_factory=dict, init=False)

    @property
    def passed_over(self) -> list[Candidate]:
        """The candidates that stand ahead of the chosen ops in the order."""
        ahead, decided = [], set()
        for candidate in self.candidates:
            if candidate.op in (self.forward, self.backward):
                decided.add(candidate.op._DIRECTION)
            elif candidate.op._DIRECTION not in decided:
                ahead.append(candidate)
        return ahead

    @functools.cached_property
    def _group(self) -> tuple[object, ...]:
        """Equal for the decisions that a record counts together."""
        return self.forward, self.backward, self.target.arch, self.forced_by, self.call.line()

    def to_dict(self) -> dict[str, Any]:
        """The same facts in plain types, ready for `json.dumps`."""
        return {
            "call": self.call._asdict(),
            "target": self.target.arch,
            "forward": self.forward and self.forward.NAME,
            "backward": self.backward and self.backward.NAME,
            "forced_by": self.forced_by,
            "without_fp8": self.without_fp8,
            "candidates": [
                {"op": op.NAME, "direction": op._DIRECTION, "reasons": list(reasons)}
                for op, reasons in self.candidates
            ],
            "estimates": {op.NAME: estimate._asdict() for op, estimate in self.estimates.items()},
            "copies": list(self.copies),
            "workspace_bytes": self.workspace_bytes,
        }

    def __repr__(self) -> str:
        where = f"{self.target}" + (" (assumed)" if self.target.hypothetical else "")
        lines = [self._headline(where)]
        if note := self.without_fp8:
            lines.append(f"{note[0].upper()}{note[1:]}.")
        lines += ["", *table(self.call.rows())]
        for direction in ("forward", "backward"):
            rows = [
                self._row(candidate)
                for candidate in self.candidates
                if direction == candidate.op._DIRECTION
            ]
            if rows:
                lines += ["", direction.capitalize(), *table(rows)]
        if self.forward is not None:
            size = self.workspace_bytes
            costs = [
                ("copies", "\n".join(self.copies) or "none"),
                ("workspace", f"up to {byte_size(size)}" if size else "none"),
            ]
            lines += ["", "Extra memory", *table(costs)]
        return "\n".join(lines)

    def _headline(self, where: str) -> str:
        forced = f", forced by {self.forced_by}" if self.forced_by else ""
        if self.forward is None:
            return f"Nothing can run this on {where}{forced}."
        if self.backward is not None:
            return f"On {where} this runs {self.forward.NAME}, then {self.backward.NAME}{forced}."
        lacks = any(op._DIRECTION == "backward" for op, _ in self.candidates)
        tail = ", but nothing can run its backward" if lacks else ""
        return f"On {where} this runs {self.forward.NAME}{forced}{tail}."

    def _row(self, candidate: Candidate) -> tuple[str, ...]:
        op, reasons = candidate
        time = str(self.estimates.get(op, ""))
        if op in (self.forward, self.backward):
            return (f"> {op.NAME}", "chosen", time)
        # For an op that can run nothing on this target, what else it lacks is beside the point.
        fatal = self._unavailable.get(op, ())
        reasons = [reason for reason in reasons if reason in fatal] or reasons
        return (f"  {op.NAME}", "no" if reasons else "able", "\n".join(reasons) or time)
