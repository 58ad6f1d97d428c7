"""`compare` with a score function."""

from cases import qkv, randn

import fmha


def test_it_reports_the_gradients_of_captured_tensors():
    (q, k, v), frozen, table = qkv(1, 20, 30), randn(2).float(), randn(2, 30).float()
    table.requires_grad_()
    found = fmha.compare(
        q, k, v, repeats=1, score_mod=lambda s, b, h, i, j: s * frozen[h] + table.tanh()[h, j]
    )
    ran = [row for row in found.measurements if not row.reasons]
    assert {"portable", "reference"} <= {row.backend for row in ran}
    assert all(list(row.errors) == ["out", "dq", "dk", "dv", "dcaptured1"] for row in ran)
    assert all(0 < row.errors["dcaptured1"] < 0.05 for row in ran)
    assert table.grad is None
