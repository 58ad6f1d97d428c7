"""Both implementations of the mask summaries, against their definitions spelt out in loops."""

import itertools
import warnings

import pytest
import torch

from fmha import _tiles
from fmha._spec.mask import Ranges
from fmha._spec.target import assume_target, parse_target
from fmha.native import BuildError, _triton_support


@pytest.fixture(params=["pytorch", "triton"])
def implementation(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr(_triton_support, "has_kernels", lambda device: request.param == "triton")


def patchy(*shape, device):
    """Cells that are empty, full, mixed, or differ from empty or full in a few entries."""
    *leading, rows, keys = shape
    odds = torch.tensor([0, 1, 0.5, 2e-4, 1 - 2e-4])
    odds = odds[torch.randint(5, (*leading, -(-rows // 64), -(-keys // 64)))]
    odds = odds.repeat_interleave(64, -2).repeat_interleave(64, -1)[..., :rows, :keys]
    return (torch.rand(shape) < odds).to(device)


def packed(mask):
    size = mask.shape[-1]
    words = torch.zeros(*mask.shape[:-1], 4 * -(-size // 128), dtype=torch.int64)
    words.index_add_(-1, torch.arange(size) // 32, mask.long() << torch.arange(size) % 32)
    return words.int()


def assert_describes(tiles, mask):
    mask = mask.cpu()
    *leading, rows, keys = mask.shape
    cells = torch.zeros(*leading, -(-rows // 64), -(-keys // 64), dtype=torch.uint8)
    for i, j in itertools.product(*map(range, cells.shape[-2:])):
        cell = mask[..., 64 * i : 64 * i + 64, 64 * j : 64 * j + 64].flatten(-2)
        cells[..., i, j] = cell.any(-1) + 2 * ~cell.all(-1)
    by_key = -mask.mT.int() if rows == 1 else packed(mask.mT)
    for found, wanted in zip(tiles, (cells, packed(mask), by_key), strict=True):
        assert found.is_contiguous()
        torch.testing.assert_close(found.cpu(), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 1, 3, 130, 272),
        (1, 2, 1, 257, 129),
        (1, 1, 1, 384, 512),
        (1, 1, 2, 2, 1),
        (3, 1, 2, 1, 700),
        (2, 2, 1, 1, 64),
        (1, 1, 1, 1, 1),
        (2, 63, 16),
        (65, 33),
        (1, 1, 1, 0, 5),
        (1, 1, 1, 5, 0),
        (0, 1, 1, 5, 5),
    ],
    ids=str,
)
def test_classify(implementation, device, shape):
    mask = patchy(*shape, device=device)
    assert_describes(_tiles.classify(mask, *shape[-2:]), mask)


VIEWS = {
    "transposed": lambda x: x.mT,
    "transposed, ragged": lambda x: x.mT[..., :100, :77],
    "rows apart": lambda x: x[..., ::2, 16:80],
    "keys apart": lambda x: x[..., ::3],
    "misaligned": lambda x: x[..., 1:129],
    "heads first": lambda x: x.transpose(0, 2),
    "one row, keys apart": lambda x: x.mT[..., 5:6, :],
}


@pytest.mark.parametrize("view", VIEWS)
def test_classify_takes_any_strides(implementation, device, view):
    mask = VIEWS[view](patchy(2, 1, 2, 144, 160, device=device))
    assert_describes(_tiles.classify(mask, *mask.shape[-2:]), mask)


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("shape", [(2, 1, 1, 1, 150), (1, 1, 3, 70, 1), (1, 2, 1, 70, 150)])
def test_classify_stores_no_broadcast_axis_but_the_keys(implementation, device, shape, expanded):
    mask = patchy(*shape, device=device)
    tiles = _tiles.classify(mask.expand(2, 2, 3, 70, 150) if expanded else mask, 70, 150)
    assert_describes(tiles, mask.expand(*shape[:-1], 150))


@pytest.mark.parametrize("shape", [(16, 32), (15, 31), (1, 256)])
def test_any_nonzero_byte_is_true(implementation, device, shape):
    values = (torch.arange(shape[0] * shape[1], device=device) % 256).byte().view(shape)
    assert_describes(_tiles.classify(values.view(torch.bool), *shape), values != 0)


@pytest.mark.parametrize("height", [1, 140])
def test_unpack(device, height):
    mask = patchy(2, 1, 2, height, 203, device=device)
    assert torch.equal(_tiles.unpack(_tiles.classify(mask, 140, 203)), mask)


def random_ranges(*shape, keys, device):
    """Around the diagonal; some empty, some out of bounds, and a whole cell that sees nothing."""
    rows = shape[-2]
    start = torch.arange(rows)[:, None] * keys // max(rows, 1) + torch.randint(-70, 30, shape)
    end = start + torch.randint(-10, 60, shape)
    end[..., 64:128, :] = -(2**31)
    end[..., 200:201, :1] = 2**31 - 1
    return Ranges(start.int().to(device), end.int().to(device))


def assert_summarizes(summary, ranges, keys):
    start, end = (x.cpu().clamp(0, keys) for x in ranges)
    *leading, rows, count = start.shape
    bounds = torch.zeros(*leading, -(-rows // 64), count, 4, dtype=torch.int32)
    reach = torch.zeros(*leading, -(-keys // 64), 2, dtype=torch.int32)
    for plane in itertools.product(*map(range, leading)):
        touching = [[] for _ in range(reach.shape[-2])]
        for cell, r in itertools.product(range(bounds.shape[-3]), range(count)):
            starts, ends = (x[plane][64 * cell : 64 * cell + 64, r].tolist() for x in (start, end))
            seen = [(a, b) for a, b in zip(starts, ends, strict=True) if a < b] or [(0, 0)]
            low, high = min(a for a, _ in seen), max(b for _, b in seen)
            bounds[plane][cell, r] = torch.tensor([low, high, max(starts), min(ends)])
            for key_cell in range(low // 64, -(-high // 64)):
                touching[key_cell].append(cell)
        for key_cell, cells in enumerate(touching):
            if cells:
                reach[plane][key_cell] = torch.tensor([cells[0], cells[-1] + 1])
    for found, wanted in zip(summary, (bounds, reach), strict=True):
        assert found.is_contiguous()
        torch.testing.assert_close(found.cpu(), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ((2, 1, 2, 130, 3), 700),
        ((1, 2, 1, 257, 1), 257),
        ((1, 1, 1, 1, 4), 5),
        pytest.param((1, 1, 2, 8300, 4), 9000, marks=pytest.mark.gpu),
        ((1, 1, 1, 0, 1), 70),
        ((1, 1, 1, 70, 2), 0),
    ],
    ids=str,
)
def test_summarize(implementation, device, shape, keys):
    ranges = random_ranges(*shape, keys=keys, device=device)
    summary = _tiles.summarize(ranges, keys)
    assert_summarizes(summary, ranges, keys)
    bounds, reach = _tiles.summarize(ranges, keys, with_reach=False)
    assert torch.equal(bounds, summary.bounds) and reach is None


def test_summarize_stores_only_axes_along_which_a_bound_varies(implementation, device):
    start, end = random_ranges(2, 1, 1, 100, 2, keys=300, device=device)
    start = start[:1].expand_as(end)
    summary = _tiles.summarize(Ranges(*(x.expand(2, 3, 4, 100, 2) for x in (start, end))), 300)
    assert_summarizes(summary, (start, end), 300)


def test_both_can_be_traced(device):
    mask = patchy(2, 1, 1, 70, 150, device=device)
    ranges = random_ranges(1, 1, 1, 70, 2, keys=150, device=device)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def prepare(mask, start, end):
        return _tiles.classify(mask, 70, 150), _tiles.summarize(Ranges(start, end), 150)

    tiles, summary = prepare(mask, *ranges)
    assert_describes(tiles, mask)
    assert_summarizes(summary, ranges, 150)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 300])
def test_a_cuda_graph_follows_changes_in_place(device, rows):
    mask = patchy(2, 1, 1, rows, 320, device=device)
    ranges = random_ranges(1, 1, 1, 300, 2, keys=320, device=device)
    _tiles.classify(mask, 300, 320), _tiles.summarize(ranges, 320)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tiles, summary = _tiles.classify(mask, 300, 320), _tiles.summarize(ranges, 320)
    mask.logical_not_()
    ranges.end.add_(17)
    graph.replay()
    assert_describes(tiles, mask)
    assert_summarizes(summary, ranges, 320)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [49152, 49151])
def test_more_than_two_billion_entries(device, keys):
    mask = torch.zeros(49152, keys, dtype=torch.bool, device=device)
    corner = mask[-256:, 48896:].copy_(patchy(256, keys - 48896, device=device))
    cells, by_query, by_key = _tiles.classify(mask, *mask.shape)
    parts = cells[-4:, -4:], by_query[-256:, -8:], by_key[48896:, -8:]
    assert_describes([part.contiguous() for part in parts], corner)
    assert (cells[:-4] == 2).all()
    assert not by_query[:-256].any()
    assert not by_key[:48896].any()


def test_asking_about_another_target_does_not_change_where_kernels_run():
    _triton_support.has_kernels.cache_clear()
    with assume_target(parse_target("sm80")):
        assert not _triton_support.has_kernels(torch.device("cpu"))


def test_a_failed_build_warns_once_and_leaves_the_work_to_pytorch(device, monkeypatch):
    def fail(*arguments):
        raise BuildError("ptxas crashed")

    monkeypatch.setattr(pytest.importorskip("fmha._tiles.launch"), "run", fail)
    monkeypatch.setattr(_triton_support, "has_kernels", lambda device: True)
    monkeypatch.setattr(_triton_support, "_given_up", set())
    mask, start = patchy(70, 130, device=device), torch.arange(70, device=device).int()[:, None]
    ranges = Ranges(start, start + 9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_describes(_tiles.classify(mask, 70, 130), mask)
        assert_summarizes(_tiles.summarize(ranges, 130), ranges, 130)
    assert ["ptxas crashed" in str(warning.message) for warning in caught] == [True]


def test_no_kernel_reads_a_lazy_tensor(implementation, device):
    hidden = torch._efficientzerotensor((70, 130), dtype=torch.bool, device=device)
    assert_describes(_tiles.classify(hidden, 70, 130), torch.zeros(70, 130, dtype=torch.bool))
    start = torch.arange(70, device=device).int()[:, None]
    lazy = Ranges(torch._neg_view(-start), torch._neg_view(-start - 9))
    assert_summarizes(_tiles.summarize(lazy, 130), Ranges(start, start + 9), 130)
