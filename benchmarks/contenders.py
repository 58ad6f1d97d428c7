"""Each library's public call on a workload. One that cannot run it raises."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fmha
from benchmarks.workload import Shape, Workload
from fmha.dispatch._registry import backends

Tensors = Sequence[torch.Tensor]
DETERMINISTIC_SUFFIX = "+det"
NO_NVCC = "no-nvcc"  # The dispatcher's choice, without our CUDA kernels.
UNEXPANDED = "unexpanded"  # The dispatcher's choice, with grouped keys as [B, N, G, 1, K].
_FLEX_COMPILATIONS = 256  # Each row takes two, and the default limit is 8.


class Calls(NamedTuple):
    """Ready to time: whatever a model would build once has been built."""

    forward: Callable[[], Tensors]  # The output.
    training: Callable[[], Tensors]  # The output, dq, dk and dv.
    to_bmhk: Callable[[torch.Tensor], torch.Tensor]


def _through_autograd(
    attend: Callable[..., torch.Tensor],
    workload: Workload,
    from_bmhk: Callable[[torch.Tensor], torch.Tensor],
    to_bmhk: Callable[[torch.Tensor], torch.Tensor],
) -> Calls:
    *inputs, grad_out = map(from_bmhk, (workload.q, workload.k, workload.v, workload.grad_out))
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def training() -> Tensors:
        out = attend(*leaves)
        return out, *torch.autograd.grad(out, leaves, grad_out)

    return Calls(lambda: (attend(*inputs),), training, to_bmhk)


def _swap_heads(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(1, 2)


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _bias(classes: Any, shape: Shape) -> Any:
    """The mask, from fmha's or xFormers' module of bias classes."""
    if shape.documents:
        packed = classes.BlockDiagonalMask.from_seqlens(list(shape.documents))
        if shape.window:
            return packed.make_local_attention(shape.window)
        return packed.make_causal() if shape.causal else packed
    if shape.window:
        return classes.LowerTriangularFromBottomRightLocalAttentionMask(shape.window)
    return classes.LowerTriangularMask() if shape.causal else None


def fmha_calls(
    op: Any, workload: Workload, bias: Any = None, expands: bool = True, **options: Any
) -> Calls:
    """`bias` is another form of the workload's mask, and `options` go to the call."""
    shape, bias = workload.shape, _bias(fmha.attn_bias, workload.shape) if bias is None else bias
    group = shape.heads // shape.kv_heads

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if group == 1:
            return fmha.memory_efficient_attention(q, k, v, bias, shape.dropout, op=op, **options)
        q = q.unflatten(2, (shape.kv_heads, group))
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, group if expands else 1, -1) for x in (k, v))
        out = fmha.memory_efficient_attention(q, k, v, bias, shape.dropout, op=op, **options)
        return out.flatten(2, 3)

    return _through_autograd(attend, workload, _unchanged, _unchanged)


def _xformers(workload: Workload) -> Calls:
    ops = importlib.import_module("xformers.ops")
    shape, bias = workload.shape, _bias(ops.fmha.attn_bias, workload.shape)
    group = shape.heads // shape.kv_heads

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if group == 1:
            return ops.memory_efficient_attention(q, k, v, bias, shape.dropout)
        q = q.unflatten(2, (shape.kv_heads, group))
        k, v = (x[:, :, :, None].expand(-1, -1, -1, group, -1) for x in (k, v))
        if q.requires_grad:  # Its backward does not take grouped heads.
            q, k, v = (x.flatten(2, 3) for x in (q, k, v))
        return ops.memory_efficient_attention(q, k, v, bias, shape.dropout).flatten(2, -2)

    return _through_autograd(attend, workload, _unchanged, _unchanged)


def forced_sdpa(backend: SDPBackend | None) -> contextlib.AbstractContextManager[Any]:
    """With None, the choice is PyTorch's."""
    return contextlib.nullcontext() if backend is None else sdpa_kernel(backend)


def _sdpa(backend: SDPBackend | None, workload: Workload) -> Calls:
    shape, mask = workload.shape, None
    if shape.window or shape.documents:
        if backend is not None:
            raise NotImplementedError("takes this mask only as a dense tensor")
        index = torch.arange(shape.queries, dtype=torch.int32, device=workload.q.device)
        mask = workload.visible(index[:, None], index)
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        attn_mask=mask,
        dropout_p=shape.dropout,
        is_causal=shape.causal and mask is None,
        enable_gqa=shape.heads != shape.kv_heads,
    )
    forced = attend if backend is None else _inside(lambda: sdpa_kernel(backend), attend)
    return _through_autograd(forced, workload, _swap_heads, _swap_heads)


