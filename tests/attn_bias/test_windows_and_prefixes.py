"""`with_window` and `with_shared_prefix`."""

import dataclasses
import io
import itertools
import sys

import cases
import numpy as np
import oracle
import pytest
import torch
from cases import DEVICE, qkv
from framework import ApplyFwOp
from torch.utils._pytree import tree_map, tree_structure

import fmha
from fmha import attn_bias as ab
from fmha._call import schema
from fmha._call.describe import describe
from fmha._ops.xformers.rebuild import rebuild_bias
from fmha.attn_bias._lowering import lower
from fmha.distributed._pattern import Pattern, pattern_of

attention = fmha.memory_efficient_attention
Paged = ab.PagedBlockDiagonalPaddedKeysMask
PagedGappy = ab.PagedBlockDiagonalGappyKeysMask
WINDOWS = [(2, 3), (None, 1), (4, None), (0, 0), (None, None), (sys.maxsize, np.int8(40))]
TOP_LEFT = ab.BlockDiagonalCausalMask
every_class = pytest.mark.parametrize("name", [x for x in cases.MASKS if "BlockDiagonal" in x])


def visible(mask, case):
    return oracle.additive(mask, None, torch.zeros(case.queries, case.keys)) == 0


def within(case, left, right):
    """The window alone, for each query, as distances from the diagonal of its sequence."""
    inside = torch.zeros(case.queries, case.keys, dtype=torch.bool)
    left, right = (10**6 if x is None else int(x) for x in (left, right))
    for queries, rows in oracle.sequences(case.bias):
        count = queries.stop - queries.start
        diagonal = torch.arange(count) + (
            0 if isinstance(case.bias, TOP_LEFT) else len(rows) - count
        )
        ahead = torch.arange(len(rows)) - diagonal[:, None]
        inside[queries, rows] = (ahead >= -left) & (ahead <= right)
    return inside


def reloaded(save, load, value):
    save(value, file := io.BytesIO())
    file.seek(0)
    return load(file)


COPIES = [
    lambda mask: tree_map(torch.clone, mask),
    lambda mask: reloaded(torch.save, torch.load, mask),
    lambda mask: mask.to("cpu").to(DEVICE),
    dataclasses.replace,
]


@every_class
def test_a_window_narrows_the_rule(name):
    case = cases.MASKS[name]()
    whole, inputs = visible(case.bias, case), qkv(1, case.queries, case.keys)
    for window in WINDOWS:
        mask, expected = case.bias.with_window(*window), whole & within(case, *window)
        assert type(mask) is type(case.bias) and mask.k_seqinfo is case.bias.k_seqinfo
        assert torch.equal(visible(mask, case), expected)
        assert torch.equal(visible(mask.with_window(3, 2), case), expected & within(case, 3, 2))
        rebuilt = rebuild_bias(lower(mask, *inputs[:2]), 4, case.keys, case.queries)
        assert torch.equal(visible(rebuilt, case), expected)
    assert torch.equal(visible(case.bias, case), whole)


@every_class
def test_a_copy_keeps_the_window(name):
    case = cases.MASKS[name]()
    mask = case.bias.with_window(2, 1)
    assert tree_structure(mask) != tree_structure(case.bias)
    assert tree_structure(case.bias.with_window(None, None)) == tree_structure(case.bias)
    for duplicate in COPIES:
        assert torch.equal(visible(duplicate(mask), case), visible(mask, case))


def small(kind):
    """Without a rule, and with more queries than keys in one sequence."""
    build, cls = {
        "packed": (cases.packed, ab.BlockDiagonalMask),
        "paged": (cases.paged, Paged),
    }[kind]
    return build(cls, [9, 0, 12], [40, 3, 7])


@pytest.mark.parametrize("window", [(None, 2), (3, None)], ids=str)
@pytest.mark.parametrize("kind", ["packed", "paged"])
@cases.every_op
def test_every_op_takes_a_window_with_one_side(op, kind, window):
    q, k, v, mask = small(kind).inputs(heads=(1,))
    mask = mask.with_window(*window)
    cases.require((op[0], None), q, k, v, mask)
    if op[1].supports(fmha.Inputs(q, k, v, mask)) and op[0].supports(
        fmha.Inputs(q.requires_grad_(), k, v, mask)
    ):
        cases.check(op, q, k, v, mask)
    else:
        out = fmha.memory_efficient_attention_forward(q.detach(), k, v, mask, op=op[0])
        oracle.assert_accurate({"out": out}, q, k, v, mask)


def test_a_window_lies_under_a_masked_bias():
    case = small("paged")
    q, k, v, mask = case.inputs()
    own = torch.rand(case.queries, case.keys, device=DEVICE) < 0.7
    out = attention(q, k, v, ab.MaskedBias(own, base=mask.with_window(3, 1)))
    oracle.assert_accurate(
        {"out": out}, q, k, v, ab.MaskedBias(own & within(case, 3, 1).to(DEVICE), base=mask)
    )


