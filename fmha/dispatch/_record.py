"""`record` and ``FMHA_LOG``: the decisions that real calls made."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fmha._spec.target import Target, parse_target
from fmha.dispatch import _blocks
from fmha.dispatch._decision import Decision
from fmha.dispatch._text import plural, table

Elsewhere = Callable[[Target], Decision]  # What another target would have decided for a call.
# In place of a decision it may get the reason why a call was left to PyTorch.
Observer = Callable[[Decision | str, Elsewhere | None], None]
observers: list[Observer] = []  # Each hears of every call.
_MOST_ROWS = 20
_MOST_LOGGED = 2048  # Decisions that FMHA_LOG remembers having printed.


@dataclass
class RecordEntry:
    decision: Decision  # The first of those that share its ops, shapes, mask and options.
    count: int


class Record:
    """Decisions grouped by ops and shape, in order of first appearance. Print it."""

    def __init__(self, target: Target | None = None) -> None:
        self._target = target
        self._entries: dict[tuple[object, ...], RecordEntry] = {}
        self._lock = threading.Lock()
        # Under `fmha.integrations.sdpa.install`, how many calls PyTorch kept for each reason.
        self.left_to_torch: dict[str, int] = {}
        self._kernels: dict[str, set[str]] = {}  # By target. Calls of one entry may differ in them.

    @property
    def entries(self) -> list[RecordEntry]:
        return list(self._entries.values())

    @property
    def calls(self) -> int:
        return sum(entry.count for entry in self.entries)

    def __iter__(self) -> Iterator[RecordEntry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self._entries)

    def to_dict(self) -> dict[str, Any]:
        entries = [{"count": entry.count, **entry.decision.to_dict()} for entry in self]
        kernels = {target: sorted(names) for target, names in self._kernels.items() if names}
        rest = {"left_to_torch": dict(self.left_to_torch), "kernels": kernels}
        return {"calls": self.calls, "entries": entries, **rest}

    def __repr__(self) -> str:
        groups: dict[str, list[RecordEntry]] = {}
        for entry in self:
            groups.setdefault(_heading(entry.decision), []).append(entry)
        verb = "ran" if self._target is None else "would run"
        lines = [f"fmha {verb} {plural(self.calls, 'attention call')}."]
        for heading, entries in groups.items():
            entries.sort(key=lambda entry: -entry.count)
            rows = [(f"{entry.count:,} x", entry.decision.call.line()) for entry in entries]
            if rest := entries[_MOST_ROWS:]:
                count = sum(entry.count for entry in rest)
                rows[_MOST_ROWS:] = [(f"{count:,} x", plural(len(rest), "other shape"))]
            notes = dict.fromkeys(note for entry in entries for note in _notes(entry.decision))
            rows += [("", note) for note in notes]
            lines += ["", heading, *table(rows, right={0})]
        if self.left_to_torch:
            rows = [(f"{count:,} x", reason) for reason, count in self.left_to_torch.items()]
            lines += ["", "Left to torch", *table(rows, right={0})]
        return "\n".join(lines)

    def _observe(self, decision: Decision | str, elsewhere: Elsewhere | None) -> None:
        if elsewhere is not None and self._target is not None:
            decision = elsewhere(self._target)
        with self._lock:
            if isinstance(decision, str):
                self.left_to_torch[decision] = self.left_to_torch.get(decision, 0) + 1
                return
            entry = self._entries.setdefault(decision._group, RecordEntry(decision, 0))
            entry.count += 1
            self._kernels.setdefault(decision.target.arch, set()).update(decision._kernels)


def _heading(decision: Decision) -> str:
    names = " + ".join(op.NAME for op in (decision.forward, decision.backward) if op) or "nothing"
    forced = f", forced by {decision.forced_by}" if decision.forced_by else ""
    return f"{names} on {decision.target}{forced}"


def _notes(decision: Decision) -> list[str]:
    """Why each earlier op was passed over; a backend's two ops often share their reasons."""
    names: dict[str, list[str]] = {}
    for op, reasons in decision.passed_over:
        names.setdefault("; ".join(reasons), []).append(op.NAME)
    notes = [f"not {' or '.join(ops)}: {why}" for why, ops in names.items()]
    return [decision.without_fp8, *notes] if decision.without_fp8 else notes


@contextlib.contextmanager
def record(target: str | Target | None = None) -> Iterator[Record]:
    """Collects the decision of every call that this thread, or its backward, makes in the block.

    With a `target`, named as for `explain`, the calls still run here, but the record holds what
    that machine would have chosen.
    """
    report = Record(None if target is None else parse_target(target))
    with _blocks.block() as number:

        def observe(decision: Decision | str, elsewhere: Elsewhere | None) -> None:
            if number in _blocks.entered():
                report._observe(decision, elsewhere)

        observers.append(observe)
        try:
            yield report
        finally:
            observers.remove(observe)


def notify(decision: Decision | str, elsewhere: Elsewhere | None = None) -> None:
    # Over a copy: another thread that leaves its block would make this one skip an observer.
    for observe in observers.copy():
        observe(decision, elsewhere)


def _log_to_stderr() -> Observer:
    seen: set[object] = set()

    def observe(decision: Decision | str, elsewhere: Elsewhere | None) -> None:
        if (group := decision if isinstance(decision, str) else decision._group) in seen:
            return
        if len(seen) >= _MOST_LOGGED:
            seen.clear()
        seen.add(group)
        if isinstance(decision, str):
            lines = [f"left to torch: {decision}"]
        else:
            lines = [f"{_heading(decision)}: {decision.call.line()}"]
            lines += [f"  {note}" for note in _notes(decision)]
        print("\n".join(f"[fmha] {line}" for line in lines), file=sys.stderr)

    return observe


if os.environ.get("FMHA_LOG", "").lower() not in ("", "0", "false", "off", "no"):
    observers.append(_log_to_stderr())
