"""Calls that are faster with their rows in another order. Dynamo traces this module.

A neighbourhood's tokens go into bricks of the grid, and the keys that a mask keeps go to the front.
Either way more tiles are empty. Whether that pays is decided from shapes alone.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fmha._call import autocast
from fmha._call.describe import MAX_SCORES
from fmha._call.moves import Order, moved
from fmha._call.sharded import is_sharded
from fmha._ops.base import GeneralOp
from fmha._spec.geometry import is_expanded
from fmha._spec.mask import Band, MaskSpec, Ranges
from fmha._spec.memory import PLAIN_TYPES, is_intercepted
from fmha._spec.validation import check_tensors
from fmha._tiles import rows
from fmha.attn_bias import AttentionBias, KeyRangeMask, MaskedBias, NeighborhoodMask
from fmha.attn_bias._batched import _BatchedBias
from fmha.attn_bias._lowering import lower
from fmha.attn_bias._positions import larger, smaller
from fmha.dispatch import _overrides, _registry

Tensor = torch.Tensor
MAY_REARRANGE = frozenset((MaskedBias, NeighborhoodMask))
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_NO_BAND = Band(None, None, False)
_BLIND_TO_POSITIONS = ("softcap", "sinks")
# In multiply-adds of Q K^T. An H100 attends to this many in about a millisecond, which hides the
# host's time for the moves; bricks are known to save their time, so they need less.
_LEAST_WORK_TO_COMPACT, _LEAST_WORK_SAVED_BY_BRICKS = 2**37, 2**34
# Copying a key and its value takes as long as about 430 queries take over them. So with this
# many, a mask that keeps every key loses 5%. One that is the same for all heads is likely to be
# padding, which gains nothing, and needs four times as many.
_LEAST_QUERIES_A_KEY = 8000


class Rearranged(NamedTuple):
    inputs: tuple[Tensor, Tensor, Tensor, AttentionBias]
    queries: Order | None = None
    settings: _overrides.Settings | None = None  # For a call that names no op.

    def results(self, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """In the caller's order."""
        if self.queries is None:
            return out, lse
        if lse is None:
            return moved([out], self.queries.inverse)[0].contiguous(), None
        out, by_row = moved([out, _rows_first(lse)], self.queries.inverse)
        return out.contiguous(), _rows_last(by_row)


def rearranged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any,
    p: float,
    op: Any,
    keywords: Mapping[str, Any] | None,
) -> Rearranged | None:
    """None for a call that is to run as it is, where any fault in it is then found."""
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and key.ndim > 2):
        return None
    is_grid = type(attn_bias) is NeighborhoodMask
    if not (_bricks_pay if is_grid else _is_long)(query, key, attn_bias):
        return None
    # Dropout is drawn by position too.
    allowed = *_BLIND_TO_POSITIONS, "precision" if is_grid else MAX_SCORES
    given = [name for name, x in (keywords or {}).items() if x is not None]
    if not isinstance(p, (int, float)) or p != 0 or any(name not in allowed for name in given):
        return None
    is_usual = query.ndim == key.ndim <= 5 and _are_ordinary(query, key, value)
    if not (is_usual and _takes_any_mask(op)):
        return None
    if not (is_grid or _depends_on_keys_alone(attn_bias, key)):
        return None
    spec = None if is_grid else lower(attn_bias, query, key)
    if spec is not None and not _compaction_pays(query, key, spec):
        return None
    query, key, value = autocast.cast_inputs(query, key, value)
    check_tensors(query, key, value, 0)
    if spec is None:
        return _in_bricks(query, key, value, attn_bias)
    return _compacted(query, key, value, spec)


def _at_least(size: int, least: int) -> bool:
    """It puts no guard on a symbolic size, for which it says no."""
    if not is_intercepted():
        return size >= least
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return not isinstance(size, Tensor) and statically_known_true(size >= least)  # As under jit.


def _are_ordinary(*tensors: Any) -> bool:
    return all(
        (type(x) in PLAIN_TYPES or (torch.compiler.is_compiling() and not is_sharded(x)))
        and isinstance(x, Tensor)
        and x.dtype in _DTYPES
        and x.layout == torch.strided
        and not x.is_nested
        for x in tensors
    )


def _takes_any_mask(op: Any) -> bool:
    """A forced op must not be refused a mask that the caller never gave it."""
    text = _overrides.state.text
    if op is None and not text:
        return True
    if torch.compiler.is_dynamo_compiling():  # It cannot resolve names.
        return False
    forced: tuple[Any, ...]
    if op is None or isinstance(op, (str, _overrides.Settings)):
        forced = _overrides.parse(text if op is None else _overrides.with_rule(text, op))[:2]
    else:
        forced = (*_registry.split_ops(op), *_overrides.parse(text)[:2])
    return all(
        x is None or (issubclass(x, GeneralOp) and not x._style.reads_inputs) for x in forced
    )


