"""Tile masks from functions and blocks, and `&` and `|`, against the dense masks they stand for."""

import io
import itertools
import pickle
import random

import cases
import numpy as np
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, check, qkv
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import fmha
from fmha import attn_bias as ab
from fmha._spec.mask import Tiles
from fmha.attn_bias import TileMask
from fmha.attn_bias._lowering import lower

PORTABLE = fmha.portable.FwOp, fmha.portable.BwOp
SQUARE = torch.arange(9, device=DEVICE).view(3, 3)


def dense_of(function, *sizes):
    indices = torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in sizes), indexing="ij")
    return function(*indices)


def pooled(dense):
    leading = dense.shape[:-2] or (None, None)
    at = lambda *index: dense[index[-dense.ndim :]]  # noqa: E731
    return TileMask.from_function(at, *leading, *dense.shape[-2:], DEVICE)


def shown(mask, *shape):
    if isinstance(mask, torch.Tensor):
        return mask.expand(shape)
    return mask.materialize(shape, device=DEVICE) == 0


def assert_holds(mask, dense):
    """Its bits both ways round, its cells and its density."""
    assert torch.equal(mask.to_dense(), dense)
    expected = TileMask.from_dense(dense)._tiles()
    for found, wanted in zip(mask._unpooled()._tiles(), expected, strict=True):
        assert torch.equal(*torch.broadcast_tensors(found, wanted))
    assert mask.density == pytest.approx(dense.double().mean().item())


@pytest.mark.parametrize("sizes", [(130, 141), (1, 70), (70, 1), (257, 64), (2, 3)], ids=str)
def test_a_function_that_looks_up_each_entry(sizes):
    dense = cases.patchwork(2, 3, *sizes)
    assert_holds(pooled(dense), dense)


def drawn_function(draw, documents, table):
    def number(depth):
        if depth == 0:
            constant = draw.randint(-150, 150)
            return draw.choice(
                [
                    lambda b, h, q, k: q + constant,
                    lambda b, h, q, k: k + h * 70,
                    lambda b, h, q, k: q - k,
                    lambda b, h, q, k: k - q + constant,
                    lambda b, h, q, k: documents[b, q] - documents[b, k],
                    lambda b, h, q, k: (q / 48).floor().long(),
                ]
            )
        x, y, n, condition = number(depth - 1), number(depth - 1), draw.randint(1, 300), rule(0)
        return draw.choice(
            [
                lambda *i: x(*i) + y(*i),
                lambda *i: -x(*i).abs(),
                lambda *i: x(*i) * y(*i),
                lambda *i: x(*i) // n,
                lambda *i: x(*i) % n,
                lambda *i: x(*i) // -n,
                lambda *i: torch.minimum(x(*i), y(*i)),
                lambda *i: x(*i).clamp(min=n),
                lambda *i: torch.where(condition(*i), x(*i), y(*i)),
                lambda *i: x(*i) & n,
            ]
        )

    def rule(depth):
        x, y = number(depth), number(0)
        leaves = [
            lambda *i: x(*i) < y(*i),
            lambda *i: x(*i) >= 0,
            lambda *i: x(*i) == 0,
            lambda *i: x(*i) // 100 != y(*i) // 100,
            lambda b, h, q, k: table[q // 96, k // 128],
        ]
        return draw.choice(leaves)

    a, b = rule(draw.randint(0, 2)), rule(1)
    return draw.choice(
        [a, lambda *i: a(*i) & b(*i), lambda *i: a(*i) | ~b(*i), lambda *i: a(*i) ^ b(*i)]
    )


def test_drawn_functions():
    documents = (torch.rand(2, 330) < 0.006).cumsum(1).int().to(DEVICE)
    table, draw = (torch.rand(4, 3) < 0.5).to(DEVICE), random.Random(0)
    for _ in range(40):
        function = drawn_function(draw, documents, table)
        mask = TileMask.from_function(function, 2, 2, 260, 330, DEVICE)
        assert torch.equal(mask.to_dense(), dense_of(function, 2, 2, 260, 330))


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, q, k: q.to(torch.uint8) >= k,
        lambda b, h, q, k: (q - k).int() * 2**24 >= 0,
        lambda b, h, q, k: torch.stack([q, k]).amax(0) < 70,
        lambda b, h, q, k: SQUARE[1, q % 3] + SQUARE[2][k % 3] > 12,
    ],
    ids=["narrow", "overflowing", "untraceable", "indexing"],
)
def test_a_function_means_what_pytorch_computes(function):
    mask = TileMask.from_function(function, None, None, 400, 300, DEVICE)
    assert_holds(mask, dense_of(function, 1, 1, 400, 300)[0, 0])


