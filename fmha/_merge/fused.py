"""When the merge kernels apply, and their place in autograd."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from fmha._merge import pytorch
from fmha._merge.parts import Chunks, Merge, Tensor
from fmha._spec.memory import are_addressable
from fmha.native import _triton_support, building

_DTYPES = {torch.float16, torch.bfloat16, torch.float32}
_MAX_HEAD_SIZE = 4096  # A head stays in one program's registers.
_MAX_ITEMS = 2**30  # Rows and programs are counted in 32 bits.
# For each row, the kernels look at every part. Most are absent if each covers less than this share.
_LEAST_COVERAGE = 1 / 32

attempt = functools.partial(_triton_support.attempt, "merges attention")


@functools.cache
def launcher() -> ModuleType:
    with building("the merge kernels"):
        return importlib.import_module("fmha._merge.launch")


def can_run(outs: Sequence[Tensor], lses: Sequence[Tensor], shape: Sequence[int]) -> bool:
    if not are_addressable((*outs, *lses)):
        return False
    dtypes = {out.dtype for out in outs}
    return (
        dtypes <= _DTYPES
        and len(dtypes - {torch.float32}) <= 1
        and all(lse.dtype == torch.float32 for lse in lses)
        and 0 < shape[-1] <= _MAX_HEAD_SIZE
        and 0 < torch.Size(shape[:-1]).numel() < _MAX_ITEMS
    )


def is_dense_enough(plan: Merge) -> bool:
    if len(plan.spans) * _LEAST_COVERAGE <= 1:
        return True
    held = sum(end - begin for spans in plan.spans for begin, end in spans)
    return held >= _LEAST_COVERAGE * len(plan.spans) * plan.whole[-1][1]


def tensors_of(chunks: Chunks) -> Sequence[Tensor]:
    return [chunks] if isinstance(chunks, Tensor) else chunks


def merge_chunks(
    plan: Merge, outs: Chunks, lses: Chunks, write_lse: bool, needs_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Without `write_lse`, the second result holds nothing of use."""
    if plan.out_dtype not in _DTYPES:
        wide = plan._replace(out_dtype=torch.float32)
        out, lse = merge_chunks(wide, outs, lses, write_lse, needs_gradient)
        return out.to(plan.out_dtype), lse
    if not needs_gradient:
        return _forward(plan, outs, lses, write_lse)
    stacked = isinstance(outs, Tensor), isinstance(lses, Tensor)
    return _MergeFunction.apply(plan, stacked, *tensors_of(outs), *tensors_of(lses))


def _forward(plan: Merge, outs: Chunks, lses: Chunks, write_lse: bool) -> tuple[Tensor, Tensor]:
    parts = plan.parts(outs, lses)
    out = parts[0].out.new_empty(plan.out_shape, dtype=plan.out_dtype)
    lse = parts[0].lse.new_empty(plan.lse_shape) if write_lse else _no_lse(plan, out)
    launcher().forward(plan.whole_part(out, lse), parts, write_lse)
    return out, lse


def _no_lse(plan: Merge, out: Tensor) -> Tensor:
    """Stands in for an LSE that the kernel is told not to touch."""
    return out.new_empty((), dtype=torch.float32).expand(plan.lse_shape)


def _regroup(tensors: Sequence[Tensor], stacked: tuple[bool, bool], plan: Merge) -> list[Chunks]:
    """The outputs and the LSEs, from the flat arguments of `_MergeFunction`."""
    edge = 1 if stacked[0] else len(plan.spans)
    groups = tensors[:edge], tensors[edge:]
    return [group[0] if whole else group for group, whole in zip(groups, stacked, strict=True)]


class _MergeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Merge, stacked: tuple[bool, bool], *tensors: Tensor) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.plan, ctx.stacked = plan, stacked
        ctx.set_materialize_grads(False)
        outs, lses = _regroup(tensors, stacked, plan)
        return _forward(plan, outs, lses, write_lse=True)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        plan, tensors = ctx.plan, ctx.saved_tensors
        if grad_out is None:
            grad_out = tensors[0].new_zeros(plan.out_shape, dtype=plan.out_dtype)
        grads = [grad_out] if grad_lse is None else [grad_out, grad_lse]
        # A hook on saved tensors may hand back other kinds of tensor than the forward saw.
        is_plain = are_addressable(tensors) and can_run(grads[:1], grads[1:], plan.out_shape)
        if is_plain and not torch.is_grad_enabled():
            arguments = plan, ctx.stacked, tensors, grad_out, grad_lse
            if gradients := attempt(grad_out.device, lambda: _gradients(*arguments)):
                return None, None, *gradients
        return None, None, *_gradients_by_autograd(plan, ctx.stacked, tensors, grads)


def _gradients(
    plan: Merge,
    stacked: tuple[bool, bool],
    tensors: Sequence[Tensor],
    grad_out: Tensor,
    grad_lse: Tensor | None,
) -> list[Tensor]:
    if grad_out.stride(-1) != 1:  # As after out.sum(). It would slow every part's loads too.
        grad_out = grad_out.contiguous()
    grad = plan.whole_part(grad_out, _no_lse(plan, grad_out) if grad_lse is None else grad_lse)
    parts = plan.parts(*_regroup(tensors, stacked, plan))
    results = [x.new_empty(x.shape) for x in tensors]
    gradients = plan.parts(*_regroup(results, stacked, plan))
    for out, lse, _ in gradients:
        if lse.numel() != out.shape[:-1].numel():
            lse.zero_()  # No item visits the padding.
    launcher().backward(grad, parts, gradients, grad_lse is not None)
    return results


def _gradients_by_autograd(
    plan: Merge, stacked: tuple[bool, bool], tensors: Sequence[Tensor], grads: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """For gradients that will be differentiated again, or that the kernel cannot read."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the shares apart where one tensor is passed twice.
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in tensors]
        results = pytorch.merge_chunks(plan, *_regroup(inputs, stacked, plan))
    return torch.autograd.grad(results[: len(grads)], inputs, grads, create_graph=create_graph)
