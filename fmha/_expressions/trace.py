"""Turns a score or mask function into an expression, by calling it with torch.fx's proxies.

A function is traced once for all calls in which it reads the same numbers, and tensors of the same
form. Where that cannot be told, or it computes with whole tensors, it is traced in every call.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from fmha._expressions import recording
from fmha._expressions.graph import BOOL, FLOAT, INDICES, INT, Expression, Graph
from fmha._expressions.reads import reads_of
from fmha._expressions.recording import Part, Recording, Symbol, fault, node_of, wrapped
from fmha._expressions.spellings import SPELLINGS

Tensor = torch.Tensor
Traced = tuple[Expression, tuple[Tensor, ...]]  # With the tensors that its loads number.
# attention-gym's operator for the GPU's own tanh. It wraps it in a Function with tanh's derivative.
_ROUGH_TANH = "approx::tanh"
# What a function, or the tracer, may ask of a tensor: all of it follows from the form in `Reads`.
_OF_FORM = frozenset({
    *("shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device", "requires_grad"),
    *("layout", "is_nested", "is_cpu", "is_complex", "is_floating_point"),
})  # fmt: skip
BRANCHES = (
    "branches on a score or an index. Use torch.where in place of if, torch.minimum and "
    "torch.maximum in place of min and max, and & | ~ in place of and, or and not."
)


def trace_score_function(function: Callable[..., Any], device: torch.device) -> Traced:
    return _trace_once("score_mod", function, ("score", *INDICES), FLOAT, device)


def trace_mask_function(function: Callable[..., Any], device: torch.device) -> Traced:
    return _trace_once("mask_mod", function, INDICES, BOOL, device)


def _trace_once(
    name: str, function: Any, inputs: Sequence[str], kind: str, device: torch.device
) -> Traced:
    has_symbolic_sizes = torch.compiler.is_compiling() or torch._C._is_tracing()
    reads = None if has_symbolic_sizes else reads_of(function, device)
    if reads is None:
        return _trace(name, function, inputs, kind, device)
    memory = _memory_for((kind, device, _derivatives(), reads.form))
    if memory.expression is not None:
        return memory.expression, tuple([reads.tensors[i] for i in memory.places])
    if memory.was_traced:
        return _trace(name, function, inputs, kind, device)

    with _Watch() as watch:
        expression, captured = _trace(name, function, inputs, kind, device)
    places = {id(x): i for i, x in enumerate(reads.tensors)}
    if not watch.saw_values and all(id(x) in places for x in captured):
        memory.places = tuple(places[id(x)] for x in captured)
        memory.expression = expression
    memory.was_traced = True
    return expression, captured


class _Memory:
    """Of the first trace of one form."""

    was_traced = False
    expression: Expression | None = None  # If it serves all later calls.
    places: tuple[int, ...] = ()  # Of its tensors, among those that the function reads.


@functools.lru_cache(256)
def _memory_for(form: Hashable) -> _Memory:
    return _Memory()


class _Watch(TorchFunctionMode):
    """Notices what PyTorch runs during a trace, whose results may differ in the next call."""

    saw_values = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if Symbol in types:
            with self:  # A spelling may look at a tensor that stands for one of its numbers.
                return Symbol.__torch_function__(func, types, args, kwargs)
        named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
        self.saw_values |= getattr(named, "__name__", "") not in _OF_FORM
        return func(*args, **kwargs or {})


def _trace(
    name: str, function: Any, inputs: Sequence[str], kind: str, device: torch.device
) -> Traced:
    graph = Graph()
    state = Recording(name, device, _Tracer(), graph, [], [], _derivatives())
    token = recording.current.set(state)
    try:
        symbols = [wrapped(graph.add(x, FLOAT if x == "score" else INT)) for x in inputs]
        try:
            result = function(*symbols)
        except TypeError:
            check_signature(name, function, inputs)
            raise
        if result is None or isinstance(result, (tuple, list)):
            raise fault(f"returns a {type(result).__name__}; it must return one value.")
        if (recording.kind(result) == BOOL) != (kind == BOOL):
            hint = "Make a mask with TileMask.from_function." if kind == FLOAT else "Compare it."
            raise fault(f"returns {recording.kind(result)}; it must return {kind}. {hint}")
        return _with_own_tensors(graph.expression(recording.cast(result, kind).node), state)
    finally:
        recording.current.reset(token)


def check_signature(name: str, function: Any, inputs: Sequence[str]) -> None:
    try:
        inspect.signature(function).bind(*inputs)
    except TypeError as error:
        raise TypeError(
            f"{name} must be a function of ({', '.join(inputs)}), but {error}."
        ) from None


def _with_own_tensors(expression: Expression, state: Recording) -> Traced:
    """Without those that were read for nothing, which would be owed a gradient."""
    used = sorted({x.value for x in expression.nodes if x.op == "load"})
    if len(used) < len(state.captured):
        renumbered = (
            x._replace(value=used.index(x.value)) if x.op == "load" else x for x in expression.nodes
        )
        expression = Expression(tuple(renumbered))
    return expression, tuple(state.captured[i] for i in used)


class _Tracer(fx.proxy.TracerBase):
    """Adds to the current recording, where torch's own would build a slower `torch.fx.Graph`."""

    def create_proxy(  # type: ignore[override]
        self, kind: str, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **_: Any
    ) -> Any:
        name, kwargs = _name_of(target), dict(kwargs)
        name += "_" if kwargs.pop("inplace", False) else ""
        if not args and "input" in kwargs:
            args = [kwargs.pop("input")]
        if name == "getitem":
            result = _element(*args)
        elif name.endswith("_") and name not in SPELLINGS:
            return _in_place(name, kind == "call_method", args, kwargs)
        else:
            result = _spelled(name, kind == "call_method", args, kwargs)
        if type(result) is not Symbol:
            return result
        if _derivatives() != recording.current.get().derivatives:
            result = _without_derivative(result, target)
        # A copy must not change with its source.
        return wrapped(result.node) if args and result is args[0] else result

    def to_bool(self, obj: fx.Proxy) -> NoReturn:
        raise fault(BRANCHES)


