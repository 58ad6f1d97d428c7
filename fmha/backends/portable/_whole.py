"""Plans a forward that torch's fused CPU kernel can do in one call, on the inputs as they lie."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fmha._ops.draft import Draft, Form, Step, reinterpret
from fmha._spec.addressing import Operand
from fmha._spec.problem import Tensors
from fmha.backends.portable import _fused
from fmha.backends.portable._batch import Batch

Tensor = torch.Tensor
_View = Callable[[Tensors], Tensor]
_MOST_MASKED_KEYS = 256  # With more, it pays to look for the keys that a boolean mask hides.


def step_for(draft: Draft, carefully: Step) -> Step | None:
    """None if the kernel cannot take the call so. `carefully` redoes one that met a NaN."""
    problem = draft.problem
    layout, _, dense, bias, tiles, ranges = problem.mask
    batch, dtype, keys = Batch(problem), problem.q.dtype, problem.k.shape[1]
    causal = _fused.is_causal(batch)
    if layout or tiles or ranges or causal is None or not _fused.takes(batch):
        return None
    if dtype != problem.out_dtype or (bias is not None and bias.dtype != dtype):
        return None
    if dense is not None and keys > _MOST_MASKED_KEYS:
        return None
    forms: dict[str, Any] = {x: _heads_first(draft.operands[x], draft) for x in draft.examples}
    if None in forms.values():
        return None
    q, k, v = (forms[name] for name in "qkv")
    shape = q[0][0], q[0][2], q[0][1], q[0][3]
    mask_of = _additive_mask(forms, draft, causal)
    causal, scale, kernel = causal and dense is None, problem.scale, _fused.FORWARD
    rows, wants_lse = problem.q.shape[:-1].numel(), problem.wants_lse
    may_give_zeros = mask_of is not None or keys < _fused.VECTOR_KEYS
    keeps_order, dense_hides = draft.wanted_out_strides is not None, dense is not None

    def step(tensors: Tensors) -> None:
        query, key = reinterpret(tensors["q"], *q), reinterpret(tensors["k"], *k)
        value, mask = reinterpret(tensors["v"], *v), mask_of and mask_of(tensors)
        out, lse = kernel(query, key, value, 0.0, causal, attn_mask=mask, scale=scale)
        # Adding -inf hides no NaN. A key's would show in the LSE, and a value's in every row.
        if dense_hides and (math.isnan(lse.sum()) or not math.isfinite(out.select(2, 0).sum())):
            return carefully(tensors)
        # The kernel gives zeros, and an LSE of 0, to a row without keys and to some rows of NaN.
        if may_give_zeros and int(torch.count_nonzero(lse)) != rows:
            if mask is None or causal or any(x.amax().isnan() for x in (query, key, mask)):
                return carefully(tensors)
            lse.masked_fill_(mask.amax(-1) == -torch.inf, -torch.inf)
        by_entry, by_head, by_row, by_column = out.stride()
        out = reinterpret(out, shape, (by_entry, by_row, by_head, by_column))
        tensors["out"] = out if keeps_order else out.contiguous()
        if wants_lse:
            tensors["lse"] = lse.contiguous()

    return step


def _heads_first(x: Operand, draft: Draft) -> Form | None:
    """``[B, heads, rows, columns]``, if the kernel can read that as a view."""
    sizes, steps = list(x.shape), list(x.steps)
    if x.name in "qkv":
        if steps[-1] != 1 or (sizes[1] > 1 and steps[1] < sizes[-1]):
            return None
        sizes.insert(-1, sizes.pop(1))
        steps.insert(-1, steps.pop(1) or sizes[-1])
    elif x.name == "bias" and steps[-1] != 1:
        return None
    if len(sizes) == 5:
        groups, heads = sizes[1:3]
        is_partly_shared = 1 < groups * heads < draft.problem.q.shape[2:4].numel()
        if is_partly_shared or (groups > 1 and heads > 1 and steps[1] != heads * steps[2]):
            return None
        sizes[1:3], steps[1:3] = [groups * heads], [steps[2] if heads > 1 else steps[1]]
    return tuple(sizes), tuple(steps)


def _additive_mask(forms: dict[str, Form], draft: Draft, causal: bool) -> _View | None:
    """With a boolean mask it holds the causal one too, so that it shows which rows are empty."""
    dense, bias = forms.get("dense"), forms.get("bias")
    if dense is None:
        return bias and (lambda tensors: reinterpret(tensors["bias"], *bias))
    q, sizes = draft.problem.q, (draft.problem.q.shape[1], draft.problem.k.shape[1])
    zero, hidden = q.new_zeros(()), q.new_full((), -torch.inf)

    def mask_of(tensors: Tensors) -> Tensor:
        visible = reinterpret(tensors["dense"], *dense)
        visible = visible.expand(*visible.shape[:2], *sizes).tril() if causal else visible
        added = torch.where(visible, reinterpret(tensors["bias"], *bias) if bias else zero, hidden)
        is_whole = added.shape[3] == sizes[1] and added.is_contiguous()
        return added if is_whole else added.expand(*added.shape[:3], sizes[1]).contiguous()

    return mask_of
