"""Keys that the band hides from every query of their sequence may hold NaN, on every op."""

import cases
import oracle
import pytest
import torch
from cases import DEVICE, randn, sized
from poison import poisoned_memory
from simulated import every_op_or_its_simulation

import fmha
from fmha import attn_bias as ab
from fmha._spec.problem import BackwardInputs

QUERIES, KEYS, WINDOW = [24, 24, 24], [230, 101, 170], 40
HEADS = sized((2, 2), (1, 1))


def _padded():
    cls = ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask
    bias = cls.from_seqlens_local(QUERIES, 256, KEYS, WINDOW, device=DEVICE)
    return cases.Masked(bias, 1, sum(QUERIES), 3 * 256)


def _batched(bias, queries=70):
    return cases.Masked(bias, 1, queries, 301)


def _behind_a_window():
    return ab.LocalAttentionFromBottomRightMask(WINDOW, 3)


MASKS = {
    "padded": _padded,
    "packed-window": lambda: cases.packed(
        ab.BlockDiagonalCausalLocalAttentionFromBottomRightMask, QUERIES, KEYS, WINDOW
    ),
    "packed-top-left": lambda: cases.packed(ab.BlockDiagonalCausalMask, [24, 0, 70], KEYS),
    "gappy-without-queries": lambda: cases.gappy(
        ab.BlockDiagonalCausalWithOffsetGappyKeysMask, [24, 0, 3], [70, 101, 30]
    ),
    "batched-window": lambda: _batched(_behind_a_window()),
    "batched-one-query": lambda: _batched(_behind_a_window(), queries=1),
    "batched-top-left": lambda: _batched(cases.CAUSAL),
    "batched-window-and-bias": lambda: _batched(
        ab.MaskedBias(
            None, randn(70, 301, dtype=torch.float16).requires_grad_(), base=_behind_a_window()
        )
    ),
}


def poisoned_inputs(masked):
    q, k, v = cases.qkv(masked.batch, masked.queries, masked.keys, HEADS, dtype=torch.float16)
    band = oracle.innermost(masked.bias)
    scores = band.materialize((masked.queries, masked.keys), device=DEVICE)
    hidden = (scores == -torch.inf).all(0)
    assert hidden[masked.owned_keys().to(DEVICE)].any()
    k[:, hidden], v[:, hidden] = torch.nan, torch.nan
    v[:, hidden, ..., 0] = torch.inf
    return (q, k, v, masked.bias), hidden


@every_op_or_its_simulation
@pytest.mark.parametrize("mask", MASKS)
def test_hidden_keys_change_nothing_and_get_no_gradient(op, mask):
    inputs, hidden = poisoned_inputs(MASKS[mask]())
    with poisoned_memory():
        results = cases.check(op, *inputs)
    assert not results["dk"][:, hidden].any() and not results["dv"][:, hidden].any()


@every_op_or_its_simulation
@pytest.mark.parametrize("kind", ["gappy", "paged"])
def test_a_window_over_any_cache(op, kind):
    """Ops take any band with any layout, though no mask class need spell each pair."""
    cls = ab.BlockDiagonalGappyKeysMask if kind == "gappy" else ab.PagedBlockDiagonalPaddedKeysMask
    masked = getattr(cases, kind)(cls, QUERIES, KEYS)
    q, k, v = cases.qkv(1, masked.queries, masked.keys, HEADS, dtype=torch.float16)
    cases.require(op, q, k, v, masked.bias)
    cases.require(op, *poisoned_inputs(_padded())[0])
    visible = torch.zeros(masked.queries, masked.keys, dtype=torch.bool, device=DEVICE)
    for queries, rows in oracle.sequences(masked.bias):
        block = _behind_a_window().materialize((QUERIES[0], len(rows)), device=DEVICE)
        visible[queries, rows.to(DEVICE)] = block == 0
    hidden = ~visible.any(0)
    k[:, hidden], v[:, hidden] = torch.nan, torch.nan

    problem, grad_out = fmha.Inputs(q, k, v, masked.bias).to_problem(), torch.randn_like(q)
    problem = problem._replace(mask=problem.mask._replace(band=_behind_a_window()._band()))
    out, lse = op[0].run(problem, True)
    dq, dk, dv, _ = op[1].run(problem, BackwardInputs(out, lse, grad_out, None, False))
    results = {"out": out, "lse": lse, "dq": dq, "dk": dk.unsqueeze(3), "dv": dv.unsqueeze(3)}
    oracle.assert_accurate(results, q, k, v, visible, grad_out)
    assert not dk[:, hidden].any() and not dv[:, hidden].any()
