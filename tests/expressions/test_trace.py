"""Each spelling means what it does in PyTorch, and the others are refused in plain words."""

import math

import numpy as np
import pytest
import torch

from fmha._expressions.graph import Expression
from fmha._spec.functions import ScoreFunction

CPU = torch.device("cpu")
TABLE = torch.randn(9, 9, dtype=torch.float64)
NAMES = {"math": math, "np": np, "torch": torch, "F": torch.nn.functional, "TABLE": TABLE}
# The scores include the kinks of the functions below.
SCORES = torch.linspace(-3, 3, 25, dtype=torch.float64)[:, None, None].expand(25, 9, 9)
INDICES = torch.tensor(1), torch.tensor(2), torch.arange(9)[:, None], torch.arange(9)
FORMULAS = (
    """
torch.add(s, i, alpha=2); s.sub(j, alpha=3); 2 - s; 2 / (s + 4); -s * +i; abs(s); s.sign() * s
(i - j) // 3; (i - j) % 3; (i - j) % -4; s.detach() // 0.5; s % 1.5
torch.fmod(i - j, 3); s.fmod(1.25)
torch.div(i - j, 3, rounding_mode="trunc"); torch.div(i - j, 2, rounding_mode="floor"); i / 4
s ** 3; (s + 4) ** -2; (s + 4) ** 0.5; (s + 4) ** 1.5; 2 ** s; 2 ** i; i ** j; s ** 0; s.square()
(s + 4).reciprocal(); (s + 4).rsqrt(); s.exp2(); (s + 4).log10(); (s + 4).log1p(); (s + 4).log2()
s.floor(); s.ceil(); s.trunc(); s.round(); s.long(); s.bool(); s.detach() * s; s.clone().to(s)
s.sigmoid(); (s * 300).sigmoid(); F.logsigmoid(s); F.softplus(s, 2.0); F.silu(s); F.relu(s)
F.gelu(s); F.gelu(s, approximate="tanh"); F.leaky_relu(s, 0.2); torch.special.erf(s); s.cos()
torch.maximum(s, i); torch.min(s, -s); s.clamp(-1, 2); s.clamp(max=1); s.clamp_min(0); i.clip(2, 5)
torch.where(i > j, s, 0); s.where(i >= j, -s); s.masked_fill(i == j, 2); (i < j) + (i < 3)
(i < j) * s; ~(i <= j) | (i != 3); torch.logical_and(i, j); (i << 2) ^ (j >> 1); ~i & j
s.isfinite(); (1 / s.detach()).isinf(); s.new_ones(()) + torch.zeros_like(i); torch.full_like(s, 3)
TABLE[i, j] * s; TABLE[-1, i - j]; TABLE[h, 3] * s; TABLE.T.exp()[i, j]; TABLE[0, :1] + s
np.float32(2) * s + np.int64(3); torch.tensor(2.0) * s; s + b * math.inf ** -1
torch.ops.aten.tanh.default(s); torch.ops.aten.mul(s, i)
s.clone().clamp_(-1, 2).mul_(i) * s.view_as(s)
F.hardtanh(s, -1, 2); torch.lerp(s, s * s, 0.25); unfollowed(s) * s
1e18 * (s * 1e-18).log1p(); F.softplus(s - 50).log(); i.log1p(); torch.clamp(input=s, min=0)
(F.relu(x := s * 2, inplace=True), x)[1]; F.elu(s, 0.5); F.mish(s); F.relu6(s); F.softsign(s)
torch.atan(s); torch.atan2(s, s * s + 1); torch.lgamma(s + 4); torch.expm1(s); torch.sinh(s) * i
""".replace("\n", ";")
    .strip(";")
    .split(";")
)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def unfollowed(x):
    with torch.no_grad():
        return x.exp()


NAMES.update(Reversed=Reversed, unfollowed=unfollowed)


def traced(formula):
    function = eval(f"lambda s, b, h, i, j: {formula}", NAMES)
    return function, ScoreFunction.traced(function, CPU)