@pytest.mark.parametrize("window", WINDOWS[:4], ids=str)
def test_a_derived_mask_keeps_the_window(window):
    def shown(mask):
        return mask.materialize((4, 8)) == 0

    table = torch.tensor([[0, 1]], dtype=torch.int32)
    packed = ab.BlockDiagonalMask.from_seqlens([4], [8]).with_window(*window)
    causal = ab.LowerTriangularFromBottomRightMask()
    assert torch.equal(shown(packed.make_causal()), shown(packed) & shown(causal))
    local = shown(packed) & shown(causal.make_local_attention(2))
    assert torch.equal(shown(packed.make_local_attention(2)), local)
    padded = ab.BlockDiagonalPaddedKeysMask.from_seqlens([4], 8, [8]).with_window(*window)
    assert torch.equal(shown(padded.make_local_attention(1, 0)), local)
    assert torch.equal(shown(padded.make_paged(table, 4, Paged)), shown(padded))
    by_class = padded.make_local_attention(3, 2)
    assert torch.equal(shown(by_class.make_paged(table, 4, Paged)), shown(by_class))
    gappy = ab.BlockDiagonalGappyKeysMask.from_seqlens([4], [1, 8], [6]).with_window(*window)
    assert torch.equal(shown(gappy.make_paged(table, 4, 8, PagedGappy)), shown(gappy))


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ((-1, 0), "left is -1; it must be at least 0, or None for no limit"),
        ((0, 1.5), "right is 1.5; it must be an integer"),
    ],
)
def test_a_bad_window_is_named(window, message):
    with pytest.raises(ValueError, match=message):
        small("packed").bias.with_window(*window)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_op_that_goes_by_the_class_never_misses_a_window(compiled):
    def step(mask):
        return attention(*inputs, mask, op=(ApplyFwOp, None))

    torch.compiler.reset()
    step = torch.compile(step, backend="eager", fullgraph=True) if compiled else step
    inputs, mask = qkv(1, 8, 8), ab.BlockDiagonalCausalMask.from_seqlens([3, 5], device=DEVICE)
    oracle.assert_accurate({"out": step(mask.with_window(None, 4))}, *inputs, mask)
    with pytest.raises(ValueError, match="attn_bias"):
        step(mask.with_window(1, None))


def test_an_op_with_its_own_check_never_misses_a_window():
    class Own(ApplyFwOp):
        @classmethod
        def not_supported_reasons(cls, d):
            return [] if type(d.attn_bias) in cls.SUPPORTED_ATTN_BIAS_TYPES else ["another class"]

    mask = ab.BlockDiagonalCausalMask.from_seqlens([3, 5], device=DEVICE)
    with pytest.raises(ValueError, match="has a window from with_window"):
        attention(*qkv(1, 8, 8), mask.with_window(1, None), op=(Own, None))


def test_a_class_with_a_window_holds_the_new_one_in_its_own_fields():
    mask = ab.BlockDiagonalMask.from_seqlens([8]).make_local_attention(5).with_window(2, 7)
    assert mask._window_size == 3
    mask = ab.BlockDiagonalPaddedKeysMask.from_seqlens([1], 8, [8]).make_local_attention(5, 5)
    mask = mask.with_window(None, 2)
    assert (mask.window_left, mask.window_right) == (5, 2)


def test_context_parallelism_sees_the_window():
    mask = ab.BlockDiagonalMask.from_seqlens([3, 5]).with_window(2, None)
    assert pattern_of(mask) == Pattern((3, 5), 2, None)


def test_a_shared_prefix_reaches_the_layout_and_changes_no_result():
    q, k, v, plain = small("paged").inputs()
    mask = plain.with_shared_prefix(np.int64(16))
    for each in mask, mask.with_window(50, None), *(duplicate(mask) for duplicate in COPIES):
        assert lower(each, q, k).layout.shared_prefix == 16
    oracle.assert_accurate({"out": attention(q, k, v, mask)}, q, k, v, plain)
    q, k = q.to("meta"), k.to("meta")
    plain = plain.to("meta")
    for n in 0, 16, 32, 0:  # Masks that share their lengths also share a remembered layout.
        request, _ = describe(q, k, k, plain.with_shared_prefix(n), 0.0, None, None, None, None)
        assert request.layout.shared_prefix == n


@pytest.mark.parametrize("n", [-1, 1.5, None, 65, torch.empty((), device="meta")], ids=repr)
def test_a_bad_prefix_is_named(n):
    with pytest.raises(ValueError, match=r"^n is "):
        small("paged").bias.with_shared_prefix(n)


class Attention(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return attention(q, k, v, mask)


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_keeps_both(strict):
    *inputs, plain = small("paged").inputs()
    mask = plain.with_window(None, 2).with_shared_prefix(16)
    program = torch.export.export(Attention(), (*inputs, mask), strict=strict)
    program = reloaded(torch.export.save, torch.export.load, program)
    (call,) = (x for x in program.graph.nodes if x.target is torch.ops.fmha.attention.default)
    arguments = itertools.chain(call.args, call.kwargs.values())
    assert schema.from_arguments([*arguments])[0].layout.shared_prefix == 16
    for each in program, program.run_decompositions(fmha.decompositions()):
        oracle.assert_accurate({"out": each.module()(*inputs, mask)}, *inputs, mask)
    with pytest.raises(ValueError, match="tree spec"):
        program.module()(*inputs, plain)
