"""Calls for hypothesis to draw. A `Call` is plain data, so a failure prints as its own recipe."""

import copy
import itertools
from dataclasses import dataclass

import cases
import torch
from cases import DEVICE, VIEWS, randn, sized
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import fmha
from fmha import attn_bias as ab
from fmha.common import MaskPart

_EDGES = sized([16, 32, 64, 128, 192, 256, 384], [16, 32, 64, 128])
lengths = st.integers(0, 9) | st.builds(sum, st.tuples(st.sampled_from(_EDGES), st.integers(-1, 1)))
_reaches = st.sampled_from([0, 1, 15, 16, 63, 64, 130, 2**40])
MOST_SEQUENCES = 4
HEAD_SIZES = [(64, 64), (128, 128), (32, 32), (40, 40), (256, 256), (192, 128), (24, 64), (20, 20)]
HEAD_SIZES += [(1, 1), (320, 320)]

# For each layout, its classes without and with causality, and the part that an op must declare.
_LAYOUTS = {
    "packed": (ab.BlockDiagonalMask, ab.BlockDiagonalCausalMask, MaskPart.PACKED),
    "padded": (
        ab.BlockDiagonalPaddedKeysMask,
        ab.BlockDiagonalCausalWithOffsetPaddedKeysMask,
        MaskPart.PADDED,
    ),
    "gappy": (
        ab.BlockDiagonalGappyKeysMask,
        ab.BlockDiagonalCausalWithOffsetGappyKeysMask,
        MaskPart.GAPPY,
    ),
    "paged": (
        ab.PagedBlockDiagonalPaddedKeysMask,
        ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask,
        MaskPart.PAGED,
    ),
    "paged-gappy": (
        ab.PagedBlockDiagonalGappyKeysMask,
        ab.PagedBlockDiagonalCausalWithOffsetGappyKeysMask,
        MaskPart.PAGED,
    ),
}
_MASKS = {
    "bool": MaskPart.DENSE,
    "numeric": MaskPart.DENSE,
    "tiles": MaskPart.TILES,
    "ranges": MaskPart.RANGES,
}
_SAME_VALUES = [name for name in VIEWS if not name.startswith("expanded")]
_FILLS = {"-inf": -torch.inf, "-1e4": -1e4, "-1e9": -1e9, "min": None}


class _Subclass(torch.Tensor):
    pass


# The same values, in tensors that are not plain memory. Gradients pass through them.
DISGUISES = {
    "subclass": lambda x: x.as_subclass(_Subclass),
    "negated": lambda x: torch._neg_view(-x),
    "awaited": lambda x: _Awaited.apply(x),
}


