"""The registered ops, inputs for them, and `check`, which runs one on the other.

Every new dtype, head size or dropout setting costs a kernel compile, so tests vary those in few
places and otherwise use `DTYPE` and `HEAD`.
"""

import itertools
from typing import NamedTuple

import oracle
import pytest
import torch

import fmha
from fmha import attn_bias as ab
from fmha._spec.target import target_of

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
_FOR_GPU = target_of(DEVICE).is_gpu  # Also under hip_stand_in, whose tensors are on the CPU.
DTYPE = torch.float16 if _FOR_GPU else torch.float32
HEAD = 64 if _FOR_GPU else 32
CAUSAL = ab.LowerTriangularMask()


def sized(gpu, cpu):
    """Sizes that cross the GPU's tiles, or smaller ones that Triton's interpreter can afford."""
    return gpu if _FOR_GPU else cpu


def _runnable(ops):
    return [op for op in dict.fromkeys(ops) if not op.unavailable_reasons(target_of(DEVICE))]


def _backward_of(forward):
    own = [op for op in BACKWARD_OPS if op.__module__.split(".")[:3] == _package(forward)]
    return own[0] if own else fmha.portable.BwOp


def _package(op):
    return op.__module__.split(".")[:3]


_FORWARDS = _runnable([*fmha.ALL_FW_OPS, fmha.reference.FwOp])
# Those with FP8 products take only calls that ask for them: see ops/test_ops_float8.py.
FLOAT8_OPS = [op for op in _FORWARDS if op.SUPPORTS_FLOAT8_QUERY]
FORWARD_OPS = [op for op in _FORWARDS if op not in FLOAT8_OPS]
BACKWARD_OPS = _runnable([*fmha.ALL_BW_OPS, fmha.reference.BwOp])
OPS = [(forward, _backward_of(forward)) for forward in FORWARD_OPS]
REFERENCE = (fmha.reference.FwOp, fmha.reference.BwOp)
UNGUARDED = fmha.ck.BwOp  # It trusts the LSE at any size of scores, so runs only when forced.
every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op[0].NAME)


def randn(*shape, dtype=DTYPE):
    return torch.randn(*shape).to(DEVICE, dtype)


def qkv(batch, queries, keys, heads=(2,), head=HEAD, value_head=None, dtype=DTYPE):
    """Rank 3, 4 or 5, by the length of `heads`. In rank 5 a group shares one key head."""
    key_heads = (heads[0], 1) if len(heads) == 2 else heads
    return (
        randn(batch, queries, *heads, head, dtype=dtype),
        randn(batch, keys, *key_heads, head, dtype=dtype),
        randn(batch, keys, *key_heads, value_head or head, dtype=dtype),
    )


def _misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _swapped(first, second):
    return lambda x: x.transpose(first, second).contiguous().transpose(first, second)


# Tensors of the same shape that lie differently in memory. The last ones also change the values.
VIEWS = {
    "heads-first": _swapped(1, 2),
    "length-first": _swapped(0, 1),
    "length-last": _swapped(1, -1),
    "unbound": lambda x: torch.stack([x + torch.nan, x, x + torch.nan], dim=2)[:, :, 1],
    "odd-stride": lambda x: torch.nn.functional.pad(x, (0, 3), value=torch.nan)[..., :-3],
    "misaligned": _misaligned,
    "expanded-batch": lambda x: x[:1].expand_as(x),
    "expanded-heads": lambda x: x[:, :, :1].expand_as(x),
    "expanded-length": lambda x: x[:, :1].expand_as(x),
}


def require(op, q, k, v, bias=None, **options):
    """Skips the test unless both halves of `op` claim these inputs."""
    for half in op:
        if half and (reasons := half.not_supported_reasons(fmha.Inputs(q, k, v, bias, **options))):
            assert not any("invalid" in reason for reason in reasons), reasons
            pytest.skip(f"{half.NAME}: {reasons[0]}")