@pytest.mark.parametrize("formula", FORMULAS, ids=str.strip)
def test_values_and_two_derivatives_are_pytorchs(formula):
    function, found = traced(f"s * s + ({formula})")
    scores, ones = SCORES.clone().requires_grad_(), torch.ones_like(SCORES)
    expected = function(scores, *INDICES)
    (slope,) = torch.autograd.grad(expected.sum(), scores, create_graph=True)
    (bend,) = torch.autograd.grad(slope.sum(), scores)
    at = found.at(SCORES, INDICES)
    torch.testing.assert_close(at.value(), expected)
    torch.testing.assert_close(at.pull_back(ones, {}), slope)
    torch.testing.assert_close(at.pull_back_rate(ones, 0 * ones, ones, {}, {}), bend)
    assert Expression.from_text(found.expression.to_text()) == found.expression


def test_a_tensor_may_be_indexed_one_axis_at_a_time():
    assert traced("s + TABLE[i][j]")[1].expression == traced("s + TABLE[i, j]")[1].expression


@pytest.mark.parametrize(
    "formula",
    [
        "torch.dot(TABLE[i], TABLE[j])",
        "TABLE[i] @ TABLE[3]",
        "F.embedding(i, TABLE)[j]",
        "(lambda x, y: x - y)(*TABLE[:, :2][j])",
        "TABLE[:, :1, None][i].squeeze() * TABLE[j].size(0) * TABLE[j].shape[0] + s.dim()",
    ],
)
def test_rows_of_tensors(formula):
    function, found = traced(f"s + {formula}")
    point = SCORES[0, 0, 0], *torch.tensor([1, 2, 4, 7])
    torch.testing.assert_close(found(*point).squeeze(), function(*point))


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("s if i > j else 0", "branches on a score or an index. Use torch.where"),
        ("max(s, 0)", "torch.maximum in place of min and max"),
        ("math.exp(s)", "as a Python number"),
        ("s + TABLE", r"whole tensor of shape \[9, 9\]"),
        ("s + TABLE[i]", r"gives 1 indices to a tensor of shape \[9, 9\]"),
        ("s + TABLE[i, j, h]", "gives 3 indices"),
        ("s + TABLE[i, :]", "slices a tensor"),
        ("s + TABLE[s, j]", "indexes a tensor with a float"),
        ("s.sum()", "uses sum, which is no pointwise operation"),
        ("TABLE[0].add_(s)", "changes a tensor with add_"),
        ("s.view(torch.int32)", "calls view"),
        ("sum(s)", "loops over a single number"),
        ("torch.ops.fmha.cast_expanded(s, s.dtype)", "uses fmha::cast_expanded"),
        ("Reversed.apply(s)", "calls a torch.autograd.Function"),
        ("s + np.arange(9)[j]", "to NumPy"),
        ("s + torch.as_tensor(j)", "torch.tensor"),
        ("s.max(0)", "calls max"),
        ("s.T", r"uses \.T"),
        ("s + (i > j & s)", "Comparisons need brackets"),
        ("i >= j", "returns bool; it must return float. Make a mask with"),
        ("None", "returns a NoneType"),
        ("s + torch.zeros(3, device='meta')[h]", "on meta; move it to cpu"),
        ("s + torch.zeros(0)[h]", "not empty"),
    ],
)
def test_what_cannot_be_traced_is_named(formula, words):
    with pytest.raises(ValueError, match=f"score_mod .*{words}"):
        traced(formula)


def test_a_function_with_other_parameters_is_refused():
    with pytest.raises(TypeError, match=r"function of \(score, batch, head, query, key\)"):
        ScoreFunction.traced(lambda b, h, i, j: i >= j, CPU)


def test_stored_text_can_name_only_known_operations():
    with pytest.raises(ValueError, match=r"unknown operation aten\.from_file"):
        Expression.from_text("score float -;aten.from_file float - 0")
