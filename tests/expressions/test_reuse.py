"""A function is traced once, and yet no change to what it reads is missed."""

import functools
import gc
import math
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks

from fmha._expressions import trace
from fmha._spec.functions import ScoreFunction

CPU = torch.device("cpu")
POINT = torch.tensor(0.7), *torch.tensor([0, 1, 2, 3])


@pytest.fixture
def traces(monkeypatch):
    made, real = [], trace._trace
    trace._memory_for.cache_clear()
    monkeypatch.setattr(trace, "_trace", lambda *given: made.append(1) or real(*given))
    return made


def assert_follows(function):
    for _ in range(2):
        found = ScoreFunction.traced(function, CPU)
        torch.testing.assert_close(found(*POINT).squeeze(), function(*POINT))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(4, 4))
        self.config = types.SimpleNamespace(cap=3.0)

    def capped(self, score):
        return self.config.cap * torch.tanh(score / self.config.cap)

    def score_mod(self, s, b, h, i, j):
        return self.capped(s) + self.table[h, j] * math.sqrt(self.table.shape[0])


def with_options(s, b, h, i, j, table, *, gain):
    return F.softplus(s) * gain + sum(table[h, x] for x in (i, j))


@pytest.mark.parametrize(
    "make",
    [
        lambda layer: layer.score_mod,
        lambda layer: lambda s, b, h, i, j: s + layer.table[h][abs(i - j)],
        lambda layer: lambda s, b, h, i, j, t=layer.table: s + t[h, j % len(t)].to(s.dtype),
        lambda layer: functools.partial(with_options, table=layer.table, gain=2),
    ],
    ids=["method", "closure", "default", "partial"],
)
def test_layers_of_one_form_share_a_trace(make, traces):
    for layer in Layer(), Layer():
        assert_follows(make(layer))
        assert ScoreFunction.traced(make(layer), CPU).captured[0] is layer.table
    assert len(traces) == 1


def test_joined_masks_are_traced_once(traces):
    for window in 3, 3, 5:
        joined = and_masks(lambda b, h, i, j: j <= i, lambda b, h, i, j, w=window: i - j < w)
        expression, _ = trace.trace_mask_function(joined, CPU)
        assert window in [x.value for x in expression.nodes]
    assert len(traces) == 2


def test_no_tensor_is_kept_alive():
    assert_follows((layer := Layer()).score_mod)
    table = weakref.ref(layer.table)
    del layer
    gc.collect()
    assert table() is None


class Counter:
    count = 1

    @property
    def doubled(self):
        return 2 * self.count

    def __call__(self, x):
        return x * self.count


# What is added to the score, and a change to that.
CHANGES = """
n | n = 3
n / 4 + n // 2 | n = 2.0
layer.capped(s) | layer.config.cap = 0.5
layer.capped(s) | layer.capped = abs
layer.table[h, j] | layer.table = torch.nn.Parameter(torch.randn(4, 4))
t[j] | t = t.double()
t[j] - u[j] | u = t
t[j] - same[j] | same = u
t[j] * t.shape[0] | t = torch.randn(9)
t[j] * t.stride(0) | t = torch.randn(8)[::2]
t.exp()[j] | t.data.add_(1)
t[0] | t.data.add_(1)
float(t[0]) | t.data.add_(1)
t.tolist()[1] | t.data.add_(1)
(1 if one else 2) | one.data.zero_()
math.exp(one) | one.data.zero_()
[0, 5][one] | one.data.zero_()
len(range(one)) | one.data.zero_()
one.numpy().item() | one.data.zero_()
torch.add(s, i, alpha=one) | one.data.fill_(3)
F.leaky_relu(-s, one) | one.data.fill_(3)
t.gain | t.gain = 5
(lambda x: x.gain)(t) | t.gain = 5
numbers[0] | numbers[0] = 7
pair[0][0] | numbers[0] = 7
named["n"] | named["n"] = 7
counter.doubled | counter.count = 4
counter(s) | counter.count = 4
counter.count | counter.count = 4
getattr(counter, "count") | counter.count = 4
(counter if n else t).count | counter.count = 4
(t if n else counter).count if not n else 0 | n = 0
helper(s) | n = 3
helper(s) | helper = lambda x: -x
helper(s) | helper.__defaults__ = (9,)
(lambda f: f.gain)(marked) | marked.gain = 9
(lambda: n)() | n = 3
sum(n * x for x in range(3)) | n = 3
abs(s) | abs = torch.exp
torch.finfo(torch.get_default_dtype()).bits | torch.set_default_dtype(torch.float64)
"""


@pytest.mark.parametrize("line", CHANGES.strip().splitlines())
def test_no_change_is_missed(line, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    term, change = line.split(" | ")
    names = {"torch": torch, "F": F, "math": math, "layer": Layer(), "counter": Counter()}
    exec(
        "n, t, u, one, numbers = 2, torch.randn(4), torch.randn(4), torch.tensor(1), [1]\n"
        "same, pair, named, t.gain = t, (numbers,), {'n': 1}, 2\n"
        "helper, marked = lambda x, m=1: x * n * m, lambda: 0\n"
        "marked.gain = 1\n"
        f"function = lambda s, b, h, i, j: (s + ({term})).float()",
        names,
    )
    assert_follows(names["function"])
    exec(change, names)
    assert_follows(names["function"])


def test_a_variable_of_an_enclosing_function_is_followed():
    gain = 2

    def function(s, b, h, i, j):
        return s * gain

    assert_follows(function)
    gain = 3
    assert_follows(function)


def test_side_effects_happen_in_each_call():
    calls, log, steps = 0, [], torch.zeros(())

    def counts(s, b, h, i, j):
        nonlocal calls
        calls += 1
        return s

    functions = counts, lambda s, *_: log.append(1) or s, lambda s, *_: s + steps.add_(1)
    for function in 3 * functions:
        ScoreFunction.traced(function, CPU)
    assert calls == len(log) == steps == 3
