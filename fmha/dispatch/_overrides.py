"""`force` and `disable`, and their environment variables.

They act on the whole process, as torch's own backend switches do: a checkpointed forward is run
again on one of autograd's threads, and must get the same op there.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from fmha._core.ops import AttentionOpBase, BwOpType, FwOpType
from fmha.dispatch import _registry


class Rule(NamedTuple):
    source: str  # What set it: a variable or a function, as messages name it.
    names: tuple[str, ...]


class Overrides(NamedTuple):
    """What the rules in effect come to. Each op maps to the source of its rule."""

    forward: FwOpType | None
    backward: BwOpType | None
    forced_by: str | None
    disabled: dict[type[AttentionOpBase], str]


OP_ARGUMENT = "the op argument"
_DISABLING = ("FMHA_DISABLE", "fmha.disable")


class _State:
    """The rules in effect, outermost first.

    They are also held as `text`, which can key a cache and be a constant of a compiled graph.
    """

    def __init__(self) -> None:
        self.text = ""
        self._rules: list[Rule] = []
        self._lock = threading.Lock()
        for source in ("FMHA_OP", "FMHA_DISABLE"):
            if names := os.environ.get(source, "").replace(",", " ").replace(";", " ").split():
                self.add(Rule(source, tuple(names)))

    def add(self, rule: Rule) -> None:
        with self._lock:
            self._set([*self._rules, rule])

    def remove(self, rule: Rule) -> None:
        with self._lock:
            self._set([other for other in self._rules if other is not rule])

    def _set(self, rules: list[Rule]) -> None:
        self._rules = rules
        self.text = ";".join(",".join((rule.source, *rule.names)) for rule in rules)


state = _State()


def with_named_op(text: str, name: str) -> str:
    """`text` and a call's own ``op="name"``, which Dynamo could not resolve while it traces."""
    if not name or "," in name or ";" in name:
        raise ValueError(f"op is {name!r}; it must be the name of one backend or op.")
    return f"{text};{OP_ARGUMENT},{name}"


def parse(text: str) -> Overrides:
    """Resolves `_State.text`. Names wait until now, so that a bad one cannot break the import."""
    forward = backward = forced_by = None
    disabled: dict[type[AttentionOpBase], str] = {}
    for source, *names in (rule.split(",") for rule in text.split(";") if rule):
        try:
            pairs = [_registry.resolve(name) for name in names]
        except ValueError as error:
            raise ValueError(f"{error} (Named by {source}.)") from None
        if source not in _DISABLING:
            forward = next((pair[0] for pair in pairs if pair[0]), None)
            backward = next((pair[1] for pair in reversed(pairs) if pair[1]), None)
            forced_by = source
        else:
            disabled |= {op: source for pair in pairs for op in pair if op}
    return Overrides(forward, backward, forced_by, disabled)


def _keys(op: Any) -> list[str]:
    return [half._key for half in _registry.requested_ops(op) if half is not None]


@contextlib.contextmanager
def _in_effect(source: str, keys: list[str]) -> Iterator[None]:
    rule = Rule(source, tuple(keys))
    state.add(rule)
    try:
        yield
    finally:
        state.remove(rule)


def force(op: Any) -> contextlib._GeneratorContextManager[None]:
    """Inside this block, calls that name no op run `op`, or raise `ValueError` with its reasons.

    `op` is a backend or its name, an op class, or a ``(forward, backward)`` pair. A half that it
    leaves out is chosen as usual. ``force(None)`` undoes an outer `force` or ``FMHA_OP``.
    """
    return _in_effect("fmha.force", _keys(op))


def disable(*ops: Any) -> contextlib._GeneratorContextManager[None]:
    """Inside this block, the dispatcher passes over `ops`, each given as for `force`."""
    return _in_effect("fmha.disable", [key for op in ops for key in _keys(op)])