def run(op, q, k, v, bias=None, grad_out=None, grad_lse=None, **options):
    """By name: the output and gradients of `op`, and with `grad_lse` the LSE too."""
    leaves = {name: x.detach().requires_grad_() for name, x in [("dq", q), ("dk", k), ("dv", v)]}
    inputs = (*leaves.values(), bias)
    tensor = oracle.bias_tensor(bias)
    if tensor is not None and tensor.requires_grad:
        leaves["dbias"] = tensor
    if (sinks := options.get("sinks")) is not None and sinks.requires_grad:
        leaves["dsinks"] = sinks
    leaves |= getattr(options.get("score_mod"), "trained", {})
    require(op, *inputs, **options, is_partial=grad_lse is not None)
    if grad_lse is None:
        results = {"out": fmha.memory_efficient_attention(*inputs, **options, op=op)}
        grads = [torch.ones_like(results["out"]) if grad_out is None else grad_out]
    else:
        out, lse = fmha.memory_efficient_attention_partial(*inputs, **options, op=op, keys_after=0)
        results, grads = {"out": out, "lse": lse}, [grad_out.to(out.dtype), grad_lse.to(lse.dtype)]
    gradients = torch.autograd.grad([*results.values()], [*leaves.values()], grads)
    return results | dict(zip(leaves, gradients, strict=True))


def check(op, q, k, v, bias=None, *, grad_out=None, through_lse=False, **options):
    """Runs `op` forward and backward, judges every result against float64, and returns them."""
    if grad_out is None:
        grad_out = torch.randn(*q.shape[:-1], v.shape[-1]).to(q)
    grad_lse = None
    if through_lse:
        grad_lse = torch.randn(q.shape[0], *(q.shape[2:-1] or [1]), q.shape[1]).to(q)
    results = run(op, q, k, v, bias, grad_out, grad_lse, **options)
    if not through_lse:
        assert results["out"].dtype == q.dtype
        with torch.no_grad():
            _, results["lse"] = fmha.memory_efficient_attention_forward_requires_grad(
                q, k, v, bias, **options, op=op[0]
            )
    assert results["out"].is_contiguous()
    assert results["lse"].dtype == torch.promote_types(q.dtype, torch.float32)
    oracle.assert_accurate(results, q, k, v, bias, grad_out, grad_lse, **options)
    return results


def reference_factors(q, k, bias, p, seed):
    """Dropout's factor on each score, read from the reference op through one-hot values."""
    keys, k = k.shape[1], k.expand(-1, -1, *q.shape[2:-1], -1)
    one_hot = torch.eye(keys, device=DEVICE).view(keys, *[1] * (k.ndim - 3), keys)
    values = one_hot.expand(*k.shape[:-1], keys).contiguous()
    zeros = [torch.zeros(x.shape, device=DEVICE) for x in (q, k)]
    torch.manual_seed(seed)
    kept = fmha.memory_efficient_attention(*zeros, values, bias, p, op=REFERENCE) != 0
    return kept.movedim(1, -2).double() / (1 - p)


def check_with_dropout(op, q, k, v, bias, p, mask=None, **options):
    if op[0].DROPOUT_GENERATOR != REFERENCE[0].DROPOUT_GENERATOR:
        pytest.skip("draws from a generator of its own")
    grad_out = randn(*q.shape, dtype=q.dtype)
    torch.manual_seed(7)
    results = run(op, q, k, v, bias, grad_out, p=p, **options)
    factors = reference_factors(q, k, mask, p, seed=7)
    oracle.assert_accurate(results, q, k, v, bias, grad_out, factors=factors, **options)


class Masked(NamedTuple):
    """A bias with the sizes of the tensors that it fits."""

    bias: object
    batch: int
    queries: int
    keys: int

    def inputs(self, **options):
        """q, k, v and the bias, with NaN or inf in every key row that no sequence owns."""
        q, k, v = qkv(self.batch, self.queries, self.keys, **options)
        unused = ~self.owned_keys().to(k.device)
        k[:, unused], v[:, unused] = torch.nan, torch.nan
        v[:, unused, ..., 0] = torch.inf
        return q, k, v, self.bias

    def owned_keys(self):
        bias = oracle.innermost(self.bias)
        is_varlen = isinstance(bias, ab.VARLEN_BIASES)
        owned = torch.full((self.keys,), not is_varlen)
        for _, rows in oracle.sequences(bias) if is_varlen else ():
            owned[rows] = True
        return owned


