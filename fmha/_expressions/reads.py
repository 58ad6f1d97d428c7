"""Finds all that a function's trace can depend on, from its bytecode and without calling it.

It knows numbers, tensors, and functions that read only such things and store nothing. Anything else
might change unseen, as a list or a module can, so a function that uses one has no `Reads`.
"""

import builtins
import dis
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

Tensor = torch.Tensor
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_CONSTANTS = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))
_PURE_BUILTINS = "abs bool divmod enumerate float int len max min pow range round sum tuple zip"
_PURE_OPERATORS = "add and_ mul or_ sub xor"
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_OWN_STORES = ("STORE_FAST", "STORE_DEREF")
_UNSEEN = ("STORE_", "DELETE_", "IMPORT_", "LOAD_NAME", "LOAD_SUPER", "LOAD_FROM", "LOAD_BUILD")
_MOST_VALUES = 256  # With more, or with functions that refer to each other, tracing is quicker.


class Reads(NamedTuple):
    form: tuple[Hashable, ...]  # All but the values in the tensors. It keeps none of those alive.
    tensors: list[Tensor]


def reads_of(function: Any, device: torch.device) -> Reads | None:
    search = _Search(device)
    try:
        search.add(function)
    except Exception:  # Such as a variable that has no value yet. Tracing will say if that matters.
        return None
    # Nothing would notice a new value in an attribute that the user has set on a tensor.
    if any(name in search.names for x in search.tensors for name in vars(x)):
        return None
    return Reads(tuple(search.form), search.tensors)


class _UnknownError(Exception):
    pass


class _Path(NamedTuple):
    """A variable from outside a function, and the attributes that it then takes."""

    name: str
    is_global: bool
    attributes: tuple[str, ...]


class _Search:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.form: list[Any] = []
        self.tensors: list[Tensor] = []
        self.names: set[str] = set()

    def add(self, x: Any) -> None:
        kind = type(x)
        if len(self.form) > _MOST_VALUES:
            raise _UnknownError
        if kind in _CONSTANTS:
            self.form.append((kind, x))
        elif kind in _TENSORS:
            self._add_tensor(x)
        elif kind is tuple:
            self.form.append((kind, len(x)))
            for item in x:
                self.add(item)
        elif kind is FunctionType and x.__module__ != "torch.nn.functional":
            self._add_function(x)
        elif kind is MethodType and type(x.__func__) is FunctionType:
            self._add_function(x.__func__, x.__self__)
        elif kind is functools.partial:
            self.form.append(kind)
            self.add((x.func, x.args, *x.keywords.items()))
        elif id(x) in _pure_functions():
            self.form.append(x)
        else:
            raise _UnknownError

    def _add_tensor(self, x: Tensor) -> None:
        # Tracing would read the value of one on the host, or copy it.
        if x.device != self._device or x.layout != torch.strided:
            raise _UnknownError
        number = next((i for i, y in enumerate(self.tensors) if y is x), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(x)
        self.form.append((number, x.dtype, x.shape, x.requires_grad))

    def _add_function(self, function: FunctionType, *owner: Any) -> None:
        code = function.__code__
        scanned = _scanned(code, bool(owner))
        if scanned is None or vars(function):
            raise _UnknownError
        paths, names = scanned
        self.names |= names
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()
        self.form.append((code, bool(owner), len(defaults)))
        for default in defaults:
            self.add(default)
        for name, is_global, attributes in paths:
            if is_global:
                scope = function.__globals__
                x = scope[name] if name in scope else getattr(builtins, name)
            elif name in code.co_freevars:
                x = (function.__closure__ or ())[code.co_freevars.index(name)].cell_contents
            else:
                (x,) = owner
            self.add(_followed(x, attributes))


def _followed(x: Any, attributes: tuple[str, ...]) -> Any:
    """It stops at a tensor or a constant, whose attributes follow from its form or are watched."""
    for name in attributes:
        if type(x) in _TENSORS or type(x) in _CONSTANTS:
            break
        if isinstance(getattr(type(x), name, None), property):
            raise _UnknownError
        x = getattr(x, name)
    return x


@functools.lru_cache(1024)
def _scanned(code: CodeType, is_method: bool) -> tuple[tuple[_Path, ...], frozenset[str]] | None:
    """Its paths, and every attribute that it names. None if it has effects, or other sources."""
    if is_method and not code.co_argcount:
        return None
    outer = {*code.co_freevars, *code.co_varnames[:is_method]}
    paths: dict[_Path, None] = {}  # In their order.
    names: set[str] = set()
    for own in _with_inner(code):
        names.update(own.co_names)
        steps = [x for x in dis.get_instructions(own) if x.opname != "EXTENDED_ARG"]
        for i, step in enumerate(steps):
            # Newer Pythons load or store two variables in one step.
            named = step.argval if type(step.argval) is tuple else (step.argval,)
            if step.opname.startswith(_UNSEEN) and not (
                step.opname.startswith(_OWN_STORES) and outer.isdisjoint(named)
            ):
                return None
            is_global = step.opname == "LOAD_GLOBAL"
            if is_global or step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
                loads = itertools.takewhile(lambda x: x.opname in _ATTRIBUTE_LOADS, steps[i + 1 :])
                attributes = [()] * (len(named) - 1) + [tuple(x.argval for x in loads)]
                for name, taken in zip(named, attributes, strict=True):
                    if is_global or name in outer:
                        paths[_Path(name, is_global, taken)] = None
    return tuple(paths), frozenset(names)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


@functools.cache
def _pure_functions() -> dict[int, Any]:
    """Those of torch count, since the tracer sees whatever they are given."""
    functions = [
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *(getattr(operator, name) for name in _PURE_OPERATORS.split()),
        *filter(callable, vars(math).values()),
        *itertools.chain(*torch.overrides.get_overridable_functions().values()),
    ]
    return {id(x): x for x in functions}