class LiveBytes(TorchDispatchMode):
    """The most that the results of operations take at one time."""

    peak = 0

    def __enter__(self):
        self.storages = {}
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        for x in _pytree.tree_leaves(results):
            if isinstance(x, torch.Tensor):
                storage = x.untyped_storage()
                reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
                self.storages[reference] = storage.nbytes()
        self.storages = {x: size for x, size in self.storages.items() if not x.expired()}
        self.peak = max(self.peak, sum(self.storages.values()))
        return results


def test_a_long_window_takes_little_memory():
    def window_and_sinks(b, h, q, k):
        return (q >= k) & ((q - k < 1000) | (k < 4))

    with LiveBytes() as memory:
        mask = TileMask.from_function(window_and_sinks, 8, 32, 2**17, 2**17, DEVICE)
    assert 20 * 2**20 < memory.peak < 100 * 2**20
    assert mask._slots.max() < 10 and mask.shape == (8, 32, 2**17, 2**17)
    assert mask.density == pytest.approx(1004 / 2**17, rel=0.01)


@pytest.mark.parametrize("sizes", [(200, 200), (130, 300), (300, 130)], ids=str)
def test_a_band_is_found(sizes):
    (queries, keys), (q, k, v) = sizes, qkv(1, *sizes, (1,))
    shift = keys - queries
    bands = [(-999, 0), (-999, shift), (shift - 70, shift + 3), (-999, 999), (shift - 9, 999)]
    for low, high in [*bands, (5, 9), (-90, -80)]:

        def band(b, h, q, k, low=low, high=high):
            return (k - q >= low) & (k - q <= high)

        for function in band, lambda b, h, q, k: band(b, h, q, k) & ((q != 99) | (k % 64 == 1)):
            mask = TileMask.from_function(function, None, None, queries, keys, DEVICE)
            is_band = function is band and (low, high) in bands
            if function is band or (low, high) == (-999, 0):
                assert (lower(mask, q, k).tiles is None) == is_band
            out = fmha.memory_efficient_attention(q, k, v, mask, op=PORTABLE)
            oracle.assert_accurate({"out": out}, q, k, v, dense_of(function, 1, 1, *sizes))


def test_a_causal_function_is_the_causal_mask_but_not_over_sequences():
    q, k, v = qkv(1, 150, 150)
    mask = TileMask.from_function(lambda b, h, q, k: q >= k, 1, 2, 150, 150, DEVICE)
    assert lower(mask, q, k) == lower(CAUSAL, q, k)
    base = ab.BlockDiagonalMask.from_seqlens([100, 50], [40, 110], device=DEVICE)
    check(PORTABLE, q, k, v, ab.MaskedBias(mask, base=base))


