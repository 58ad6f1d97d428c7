"""The backends that the dispatcher knows: ours, and those that others register."""

import difflib
import importlib
import importlib.metadata
import re
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from fmha._ops import base
from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, AttentionOpBase, BwOpType, FwOpType
from fmha._spec.cost import Estimate
from fmha._spec.problem import Problem
from fmha._spec.target import Target
from fmha.dispatch._order import BUILT_IN, FALLBACK, built_in_order

ENTRY_POINT_GROUP = "fmha.backends"
_T = TypeVar("_T")


class Backend(NamedTuple):
    name: str
    forward: FwOpType | None
    backward: BwOpType | None
    # Where a third party's goes in every target's order.
    before: str | None = None
    after: str | None = None
    automatic: bool = True

    @property
    def ops(self) -> tuple[type[AttentionOpBase], ...]:
        return tuple(op for op in (self.forward, self.backward) if op is not None)


ALL_FW_OPS: list[FwOpType] = []
ALL_BW_OPS: list[BwOpType] = []
plugin_errors: dict[str, str] = {}

_backends: dict[str, Backend] = {}
_lock = threading.RLock()
_plugins_loaded = False


def split_ops(op: Any) -> tuple[FwOpType | None, BwOpType | None]:
    """The two halves of an op class, a pair of them, or a backend's module."""
    if type(op) is tuple and len(op) == 2 and _is_pair(*op):  # The usual form, on every call.
        return op
    halves = op
    if isinstance(op, type):
        halves = (None, op) if issubclass(op, AttentionBwOpBase) else (op, None)
    elif not isinstance(op, (tuple, list)) and hasattr(op, "FwOp"):
        halves = (op.FwOp, getattr(op, "BwOp", None))
    if isinstance(halves, (tuple, list)) and len(halves) == 2:
        forward, backward = halves
        if _is_pair(forward, backward):
            return forward, backward
    raise TypeError(
        f"op is {op!r:.200}; it must be an op class, a (forward, backward) pair of them, or a "
        "backend, such as (fmha.triton.FwOp, fmha.triton.BwOp) or fmha.triton."
    )


def requested_ops(op: Any) -> tuple[FwOpType | None, BwOpType | None]:
    """The halves of a user's ``op`` argument, which may also be None or a name."""
    if op is None:
        return None, None
    return resolve(op) if isinstance(op, str) else split_ops(op)


def _is_pair(forward: object, backward: object) -> bool:
    return (
        forward is None or (isinstance(forward, type) and issubclass(forward, AttentionFwOpBase))
    ) and (
        backward is None or (isinstance(backward, type) and issubclass(backward, AttentionBwOpBase))
    )


def register(
    op: _T,
    *,
    name: str | None = None,
    before: Any = None,
    after: Any = None,
    automatic: bool = True,
) -> _T:
    """Adds a backend to the dispatcher, and returns `op`, so that it can decorate a class.

    Args:
        op: An op class, a ``(forward, backward)`` pair, or a module with `FwOp` and `BwOp`.
        name: What `force`, `disable` and the environment call it. By default, the op's ``NAME``.
        before, after: The backend (a name or one of its ops) next to which it is tried. By default
            it is tried first. Where that backend is not in the order, it precedes ``portable``.
        automatic: With False it runs only when forced.
    """
    backend = Backend("", *split_ops(op), automatic=automatic)
    if not backend.ops:
        raise ValueError("op is (None, None); give at least one op.")
    name = backend.ops[0].NAME if name is None else name
    if not re.fullmatch(r"[^\s,;]+", name):
        raise ValueError(f"name is {name!r}; it must have no spaces, commas or semicolons.")
    if before is not None and after is not None:
        raise ValueError("Give before= or after=, not both.")
    with _lock:
        for other in _backends.values():
            if other.name == name or set(other.ops) & set(backend.ops):
                raise ValueError(
                    f"{name} is already registered, as {other.name!r}. Call fmha.unregister first, "
                    "or give a different op and name."
                )
        before, after = (None if x is None else _registered(x).name for x in (before, after))
        _backends[name] = backend._replace(name=name, before=before, after=after)
        _publish()
    return op


