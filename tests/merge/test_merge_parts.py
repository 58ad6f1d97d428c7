"""The merge alone, in every layout, against its definition in float64.

Each test runs on the kernels (in Triton's interpreter where there is no GPU) and on plain PyTorch.
"""

import itertools
import os
import subprocess
import sys

import oracle
import paths
import pytest
import torch
from framework import DEVICE

import fmha
from fmha._merge import pytorch
from fmha._merge.running import RunningMerge
from fmha.native import _triton_support

HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
F32 = torch.float32


@pytest.fixture(params=["kernel", "pytorch"])
def path(request, monkeypatch):
    """Takes one implementation, and puts the other out of reach."""
    monkeypatch.setattr(_triton_support, "has_kernels", lambda device: request.param == "kernel")
    if request.param == "kernel":
        pytest.importorskip("triton")
        monkeypatch.delattr(pytorch, "merge")


@pytest.fixture
def kernels(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(_triton_support, "has_kernels", lambda device: True)


def part(batch, rows, heads=(2,), size=64, dtype=F32):
    out = torch.randn(batch, rows, *heads, size, device=DEVICE, dtype=dtype)
    return out.requires_grad_(), (
        3 * torch.randn(batch, *heads, rows, device=DEVICE)
    ).requires_grad_()


def definition(parts, places, rows):
    """From ``[B, M, ...]`` parts, and the row of the result that each of their rows belongs to."""
    outs, lses = [], []
    for (out, lse), where in zip(parts, places, strict=True):
        outs.append(out.new_zeros(out.shape[0], rows, *out.shape[2:]))
        lses.append(lse.new_full((*lse.shape[:-1], rows), -torch.inf))
        outs[-1][:, where], lses[-1][..., where] = out, lse
    lses = torch.stack(lses)
    weights = lses.softmax(0).movedim(-1, 2)[..., None]
    return (weights * torch.stack(outs)).sum(0), lses.logsumexp(0)


def assert_rounded(result, exact, magnitude=None):
    """Within the oracle's rounding floor."""
    assert result.shape == exact.shape
    allowed = oracle.FLOOR[result.dtype] * torch.finfo(result.dtype).eps
    allowed *= magnitude or oracle.largest(exact)
    assert ((result.double() - exact).abs() <= allowed).all()


def check(merge, parts, places=None):
    """`merge(outs, lses)` gives the ``[B, M, ...]`` results of `parts`, and their gradients."""
    out, lse = merge(*zip(*parts, strict=True))
    wide = [[x.detach().double().requires_grad_() for x in each] for each in parts]
    places = places or [slice(None)] * len(parts)
    exact = definition(wide, places, out.shape[1])
    assert_rounded(out, exact[0])
    assert_rounded(lse, exact[1])
    grads = torch.randn_like(out), torch.randn_like(lse)
    found = torch.autograd.grad((out, lse), [*itertools.chain(*parts)], grads)
    wanted = torch.autograd.grad(exact, [*itertools.chain(*wide)], [x.double() for x in grads])
    magnitude = max(map(oracle.largest, wanted[::2]))
    for result, expected in zip(found[::2], wanted[::2], strict=True):
        assert_rounded(result, expected, magnitude)
    bounds = lse_gradient_rounding(wide, places, exact[1], *grads)
    for result, expected, bound in zip(found[1::2], wanted[1::2], bounds, strict=True):
        assert ((result - expected).abs() <= bound).all()


@torch.no_grad()
def lse_gradient_rounding(parts, places, lse, grad_out, grad_lse):
    """For each entry of each part, how far float32 may take ``w (dLSE + dot - mean dot)``.

    A part's dot is ``dO . O_i``. Where one part has most of the weight the last two terms cancel,
    so the error goes by them and not by the result. Each operation errs by up to eps / 2 of its
    result, and n independent errors add up as sqrt(n): K of them in a dot, and one for each part in
    the mean and in the sum of weights. A weight's exponent is rounded too. Twice that is allowed.
    """
    own, mean = [], torch.zeros_like(lse)
    for (out, part_lse), where in zip(parts, places, strict=True):
        terms, exponent = (grad_out[:, where] * out).movedim(1, -2), part_lse - lse[..., where]
        roundings = len(parts) ** 0.5 + 4 + 2 * exponent.abs()
        size = terms.sum(-1).abs() + grad_lse[..., where].abs()
        error = out.shape[-1] ** 0.5 * terms.norm(dim=-1) + roundings * size
        mean[..., where] += exponent.exp() * error
        own.append((exponent.exp(), error, where))
    return [torch.finfo(F32).eps * w * (error + mean[..., where]) for w, error, where in own]


@pytest.mark.parametrize("count", [1, 2, 7, 66, pytest.param(130, marks=pytest.mark.gpu)])
def test_any_number_of_parts(path, count):
    check(fmha.merge_attentions, [part(1, 5) for _ in range(count)])


def test_in_float64_the_gradients_of_many_parts_are_as_many_digits_closer():
    parts = [[x.detach().double().requires_grad_() for x in part(1, 5)] for _ in range(66)]
    lses, places = [lse for _, lse in parts], [slice(None)] * len(parts)
    merged, exact = fmha.merge_attentions(*zip(*parts, strict=True)), definition(parts, places, 5)
    grads = [torch.randn_like(x) for x in merged]
    found, wanted = (torch.autograd.grad(x, lses, grads) for x in (merged, exact))
    bounds = lse_gradient_rounding(parts, places, exact[1], *grads)
    gained = torch.finfo(torch.float64).eps / torch.finfo(F32).eps
    for result, expected, bound in zip(found, wanted, bounds, strict=True):
        assert ((result - expected).abs() <= 2 * gained * bound).all()  # Both sides round.


@pytest.mark.parametrize(
    ("batch", "rows", "heads", "size"),
    [(2, 37, (3,), 64), (3, 1, (5,), 64), (2, 9, (2, 3), 64), (1, 3, (2,), 5), (1, 9, (1,), 520)],
)
def test_shapes(path, batch, rows, heads, size):
    check(fmha.merge_attentions, [part(batch, rows, heads, size) for _ in range(3)])


@pytest.mark.parametrize(
    ("dtypes", "output"), [((HALF, HALF), None), ((F32, F32), HALF), ((F32, HALF, F32), None)]
)
def test_dtypes(path, dtypes, output):
    def merge(outs, lses):
        out, lse = fmha.merge_attentions(outs, lses, output_dtype=output)
        assert out.dtype == (output or dtypes[0]) and lse.dtype == F32
        return out, lse

    check(merge, [part(2, 9, dtype=dtype) for dtype in dtypes])


@pytest.mark.parametrize("heads", [(3,), (2, 2)])
@pytest.mark.parametrize("stacked", [False, True])
def test_sbhd(path, heads, stacked):
    def merge(outs, lses):
        outs = [out.transpose(0, 1).contiguous() for out in outs]
        chunks = map(torch.stack if stacked else list, (outs, lses))
        out, lse = fmha.merge_attentions(*chunks, layout="sbhd")
        assert out.is_contiguous() and lse.is_contiguous()
        return out.transpose(0, 1), lse

    check(merge, [part(2, 7, heads) for _ in range(3)])


def shifted(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def reversed_strides(x):
    axes = tuple(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


def widened(x):
    return torch.cat([x, x], -1)[..., : x.shape[-1]]


@pytest.mark.parametrize("restride", [shifted, reversed_strides, widened])
def test_each_part_has_strides_of_its_own(path, restride):
    def merge(outs, lses):
        return fmha.merge_attentions([outs[0], restride(outs[1])], [restride(lses[0]), lses[1]])

    check(merge, [part(2, 5, (2, 3)) for _ in range(2)])


@pytest.mark.parametrize(
    "rows",
    [
        [None, slice(20, None), slice(None, 20), slice(-3, -1), slice(7, 7)],
        [slice(11, 41), slice(0, 30)],
    ],
)
def test_parts_that_cover_some_rows(path, rows):
    places = [cover or slice(None) for cover in rows]
    parts = [part(2, len(range(41)[where])) for where in places]
    check(lambda outs, lses: fmha.merge_attentions(outs, lses, rows=rows), parts, places)


def padded(lse, lengths):
    """``[sequences, ..., longest + 2]``, with NaN where no row is."""
    pieces = lse[0].split(lengths, -1)
    pad, width = torch.nn.functional.pad, max(lengths) + 2
    return torch.stack([pad(x, (0, width - x.shape[-1]), value=torch.nan) for x in pieces])


@pytest.mark.parametrize("layout", ["bshd", "thd"])
@pytest.mark.parametrize("heads", [(2,), (2, 2)])
@pytest.mark.parametrize("seqlens", [[0, 6, 0, 0, 33, 1, 4, 0], [9]])
def test_packed_sequences(path, layout, heads, seqlens):
    """Whole parts, second halves of each sequence, and one run of rows: packed, then padded."""
    sequences = torch.arange(sum(seqlens)).split(seqlens)
    rows = [None, [slice(length // 2, None) for length in seqlens], slice(3, 8)] * 2
    held = [
        sequences,
        [each[len(each) // 2 :] for each in sequences],
        [each[(each >= 3) & (each < 8)] for each in sequences],
    ] * 2
    places = [torch.cat(each) for each in held]
    drop = 0 if layout == "thd" else slice(None)

    def merge(outs, lses):
        lses = [
            lse[drop] if index < 3 else padded(lse, [len(each) for each in held[index]])
            for index, lse in enumerate(lses)
        ]
        outs = [out[drop] for out in outs]
        results = fmha.merge_attentions(outs, lses, layout=layout, rows=rows, seqlens=seqlens)
        return [x[None] if layout == "thd" else x for x in results]

    check(merge, [part(1, len(where), heads) for where in places], places)


def test_padding_gets_a_zero_gradient(path):
    out, lse = part(1, 5)
    lse = padded(lse, [1, 4])
    _, merged = fmha.merge_attentions([out], [lse], seqlens=[1, 4])
    (grad,) = torch.autograd.grad(merged.sum(), lse)
    assert torch.equal(grad, lse.isfinite().float())


def test_what_an_empty_part_holds_is_never_used(path):
    (out, lse), (junk, no_keys) = part(1, 6), part(1, 6)
    with torch.no_grad():
        junk.fill_(torch.nan), no_keys.fill_(-torch.inf), lse[..., 4:].fill_(-torch.inf)
    merged, merged_lse = fmha.merge_attentions([junk, out, junk], [no_keys, lse, no_keys])
    assert torch.equal(merged[:, :4], out[:, :4]) and not merged[:, 4:].any()
    assert torch.equal(merged_lse, lse)
    grads = torch.autograd.grad(merged.sum() + merged_lse.exp().sum(), (junk, no_keys, out, lse))
    assert not grads[0].any() and not grads[1].any()
    assert grads[2][:, :4].eq(1).all() and not grads[2][:, 4:].any() and grads[3].isfinite().all()


def test_a_visible_nan_is_not_hidden(path):
    outs, lses = ([x.detach() for x in each] for each in zip(part(1, 3), part(1, 3), strict=True))
    outs[1][0, 0, 0, 0] = lses[0][0, 1, 2] = torch.nan
    out, lse = fmha.merge_attentions(outs, lses)
    assert out.isnan().any(-1).nonzero().tolist() == [[0, 0, 0], [0, 2, 1]]
    assert lse.isnan().nonzero().tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_large_lses(path, offset):
    parts = [part(1, 5) for _ in range(3)]
    check(fmha.merge_attentions, [(out, lse + offset) for out, lse in parts])


@pytest.mark.parametrize("rows", [None, [None, slice(0, 4), slice(2, 6)]])
def test_a_part_of_nan_stays_nan_wherever_it_comes(path, rows):
    """As the rows of a broken sequence are. In one row the other parts saw no key."""
    places = [cover or slice(0, 6) for cover in rows or [None] * 3]
    for broken in range(3):
        parts = [[x.detach() for x in part(1, where.stop - where.start)] for where in places]
        for index, ((out, lse), where) in enumerate(zip(parts, places, strict=True)):
            both = slice(2 - where.start, 4 - where.start)
            if index == broken:
                out[:, both] = lse[..., both] = torch.nan
            else:
                lse[..., both.start] = -torch.inf
        out, lse = fmha.merge_attentions(*zip(*parts, strict=True), rows=rows)
        is_broken = torch.tensor([0, 0, 1, 1, 0, 0], dtype=torch.bool, device=DEVICE)
        assert (out.isnan() == is_broken[:, None, None]).all() and (lse.isnan() == is_broken).all()


@pytest.mark.parametrize("level", [-1e7, -1e9, torch.finfo(F32).min, 1e9, torch.finfo(F32).max])
@pytest.mark.parametrize("rows", [None, [None, slice(0, 4), slice(2, 6)]])
def test_weights_add_up_to_one_however_large_the_lses(path, level, rows):
    places = [cover or slice(0, 6) for cover in rows or [None] * 3]
    parts = [part(1, where.stop - where.start) for where in places]
    outs = [torch.ones_like(out, requires_grad=True) for out, _ in parts]
    lses = [lse + level for _, lse in parts]
    out, lse = fmha.merge_attentions(outs, lses, rows=rows)
    assert_rounded(out, torch.ones_like(out))
    assert lse.isfinite().all()
    grads = torch.autograd.grad(out.sum(), outs + lses, retain_graph=True)
    assert all(x.isfinite().all() for x in grads)
    shares = torch.autograd.grad(lse.sum(), lses)
    weights, lse_weights = torch.zeros_like(out), torch.zeros_like(lse)
    for where, grad, share in zip(places, grads, shares, strict=False):
        weights[:, where] += grad
        lse_weights[..., where] += share
    assert_rounded(weights, torch.ones_like(out))
    assert_rounded(lse_weights, torch.ones_like(lse))


def test_without_the_lse(path):
    outs, lses = zip(part(2, 5), part(2, 5), strict=True)
    with torch.no_grad():
        out, lse = fmha.merge_attentions(outs, lses, write_lse=False)
    assert lse is None and torch.equal(out, fmha.merge_attentions(outs, lses)[0])


@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (2, 4, (0,)), (2, 4, (2,), 0)])
def test_no_elements(kernels, shape):
    out, lse = part(*shape)
    merged = fmha.merge_attentions([out, out], [lse, lse])
    assert merged[0].shape == out.shape
    assert_rounded(merged[1], torch.logaddexp(lse.double(), lse.double()))


def test_second_derivatives_and_batched_gradients(kernels):
    def derivatives(merge, out, other, lse):
        merged, _ = merge([out, other, out], [lse, lse.square() / 9, lse])
        (first,) = torch.autograd.grad(merged.square().sum(), lse, create_graph=True)
        second = torch.autograd.grad(first.sum(), (out, lse), retain_graph=True)
        seeds = torch.stack([merged, -merged]).detach()
        return *second, *torch.autograd.grad(merged, out, seeds, is_grads_batched=True)

    def exact(outs, lses):
        return definition(zip(outs, lses, strict=True), [slice(None)] * 3, 5)

    (out, lse), (other, _) = part(1, 5), part(1, 5)
    found = derivatives(fmha.merge_attentions, out, other, lse)
    wanted = derivatives(exact, out.double(), other.double(), lse.double())
    plain = derivatives(exact, out, other, lse)
    for result, expected, peer in zip(found, wanted, plain, strict=True):
        floor = oracle.FLOOR[F32] * torch.finfo(F32).eps * oracle.largest(expected)
        assert (result - expected).abs().max() <= 2 * (peer - expected).abs().max() + floor


@pytest.mark.parametrize("first", [slice(0, 12), slice(2, 12)])
def test_running_merge(path, first):
    places = [first, slice(6, 12), slice(4, 9), slice(0, 12), slice(0, 3), slice(6, 12)]
    parts = [[x.detach() for x in part(2, where.stop - where.start)] for where in places]
    exact = definition([[x.double() for x in each] for each in parts], places, 12)
    running = RunningMerge(parts[0][0], (2, 12, 2, 64))
    for where, each in zip(places, parts, strict=True):
        running.make_room(where)
        running.add(where, *each)
    for result, expected in zip(running.finish(HALF), exact, strict=True):
        assert_rounded(result, expected)


@pytest.mark.gpu
def test_one_kernel_each_way_and_no_copy_of_a_part():
    outs, lses = zip(*(part(2, 512, dtype=HALF) for _ in range(70)), strict=True)
    grad = torch.randn_like(outs[0])
    torch.autograd.grad(fmha.merge_attentions(outs, lses)[0], outs, grad)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out, _ = fmha.merge_attentions(outs, lses)
        assert torch.cuda.max_memory_allocated() - before < 1.2 * out.nbytes
        torch.autograd.grad(out, outs + lses, grad)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert [name for name in names if "HtoD" not in name] == ["merge_forward", "merge_backward"]


@pytest.mark.gpu
def test_cuda_graph():
    parts = [[x.detach() for x in part(2, 9)] for _ in range(9)]
    outs, lses = zip(*parts, strict=True)
    fmha.merge_attentions(outs, lses)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = fmha.merge_attentions(outs, lses)
    for _ in range(2):
        for x in (*outs, *lses):
            x.normal_()
        graph.replay()
        wide = [[x.double() for x in each] for each in parts]
        assert_rounded(out, definition(wide, [slice(None)] * 9, 9)[0])


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    storage = torch.empty(3, 2**30 + 64, device=DEVICE, dtype=HALF)
    far = storage[None, :, None, :64].normal_().requires_grad_()
    check(fmha.merge_attentions, [(far, part(1, 3, (1,))[1]), part(1, 3, (1,), dtype=HALF)])


def test_the_merge_and_the_mask_summaries_compile_to_wide_loads():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, paths.SUPPORT / "small_kernels.py", "sm90"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
