"""`attention_weights`: the softmax weights that kernels never store."""

from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import Unpack

from fmha._api import dense
from fmha._call import autocast, operators, traced
from fmha._call.describe import describe
from fmha._call.lowering import examine
from fmha._ops.xformers import scaled
from fmha._spec.float8 import Scale, by_row
from fmha._spec.formats import lse_dtype
from fmha._spec.geometry import Geometry
from fmha._spec.mask import MaskSpec
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.scores import Scores
from fmha._spec.validation import check_types
from fmha.attn_bias._base import Bias

Tensor = torch.Tensor
Queries = int | slice | Sequence[int] | Tensor


@torch._disable_dynamo
@torch.no_grad()
def attention_weights(
    query: Tensor,
    key: Tensor,
    attn_bias: Bias = None,
    *,
    queries: Queries | None = None,
    scale: float | None = None,
    fp8_scale_shift: Tensor | None = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    scale_block: int | None = None,
    **scores: Unpack[Scores],
) -> Tensor:
    """The weights that `memory_efficient_attention` gives the values, for some of the queries.

    They have no gradient. A hidden key's weight is 0, and with sinks a row sums to less than 1.

    Args:
        queries: Rows of the query: an index, a slice, or a list or tensor of indices. By default
            all, which takes as much memory as the scores do.
        fp8_scale_shift: The key's coefficients, from `quantize_fp8`.

    Returns:
        ``[B, (G,) H, rows, N]``, in float32 or the query's float64. It has a column for each row of
        the key, whatever sequences or pages those hold.
    """
    check_types(query, key, key)
    chosen = _chosen_rows(queries, query.shape[1] if query.ndim > 1 else 0).to(query.device)
    pair = (fp8_scale_shift,) * 2 if isinstance(fp8_scale_shift, Tensor) else fp8_scale_shift
    keywords: dict[str, Any] = {**scores, "fp8_scale_shift": pair, "scale_block": scale_block}
    keywords.update(q_scale=q_scale, k_scale=k_scale, v_scale=k_scale)  # The key is the value too.
    query, key, _, _, keywords = scaled.unpacked(query, key, key, None, keywords)
    inputs = autocast.cast_inputs(query, key, key)
    request, given = describe(*inputs, attn_bias, 0.0, scale, None, None, keywords, lowers=True)
    examine(request, given, attn_bias)  # For its checks.
    is_transformed = torch._C._are_functorch_transforms_active()  # It uses only torch's operations.
    prepare = operators.settled if is_transformed else operators.runnable
    request, given = prepare(*traced.checked(request, given))
    geometry = Geometry.of_call(given)
    shape = *geometry.lse_shape[:-1], len(chosen), geometry.key_rows
    if 0 in shape:
        return query.new_zeros(shape, dtype=lse_dtype(query.dtype))
    with torch._C._DisableAutocast():
        tensors = {name: geometry.lower(name, x) for name, x in given.items()}
        return _weights(request, tensors, chosen).reshape(shape)


def _weights(request: Request, tensors: Tensors, chosen: Tensor) -> Tensor:
    q, wide = tensors["q"], lse_dtype(tensors["q"].dtype)
    k, own = dense.real("k", tensors, wide, request.scale_block), q[:, chosen].to(wide)
    if (q_scale := tensors.get("q_scale")) is not None:
        q_scale = by_row(q_scale, q.shape[1], request.scale_block).expand(q.shape[:-1])
        own = own * q_scale[:, chosen].unsqueeze(-1)
    mask, keys = MaskSpec.of(request.band, request.layout, tensors), k.shape[1]
    # Of this query only the shape, the device and a dtype for the bias count.
    like = own.new_empty(()).expand(q.shape)
    form = dense.form_of(mask, tensors.get("alibi_slopes"), like, keys, chosen)
    scores = torch.einsum("bmghd,bngd->bghmn", own, k) * dense.scale_of(request, tensors)
    if form.rows is not None:
        scores = dense.in_columns(scores, form.rows).expand(-1, -1, -1, *form.rows.shape)
    scores = dense.modified(scores, request, tensors, form) + form.added
    scores = scores.masked_fill(~form.visible, -torch.inf)

    sinks = tensors["sinks"][..., None, None] if "sinks" in tensors else -torch.inf
    scores = torch.cat([scores, scores.new_zeros((*scores.shape[:-1], 1)) + sinks], -1)
    weights = scores.softmax(-1).masked_fill_(scores == -torch.inf, 0)[..., :-1]
    if form.rows is not None:
        by_cache_row = weights.new_zeros((*weights.shape[:-1], keys))
        weights = by_cache_row.scatter_add_(-1, form.rows.expand_as(weights), weights)
    if mask.layout is not None:
        is_broken = dense.broken_rows(mask.layout, q.shape[1], keys, chosen)
        weights = weights.masked_fill_(is_broken[:, None], torch.nan)
    return weights.contiguous()


def _chosen_rows(queries: Any, count: int) -> Tensor:
    if queries is None or isinstance(queries, slice):
        return torch.tensor(range(count)[queries or slice(None)], dtype=torch.int64, device="cpu")
    try:
        rows = torch.as_tensor(queries, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        rows = None
    is_whole = rows is not None and not (rows.is_floating_point() or rows.dtype == torch.bool)
    if rows is None or rows.ndim > 1 or (rows.numel() and not is_whole):
        raise TypeError(
            f"queries is {queries!r:.80}; it must be an integer, a slice, or a list or a tensor of "
            "integers with one axis."
        )
    rows = rows.long().flatten()
    if len(outside := rows[(rows < -count) | (rows >= count)]):
        raise ValueError(
            f"queries has the index {int(outside[0])}, but the query has {count} rows; it must be "
            f"from {-count} to {count - 1}."
        )
    return torch.where(rows < 0, rows + count, rows)