@pytest.mark.parametrize("size", [1, 7, 64, (128, 48), (200, 500)], ids=str)
def test_blocks(size):
    (height, width), queries, keys = (size, size) if isinstance(size, int) else size, 210, 333
    kinds = torch.randint(3, (2, 1, -(-queries // height), -(-keys // width)), device=DEVICE)
    by_entry = kinds.repeat_interleave(height, 2).repeat_interleave(width, 3)[..., :queries, :keys]
    assert_holds(TileMask.from_blocks(kinds == 1, size, queries, keys), by_entry == 1)

    def function(b, h, q, k):
        return (q + h + b) % 3 < k % 4

    listed = (kinds == 2).sum(-1), (kinds != 2).int().argsort(-1)
    mask = TileMask.from_blocks(
        kinds == 1, size, queries, keys, partial=listed, mask_mod=function, heads=np.int64(2)
    )
    decided = dense_of(function, 2, 2, queries, keys)
    assert_holds(mask, (by_entry == 1) | ((by_entry == 2) & decided))


def test_heads_are_counted_across_groups():
    dense = cases.patchwork(2, 6, 70, 90)
    mask, by_batch = pooled(dense), pooled(dense[:, :1])
    for heads in (6,), (2, 3), (3, 2):
        assert torch.equal(shown(mask, 2, *heads, 70, 90), dense.view(2, *heads, 70, 90))
        check(PORTABLE, *qkv(2, 70, 90, heads), ab.MaskedBias(mask, base=CAUSAL))
    assert torch.equal(shown(by_batch, 2, 70, 90), dense[:, 0])
    for heads in (), (2, 2):
        check(PORTABLE, *qkv(2, 70, 90, heads), by_batch)
    with pytest.raises(ValueError, match=r"built for 6 heads.*heads=4"):
        fmha.memory_efficient_attention(*qkv(2, 70, 90, (2, 2)), mask)


def built(function=lambda b, h, q, k: q >= k, sizes=(None, None, 9, 9), device=DEVICE):
    return TileMask.from_function(function, *sizes, device)


def from_blocks(blocks=None, size=4, **options):
    return TileMask.from_blocks(
        torch.ones(3, 3) > 0 if blocks is None else blocks, size, 9, 9, **options
    )


SHORT = torch.arange(5, device=DEVICE)
ONES = torch.ones(3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: built(None), "mask_mod must be a function"),
        (lambda: built(lambda b, h, q, k: q - k), "returned torch.int64"),
        (lambda: built(lambda b, h, q, k: SHORT[q] == SHORT[k]), "indexes outside a tensor"),
        # Either this name or the one above differs from that of the table's device.
        (lambda: built(lambda b, h, q, k: SHORT[q] > k, device=f"{DEVICE}:0"), "outside a tensor"),
        (lambda: built(lambda b, h, q, k: q > k and k > 3), r"& \| ~ in place of and"),
        (lambda: built(lambda s, b, h, q, k: q > k), r"a function of \(batch, head, query, key"),
        (lambda: built(sizes=(None, 2.0, 9, 9)), "heads is 2.0"),
        (lambda: built(sizes=(None, None, -1, 9)), "queries is -1"),
        (lambda: built(device="meta"), "meta device"),
        (lambda: from_blocks(size=5), r"must be for \[2, 2\]"),
        (lambda: from_blocks(size=0), "block_size is 0"),
        (lambda: from_blocks(torch.ones(3, 3)), "must be bool"),
        (lambda: from_blocks((ONES, ONES[:, None] * 3)), "an index of 3"),
        (lambda: from_blocks((ONES * 2, ONES[:, None])), "a count of 2"),
        (lambda: from_blocks(partial=torch.ones(3, 3) > 0), "go together"),
        (lambda: from_blocks(torch.ones(2, 1, 3, 3) > 0, batch=3), "batch and heads of"),
    ],
)
def test_bad_arguments(build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        build()


def test_an_empty_mask():
    assert built(sizes=(2, None, 0, 9)).to_dense().shape == (2, 1, 0, 9)


def test_a_pool_is_stored_moved_and_shown():
    dense = cases.patchwork(2, 4, 70, 90)
    mask, file = pooled(dense), io.BytesIO()
    torch.save(mask, file)
    file.seek(0)
    copies = torch.load(file), pickle.loads(pickle.dumps(mask)), mask.to("cpu")
    for copy in *copies, _pytree.tree_map(torch.clone, mask):
        assert torch.equal(shown(copy, 2, 2, 2, 70, 90), dense.view(2, 2, 2, 70, 90))
    assert repr(mask) == repr(TileMask.from_dense(dense))
    assert "pooled tiles" in str(fmha.explain(*qkv(2, 70, 90, (4,)), mask))


def test_an_op_that_reads_plain_tiles_gets_them():
    seen = []

    class Forward(fmha.portable.FwOp):
        @classmethod
        def run(cls, problem, needs_gradient):
            seen.append(type(problem.mask.tiles))
            return super().run(problem, needs_gradient)

    class Backward(fmha.portable.BwOp):
        @classmethod
        def run(cls, problem, saved):
            seen.append(type(problem.mask.tiles))
            return super().run(problem, saved)

    inputs = *qkv(2, 70, 90), pooled(cases.patchwork(2, 2, 70, 90))
    out = check((Forward, Backward), *inputs)["out"]
    torch.testing.assert_close(Forward.apply(fmha.Inputs(*inputs), False)[0], out)
    assert seen == [Tiles] * 4


def test_a_pool_under_vmap():
    dense = cases.patchwork(3, 2, 1, 70, 90)
    masks, (q, k, v) = [pooled(x) for x in dense], qkv(2, 70, 90, dtype=torch.float64)
    qs, attend = torch.stack([q, -q, q / 2]), fmha.memory_efficient_attention
    found = torch.vmap(lambda q: attend(q, k, v, masks[0]))(qs)
    torch.testing.assert_close(found, torch.stack([attend(q, k, v, masks[0]) for q in qs]))
    found = torch.vmap(lambda mask: attend(q, k, v, mask))(
        _pytree.tree_map(lambda *x: torch.stack(x), *masks)
    )
    torch.testing.assert_close(found, torch.stack([attend(q, k, v, x) for x in masks]))


class Attend(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return fmha.memory_efficient_attention(q, k, v, mask)


def test_a_pool_is_compiled_and_exported():
    inputs = qkv(2, 200, 200, (2, 2), dtype=torch.float64)
    masks = [
        TileMask.from_function(
            lambda b, h, q, k, n=n: (q // n == k // n) & (k > h), 2, 4, 200, 200, DEVICE
        )
        for n in (30, 170)
    ]
    compiled = torch.compile(Attend(), fullgraph=True, backend="aot_eager")
    exported = torch.export.export(Attend(), (*inputs, masks[0])).module()
    for mask, run in itertools.product(masks, (compiled, exported)):
        torch.testing.assert_close(run(*inputs, mask), Attend()(*inputs, mask))


def operands():
    shape = 2, 2, 130, 141
    return {
        "tensor": cases.patchwork(*shape),
        "padding": cases.patchwork(2, 1, 1, 141),
        "tiles": TileMask.from_dense(cases.patchwork(130, 141)),
        "pool": pooled(cases.patchwork(*shape)),
        "ranges": cases.scattered_ranges(2, 130, 3, keys=141),
        "ranges by head": cases.scattered_ranges(1, 2, 130, 2, keys=141),
        "causal": CAUSAL,
        "window": ab.LocalAttentionFromBottomRightMask(40, 7),
        "causal window": ab.LowerTriangularFromBottomRightLocalAttentionMask(90),
        "masked": ab.MaskedBias(cases.patchwork(130, 141), base=CAUSAL),
    }


def test_every_pair_of_masks():
    masks, shape, refused, kinds = operands(), (2, 2, 130, 141), set(), {}
    for (first, a), (second, b) in itertools.combinations_with_replacement(masks.items(), 2):
        for sign, join in ("&", lambda x, y: x & y), ("|", lambda x, y: x | y):
            try:
                result = join(a, b)
            except ValueError:
                refused.add(f"{first} {sign} {second}")
                continue
            kinds[f"{first} {sign} {second}"] = type(result)
            wanted = join(shown(a, *shape), shown(b, *shape))
            assert torch.equal(shown(result, *shape), wanted), (first, sign, second)
    windows = ("window", "causal window")
    assert refused == {
        *(f"causal {sign} {x}" for sign in "&|" for x in windows),
        *(f"{x} & masked" for x in windows),
        *(f"padding | {x}" for x in ("causal", *windows)),
        *(f"{x} | {y}" for x in ("ranges", "ranges by head") for y in windows),
    }
    assert kinds["ranges & ranges by head"] is kinds["ranges | causal"] is ab.KeyRangeMask
    assert kinds["padding & pool"] is kinds["pool | ranges"] is kinds["tensor | causal"] is TileMask
    assert kinds["window & causal window"] is type(masks["causal window"])


def test_joined_masks_in_a_call():
    masks, packed = (
        operands(),
        ab.BlockDiagonalMask.from_seqlens([100, 30], [41, 100], device=DEVICE),
    )
    wide = _pytree.tree_map(torch.clone, masks["ranges"] | masks["ranges by head"])
    for mask in wide, (masks["pool"] | CAUSAL) & masks["padding"]:
        check(PORTABLE, *qkv(2, 130, 141), mask)
    check(PORTABLE, *qkv(1, 130, 141), packed & masks["tiles"])


def test_four_axes_are_not_taken_for_a_batch_in_rank_five():
    by_batch = TileMask.from_function(lambda b, h, q, k: k <= q + b, 2, None, 9, 9, DEVICE)
    mask = by_batch & (torch.arange(18, device=DEVICE).view(2, 1, 1, 9) % 4 != 1) & CAUSAL
    check((None, None), *qkv(2, 9, 9), mask)
    with pytest.raises(ValueError, match=r"grouped heads would read as \[G, H\]"):
        fmha.memory_efficient_attention(*qkv(2, 9, 9, (2, 2)), mask)


def test_what_cannot_be_joined():
    masks, packed = operands(), ab.BlockDiagonalMask.from_seqlens([100, 30])
    for join, words in [
        (lambda: packed | CAUSAL, "holds a bias or a layout"),
        (lambda: packed & CAUSAL, "make_causal"),
        (lambda: CAUSAL & torch.zeros(3, 3), "0 could mean"),
        (lambda: masks["pool"] | cases.patchwork(9, 9), "queries and keys; make each equal"),
        (lambda: masks["pool"] | cases.patchwork(2, 130, 141), "Give that one the two axes"),
        (lambda: CAUSAL & 1, "unsupported operand"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            join()