def unregister(op: Any) -> None:
    """Removes a backend that `register` added, given its name or one of its ops."""
    with _lock:
        name = _registered(op).name
        if name in BUILT_IN:
            raise ValueError(f"{name} is built in; use fmha.disable({name!r}).")
        del _backends[name]
        _publish()


def backends() -> list[Backend]:
    _load_plugins()
    return list(_backends.values())


def ordered(
    target: Target,
    problem: Problem | None = None,
    direction: str = "forward",
    estimate: Callable[[type[AttentionOpBase]], Estimate | None] = lambda op: None,
) -> tuple[list[Backend], list[Backend]]:
    """The backends that `target` tries, in order, and those that run there only when forced."""
    known = backends()

    def estimate_backend(name: str) -> Estimate | None:
        op = getattr(_backends[name], direction)
        return op and estimate(op)

    names = list(built_in_order(target, problem, direction, estimate_backend))
    for backend in known:
        if backend.name in BUILT_IN or not backend.automatic:
            continue
        anchor = backend.before or backend.after
        if anchor in names:
            place = names.index(anchor) + (backend.after is not None)
        else:
            place = 0 if anchor is None else names.index(FALLBACK)
        names.insert(place, backend.name)
    by_name = {backend.name: backend for backend in known}
    tried = [by_name.pop(name) for name in names if name in by_name]
    return tried, list(by_name.values())


def any_reads_inputs(*others: Any) -> bool:
    """Whether a registered op, or one of `others`, looks at `Inputs` and not only a `Problem`."""
    _load_plugins()
    return any(op and op._style.reads_inputs for op in (*ALL_FW_OPS, *ALL_BW_OPS, *others))


def backend_name(op: type[AttentionOpBase]) -> str:
    return next((backend.name for backend in _backends.values() if op in backend.ops), op.NAME)


def resolve(name: str) -> tuple[FwOpType | None, BwOpType | None]:
    """The ops that a backend's name, an op's ``NAME`` or an op's key stands for."""
    if name in base.OPS_BY_KEY:
        return split_ops(base.OPS_BY_KEY[name])
    known = backends()
    for backend in known:
        if name == backend.name:
            return backend.forward, backend.backward
    for op in (op for backend in known for op in backend.ops):
        if name == op.NAME:
            return split_ops(op)
    if name in ("flash3", "cutlass_blackwell"):  # xFormers' names, which no target tries.
        return split_ops(importlib.import_module(f"fmha.{name}"))
    raise ValueError(_unknown(name, _backends))


def _unknown(name: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(names), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"No backend is called {name!r}. There are: {', '.join(names)}.{hint}"


def _registered(op: Any) -> Backend:
    wanted = {half for half in requested_ops(op) if half}
    for backend in _backends.values():
        if wanted & set(backend.ops):
            return backend
    raise ValueError(f"{op!r} is not registered. There are: {', '.join(_backends)}.")


def _publish() -> None:
    ALL_FW_OPS[:] = [backend.forward for backend in _backends.values() if backend.forward]
    ALL_BW_OPS[:] = [backend.backward for backend in _backends.values() if backend.backward]
    for listener in base.change_listeners:
        listener()


def _load_plugins() -> None:
    """Left until the first dispatch: plugins import fmha, and finding them takes a while."""
    global _plugins_loaded
    with _lock:
        if _plugins_loaded:
            return
        _plugins_loaded = True
        for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
            try:
                _load_plugin(entry)
            except Exception as error:
                plugin_errors[entry.name] = f"{type(error).__name__}: {error}"
                warnings.warn(
                    f"fmha is running without the backend {entry.name!r} ({entry.value}), which "
                    f"failed to load. {plugin_errors[entry.name]}",
                    RuntimeWarning,
                    stacklevel=2,
                )


def _load_plugin(entry: importlib.metadata.EntryPoint) -> None:
    plugin = entry.load()
    if callable(plugin) and not isinstance(plugin, type):
        plugin()
    elif not any(set(backend.ops) & set(split_ops(plugin)) for backend in _backends.values()):
        register(plugin, name=entry.name)


for _name in BUILT_IN:
    _backends[_name] = Backend(_name, *split_ops(importlib.import_module(f"fmha.backends.{_name}")))
_publish()
