"""Gradients of a key or value that repeats one head.

Each repeat is owed its own gradient, which takes ``H`` times the memory. Usually nothing ever sees
them: the tensor comes straight from ``expand``, whose backward adds them up. Then the sum, which
kernels compute anyway, is all that is needed. Hooks can be added until the backward runs, so that
is when `Expansion.is_only_summed` decides; whatever it cannot prove gets each head's gradient.
"""

import collections
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fmha._spec.geometry import is_expanded
from fmha._spec.problem import Tensors

Tensor = torch.Tensor
_START_OF_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


class Expansion:
    """The ``expand`` that made a tensor, and all that could observe its gradient. Holds no data."""

    __slots__ = ("_hooks", "_node", "_tensor")

    def __init__(self, tensor: Tensor) -> None:
        node: Any = tensor.grad_fn
        # Hooks outlive their tensor, so this makes their table now, as `register_hook` would.
        if tensor._backward_hooks is None:
            tensor._backward_hooks = collections.OrderedDict()
            node._register_hook_dict(tensor)
        self._node, self._hooks, self._tensor = node, tensor._backward_hooks, weakref.ref(tensor)

    def is_only_summed(self) -> bool:
        """Whether, in the backward that is running, the gradient goes only to the ``expand``."""
        tensor, node = self._tensor(), self._node
        return not (
            self._hooks
            or (tensor is not None and tensor.retains_grad)
            or _has_company(node.register_prehook(_ignore))
            or _has_company(node.register_hook(_ignore))
            or _may_be_requested(node)
        )


def expansion_of(tensor: Tensor) -> Expansion | None:
    """None unless the head axis of `tensor` was expanded by the very operation that made it."""
    node: Any = tensor.grad_fn
    if type(node).__name__ != "ExpandBackward0":
        return getattr(node, "fmha_expansion", None)  # Autocast's cast passes its input's on.
    source = node._saved_self_sym_sizes
    return Expansion(tensor) if len(source) < 2 or source[-2] == 1 else None


def may_train(key: Tensor, value: Tensor) -> bool:
    """Under vmap a tensor does not tell whether the one that it wraps requires grad."""
    return torch.is_grad_enabled() and (
        key.requires_grad or value.requires_grad or torch._C._are_functorch_transforms_active()
    )


def watch(ctx: Any, key: Tensor, value: Tensor) -> None:
    """For the forward of a function whose arguments 2 and 3 are `key` and `value`."""
    is_transformed = torch._C._are_functorch_transforms_active()
    ctx.repeats = {
        name: (x.shape[-2], None if is_transformed else expansion_of(x))
        for name, x in (("k", key), ("v", value))
        if is_expanded(x)
    }


def sums_suffice(ctx: Any) -> bool:
    """For the backward of a function that called `watch`."""
    owed = [each for name, (_, each) in ctx.repeats.items() if _is_needed(ctx, name)]
    # A second derivative is owed to each repeat too, and nothing is known yet of who will see it.
    # Compiled autograd runs a backward outside the engine, where nothing can be asked.
    if torch.is_grad_enabled() or torch._C._current_autograd_node() is not ctx:
        return not ctx.repeats
    return all(each is not None and each.is_only_summed() for each in owed)


def narrowed(ctx: Any, tensors: Tensors) -> Tensors:
    """With one head of a key or value that repeated it."""
    return tensors | {name: tensors[name].narrow(-2, 0, 1) for name in ctx.repeats}


def widen(ctx: Any, results: Tensors, is_traced: bool = False) -> None:
    """Puts what autograd expects in place of the gradients of one repeated head."""
    for name, (heads, _) in ctx.repeats.items():
        total = results[f"d{name}"]
        if not _is_needed(ctx, name):
            results[f"d{name}"] = None
        elif is_traced or type(total) is not Tensor or not torch._C._has_storage(total):
            results[f"d{name}"] = in_first_head(total, heads)
        else:
            results[f"d{name}"] = SumOverHeads(total, heads)


def _is_needed(ctx: Any, name: str) -> bool:
    return ctx.needs_input_grad[2 if name == "k" else 3]


def _ignore(*_: object) -> None:
    return None


def _has_company(handle: Any) -> bool:
    """Removes a hook. A node shows its table of hooks only through the handle of one."""
    hooks = handle.hooks_dict_ref()
    del hooks[handle.id]
    # While torch.compile traces a backward, it hooks every node to keep stack traces.
    return bool(hooks) and not all(
        str(getattr(x, "__module__", "")).startswith("torch._functorch.") for x in hooks.values()
    )


def _may_be_requested(node: Any) -> bool:
    """Whether the gradient that arrives at `node` may be a result of `torch.autograd.grad`."""
    if torch.autograd._is_checkpoint_valid():  # This backward names no inputs.
        return False
    requests = list(_requested_inputs())
    return not requests or any(
        (x.grad_fn if isinstance(x, Tensor) else x.node) is node for each in requests for x in each
    )


def _requested_inputs() -> Iterator[Sequence[Any]]:
    """The ``inputs`` of every backward in progress: the engine does not tell a node its own.

    On a GPU, a node runs in another thread than the one that asked.
    """
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            if frame.f_code is _START_OF_BACKWARD:
                arguments = frame.f_locals
                positional = arguments["args"]
                yield positional[3] if len(positional) > 3 else arguments["kwargs"]["inputs"]
            frame = frame.f_back


def in_first_head(total: Tensor, heads: int) -> Tensor:
    """A gradient for `heads` repeats that adds up to `total` exactly."""
    return torch.nn.functional.pad(total, (0, 0, 0, heads - 1))


class SumOverHeads(Tensor):
    """Stands for `in_first_head` without its memory, on the way to the backward of ``expand``.

    Equal shares would take no memory either, but they round, and in float16 they underflow.
    """

    total: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, total: Tensor, heads: int) -> Any:
        shape = (*total.shape[:-2], heads, total.shape[-1])
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=total.dtype, device=total.device)
        self.total = total
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is _SUM and len(args) == 3 and args[2] and not kwargs:
            total, axes = args[0].claimed(), args[1]
            if total.ndim - 2 in axes:
                return total if len(axes) == 1 else total.sum(axes, keepdim=True)
        # The engine adds the gradients from several uses of one tensor before it passes them on.
        if func is _ADD and not kwargs and type(args[0]) is type(args[1]):
            return cls(args[0].claimed() + args[1].claimed(), args[0].shape[-2])
        args, kwargs = tree_map_only(
            cls, lambda x: in_first_head(x.claimed(), x.shape[-2]), (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def claimed(self) -> Tensor:
        """The sum, for use on the current stream. The engine cannot do this for a wrapper."""
        if self.total.is_cuda:
            self.total.record_stream(torch.accelerator.current_stream(self.total.get_device()))
        return self.total


_SUM, _ADD = torch.ops.aten.sum.dim_IntList, torch.ops.aten.add.Tensor
