"""The expression that this thread is tracing, and the operations that add to it.

An operand is a `Symbol`, a number, or a tensor of one element.
"""

import contextvars
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx
from torch.overrides import is_tensor_method_or_property

from fmha._expressions.graph import ATEN, BOOL, FLOAT, INT, KINDS, Graph, is_pointwise, kind_of

Tensor = torch.Tensor
_DTYPES = {BOOL: torch.bool, INT: torch.int32, FLOAT: torch.float32}
_BITWISE = ("and", "or", "xor", "not", "shift_left", "shift_right")
# What kernels read in place.
CAPTURED_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


class Recording(NamedTuple):
    name: str  # Of the argument that the function was.
    device: torch.device
    tracer: Any
    graph: Graph
    given: list[Tensor]  # The tensors that the function has read.
    captured: list[Tensor]  # The same, as kernels take them.
    derivatives: tuple[bool, bool]  # Whether gradients and tangents were on when it was called.


current: contextvars.ContextVar[Recording] = contextvars.ContextVar("recording")


class Part(NamedTuple):
    """A tensor with indices for only its first axes."""

    tensor: Tensor
    indices: tuple[int, ...]

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape[len(self.indices) :]


class Symbol(fx.Proxy):
    """To the function, a tensor of rank 0. Its `node` is a node's number, or a `Part`."""

    node: Any
    __getitem__: Any

    @property
    def shape(self) -> torch.Size:
        return self.node.shape if isinstance(self.node, Part) else torch.Size()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        if isinstance(self.node, Part):
            return self.node.tensor.dtype
        return _DTYPES[kind(self)]

    @property
    def device(self) -> torch.device:
        return current.get().device

    @classmethod
    def __torch_function__(
        cls, orig_method: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind = "call_method" if is_tensor_method_or_property(orig_method) else "call_function"
        return current.get().tracer.create_proxy(kind, orig_method, args, kwargs or {})

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise fault("loops over a single number; index a tensor for each element it needs.")
        return (self[i] for i in range(self.shape[0]))

    def __len__(self) -> int:
        if not self.shape:
            raise fault("takes a single number for a sequence, as len and torch.tensor do.")
        return self.shape[0]

    def __repr__(self) -> str:
        return "Symbol()"

    def __float__(self) -> float:
        raise fault(
            "uses a score or an index as a Python number. Use torch's functions in place of "
            "math's, and index tensors in place of lists."
        )

    @property
    def __array_struct__(self) -> NoReturn:
        """NumPy and `torch.tensor` ask for these first, and a proxy would claim to have them."""
        raise fault(
            "gives a score or an index to NumPy or to torch.tensor. Index tensors in place of "
            "arrays, and convert with .to()."
        )

    __cuda_array_interface__ = __dlpack__ = __array_struct__
    __int__ = __float__
    __array_ufunc__ = None  # So that a NumPy scalar on the left leaves the operation to this.


def fault(text: str) -> ValueError:
    return ValueError(f"{current.get().name} {text}")


def symbol(x: Any) -> Symbol:
    return wrapped(node_of(x))


def wrapped(node: Any) -> Symbol:
    return Symbol(node, current.get().tracer)


def node_of(x: Any) -> int:
    recording = current.get()
    if type(x) is Symbol:
        if x.tracer is not recording.tracer:
            raise fault("uses a value that an earlier call of it stored; keep none.")
        if isinstance(x.node, Part):
            shape = list(x.node.tensor.shape)
            raise fault(
                f"gives {len(x.node.indices)} indices to a tensor of shape {shape}; give one for "
                "each axis, since it works on single elements."
            )
        return x.node
    if type(x).__module__ == "numpy" and x.ndim == 0:
        x = x.item()
    if isinstance(x, bool):
        return recording.graph.constant(bool(x), BOOL)
    if isinstance(x, numbers.Real):
        is_whole = isinstance(x, numbers.Integral) and -(2**63) <= int(x) < 2**63
        return recording.graph.constant(x, INT if is_whole else FLOAT)  # type: ignore[arg-type]
    if isinstance(x, (torch.SymInt, torch.SymFloat)):  # Only the running graph knows it.
        dtype = torch.int64 if isinstance(x, torch.SymInt) else torch.float64
        one: Any = torch.ones((), dtype=dtype, device=recording.device)
        return load(one * x, ())
    if isinstance(x, fx.proxy.Attribute):
        raise fault(f"uses .{x.attr} of a score or an index, which is a single number.")
    if not isinstance(x, Tensor):
        raise fault(f"computes with a {type(x).__name__}; it can use tensors and numbers.")
    if x.numel() != 1:
        raise fault(
            f"computes with a whole tensor of shape {list(x.shape)}; index it down to one element, "
            "as in slopes[head]."
        )
    if type(x) is Tensor and x.is_cpu and not x.requires_grad and recording.device.type != "cpu":
        return node_of(x.item())
    return load(x, (recording.graph.constant(0, INT),) * x.ndim)


def load(tensor: Tensor, indices: tuple[int, ...]) -> int:
    recording = current.get()
    number = next((i for i, x in enumerate(recording.given) if x is tensor), len(recording.given))
    if number == len(recording.given):
        recording.captured.append(_captured(tensor, recording.device))
        recording.given.append(tensor)
    return recording.graph.add("load", kind_of(tensor.dtype), indices, number)


def _captured(x: Tensor, device: torch.device) -> Tensor:
    if x.is_complex() or x.layout != torch.strided or x.is_nested or x.numel() == 0:
        found = "nested tensor" if x.is_nested else f"{x.layout} {x.dtype} {list(x.shape)}"
        raise fault(f"reads a {found}; it can read dense, real tensors that are not empty.")
    if x.device != device:
        if not (x.is_cpu and x.numel() == 1) and device.type != "meta":
            raise fault(
                f"reads a tensor of shape {list(x.shape)} on {x.device}; move it to {device}."
            )
        x = x.to(device)
    return x if x.dtype in CAPTURED_DTYPES else x.float() if x.is_floating_point() else x.long()


def kind(*operands: Any) -> str:
    """That of their sum."""
    nodes = current.get().graph.nodes
    return max([nodes[node_of(x)].kind for x in operands], key=KINDS.index)


def number_of(x: Any) -> Any:
    """None unless it is a constant."""
    node = current.get().graph.nodes[node_of(x)]
    return node.value if node.op == "constant" else None


def cast(x: Any, wanted: str) -> Symbol:
    return wrapped(_cast(current.get().graph, node_of(x), wanted))


def _cast(graph: Graph, number: int, wanted: str) -> int:
    node = graph.nodes[number]
    if node.kind == wanted:
        return number
    if node.op == "constant":
        return graph.constant(bool(node.value) if wanted == BOOL else node.value, wanted)
    if wanted == BOOL:
        return graph.apply("ne", number, graph.constant(0, node.kind))
    return graph.add("cast", wanted, (number,))


def apply(op: str, *operands: Any, least: str = BOOL, first: Symbol | None = None) -> Symbol:
    """Promotes the `operands`, to `least` at least. `first` precedes them as it is."""
    graph, given = current.get().graph, [*map(node_of, operands)]
    common = max([least, *[graph.nodes[i].kind for i in given]], key=KINDS.index)
    if common == FLOAT and op in _BITWISE:
        raise fault(
            f"takes the bitwise {op} of a float. Comparisons need brackets: (a < b) & (c < d)."
        )
    ahead = [] if first is None else [first.node]
    return wrapped(graph.apply(op, *ahead, *[_cast(graph, i, common) for i in given]))


def by_pytorch(name: str, *operands: Any) -> Symbol:
    name = f"special_{name}" if is_pointwise(f"{ATEN}special_{name}") else name
    if not is_pointwise(ATEN + name):
        raise fault(
            f"uses {name}, which is no pointwise operation. It sees one score at a time; compute "
            "the rest beforehand, into a tensor that it indexes."
        )
    graph, given = current.get().graph, [*map(node_of, operands)]
    examples = [
        x.value if x.op == "constant" else torch.empty((), dtype=_DTYPES[x.kind], device="meta")
        for x in map(graph.nodes.__getitem__, given)
    ]
    result = getattr(torch.ops.aten, name)(*examples)
    return wrapped(graph.add(ATEN + name, kind_of(result.dtype), given))
