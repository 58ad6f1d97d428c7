"""FlashAttention-3's functions on float8 inputs, with a descale for each sequence and key head."""

import itertools

import cases
import float8
import pytest
import torch
from cases import DEVICE, HEAD, randn
from flash import starts

import fmha
from fmha import attn_bias as ab
from fmha.integrations.flash_attn import _version3 as three

NAMES = "q_descale", "k_descale", "v_descale"
Q_LENGTHS = cases.sized([150, 0, 70, 3], [20, 0, 9, 3])
K_LENGTHS = cases.sized([300, 6, 90, 3], [31, 6, 14, 3])
some_descales = pytest.mark.parametrize(
    "given", [NAMES, NAMES[1:2], NAMES[2:], ()], ids=["all", "k", "v", "none"]
)


def codes(*rows, keys):
    shapes = (*rows, 4, HEAD), *[(*keys, 2, HEAD)] * 2
    return [randn(*shape).to(float8.CODES) for shape in shapes]


def descales(given, sequences):
    return {name: 0.3 + torch.rand(sequences, 2, device=DEVICE) for name in given}


def real(x, factor):
    """``[B, M, 2, H, K]`` from ``[B, M, heads, K]``, and a factor that broadcasts to its groups."""
    x = x.double().unflatten(2, (2, -1))
    return x if factor is None else x * factor[..., None, None]


def judge(call, inputs, bias):
    with fmha.record() as record:
        out, lse = call()
    assert out.dtype == torch.bfloat16
    shape = inputs[0].shape
    results = {"out": out.reshape(shape), "lse": lse.reshape(shape[0], 2, 2, shape[1])}
    float8.assert_accurate(record.entries[0].decision.forward, results, inputs, bias)


@some_descales
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_batch(given, is_compiled):
    if is_compiled and given != NAMES:
        pytest.skip("one graph is enough")
    inputs, scales = codes(3, Q_LENGTHS[0], keys=(3, K_LENGTHS[0])), descales(given, 3)
    factors = [scales[name][:, None] if name in scales else None for name in NAMES]
    function = three.flash_attn_func
    if is_compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    judge(
        lambda: function(*inputs, causal=True, **scales, return_attn_probs=True),
        [*map(real, inputs, factors)],
        ab.LowerTriangularFromBottomRightMask(),
    )


@some_descales
def test_packed_sequences(given):
    inputs, scales = codes(sum(Q_LENGTHS), keys=(sum(K_LENGTHS),)), descales(given, 4)
    factors = [
        scales[name].repeat_interleave(torch.tensor(lengths, device=DEVICE), 0)
        if name in scales
        else None
        for name, lengths in zip(NAMES, (Q_LENGTHS, K_LENGTHS, K_LENGTHS), strict=True)
    ]
    lengths = starts(Q_LENGTHS), starts(K_LENGTHS), max(Q_LENGTHS), max(K_LENGTHS)
    judge(
        lambda: three.flash_attn_varlen_func(*inputs, *lengths, **scales, return_attn_probs=True),
        [*map(real, (x[None] for x in inputs), factors)],
        ab.BlockDiagonalMask.from_seqlens(Q_LENGTHS, K_LENGTHS, device=DEVICE),
    )


def test_a_descale_of_the_wrong_shape():
    inputs, rows = codes(2, 8, keys=(2, 8)), starts([8, 8])
    calls = (
        lambda **x: three.flash_attn_func(*inputs, **x),
        lambda **x: three.flash_attn_varlen_func(
            *(y.flatten(0, 1) for y in inputs), rows, rows, 8, 8, **x
        ),
    )
    for call, name in itertools.product(calls, NAMES):
        with pytest.raises(ValueError, match=rf"{name} is torch.float32 \[2, 4\].*\[2, 2\]"):
            call(**{name: torch.ones(2, 4, device=DEVICE)})
