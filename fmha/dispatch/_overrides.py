"""`force` and `disable`, their environment variables, and the settings of a single call."""

import contextlib
import os
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from fmha._ops.base import AttentionOpBase, BwOpType, FwOpType
from fmha.dispatch import _blocks, _registry


class Settings(NamedTuple):
    """Given in place of a call's ``op``. It travels among the rules, so graphs hold it too."""

    deterministic: bool = False  # Even if torch does not ask for that.
    spare_multiprocessors: int = 0  # Persistent kernels leave these to other streams.
    has_compacted_keys: bool = False  # See `Problem`.


class Overrides(NamedTuple):
    """What the rules in effect come to. Each op maps to the source of its rule."""

    forward: FwOpType | None
    backward: BwOpType | None
    forced_by: str | None
    disabled: dict[type[AttentionOpBase], str]
    settings: Settings


_SETTINGS = "settings"
OP_ARGUMENT = "the op argument"
_DISABLING = ("FMHA_DISABLE", "fmha.disable")


def _environment_rules() -> Iterator[str]:
    for source in ("FMHA_OP", "FMHA_DISABLE"):
        if names := os.environ.get(source, "").replace(",", " ").replace(";", " ").split():
            yield ",".join((source, *names))


# A rule is what set it, as messages name that, and then the names of its ops, joined by commas.
_FROM_ENVIRONMENT = ";".join(_environment_rules())
_rules_by_block: dict[int, str] = {}  # Of all threads. An inner block has a higher number.


class _State(types.ModuleType):
    """A module, because Dynamo guards on the value of a module's property and does not trace it."""

    @property
    def text(self) -> str:
        """The caller's rules, in a form that can key a cache and be a constant of a graph."""
        if not _rules_by_block:
            return _FROM_ENVIRONMENT
        own = map(_rules_by_block.get, sorted(_blocks.entered()))
        return ";".join(filter(None, (_FROM_ENVIRONMENT, *own)))


state = _State(f"{__name__}.state")


def with_rule(text: str, rule: str | Settings) -> str:
    """`text` and a call's own ``op="name"``, which Dynamo could not resolve while it traces."""
    if isinstance(rule, Settings):
        return f"{text};{_SETTINGS}," + ",".join([str(int(x)) for x in rule])
    if not rule or "," in rule or ";" in rule:
        raise ValueError(f"op is {rule!r}; it must be the name of one backend or op.")
    return f"{text};{OP_ARGUMENT},{rule}"


def parse(text: str) -> Overrides:
    """Resolves `_State.text`. Names wait until now, so that a bad one cannot break the import."""
    forward = backward = forced_by = None
    disabled: dict[type[AttentionOpBase], str] = {}
    settings = Settings()
    for source, *names in (rule.split(",") for rule in text.split(";") if rule):
        if source == _SETTINGS:
            settings = Settings(names[0] == "1", int(names[1]), names[2:] == ["1"])
            continue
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
    return Overrides(forward, backward, forced_by, disabled, settings)


def without_float8_forward(text: str) -> str:
    """`text`, but a forward op that it forces is let go if that has FP8 products."""
    forward, backward, forced_by, *_ = parse(text)
    if forward is None or not forward.SUPPORTS_FLOAT8_QUERY:
        return text
    return f"{text};{forced_by}" + ("" if backward is None else f",{backward._key}")


def _keys(op: Any) -> list[str]:
    return [half._key for half in _registry.requested_ops(op) if half is not None]


@contextlib.contextmanager
def _in_effect(source: str, keys: list[str]) -> Iterator[None]:
    with _blocks.block() as number:
        _rules_by_block[number] = ",".join((source, *keys))
        try:
            yield
        finally:
            del _rules_by_block[number]


def force(op: Any) -> contextlib._GeneratorContextManager[None]:
    """Inside this block, calls that name no op run `op`, or raise `ValueError` with its reasons.

    `op` is a backend or its name, an op class, or a ``(forward, backward)`` pair. A half that it
    leaves out is chosen as usual. ``force(None)`` undoes an outer `force` or ``FMHA_OP``.
    It acts on this thread, and on the backward passes that this thread starts.
    """
    return _in_effect("fmha.force", _keys(op))


def disable(*ops: Any) -> contextlib._GeneratorContextManager[None]:
    """Inside this block, the dispatcher passes over `ops`, each given as for `force`."""
    return _in_effect("fmha.disable", [key for op in ops for key in _keys(op)])