def _flex(workload: Workload) -> Calls:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    shape, mask = workload.shape, None
    if shape.dropout:
        raise NotImplementedError("has no dropout")
    if shape.causal or shape.documents:
        mask = create_block_mask(
            lambda b, h, q, k: workload.visible(q, k), None, None, shape.queries, shape.keys
        )
    torch._dynamo.config.recompile_limit = _FLEX_COMPILATIONS
    attend = functools.partial(
        torch.compile(flex_attention, dynamic=False, fullgraph=True),
        block_mask=mask,
        enable_gqa=shape.heads != shape.kv_heads,
    )
    return _through_autograd(attend, workload, _swap_heads, _swap_heads)


def fa3_operators() -> Any:
    """The raw operators, as the xFormers 0.0.34 wheel or FlashAttention-3's own registers them."""
    try:
        importlib.import_module("xformers.flash_attn_3._C")
    except ModuleNotFoundError:
        importlib.import_module("flash_attn_3._C")
    return torch.ops.flash_attn_3


def fa3_calls(workload: Workload, ops: Any = None, **forward_options: Any) -> Calls:
    """`ops` are those of another build."""
    shape, ops = workload.shape, ops or fa3_operators()
    if shape.dropout:
        raise NotImplementedError("has no dropout")
    tensors = (workload.q, workload.k, workload.v, workload.grad_out)
    q, k, v, grad_out = (tensor[0] if shape.documents else tensor for tensor in tensors)
    options: dict[str, Any] = {"softmax_scale": shape.size**-0.5, "is_causal": shape.causal}
    if shape.window:
        options |= {"window_size_left": shape.window - 1, "window_size_right": 0}
    if shape.documents:
        options |= _lengths(workload)
    # With 0 it splits the keys where it sees fit, which pays only for few queries.
    forward_options.setdefault("num_splits", 0 if shape.queries < shape.keys else 1)

    def forward() -> Tensors:
        return ops.fwd(q, k, v, **options, **forward_options)

    def training() -> Tensors:
        out, lse = forward()[:2]
        grads = [torch.empty_like(tensor) for tensor in (q, k, v)]
        deterministic = torch.are_deterministic_algorithms_enabled()
        ops.bwd(grad_out, q, k, v, out, lse, *grads, deterministic=deterministic, **options)
        return out, *grads

    return Calls(lambda: forward()[:1], training, lambda x: x[None] if shape.documents else x)


def _fa4(workload: Workload) -> Calls:
    library, shape = importlib.import_module("flash_attn.cute"), workload.shape
    if shape.dropout:
        raise NotImplementedError("has no dropout")
    function, options = library.flash_attn_func, dict[str, Any](causal=shape.causal)
    if shape.window:
        options["window_size"] = shape.window - 1, 0
    if shape.documents:
        function, options = library.flash_attn_varlen_func, options | _lengths(workload)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return function(q, k, v, **options)[0]

    if shape.documents:
        return _through_autograd(attend, workload, lambda x: x[0], lambda x: x[None])
    return _through_autograd(attend, workload, _unchanged, _unchanged)


def _lengths(workload: Workload) -> dict[str, Any]:
    """The documents, as FlashAttention takes them."""
    documents = workload.shape.documents
    starts = workload.q.new_tensor([0, *itertools.accumulate(documents)], dtype=torch.int32)
    return {
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), starts),
        **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(documents)),
    }


def _inside(context: Callable[[], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*arguments: Any) -> Any:
        with context():
            return function(*arguments)

    return wrapped


def without_nvcc(function: Callable[..., Any]) -> Callable[..., Any]:
    return _inside(lambda: fmha.disable("cutlass", "decoder"), function)


def _fmha_without_nvcc(workload: Workload) -> Calls:
    forward, training, to_bmhk = fmha_calls(None, workload)
    return Calls(without_nvcc(forward), without_nvcc(training), to_bmhk)


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Without torch's debugging aid of filling every new tensor, which is not the kernel's cost."""
    settings: Any = torch.utils.deterministic
    settings.fill_uninitialized_memory = False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


PEERS: dict[str, Callable[[Workload], Calls]] = {
    "cuDNN": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "FA2": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "mem-eff": functools.partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "SDPA": functools.partial(_sdpa, None),
    "Flex": _flex,
    "FA3": fa3_calls,
    "FA4": _fa4,
    "xFormers": _xformers,
}


def ours() -> dict[str, Callable[[Workload], Calls]]:
    """Each registered backend, forced; and "fmha", which leaves the choice to the dispatcher."""
    ops = {backend.name: (backend.forward, backend.backward) for backend in backends()}
    calls = {name: functools.partial(fmha_calls, op) for name, op in {**ops, "fmha": None}.items()}
    unexpanded = functools.partial(fmha_calls, None, expands=False)
    return {**calls, NO_NVCC: _fmha_without_nvcc, UNEXPANDED: unexpanded}


def prepare(name: str, workload: Workload) -> Calls:
    calls = {**ours(), **PEERS}[name.removesuffix(DETERMINISTIC_SUFFIX)](workload)
    if not name.endswith(DETERMINISTIC_SUFFIX):
        return calls
    forward, training = (_inside(_deterministic, step) for step in calls[:2])
    return Calls(forward, training, calls.to_bmhk)