class _Awaited(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return AsyncCollectiveTensor(x.detach())

    @staticmethod
    def backward(ctx, grad):
        return grad


@dataclass(frozen=True)
class Call:
    seed: int
    dtype: torch.dtype
    heads: tuple  # None, one or two axes.
    # "own", or one for a group: "shared" as it is, "expanded", or "sliced" from an expanded leaf.
    key_heads: str
    head_sizes: tuple
    layout: str
    batch: int  # Without a layout.
    lengths: tuple  # The queries and keys of each sequence.
    page_size: int
    band: str | None
    reaches: tuple
    mask: str | None
    mask_axes: tuple  # Which axes of the scores it has in full.
    bias: str | None
    bias_axes: tuple
    fill: str | None  # What stands in two fifths of the bias.
    spread: float  # The standard deviation of the scores, at the default scale.
    disguises: tuple  # Of q, k, v, the output's gradient, and the other tensors.
    is_rewritten: bool  # The layout was built for other lengths, then changed in place.
    views: tuple  # Of q, k, v, the output's gradient and the bias.
    scale: float | None
    p: float
    softcap: float | None
    alibi: bool
    sinks: bool
    is_partial: bool
    deterministic: bool
    is_traced: bool
    trained: frozenset

    def build(self):
        """q, k, v, the bias, the part of it that places the sequences, and the options."""
        torch.manual_seed(self.seed)
        masked = self._positions()
        q = randn(masked.batch, masked.queries, *self.heads, self.head_sizes[0], dtype=self.dtype)
        key_heads = self.heads if self.key_heads == "own" else (*self.heads[:-1], 1)
        k, v = (
            randn(masked.batch, masked.keys, *key_heads, size, dtype=self.dtype)
            for size in self.head_sizes
        )
        q, k = q * self.spread**0.5, k * self.spread**0.5
        unused = ~masked.owned_keys().to(DEVICE)
        k[:, unused] = v[:, unused] = torch.nan
        q, k, v = (self.viewed(name, x) for name, x in zip("qkv", (q, k, v), strict=True))
        scores = (masked.batch, *self.heads, masked.queries, masked.keys)
        bias = self._combined(masked.bias, self._mask(scores), self._bias(scores))
        options = {"scale": self.scale, "softcap": self.softcap}
        if self.alibi:
            options["alibi_slopes"] = torch.rand(self.heads or (1,), device=DEVICE) / 8
        if self.sinks:
            sinks = randn(self.heads or (1,), dtype=torch.promote_types(self.dtype, torch.float32))
            options["sinks"] = sinks.requires_grad_("sinks" in self.trained)
        return q, k, v, bias, masked.bias, options

    def viewed(self, name, x):
        view = self.views[["q", "k", "v", "grad_out", "bias"].index(name)]
        return (VIEWS[view](x) if view else x).detach().requires_grad_(name in self.trained)

    def disguised(self, name, x):
        disguise = self.disguises[["q", "k", "v", "grad_out", "others"].index(name)]
        is_numeric = isinstance(x, torch.Tensor) and x.is_floating_point()
        return DISGUISES[disguise](x) if disguise and is_numeric else x

    def as_passed(self, bias):
        """An equal bias, with the drawn disguise and history."""
        if isinstance(bias, ab.MaskedBias):
            parts = map(self.as_passed, (bias.mask, bias.bias))
            return ab.MaskedBias(*parts, base=self.as_passed(bias.base))
        if isinstance(bias, ab.LowerTriangularMaskWithTensorBias):
            return ab.LowerTriangularMaskWithTensorBias(self.as_passed(bias._bias))
        if isinstance(bias, ab.VARLEN_BIASES) and self.is_rewritten:
            bias = copy.copy(bias)
            bias.q_seqinfo, bias.k_seqinfo = map(_rewritten, (bias.q_seqinfo, bias.k_seqinfo))
        return self.disguised("others", bias)

    def _positions(self):
        q_lengths, k_lengths = map(list, zip(*self.lengths, strict=True))
        window = min(self.reaches[0], 2**20) + 1
        if self.layout == "batched":
            bias = {
                None: None,
                "causal": ab.LowerTriangularMask(),
                "bottom-right": ab.LowerTriangularFromBottomRightMask(),
                "window": ab.LowerTriangularFromBottomRightLocalAttentionMask(window),
                "two-sided": ab.LocalAttentionFromBottomRightMask(*self.reaches),
            }[self.band]
            return cases.Masked(bias, self.batch, q_lengths[0], k_lengths[0])
        cls = _LAYOUTS[self.layout][self.band is not None]
        if self.layout == "packed":
            if self.band in (None, "causal"):
                return cases.packed(cls, q_lengths, k_lengths)
            cls, window = {
                "bottom-right": (ab.BlockDiagonalCausalFromBottomRightMask, None),
                "window": (ab.BlockDiagonalCausalLocalAttentionMask, window),
                "two-sided": (ab.BlockDiagonalCausalLocalAttentionFromBottomRightMask, window),
            }[self.band]
            return cases.packed(cls, q_lengths, [*map(max, q_lengths, k_lengths)], window)
        if self.layout == "padded":
            cls, *extra = {
                "window": (ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask, window),
                "two-sided": (ab.BlockDiagonalLocalAttentionPaddedKeysMask, *self.reaches),
            }.get(self.band, (cls,))
            return cases.padded(cls, q_lengths, k_lengths, *extra)
        if self.layout == "gappy":
            return cases.gappy(cls, q_lengths, k_lengths)
        return cases.paged(cls, q_lengths, k_lengths, self.page_size)

    def _mask(self, scores):
        shape = _broadcast(scores, self.mask_axes)
        if self.mask is None or 0 in scores:
            return None
        if self.mask == "ranges":
            count = 1 + self.seed % 4
            return cases.scattered_ranges(*shape[:-2], scores[-2], count, keys=scores[-1])
        visible = cases.patchwork(*shape[:-1], scores[-1])
        if self.mask == "tiles":
            return ab.TileMask.from_dense(visible)
        return visible if self.mask == "bool" else visible * -3

    def _bias(self, scores):
        if self.bias is None:
            return None
        dtype = torch.float32 if self.bias == "float32" else self.dtype
        bias = randn(*_broadcast(scores, self.bias_axes), dtype=dtype)
        if self.fill:
            fill = _FILLS[self.fill] or torch.finfo(dtype).min
            fill = fill if fill == -torch.inf else max(fill, torch.finfo(dtype).min)
            bias.masked_fill_(torch.rand(bias.shape, device=DEVICE) < 0.4, fill)
        return self.viewed("bias", bias)

    def _combined(self, base, mask, bias):
        """In the plainest form that says it."""
        if mask is None and bias is None:
            return base
        if base is None and mask is None:
            return bias
        if base is None and bias is None and self.mask != "numeric":
            return mask
        if mask is None and type(base) is ab.LowerTriangularMask:
            return base.add_bias(bias)
        return ab.MaskedBias(mask, bias, base=base)


def _rewritten(info):
    """Built with the smallest maximum that it could have."""
    count, total = len(info.seqstart_py) - 1, info.seqstart_py[-1]
    if isinstance(info, ab._PaddedSeqLenInfo):
        stale = type(info).from_seqlens_padded([0] * count, info.padding, device=DEVICE)
    elif isinstance(info, ab._GappySeqInfo):
        starts = info.seqstart_py[: count if total < 0 else None]
        stale = type(info).from_seqlens_gappy(starts, [0] * count, total < 0, device=DEVICE)
    else:
        stale = type(info).from_seqlens([(total + s) // count for s in range(count)], device=DEVICE)
        stale.seqstart.copy_(info.seqstart)
        return stale
    stale.seqlen.copy_(info.seqlen)
    return stale


def _broadcast(scores, is_full):
    return [size if full else 1 for size, full in zip(scores[::-1], is_full, strict=False)][::-1]


@st.composite
def calls(draw, op, head_sizes=HEAD_SIZES, dtypes=None, longest=None):
    """Mostly within what the forward `op` declares, so that most get as far as its kernel."""
    anything = draw(st.sampled_from([False] * 9 + [True]))

    def one(*choices):
        return draw(st.sampled_from(choices))

    def feature(is_declared, absent, *choices):
        """Absent two times in three."""
        if not (choices and (anything or is_declared)):
            return absent
        return one(*[absent] * 2 * len(choices), *choices)

    def declared(parts):
        return [name for name, part in parts if anything or part in op.SUPPORTED_MASK_PARTS]

    dtypes = dtypes or [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    heads = one((1,), (), (2,), (3,), (1, 2), (2, 1), (2, 3))
    layouts = declared((name, row[-1]) for name, row in _LAYOUTS.items())
    layout = one(*["batched"] * max(len(layouts), 1), *layouts)
    count = 1 if layout == "batched" else draw(st.integers(1, MOST_SEQUENCES))
    own = lengths if longest is None else lengths.map(lambda n: n % longest)
    pairs = st.tuples(own, own) | own.map(lambda n: (n, n))
    axes = st.tuples(*[st.sampled_from([True, True, False])] * 5)
    names = ["q", "k", "v", "bias", "sinks"]
    subsets = [frozenset(x) for n in (0, 1, 2) for x in itertools.combinations(names, n)]
    # The mask of another generator cannot be known. test_ops_dropout.py judges its statistics.
    p = feature(op.SUPPORTS_DROPOUT, 0.0, 0.25) if op.DROPOUT_GENERATOR == "fmha" else 0.0
    return Call(
        seed=draw(st.integers(0, 2**16)),
        dtype=one(*(x for x in dtypes if anything or x in op.SUPPORTED_DTYPES)),
        heads=heads,
        key_heads=one(*["own", "expanded", "sliced", "shared"][: (1, 3, 4)[len(heads)]]),
        head_sizes=one(
            *(x for x in head_sizes if anything or not op.shape_not_supported_reasons(1, 1, *x))
        ),
        layout=layout,
        batch=one(1, 1, 2, 2, 2, 3, 3, 0),
        lengths=tuple(draw(pairs) for _ in range(count)),
        page_size=one(16, 1, 24, 64),
        band=one(None, "causal", "bottom-right", "window", "two-sided"),
        reaches=(draw(_reaches), draw(_reaches)),
        mask=feature(True, None, *declared(_MASKS.items())),
        mask_axes=draw(axes),
        bias=feature(MaskPart.BIAS in op.SUPPORTED_MASK_PARTS, None, "own", "float32"),
        bias_axes=draw(axes),
        fill=one(None, None, *_FILLS),
        spread=feature(op is not fmha.ck.FwOp, 1.0, 1e-3, 5.0, 100.0, 1e4),
        disguises=tuple(feature(True, None, *DISGUISES) for _ in range(5)),
        is_rewritten=one(False, True),
        views=tuple(feature(True, None, *_SAME_VALUES) for _ in range(5)),
        scale=feature(op.SUPPORTS_CUSTOM_SCALE, None, 0.0, 0.03, -0.1),
        p=p,
        softcap=feature(op.SUPPORTS_SOFTCAP, None, 1.5, 30.0),
        alibi=feature(op.SUPPORTS_ALIBI, False, True),
        sinks=feature(True, False, True),
        is_partial=feature(op.SUPPORTS_PARTIAL, False, True) and not p,
        deterministic=feature(True, False, True),
        is_traced=feature(True, False, True),
        trained=one(*[frozenset(names)] * len(subsets), *subsets),
    )