def _bricks_pay(query: Tensor, key: Tensor, mask: NeighborhoodMask) -> bool:
    if mask._in_bricks is None or query.is_nested or key.is_nested or query.ndim != key.ndim:
        return False
    tokens = mask.shape[-1]
    if query.shape[1] != tokens or key.shape[1] != tokens or query.device != mask.device:
        return False
    least = 1 if query.is_cpu else _LEAST_WORK_SAVED_BY_BRICKS
    return _at_least(query.numel() * mask._saved_keys, least)


def _in_bricks(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Rearranged:
    queries = Order(mask._query_origins, mask._query_places)
    keys = Order(mask._key_origins, mask._key_places)
    (q,), (k, v) = moved([query], queries), moved([key, value], keys)
    return Rearranged((q, k, v, mask._in_bricks), queries)


def _is_long(query: Tensor, key: Tensor, attn_bias: MaskedBias) -> bool:
    """All that a short call pays for. `portable` on a CPU gathers the kept keys by itself."""
    if not query.is_cuda or key.is_nested:
        return False
    return _at_least(query.numel() * key.shape[1], _LEAST_WORK_TO_COMPACT)


def _depends_on_keys_alone(attn_bias: MaskedBias, key: Tensor) -> bool:
    """But for a band."""
    mask, bias, base = attn_bias.mask, attn_bias.bias, attn_bias.base
    is_band = base is None or (
        isinstance(base, _BatchedBias)
        and type(base).materialize is AttentionBias.materialize
        and base._tensor() is None
    )
    return is_band and _is_by_key(mask, key) and (bias is None or _is_by_key(bias, key))


def _compaction_pays(query: Tensor, key: Tensor, spec: MaskSpec) -> bool:
    assert spec.dense is not None
    _, groups, heads, _, keys = spec.dense.shape
    is_shared = query.ndim == 5 and heads == 1 and (key.shape[3] == 1 or is_expanded(key))
    seeing = _queries_a_key(query, key, spec.band) * (query.shape[3] if is_shared else 1)
    is_padding = groups == 1 and heads == 1
    return keys != 1 and _at_least(seeing, _LEAST_QUERIES_A_KEY * (4 if is_padding else 1))


def _queries_a_key(query: Tensor, key: Tensor, band: Band | None) -> int:
    """About how many of one head have a key within their band, on average."""
    queries, keys = query.shape[1], key.shape[1]
    if band is None:
        return queries
    low, high = band.diagonals(queries, keys)
    reached = smaller(keys, queries + high) - larger(low, 0)
    return smaller(queries // 2, high - low + 1) * reached // keys


def _is_by_key(x: Any, key: Tensor) -> bool:
    if not isinstance(x, Tensor) or is_sharded(x) or x.is_nested or not x.ndim:
        return False
    return x.shape[-1] == key.shape[1] and (x.ndim == 1 or x.shape[-2] == 1)


def _compacted(query: Tensor, key: Tensor, value: Tensor, spec: MaskSpec) -> Rearranged:
    """The kept keys stay in their order, so a query's band becomes one range of them."""
    assert spec.dense is not None
    queries, keys, rank = query.shape[1], key.shape[1], query.ndim
    diagonals = (spec.band or _NO_BAND).diagonals(queries, keys)
    found = rows.compact(spec.dense[:, :, :, 0], queries, *diagonals)
    heads = query.shape[3] if rank == 5 and spec.dense.shape[2] > 1 else 0
    by_key = [key, value]
    if spec.bias is not None:
        leading = [
            max(pair) for pair in zip(spec.bias.shape[:3], spec.dense.shape[:3], strict=True)
        ]
        by_key.append(spec.bias.expand(*leading, 1, keys).permute(0, 4, 1, 2, 3))
    k, v, *biases = moved(by_key, Order(found.order, found.places), heads)

    def in_rank(x: Tensor) -> Tensor:
        return x.squeeze(tuple(range(rank - 2, 3)))

    bias = in_rank(biases[0].permute(0, 2, 3, 4, 1)) if biases else None
    ranges = Ranges(in_rank(found.starts[..., None]), in_rank(found.ends[..., None]))
    inputs = query, k, v, MaskedBias(KeyRangeMask._of(ranges), bias)
    return Rearranged(inputs, settings=_overrides.Settings(has_compacted_keys=True))


def _rows_first(lse: Tensor) -> Tensor:
    return lse.movedim(-1, 1).unsqueeze(-1)


def _rows_last(x: Tensor) -> Tensor:
    return x.squeeze(-1).movedim(1, -1)
