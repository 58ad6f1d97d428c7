"""``score_mod=`` and the largest scores on every registered op, against float64."""

import os

import cases
import functions
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, LAYOUTS, MASKS, M, N, check, every_op, qkv, randn, sized
from functions import Function

import fmha

HEADS = (2, 2)
SEQUENCES = len(cases.Q_LENGTHS)
DRAWS = int(os.environ.get("FMHA_TEST_DRAWS", 4))
SHORT = sized((150, 200), (20, 37))


def known(name, queries=M, keys=N):
    return functions.known(SEQUENCES, 4, queries, keys, DEVICE)[name]()


def positions():
    """It tells every index from its neighbours, and needs no tensor of the call's sizes."""
    return Function(
        lambda s, b, h, i, j, table: s + table[b, h, (3 * i + j) % 13] + (j - i) / 64,
        (randn(SEQUENCES, 4, 13, dtype=torch.float32).requires_grad_(),),
    )


def check_forward(op, q, k, v, bias=None, **options):
    cases.require(op[:1], q, k, v, bias, **options)
    with torch.no_grad():
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(
            q, k, v, bias, **options, op=op[0]
        )
    oracle.assert_accurate({"out": out, "lse": lse}, q, k, v, bias, **options)


@every_op
def test_a_function_is_right_or_refused(op):
    q, k, v = qkv(2, 3, 40, HEADS)
    cases.require(op[:1], q, k, v)
    if op[0].SUPPORTS_SCORE_MOD:
        check_forward(op, q, k, v, score_mod=positions())
    else:
        with pytest.raises(ValueError, match="does not support score_mod"):
            fmha.memory_efficient_attention(q, k, v, score_mod=positions(), op=op)


@every_op
@pytest.mark.parametrize("name", functions.known(1, 1, 1, 1, "cpu"))
def test_known_functions(op, name):
    check(op, *qkv(2, M, N, HEADS), CAUSAL, score_mod=known(name))


@every_op
@pytest.mark.parametrize("seed", range(DRAWS))
def test_drawn_functions(op, seed):
    function = functions.drawn(seed, 2, 4, *SHORT, DEVICE)
    check(op, *qkv(2, *SHORT, HEADS), CAUSAL if seed % 2 else None, score_mod=function)


@every_op
@pytest.mark.parametrize("mask", [*LAYOUTS, "MaskedBias", "KeyRangeMask"])
def test_indices_count_within_a_sequence(op, mask):
    check(op, *(LAYOUTS | MASKS)[mask]().inputs(heads=HEADS), score_mod=positions())


@every_op
@pytest.mark.parametrize("layout", ["batched", "padded", "window", "paged"])
def test_decoding(op, layout):
    ab, queries, keys = fmha.attn_bias, [1, 3, 0, 2], sized([700, 33, 5, 1300], [70, 33, 5, 130])
    masked = {
        "batched": lambda: cases.Masked(None, 2, 2, keys[-1]),
        "padded": lambda: cases.padded(
            ab.BlockDiagonalCausalWithOffsetPaddedKeysMask, queries, keys
        ),
        "window": lambda: cases.padded(
            ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask, queries, keys, 21
        ),
        "paged": lambda: cases.paged(ab.PagedBlockDiagonalPaddedKeysMask, queries, keys),
    }[layout]()
    check_forward(op, *masked.inputs(heads=HEADS), score_mod=positions())


@every_op
@pytest.mark.parametrize(("queries", "keys"), [(49, 49), (3, 20), (40, sized(5000, 300))])
def test_short_and_split_calls(op, queries, keys):
    check(op, *qkv(1, queries, keys, HEADS), score_mod=positions())


@every_op
@pytest.mark.parametrize("scale", [0.3, -0.3, 0.0])
def test_its_place_among_the_modifiers(op, scale):
    options = {"softcap": 2.0, "alibi_slopes": torch.rand(4, device=DEVICE) / 20, "scale": scale}
    sinks, bias = randn(4, dtype=torch.float32).requires_grad_(), randn(*SHORT).requires_grad_()
    function = known("gated", *SHORT)
    check(op, *qkv(2, *SHORT, HEADS), bias, score_mod=function, sinks=sinks, **options)


@every_op
def test_with_dropout(op):
    cases.check_with_dropout(
        op, *qkv(2, *SHORT, HEADS), CAUSAL, 0.25, CAUSAL, score_mod=positions()
    )


@every_op
def test_a_function_need_not_be_defined_where_hidden(op):
    """There the root is NaN, and so is the derivative; and the index is out of range."""
    queries, _ = SHORT
    function = Function(
        lambda s, b, h, i, j, table: s * (1 + i - j).sqrt() / 9 + table[queries - 1 - (i - j)],
        (randn(queries, dtype=torch.float32).requires_grad_(),),
    )
    check(op, *qkv(2, *SHORT, HEADS), CAUSAL, score_mod=function)


@every_op
def test_a_visible_index_out_of_range_gives_nan(op):
    q, k, v = qkv(1, 12, 40, HEADS)
    table = torch.zeros(45, device=DEVICE)

    def score_mod(score, batch, head, query, key):
        return score + table[query + key]

    cases.require(op[:1], q, k, v, score_mod=score_mod)
    out = fmha.memory_efficient_attention(q, k, v, score_mod=score_mod, op=op[0])
    assert out[:, 6:].isnan().all()
    oracle.assert_accurate({"out": out[:, :6]}, q[:, :6], k, v)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize(
    ("head", "dtype"), [(128, torch.bfloat16), (256, torch.bfloat16), (32, torch.float32)]
)
def test_other_heads_and_dtypes(op, head, dtype):
    check(op, *qkv(2, M, N, HEADS, head, dtype=dtype), CAUSAL, score_mod=known("relative"))


@every_op
@pytest.mark.parametrize("mask", ["none", "packed", "paged", "MaskedBias", "split"])
def test_the_largest_scores(op, mask):
    split = {"split": lambda: cases.Masked(None, 1, 3, sized(5000, 300))}
    q, k, v, bias = (LAYOUTS | MASKS | split)[mask]().inputs(heads=HEADS)
    options = {"score_mod": positions()} if mask == "packed" else {}
    cases.require(op[:1], q, k, v, bias, **options)
    with torch.no_grad():
        if not op[0].SUPPORTS_MAX_SCORES:
            with pytest.raises(ValueError, match="does not report the largest scores"):
                fmha.attention_with_max_scores(q, k, v, bias, op=op[0], **options)
            return
        out, found = fmha.attention_with_max_scores(
            q, k, v, bias, op=op[0], by_query=True, **options
        )
        q64, k64 = (x.double().nan_to_num(0.0) for x in (q, k))
        scores, added = oracle.scores_and_terms(q64, k64, bias, **options)
    oracle.assert_accurate({"out": out}, q, k, v, bias, **options)
    torch.testing.assert_close(found.double(), (scores + added).amax(-1), atol=1e-4, rtol=1e-5)
