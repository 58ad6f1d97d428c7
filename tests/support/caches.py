"""Caches as servers hold them: with a page axis, or in float8 with scales."""

from typing import NamedTuple

import cases
import oracle
import pytest
import torch

import fmha
from fmha import attn_bias as ab

PAGED = ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
PAGE = 16
Q_LENGTHS = cases.sized([1, 0, 3, 150, 1, 2], [1, 0, 2, 1])
K_LENGTHS = cases.sized([700, 9, 65, 290, 0, 16], [50, 9, 17, 0])
FORMATS = {
    "e4m3fn": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
}


def _among_junk(x, shape, index):
    """A copy of `x`, at `index` of a tensor that is otherwise NaN, or -1 if it holds words."""
    junk = torch.nan if x.is_floating_point() else -1
    whole = torch.full(shape, junk, device=x.device).to(x.dtype)
    return whole[index].copy_(x)


def _heads_first(x):
    return x if x.ndim < 3 else x.transpose(1, 2).contiguous().transpose(1, 2)


# From [pages, page_size, ...], the same values as they lie in some server.
PAGINGS = {
    "end-to-end": lambda x: x,
    "sliced": lambda x: _among_junk(x, (len(x), 2, *x.shape[1:]), (slice(None), 1)),
    "heads-first": _heads_first,
    "padded": lambda x: _among_junk(
        x, (len(x), x.shape[1] + 3, *x.shape[2:]), (slice(None), slice(x.shape[1]))
    ),
    "rows-first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


def paged(page_size=PAGE, cls=PAGED):
    return cases.paged(cls, Q_LENGTHS, K_LENGTHS, page_size)


def in_pages(x, paging="sliced", page_size=PAGE):
    """From ``[1, rows, ...]``."""
    return PAGINGS[paging](x[0].unflatten(0, (-1, page_size)))


class Coded(NamedTuple):
    codes: torch.Tensor
    scale: object  # As it is passed.
    real: torch.Tensor  # In float64.


def coded(x, form="row", dtype=torch.float8_e4m3fn):
    """A float8 cache near `x`. Rows that are not finite get NaN, as their codes and their scale."""
    x = x.double()
    is_used = x.isfinite().all(-1)
    shape = {"row": x.shape[:-1], "head": x.shape[2:-1]}.get(form, ())
    scale = (0.02 + 0.1 * torch.rand(shape)).to(x.device)
    scale = scale.where(is_used, torch.nan) if form == "row" else scale
    factor = 1.0 if form == "absent" else scale.double()[..., None]
    codes = (x / factor).where(is_used[..., None], torch.nan).float().to(dtype)
    given = None if form == "absent" else scale.item() if form == "number" else scale
    return Coded(codes, given, codes.double() * factor)


def attend(op, q, k, v, bias=None, *, partial=False, **options):
    """The output and LSE by name. Skips the test if the forward op refuses the call."""
    for reason in fmha.explain(q, k, v, bias, op=op, **options).candidates[0].reasons:
        pytest.skip(f"{op.NAME}: {reason}")
    function = fmha.memory_efficient_attention_forward_requires_grad
    if partial:
        function = fmha.memory_efficient_attention_partial
    return dict(zip(("out", "lse"), function(q, k, v, bias, op=op, **options), strict=True))


def check_float8(op, q, k, v, bias, form="row", dtype=torch.float8_e4m3fn, paging=None, **options):
    """Judges `op` on float8 codes of `k` and `v` against float64 on what they stand for."""
    keys, values = coded(k, form, dtype), coded(v, form, dtype)
    given = [keys.codes, values.codes, keys.scale, values.scale]
    if paging is not None:
        count = 4 if form == "row" else 2
        given[:count] = [in_pages(x, paging) for x in given[:count]]
    results = attend(op, q, *given[:2], bias, k_scale=given[2], v_scale=given[3], **options)
    options.pop("partial", None)
    oracle.assert_accurate(results, q, keys.real, values.real, bias, **options)