def _derivatives() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()


def _operator_of(target: Any) -> str:
    """``namespace::name`` for one of `torch.ops`, and otherwise empty."""
    return getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", "")


def _name_of(target: Any) -> str:
    if operator := _operator_of(target):
        # What another library calls tanh may be anything.
        name = "tanh" if operator == _ROUGH_TANH else operator.removeprefix("aten::")
    else:
        name = target if isinstance(target, str) else getattr(target, "__name__", str(target))
    return name[2:-2] if name.startswith("__") else name.removeprefix("special_")


def _spelled(name: str, is_method: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    spelling = (is_method and SPELLINGS.get(f"Tensor.{name}")) or SPELLINGS.get(name)
    try:
        if spelling:
            return spelling(*args, **kwargs)
        return recording.by_pytorch(name, *args, **kwargs)
    except (TypeError, RuntimeError) as error:
        named = "".join(f", {keyword}=" for keyword in kwargs)
        raise fault(
            f"calls {name} in a form that it cannot use ({len(args)} operands{named}); write it "
            "with simpler operations."
        ) from error


def _in_place(name: str, is_method: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Symbol:
    changed = args[0]
    if type(changed) is not Symbol or changed.ndim:
        raise fault(f"changes a tensor with {name}; it may only read what it captures.")
    if recording.current.get().derivatives[0] and not torch.is_grad_enabled():
        raise fault(f"calls {name} where gradients are off; write it out of place, with detach().")
    result = _spelled(name[:-1], is_method, args, kwargs)
    changed.node = recording.cast(result, recording.kind(changed)).node
    return changed


def _without_derivative(result: Symbol, target: Any) -> Symbol:
    """For a result under `torch.no_grad`, or in the forward of a `torch.autograd.Function`."""
    gradients, tangents = recording.current.get().derivatives
    if not gradients or _operator_of(target) == _ROUGH_TANH:
        return result
    if not result.ndim and recording.kind(result) != FLOAT:
        return result
    if tangents and not torch._C._is_fwd_grad_enabled():
        raise fault(
            "calls a torch.autograd.Function, whose backward it cannot follow. Write it with "
            "torch's operations, and detach() where the gradient differs."
        )
    if result.ndim:
        return wrapped(result.node._replace(tensor=result.node.tensor.detach()))
    return recording.apply("detach", result)


def _element(source: Any, index: Any) -> Symbol:
    part = Part(source, ()) if isinstance(source, Tensor) else source.node
    if not isinstance(part, Part):
        raise fault("indexes a single number; give a tensor one index for each of its axes.")
    nodes, given = recording.current.get().graph.nodes, index if type(index) is tuple else (index,)
    if any(x is None or x is Ellipsis or isinstance(x, slice) for x in given):
        raise fault("slices a tensor; give it one integer for each of its axes.")
    indices = (*part.indices, *map(node_of, given))
    if kinds := [nodes[i].kind for i in indices if nodes[i].kind != INT]:
        raise fault(f"indexes a tensor with a {kinds[0]}; convert that with .long().")
    if len(indices) > part.tensor.ndim:
        raise fault(f"gives {len(indices)} indices to a tensor of shape {list(part.tensor.shape)}.")
    if len(indices) < part.tensor.ndim:
        return wrapped(Part(part.tensor, indices))
    return wrapped(recording.load(part.tensor, indices))
