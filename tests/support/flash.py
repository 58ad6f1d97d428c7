"""FlashAttention's documented rule, for each sequence by itself, and a judge that goes by it."""

import contextlib

import oracle
import pytest
import torch
from cases import DEVICE

import fmha


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def starts(lengths):
    return integers([0, *lengths]).cumsum(0, dtype=torch.int32)


def visible(queries, keys, causal=False, window_size=(-1, -1)):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - keys + queries
    left, right = window_size[0], 0 if causal else window_size[1]
    return (((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))).to(DEVICE)


def judge(
    results, q, k, v, grad=None, *, softmax_scale=None, softcap=0.0, alibi_slopes=None, **rule
):
    """All are ``[B, length, heads, size]``, but for an LSE of ``[B, heads, M]``."""
    if not (q.numel() and k.numel()):
        assert not any(x.any() for name, x in results.items() if name != "lse")
        return
    groups = k.shape[2]

    def grouped(name, x):
        return x.unflatten(1 if name == "lse" else 2, (groups, -1))

    results = {name: grouped(name, x) for name, x in results.items()}
    inputs = [grouped("", x.detach()) for x in (q, k, v)]
    mask, grad = (
        visible(q.shape[1], k.shape[1], **rule),
        None if grad is None else grouped("", grad),
    )
    options = {"scale": softmax_scale, "softcap": softcap or None, "alibi_slopes": alibi_slopes}
    inherited = grad is not None and oracle.rounding_of_saved_results(
        *inputs, mask, grad, **options
    )
    oracle.assert_accurate(results, *inputs, mask, grad, inherited=inherited, **options)


def from_version_2(lse):
    """It marks a query without keys by +inf."""
    assert not (lse == -torch.inf).any()
    return lse.masked_fill(lse == torch.inf, -torch.inf)


@contextlib.contextmanager
def forced(op):
    """Skips the test if `op` refuses the call."""
    try:
        with fmha.force(op):
            yield
    except ValueError as error:
        if "does not support inputs" not in str(error):
            raise
        pytest.skip(str(error).splitlines()[-2].strip())


@contextlib.contextmanager
def without_waiting():
    """On a GPU, whatever reads a tensor on the host raises."""
    if DEVICE.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if DEVICE.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