def packed(cls, q_lengths, k_lengths=None, window=None):
    base = ab.BlockDiagonalMask.from_seqlens(q_lengths, k_lengths, device=DEVICE)
    extra = () if window is None else (None, window)
    bias = cls(base.q_seqinfo, base.k_seqinfo, *extra)
    return Masked(bias, 1, sum(q_lengths), sum(k_lengths or q_lengths))


def padded(cls, q_lengths, k_lengths, *window):
    slot = max(k_lengths) + 5
    build = cls.from_seqlens_local if window else cls.from_seqlens
    bias = build(q_lengths, slot, k_lengths, *window, device=DEVICE)
    return Masked(bias, 1, sum(q_lengths), slot * len(k_lengths))


def gappy(cls, q_lengths, k_lengths):
    """Keys in reverse order with gaps between, but the first sequence overlaps the last."""
    *starts, total = itertools.accumulate([3, *(n + 7 for n in reversed(k_lengths))])
    starts = [5, *reversed(starts[:-1])]
    bias = cls.from_seqlens(q_lengths, [*starts, total], k_lengths, device=DEVICE)
    return Masked(bias, 1, sum(q_lengths), total)


def paged(cls, q_lengths, k_lengths, page_size=16):
    """Shuffled pages. The first and last sequences share one, and unused entries are -1."""
    from_offset = issubclass(cls, ab.PagedBlockDiagonalGappyKeysMask)
    offsets = [(5 + 9 * s) * from_offset for s in range(len(k_lengths))]
    used = [-(-(offset + n) // page_size) for offset, n in zip(offsets, k_lengths, strict=True)]
    cache_pages = sum(used) + 2
    table = torch.full((len(used), max(used) + 1), -1, dtype=torch.int32)
    for s, pages in enumerate(torch.randperm(cache_pages)[: sum(used)].split(used)):
        table[s, : len(pages)] = pages
    if used[0] and used[-1]:
        table[-1, 0] = table[0, 0]
    lengths = (q_lengths, offsets, k_lengths) if from_offset else (q_lengths, k_lengths)
    bias = cls.from_seqlens(*lengths, table.to(DEVICE), page_size)
    return Masked(bias, 1, sum(q_lengths), cache_pages * page_size)


M, N = sized((391, 530), (70, 101))
WINDOW = sized(150, 21)
PATCH = sized(128, 32)
# Ragged, with a sequence that has no queries, one with nothing, and two equal neighbours.
Q_LENGTHS = sized([193, 0, 1, 0, 64, 64, 290], [33, 0, 1, 0, 5, 5, 67])
K_LENGTHS = sized([257, 40, 131, 0, 64, 64, 401], [50, 9, 18, 0, 5, 5, 70])
# Some sequences have more queries than keys, or no key at all.
FEW_KEYS = sized([100, 40, 0, 0, 64, 64, 401], [20, 9, 0, 0, 5, 5, 70])


def patchwork(*shape):
    """A bool mask ``[..., queries|1, keys]`` with empty, full and partial tiles of every size.

    Each square of `PATCH` entries is one of those three, or has a single visible entry, or a single
    hidden one. Half of the squares of twice that size are all empty or all full.
    """

    def by_square(side, kinds):
        squares = torch.randint(kinds, (*shape[:-2], *(-(-n // side) for n in shape[-2:])))
        squares = squares.repeat_interleave(side, -1).repeat_interleave(side, -2)
        return squares[..., : shape[-2], : shape[-1]]

    noise, small, large = torch.rand(shape), by_square(PATCH, 5), by_square(2 * PATCH, 6)
    rare = 1.5 / (min(PATCH, shape[-2]) * PATCH)
    visible = noise < torch.tensor([0, 1, 0.5, rare, 1 - rare])[small]
    return ((visible & (large > 1)) | (large == 2)).to(DEVICE)


def scattered_ranges(*shape, keys):
    """``[..., queries, R]`` ranges that drift with the query; some are empty, some overlap."""
    *outer, queries, count = shape
    steps = torch.randint(keys, (*outer, -(-queries // PATCH), count))
    start = steps.repeat_interleave(PATCH, -2)[..., :queries, :] - keys // 4
    start = start + torch.randint(9, shape)
    end = start + (keys // (count + 1) + torch.randint(9, shape)) * (torch.rand(shape) < 0.995)
    end[..., queries // 2 : queries // 2 + 3, :] = start[..., queries // 2 : queries // 2 + 3, :]
    return ab.KeyRangeMask(start.clamp(0, keys), end.clamp(0, keys), device=DEVICE)


def _masked_bias():
    bias = randn(1, 1, N).requires_grad_()
    return Masked(ab.MaskedBias(patchwork(1, M, N), bias, base=CAUSAL), 2, M, N)


def _with_tensor():
    return Masked(CAUSAL.add_bias(randn(M, N).requires_grad_()), 2, M, N)


def _by_class(build, classes, *arguments):
    return {cls.__name__: lambda cls=cls: build(cls, *arguments) for cls in classes}


def _batched(cls, *arguments):
    return Masked(cls(*arguments), 2, M, N)


def _family(base):
    return [base, *base.__subclasses__()[:1]]


# Builders of one instance of each bias class, by its name.
MASKS = {
    "none": lambda: Masked(None, 2, M, N),
    "LowerTriangularMaskWithTensorBias": _with_tensor,
    "MaskedBias": _masked_bias,
    "TileMask": lambda: Masked(ab.TileMask.from_dense(patchwork(M, N)), 2, M, N),
    "NeighborhoodMask": lambda: Masked(
        ab.NeighborhoodMask(sized((17, 23), (7, 10)), (3, 4), device=DEVICE), 2, M, M
    ),
    "KeyRangeMask": lambda: Masked(scattered_ranges(2, M, 2, keys=N), 2, M, N),
    **_by_class(_batched, [ab.LowerTriangularMask, ab.LowerTriangularFromBottomRightMask]),
    **_by_class(_batched, [ab.LowerTriangularFromBottomRightLocalAttentionMask], WINDOW),
    **_by_class(_batched, [ab.LocalAttentionFromBottomRightMask], WINDOW, 7),
    **_by_class(packed, _family(ab.BlockDiagonalMask), Q_LENGTHS, FEW_KEYS),
    **_by_class(packed, [ab.BlockDiagonalCausalFromBottomRightMask], Q_LENGTHS, K_LENGTHS),
    **_by_class(
        packed,
        [
            ab.BlockDiagonalCausalLocalAttentionMask,
            ab.BlockDiagonalCausalLocalAttentionFromBottomRightMask,
        ],
        Q_LENGTHS,
        K_LENGTHS,
        WINDOW,
    ),
    **_by_class(padded, _family(ab.BlockDiagonalPaddedKeysMask), Q_LENGTHS, FEW_KEYS),
    **_by_class(
        padded, [ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask], Q_LENGTHS, K_LENGTHS, WINDOW
    ),
    **_by_class(
        padded, [ab.BlockDiagonalLocalAttentionPaddedKeysMask], Q_LENGTHS, FEW_KEYS, WINDOW, 7
    ),
    **_by_class(gappy, _family(ab.BlockDiagonalGappyKeysMask), Q_LENGTHS, FEW_KEYS),
    **_by_class(paged, _family(ab.PagedBlockDiagonalPaddedKeysMask), Q_LENGTHS, FEW_KEYS),
    **_by_class(paged, _family(ab.PagedBlockDiagonalGappyKeysMask), Q_LENGTHS, K_LENGTHS),
}
# One causal mask for each way of storing keys.
LAYOUTS = {
    "batched": MASKS["LowerTriangularFromBottomRightMask"],
    "packed": MASKS["BlockDiagonalCausalMask"],
    "padded": MASKS["BlockDiagonalCausalWithOffsetPaddedKeysMask"],
    "gappy": MASKS["BlockDiagonalCausalWithOffsetGappyKeysMask"],
    "paged": MASKS["PagedBlockDiagonalCausalWithOffsetPaddedKeysMask"],
}
