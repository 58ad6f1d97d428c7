"""fmha's operators in terms of PyTorch's, for an exported program that must run without fmha."""

from collections.abc import Callable
from typing import Any

import torch

from fmha import _tiles
from fmha._api import dense
from fmha._call.schema import from_arguments
from fmha._spec.float8 import is_float8
from fmha._spec.formats import lse_dtype, output_dtype_of
from fmha._spec.geometry import Geometry
from fmha._spec.mask import MaskSpec
from fmha._spec.problem import Tensors
from fmha._spec.sinks import add_sinks

Tensor = torch.Tensor


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for `torch.export.ExportedProgram.run_decompositions` that leaves only ATen.

    Attention becomes PyTorch's own where that can state the call, and otherwise the formula. Any
    mask but a causal one is then a dense tensor.
    """
    ops = torch.ops.fmha
    table: dict[Any, Any] = {
        ops.attention.default: lambda *arguments: _attention_and_max(*arguments)[:2],
        ops.attention_and_max.default: _attention_and_max,
        ops.classify.default: lambda dense: tuple(_tiles.pytorch.classify(dense)),
        ops.checked_starts.default: lambda q_start, *_: q_start.clone(),
        ops.cast_expanded.default: lambda x, dtype: x.to(dtype),
    }
    return table


def _attention_and_max(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    request, given = from_arguments(arguments)
    geometry = Geometry.of(given["q"], given["k"], given["v"])
    tensors: Tensors = {name: geometry.lower(name, x) for name, x in given.items()}
    q, wide = tensors["q"], lse_dtype(given["q"].dtype)
    k, v = (dense.real(x, tensors, wide, request.scale_block) for x in "kv")
    q = dense.real("q", tensors, wide, request.scale_block) if is_float8(q) else q
    mask, scale = (
        MaskSpec.of(request.band, request.layout, tensors),
        dense.scale_of(request, tensors),
    )

    form = dense.form_of(mask, tensors.get("alibi_slopes"), q, k.shape[1])
    visible, added, rows, _ = form
    if rows is not None:
        k, v = k[:, rows], v[:, rows]
    if mask.layout is not None or (mask.band is not None and mask.band.left is not None):
        is_seen = visible.any((0, 1, 2, 3))[:, None, None]  # The others may hold NaN.
        k, v = k.where(is_seen, 0), v.where(is_seen, 0)
    plain = torch.einsum("bmghd,bngd->bghmn", q.to(wide), k) * scale
    scores = dense.modified(plain, request, tensors, form)
    masked = torch.where(visible, scores + added, -torch.inf)
    lse, max_scores = masked.logsumexp(-1), masked.amax(-1).reshape(geometry.lse_shape)

    dtype = output_dtype_of(given["q"].dtype, request.output_dtype, request.is_partial)
    if scores is plain and dtype == q.dtype and not isinstance(scale, Tensor):
        # The scores above are dead code then, unless the program uses the LSE.
        is_plain = "alibi_slopes" not in tensors and mask.is_positional and mask.layout is None
        is_plain = is_plain and mask.band in (None, (None, 0, False))
        out = _by_pytorch(q, k, v, None if is_plain else (visible, added), mask, request.p, scale)
    else:
        weights = (scores + added - lse.unsqueeze(-1).nan_to_num(torch.nan, neginf=0)).exp()
        weights = torch.dropout(weights.where(visible, 0), request.p, True)
        out = torch.einsum("bghmn,bngd->bmghd", weights, v)
    if "sinks" in tensors:
        out, lse = add_sinks(out, lse, tensors["sinks"], dtype)
    if mask.layout is not None:
        is_broken = dense.broken_rows(mask.layout, q.shape[1], tensors["k"].shape[1])
        out = out.masked_fill(is_broken[:, None, None, None], torch.nan)
        lse = lse.masked_fill(is_broken, torch.nan)
    out = out.to(dtype).contiguous().view(geometry.out_shape)
    return out, lse.contiguous().view(geometry.lse_shape), max_scores


def _by_pytorch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    parts: tuple[Tensor, Tensor] | None,
    mask: MaskSpec,
    p: float,
    scale: float,
) -> Tensor:
    # On a GPU, PyTorch accepts a float32 mask with half-precision inputs but then misreads it.
    heads, added, dtype = q.shape[2:4], None, q.dtype if parts is None else parts[1].dtype
    query, key, value = (x.to(dtype).transpose(1, 2) for x in (q.flatten(2, 3), k, v))
    if parts is not None:
        added = torch.where(*parts, -torch.inf)
        added = added if added.shape[1:3] == (1, 1) else added.expand(-1, *heads, -1, -1)
        added = added.flatten(1, 2)
    is_causal = added is None and mask.band is not None
    out = torch.ops.aten.scaled_dot_product_attention.default(
        query, key, value, added, p, is_causal, scale=scale, enable_gqa=bool(heads[1] > 1)
    )
    if added is not None:  # Not all of PyTorch's kernels give zeros to a query that sees no key.
        out = out.masked_fill(added.amax(-1, keepdim=True) == -torch.inf, 0)
    return out.transpose(1, 2).unflatten(2, heads)
