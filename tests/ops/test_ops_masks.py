"""Arbitrary masks and trainable biases on every registered op, against float64.

Each kind of mask, kind of bias and dropout setting is a kernel of its own, so the matrix keeps to
one dtype and head size, and `test_other_kernels` samples the rest.
"""

import cases
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, LAYOUTS, check, check_with_dropout, every_op, qkv, randn, sized
from simulated import every_op_or_its_simulation

import fmha
from fmha import attn_bias as ab

M, N = sized((650, 900), (130, 141))
KINDS = ["dense", "tiles", "ranges"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def mask_of(kind, *shape):
    """A mask of scores of `shape`."""
    if kind == "ranges":
        return cases.scattered_ranges(*shape[:-1], 2, keys=shape[-1])
    visible = cases.patchwork(*shape)
    return visible if kind == "dense" else ab.TileMask.from_dense(visible)


def trained(*shape, **options):
    return randn(*shape, **options).requires_grad_()


def visible_in(bias, q, k):
    scores = q.new_empty(q.shape[0], *q.shape[2:-1], q.shape[1], k.shape[1], dtype=torch.float32)
    return oracle.additive(bias, oracle.bias_tensor(bias), scores).expand_as(scores) > -torch.inf


@every_op
@every_kind
@pytest.mark.parametrize("leading", [(2, 2), (1, 2), (2, 1)], ids=str)
def test_masks_broadcast(op, kind, leading):
    q, k, v = qkv(2, *sized((M, N), (70, N)))
    bias = mask_of(kind, *leading, q.shape[1], N)
    results, visible = check(op, q, k, v, bias), visible_in(bias, q, k)
    empty, unseen = ~visible.any(3).transpose(1, 2), ~visible.any(2).transpose(1, 2)
    assert not results["out"][empty].any() and not results["dq"][empty].any()
    assert not results["dk"][unseen].any() and not results["dv"][unseen].any()


@every_op_or_its_simulation
@pytest.mark.parametrize("layout", [None, "packed", "paged"])
def test_a_pooled_mask(op, layout):
    """Sequences start anywhere within a cell."""
    masked = LAYOUTS[layout]() if layout else cases.Masked(None, 2, M // 2, N)
    q, k, v, base = masked.inputs(heads=sized((2, 2), (1, 2)))
    sizes = masked.batch, q.shape[2:4].numel(), masked.queries, masked.keys
    visible = cases.patchwork(*sizes)
    mask = ab.TileMask.from_function(lambda *index: visible[index], *sizes, DEVICE)
    check(op, q, k, v, ab.MaskedBias(mask, base=base))


@every_op
def test_a_dense_mask_given_straight_to_the_backward(op):
    (q, k, v), mask = qkv(1, M // 2, N, (1,)), cases.patchwork(M // 2, N)
    cases.require(op, q, k, v, mask)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, mask, op=op[0])
    grad_out = randn(*q.shape)
    dq, dk, dv = fmha.memory_efficient_attention_backward(
        grad_out, out, lse, q, k, v, mask, op=op[1]
    )
    oracle.assert_accurate({"dq": dq, "dk": dk, "dv": dv}, q, k, v, mask, grad_out)


@every_op
@pytest.mark.parametrize("kind", ["dense", "tiles"])
def test_padding_masks(op, kind):
    lengths = torch.tensor(sized([N, 0, 1, 128, 129, 700], [N, 0, 65]), device=DEVICE)
    visible = torch.arange(N, device=DEVICE) < lengths[:, None]
    visible[-1] = visible[-1].flip(0)  # Padded on the left.
    mask = visible[:, None, None]
    inputs = qkv(len(lengths), M // 2, N, sized((2,), (1,)))
    check(op, *inputs, mask if kind == "dense" else ab.TileMask.from_dense(mask))


@every_op
@pytest.mark.parametrize("view", ["transposed", "odd-offset", "expanded", "one-column"])
def test_strided_masks(op, view):
    rows = M // 2
    mask = {
        "transposed": lambda: cases.patchwork(N, rows).T,
        "odd-offset": lambda: cases.patchwork(rows + 1, N + 3)[1:, 3:],
        "expanded": lambda: cases.patchwork(1, 1, 1, N).expand(1, 1, rows, N),
        "one-column": lambda: cases.patchwork(1, rows).T,
    }
    check(op, *qkv(1, rows, N, (1,)), mask[view]())


@every_op
@every_kind
@pytest.mark.parametrize("fill", [False, True], ids=["empty", "full"])
def test_nothing_or_everything_visible(op, kind, fill):
    rows = M // 2
    mask = torch.full((rows, N), fill, device=DEVICE)
    if kind == "ranges":
        mask = ab.KeyRangeMask(0, torch.full((rows,), N * fill, device=DEVICE))
    check(op, *qkv(1, rows, N, (1,)), ab.TileMask.from_dense(mask) if kind == "tiles" else mask)


@every_op
@every_kind
@pytest.mark.parametrize(
    ("queries", "keys"), sized([(1, 1), (1, 700), (700, 1), (128, 256), (129, 257)], [(1, 130)])
)
def test_lengths_around_tile_edges(op, kind, queries, keys):
    check(op, *qkv(2, queries, keys), mask_of(kind, 2, 2, queries, keys))


@every_op
@pytest.mark.parametrize("count", [1, 3, 4])
def test_numbers_of_ranges(op, count):
    check(op, *qkv(1, M, N, (1,)), cases.scattered_ranges(M, count, keys=N))


@every_op
@pytest.mark.parametrize("name", ["staircase", "prefix_lm", "shared_prefix", "causal_documents"])
def test_range_constructors(op, name):
    parts = [M // 5, 0, 1, M - M // 5 - 1]
    arguments = {"prefix_lm": (M, [M // 2]), "shared_prefix": (parts[0], parts[1:])}
    mask = getattr(ab.KeyRangeMask, name)(*arguments.get(name, [parts]), device=DEVICE)
    check(op, *qkv(1, M, M, (1,)), mask)


@every_op
def test_ranges_updated_in_place_are_read_afresh_and_clipped(op):
    inputs, mask = qkv(1, M // 2, N, (1,)), cases.scattered_ranges(M // 2, 2, keys=N)
    mask = ab.KeyRangeMask(mask.start, mask.end, check=False)
    cases.run(op, *inputs, mask)
    wild = torch.tensor([-(2**31), -70, 0, 5, N // 2, N, N + 1, 2**31 - 1], device=DEVICE)
    for bound in mask.start, mask.end:
        bound.copy_(wild[torch.randint(len(wild), bound.shape)])
    check(op, *inputs, mask)


@every_op
@every_kind
@pytest.mark.parametrize("heads", [(2, 2), (2, 1), (1, 2)], ids=str)
def test_grouped_heads_with_a_bias_for_each_key(op, kind, heads):
    rows, keys = sized((M, N), (40, N))
    bias = ab.MaskedBias(mask_of(kind, 1, *heads, rows, keys), trained(1, *heads[::-1], 1, keys))
    check(op, *qkv(1, rows, keys, (2, 2)), bias, through_lse=True)


@every_op
@pytest.mark.parametrize("heads", ["shared", "distinct"])
def test_masks_follow_heads_that_are_regrouped(op, heads):
    rows, shape = sized(M, 40), (3,) if heads == "shared" else (2, 2)
    q, k, v = (randn(1, n, *shape, cases.HEAD) for n in (rows, N, N))
    if heads == "shared":
        k, v = (x[:, :, :1].expand_as(x) for x in (k, v))
    base = ab.MaskedBias(mask_of("ranges", 1, *shape[:-1], 1, rows, N))
    bias = ab.MaskedBias(mask_of("tiles", 1, *shape, rows, N), base=base)
    cases.require(op[:1], q, k, v, bias)
    out = fmha.memory_efficient_attention(q, k, v, bias, op=op)
    oracle.assert_accurate({"out": out}, q, k, v, bias)


BIAS_SHAPES = {
    "full": lambda m: (2, 2, m, N),
    "shared-by-batch": lambda m: (1, 2, m, N),
    "shared-by-heads": lambda m: (2, 1, m, N),
    "per-key": lambda m: (2, 2, 1, N),
    "one-row": lambda m: (1, 1, 1, N),
}


@every_op
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("tiles", shape) for shape in BIAS_SHAPES] + [("dense", "per-key"), ("ranges", "full")],
)
def test_bias_gradient_is_zero_where_hidden(op, kind, shape):
    q, k, v = qkv(2, sized(M, 70), N)
    tensor = trained(*BIAS_SHAPES[shape](q.shape[1]))
    bias = ab.MaskedBias(mask_of(kind, 2, 2, q.shape[1], N), tensor)
    dbias = check(op, q, k, v, bias)["dbias"]
    assert not dbias[visible_in(bias, q, k).sum_to_size(tensor.shape) == 0].any()


@every_op
@pytest.mark.parametrize("shape", [(M // 2, N), (1, N)], ids=["full", "per-key"])
def test_bias_may_hold_anything_where_the_mask_hides_it(op, shape):
    inputs, visible, tensor = qkv(1, M // 2, N, (1,)), cases.patchwork(*shape), randn(*shape)
    clean = cases.run(op, *inputs, ab.MaskedBias(visible, tensor.clone().requires_grad_()))
    tensor[~visible] = torch.nan
    tensor[~visible & (torch.rand(shape) < 0.5).to(DEVICE)] = torch.inf
    results = cases.run(op, *inputs, ab.MaskedBias(visible, tensor.requires_grad_()))
    torch.testing.assert_close(results, clean, atol=4 * torch.finfo(tensor.dtype).eps, rtol=2e-3)


@every_op_or_its_simulation
@pytest.mark.parametrize("rows", [1, M // 2], ids=["padding", "dense"])
@pytest.mark.parametrize("keywords", [{}, {"softcap": 5.0}], ids=["plain", "softcap"])
def test_a_hidden_key_never_reaches_the_output(op, rows, keywords):
    q, k, v = qkv(1, M // 2, N, (1,))
    is_kept = torch.arange(N, device=DEVICE) % 3 != 1
    mask = is_kept.repeat(rows, 1)
    cases.require(op, q, k, v, mask, **keywords)
    spoiled = k.clone()
    spoiled[:, 1::6], spoiled[:, 4::6] = torch.nan, torch.inf
    out = fmha.memory_efficient_attention(q, spoiled, v, mask, op=op, **keywords)
    oracle.assert_accurate({"out": out}, q, k, v, mask, **keywords)


@every_op
@pytest.mark.parametrize("shape", [(1, 1, M // 2, N), (2, 1, 1, N)], ids=["shared", "per-key"])
def test_only_the_bias_is_trained(op, shape):
    q, k, v = qkv(2, M // 2, N, (1,))
    bias, grad_out = ab.MaskedBias(cases.patchwork(M // 2, N), trained(*shape)), randn(*q.shape)
    cases.require(op, q, k, v, bias)
    fmha.memory_efficient_attention(q, k, v, bias, op=op).backward(grad_out)
    oracle.assert_accurate({"dbias": bias.bias.grad}, q, k, v, bias, grad_out)


@every_op
@pytest.mark.parametrize("shape", ["shared-by-batch", "per-key"])
@pytest.mark.parametrize("base", ["causal", "window"])
def test_bias_with_a_band(op, base, shape):
    band = CAUSAL if base == "causal" else ab.LocalAttentionFromBottomRightMask(cases.WINDOW, 7)
    q, k, v = qkv(2, sized(M, 70), N)
    bias = ab.MaskedBias(bias=trained(*BIAS_SHAPES[shape](q.shape[1])), base=band)
    dbias = check(op, q, k, v, bias)["dbias"]
    assert not dbias[visible_in(bias, q, k).sum_to_size(dbias.shape) == 0].any()


def over_layout(layout, kind, per_key=False, heads=(2,)):
    """Inputs with a mask of `kind` and a bias, both over the rows of a variable-length bias."""
    masked = LAYOUTS[layout]()
    q, k, v, base = masked.inputs(heads=heads)
    mask = kind and mask_of(kind, 1, *heads, masked.queries, masked.keys)
    tensor = trained(1, *heads, 1 if per_key else masked.queries, masked.keys)
    return q, k, v, ab.MaskedBias(mask, tensor, base=base)


@every_op
@pytest.mark.parametrize(
    ("layout", "kind", "per_key"),
    [
        ("packed", None, False),
        ("packed", None, True),
        ("packed", "dense", False),
        ("packed", "tiles", True),
        ("packed", "ranges", True),
        ("batched", "tiles", False),
        ("padded", "tiles", True),
        ("gappy", "ranges", False),
        ("gappy", "tiles", True),
        ("paged", "tiles", False),
        ("paged", "ranges", True),
    ],
)
def test_masks_and_biases_over_layouts(op, layout, kind, per_key):
    check(op, *over_layout(layout, kind, per_key, sized((2,), (1,))))


@every_op
@pytest.mark.parametrize("kind", ["dense", "tiles"])
def test_every_part_at_once(op, kind):
    q, k, v, base = over_layout("packed", "ranges", heads=(1, 2))
    mask = mask_of(kind, q.shape[1], k.shape[1])
    bias = ab.MaskedBias(mask, base.bias, base=ab.MaskedBias(base.mask, base=base.base))
    modifiers = {
        "softcap": 2.0,
        "alibi_slopes": torch.tensor([[0.02, 0.2]], device=DEVICE),
        "sinks": trained(1, 2, dtype=torch.float32),
    }
    check(op, q, k, v, bias, through_lse=True, **modifiers)


@every_op
@every_kind
def test_skipped_tiles_with_dropout(op, kind):
    rows = sized(M, 70)
    bias = ab.MaskedBias(mask_of(kind, 1, 1, 2, rows, N), trained(1, 1, 1, 1, N))
    check_with_dropout(op, *qkv(sized(2, 1), rows, N, (sized(2, 1), 2)), bias, 0.3)


@every_op
def test_skipped_tiles_with_dropout_over_packed_sequences(op):
    q, k, v, bias = over_layout("packed", "tiles", per_key=True, heads=sized((2,), (1,)))
    check_with_dropout(op, q, k, v, bias, 0.3, mask=bias.base)


@every_op
@pytest.mark.parametrize(
    ("kind", "shape"),
    [(None, (1, 1, 1, M, N)), ("tiles", (1, 1, 1, M, N)), ("ranges", (1, 1, 1, 1, N))],
    ids=["shared", "tiles-shared", "ranges-per-key"],
)
def test_deterministic_bias_gradient(op, kind, shape, deterministic):
    rows = sized(M, 33)
    inputs = qkv(sized(4, 2), rows, N, sized((2, 3), (1, 1)))
    tensor = randn(*shape)[..., :rows, :].requires_grad_()
    bias = ab.MaskedBias(kind and mask_of(kind, rows, N), tensor)
    grad_out = randn(*inputs[0].shape)
    first = check(op, *inputs, bias, grad_out=grad_out)
    for _ in range(sized(10, 1)):
        for name, result in cases.run(op, *inputs, bias, grad_out).items():
            assert torch.equal(result, first[name]), name


@every_op
@every_kind
def test_empty_tiles_are_never_read(op, kind):
    """NaN would get through a weight of zero, so this fails unless the tile is skipped."""
    if op[0] is fmha.reference.FwOp or (op[0] is fmha.portable.FwOp and cases.ON_GPU):
        pytest.skip("computes every tile")
    rows, side = sized(M, 20), sized(768, 128)  # A multiple of every kernel's tile.
    q, k, v = qkv(1, rows, 3 * side, (1,))
    mask = (torch.rand(rows, 3 * side) < 0.5).to(DEVICE)
    mask[:, side : 2 * side] = False
    if kind == "ranges":
        start = torch.tensor([3, 2 * side + 3], device=DEVICE).repeat(rows, 1)
        mask = ab.KeyRangeMask(start, start + side - 5)
    mask = ab.TileMask.from_dense(mask) if kind == "tiles" else mask
    k[:, side : 2 * side] = v[:, side : 2 * side] = torch.nan
    if op[1] is fmha.portable.BwOp and cases.ON_GPU:  # A forward-only op has borrowed it.
        cases.require(op, q, k, v, mask)
        out = fmha.memory_efficient_attention(q, k, v, mask, op=op)
        oracle.assert_accurate({"out": out}, q, k, v, mask)
    else:
        check(op, q, k, v, mask)


@every_op
def test_a_tile_mask_of_keys_over_sequences_of_one_length(op):
    q, k, v, base = cases.packed(ab.BlockDiagonalMask, [20, 20]).inputs()
    mask = ab.TileMask.from_dense(torch.rand(1, 40, device=cases.DEVICE) < 0.6)
    check(op, q, k, v, ab.MaskedBias(mask, base=base))


@every_op
def test_integer_mask_hides_exactly_its_zeros(op):
    values = torch.tensor([0, 0, -1, 2**40, 2, -7], device=DEVICE)
    choice = torch.randint(len(values), (40, 50), device=DEVICE)
    q, k, v = qkv(1, 40, 50)
    results = cases.run(op, q, k, v, ab.MaskedBias(values[choice]))
    oracle.assert_accurate(results, q, k, v, choice > 1, torch.ones_like(q))


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize(
    ("head", "kind", "shape", "bias_dtype"),
    [
        (32, None, "shared-by-batch", torch.bfloat16),
        (128, "tiles", "per-key", torch.bfloat16),
        (128, "ranges", "full", torch.float32),
        (256, "tiles", "shared-by-batch", torch.bfloat16),
    ],
    ids=str,
)
def test_other_kernels(op, head, kind, shape, bias_dtype):
    mask = kind and mask_of(kind, 1, 2, M, N)
    bias = ab.MaskedBias(mask, trained(*BIAS_SHAPES[shape](M), dtype=bias_dtype))
    check(op, *qkv(2, M, N, head=head, dtype=torch.bfloat16), bias)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("kind", ["tiles", "ranges"])
def test_more_tiles_than_the_gpu_runs_at_once(op, kind):
    bias = ab.MaskedBias(mask_of(kind, 1, 3, 2, 2100, 4300), trained(1, 3, 2, 1, 4300))
    check(op, *qkv(2, 2100, 4300, (3, 2)), bias)


@pytest.mark.gpu
@every_op
@every_kind
def test_a_cuda_graph_replays_with_a_new_mask(op, kind):
    if op[0] is fmha.reference.FwOp:
        pytest.skip("reads on the host")
    q, k, v = qkv(1, M, N)
    tensor, grad_out = trained(1, 2, 1, N), randn(*q.shape)
    source = mask_of("ranges" if kind == "ranges" else "dense", 1, 2, M, N)

    def step():
        mask = ab.TileMask.from_dense(source) if kind == "tiles" else source
        return cases.run(
            op, q, k, v, ab.MaskedBias(mask, tensor.detach().requires_grad_()), grad_out
        )

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    for _ in range(2):
        new = mask_of("ranges" if kind == "ranges" else "dense", 1, 2, M, N)
        if kind == "ranges":
            source.start.copy_(new.start), source.end.copy_(new.end)
        else:
            source.copy_(new)
        graph.replay()
        oracle.assert_accurate(results, q, k, v, ab.MaskedBias(new, tensor), grad_out)
