"""`fmha.flex_attention`, against PyTorch's own and against the definition in float64."""

import functools
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from cases import DEVICE, DTYPE, HEAD, ON_GPU, randn
from torch.nn.attention import flex_attention as theirs
from torch.utils.checkpoint import checkpoint

import fmha
from benchmarks import variants
from fmha._api import block_masks, contents
from fmha.attn_bias import TileMask
from fmha.integrations.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    and_masks,
    flex_attention,
    or_masks,
)

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
create_block_mask = functools.partial(theirs.create_block_mask, device=DEVICE)
M, N = 150, 200
ALL = AuxRequest(lse=True, max_scores=True)


def inputs(batch=2, heads=4, key_heads=4, queries=M, keys=N):
    sizes = (heads, queries), (key_heads, keys), (key_heads, keys)
    return [randn(batch, *size, HEAD).requires_grad_() for size in sizes]


def indices(batch, heads, queries, keys):
    every = [torch.arange(size, device=DEVICE) for size in (batch, heads, queries, keys)]
    return torch.meshgrid(*every, indexing="ij")


def definition(q, k, v, score_mod=None, visible=None, scale=HEAD**-0.5):
    """The output, the LSE and the largest scores. `visible` is a mask function or a tensor."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * scale
    place = indices(*scores.shape)
    scores = score_mod(scores, *place) if score_mod else scores
    if visible is not None:
        scores = scores.where(visible(*place) if callable(visible) else visible, -torch.inf)
    largest = scores.amax(-1, keepdim=True)
    scores = scores.masked_fill(largest.isneginf(), 0)
    out = scores.softmax(-1).masked_fill(largest.isneginf(), 0) @ v
    return out, scores.logsumexp(-1).where(largest[..., 0].isfinite(), -torch.inf), largest[..., 0]


def assert_close(found, expected):
    """Within a few roundings of the largest finite entry."""
    unit = 4 * torch.finfo(DTYPE).eps if ON_GPU else 2e-5
    size = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=unit * size)


def assert_right(found, expected, leaves):
    """Results and gradients, for one tensor or for several."""
    found, expected = ([x] if torch.is_tensor(x) else x for x in (found, expected))
    grads = [torch.randn_like(x) * x.isfinite() for x in found]
    ours = torch.autograd.grad(found, leaves, grads)
    wanted = torch.autograd.grad(expected, leaves, [x.double() for x in grads])
    for pair in zip((*found, *ours), (*expected, *wanted), strict=True):
        assert_close(*pair)


def by_pytorch(*tensors, **options):
    """Its eager form, without the compilation that only checks the functions."""
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(theirs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
        return theirs.flex_attention(*(x.detach().double() for x in tensors), **options)


def causal(b, h, i, j):
    return j <= i


@pytest.fixture
def builds(monkeypatch):
    """A list that grows when a block mask is evaluated."""
    calls, build = [], TileMask.from_blocks
    monkeypatch.setattr(TileMask, "from_blocks", lambda *x, **y: calls.append(1) or build(*x, **y))
    return calls


@pytest.mark.parametrize("make", variants.GALLERY, ids=lambda make: make.__name__)
def test_known_variants(make):
    length = variants.small_length(make)
    q, k, v = inputs(1, 4, 2, length, length)
    score_mod, mask_mod, _, table = make(4, length, DEVICE)
    if table is not None:  # Else the definition would sum its gradient in bfloat16.
        table.data = table.data.float()
    block_mask = mask_mod and create_block_mask(mask_mod, None, 4, length, length)
    options = {"score_mod": score_mod, "block_mask": block_mask, "enable_gqa": True}
    out = flex_attention(q, k, v, **options)
    assert_close(out, by_pytorch(q, k, v, **options))
    leaves = [q, k, v] if table is None else [q, k, v, table]
    assert_right(out, definition(q, k, v, score_mod, mask_mod)[0], leaves)


def wild_functions():
    """Spelled as attention-gym and transformers spell theirs."""
    added, rope = randn(2, 1, M, N), randn(2, N, 2).float()
    padding = torch.arange(N, device=DEVICE) < torch.tensor([[N], [90]], device=DEVICE)
    pages, shift = torch.tensor([[1, -1], [1, 0]], device=DEVICE), torch.tensor(7, device=DEVICE)
    buckets = torch.nn.Embedding(9, 4, device=DEVICE)

    def spread(x):
        x = (x | (x << 2)) & 0x33
        return (x | (x << 1)) & 0x55

    def paged(b, h, i, j):
        page = pages[b, j // 128]
        return torch.where(page >= 0, page * 128 + j % 128 <= i + 128, False)

    def in_place(score, b, h, i, j):
        score = score * 1
        score += torch.exp2(-((h + 1) * 8.0 / 4)) * (j - i).abs().neg()
        return score.masked_fill_(i == j, float("-inf"))

    return {
        "chained indices": (lambda s, b, h, i, j: s + added[b][0][i][j], None),
        "dot": (lambda s, b, h, i, j: s + 0.5 * torch.dot(rope[b, i], rope[b, j]), None),
        "embedding": (lambda s, b, h, i, j: s + buckets((j - i).clamp(-4, 4) + 4)[h], None),
        "in place": (in_place, None),
        "padding": (None, and_masks(causal, lambda b, h, i, j: padding[b, j])),
        "offsets": (None, lambda b, h, i, j: (j <= i + shift.to(j.device)) & (i >= 0)),
        "bits": (None, or_masks(lambda b, h, i, j: spread(i & 15) << 1 > spread(j & 15), causal)),
        "pages": (None, paged),
        "not traceable": (None, lambda b, h, i, j: torch.stack([i >= j, h == 1]).any()),
    }


@pytest.mark.parametrize("name", wild_functions())
def test_functions_as_programs_write_them(name):
    q, k, v = inputs()
    score_mod, mask_mod = wild_functions()[name]
    options = {
        "score_mod": score_mod,
        "block_mask": mask_mod and create_block_mask(mask_mod, 2, 4, M, N),
    }
    with torch.no_grad():
        assert_close(flex_attention(q, k, v, **options), by_pytorch(q, k, v, **options))


@pytest.mark.parametrize("key_heads", [4, 2])
def test_the_lse_and_the_largest_scores_with_rows_that_see_nothing(key_heads):
    q, k, v = inputs(key_heads=key_heads)
    score_mod, mask_mod = lambda s, b, h, i, j: s + h, lambda b, h, i, j: j <= i - 140
    arguments = q, k, v, score_mod, create_block_mask(mask_mod, None, None, M, N), 0.3, True
    out, aux = flex_attention(*arguments, kernel_options={"BLOCK_M": 16}, return_aux=ALL)
    expected = definition(q, k, v, score_mod, mask_mod, 0.3)
    assert type(aux) is AuxOutput and not aux.max_scores.requires_grad
    assert aux.lse.dtype == aux.max_scores.dtype == torch.float32
    assert_close(aux.max_scores, expected[2])
    aux.max_scores.zero_()
    assert_right([out, aux.lse], expected[:2], [q, k, v])
    assert_close(flex_attention(*arguments, return_lse=True)[1], aux.lse)
    assert flex_attention(*arguments, return_aux=AuxRequest())[1] == (None, None)


def listed(blocks):
    return blocks.sum(-1).int(), blocks.int().argsort(dim=-1, descending=True, stable=True).int()


def drawn_blocks(leading, sides, has_full, mask_mod):
    """A block mask whose lists and function disagree, and what it means to a compiled call."""
    level = torch.randint(2 + has_full, (*leading, -(-M // sides[0]), -(-N // sides[1]))).to(DEVICE)
    lists = *listed(level == 1), *(listed(level == 2) if has_full else (None, None))
    block_mask = BlockMask.from_kv_blocks(*lists, sides, mask_mod, (M, N))
    b, h, i, j = place = indices(2, 4, M, N)
    level = level[b % leading[0], h % leading[1], i // sides[0], j // sides[1]]
    return block_mask, (level == 2) | ((level == 1) & (mask_mod(*place) if mask_mod else True))


def by_site(b, h, i, j):
    return (i + j + b) % (h + 2) != 0


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        ((1, 1), (128, 128), True, by_site),
        ((2, 1), (64, 128), False, None),
        ((1, 4), (64, 64), False, by_site),
        ((3, 2), (24, 50), True, None),
        ((2, 4), (1, 16), True, by_site),
    ],
    ids=lambda form: str(form[:3]),
)
def test_the_lists_count_as_in_a_compiled_call(monkeypatch, form, is_live):
    monkeypatch.setattr(block_masks, "is_capturing", lambda device: is_live)
    (q, k, v), (block_mask, visible) = inputs(key_heads=2), drawn_blocks(*form)
    out = flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True)
    assert_right(out, definition(q, k, v, None, visible)[0], [q, k, v])


def test_a_mask_is_converted_once_and_freed_with_its_object(builds):
    (q, k, v), limit = inputs(), torch.tensor(5, device=DEVICE)
    block_mask = create_block_mask(lambda b, h, i, j: j <= i + limit * 2, None, None, M, N)
    for batch, heads in (2, 4), (2, 4), (1, 2):
        flex_attention(*(x[:batch, :heads] for x in (q, k, v)), block_mask=block_mask)
    assert len(builds) == 1
    tiles = weakref.ref(block_masks.converted(block_mask, None, q, N)[0])
    del block_mask
    gc.collect(1)
    assert tiles() is None


@pytest.fixture(params=[False, True], ids=["compared-first", "confirmed-later"])
def either_order(request, monkeypatch):
    monkeypatch.setattr(block_masks, "_runs_behind", lambda x: request.param)


@pytest.mark.usefixtures("either_order")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_change_to_a_mask_is_missed(mode, builds):
    with mode():
        (q, k, v), held = inputs(), {"offset": torch.tensor(0, device=DEVICE), "step": 1}
        lists = listed(torch.ones(1, 1, 2, 2, dtype=torch.bool, device=DEVICE))
        block_mask = BlockMask.from_kv_blocks(*lists, seq_lengths=(M, N))
        limit = torch.tensor(N, device=DEVICE)

        def mask_mod(b, h, i, j):
            return (j <= i + held["offset"]) & (j % held["step"] == 0)

        changes = [
            lambda: None,
            lambda: setattr(block_mask, "mask_mod", mask_mod),
            lambda: held["offset"].add_(9),
            lambda: held.update(offset=torch.tensor(30, device=DEVICE)),
            lambda: held.update(step=3),
            lambda: (lists[0].fill_(1), limit.fill_(128)),
            lambda: held["offset"].data.fill_(2),
            lambda: (lists[0].data.fill_(2), limit.fill_(N)),
        ]
        for change in changes:
            change()
            visible = block_mask.mask_mod(*(place := indices(2, 4, M, N))) & (place[3] < limit)
            for _ in range(2):
                out = flex_attention(q, k, v, block_mask=block_mask)
                assert_close(out, definition(q, k, v, None, visible)[0])
    assert len(builds) == len(changes)


@pytest.mark.usefixtures("either_order")
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_training_follows_a_large_tensor_that_changes_unannounced(
    is_checkpointed, builds, monkeypatch
):
    monkeypatch.setattr(contents, "_MOST_JOINED_BYTES", 64)
    (q, k, v), levels = inputs(), randn(M, 2 * N).float()[:, ::2].expand(2, M, N)
    levels[0, 0, 0] = torch.nan
    lists = listed(torch.ones(1, 1, 2, 2, dtype=torch.bool, device=DEVICE))
    block_mask = BlockMask.from_kv_blocks(
        *lists, mask_mod=lambda b, h, i, j: levels[b, i, j] > 0, seq_lengths=(M, N)
    )
    attend = functools.partial(flex_attention, block_mask=block_mask)
    for _ in range(2):
        levels.data[0].neg_()
        out = (
            checkpoint(attend, q, k, v, use_reentrant=False) if is_checkpointed else attend(q, k, v)
        )
        assert_right(out, definition(q, k, v, None, block_mask.mask_mod)[0], [q, k, v])
    attend(q, k, v)
    assert len(builds) == 2


def test_decoding_with_a_sliced_mask_and_an_offset(builds):
    q, k, v = (x.detach() for x in inputs(1, queries=N))
    whole, offset = create_block_mask(causal, None, None, N, N), torch.tensor(0, device=DEVICE)
    expected = definition(q, k, v, None, causal)[0]
    for block in 0, 1:
        block_mask = whole[:, :, block]
        block_mask.mask_mod = lambda b, h, i, j: whole.mask_mod(b, h, i + offset, j)
        block_mask.seq_lengths = 1, N
        for row in 128 * block, 128 * block + 70:
            offset.data.fill_(row)
            out = flex_attention(q[:, :, row, None], k, v, block_mask=block_mask)
            assert_close(out, expected[:, :, row, None])
    assert not builds


def test_an_adjusted_mask_and_keys_that_the_batch_shares():
    q, (_, k, v) = inputs()[0], inputs(batch=1)
    block_mask = create_block_mask(causal, 2, None, 512, 512)._adjust(M, N)
    block_mask.seq_lengths = M, N  # torch 2.11 rounds them up to whole blocks.
    out = flex_attention(q, k, v, block_mask=block_mask)
    assert_right(out, definition(q, k, v, None, causal)[0], [q, k, v])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 2, 0, 3)])
def test_the_output_lies_as_the_query_does(order):
    q, k, v = inputs()
    q = torch.empty_permuted(q.shape, order, dtype=DTYPE, device=DEVICE).copy_(q)
    out = flex_attention(q, k, v)
    assert out.stride() == q.stride()
    assert_close(out, definition(q, k, v)[0])
    assert flex_attention(q[:, :, :99], k, v).permute(order).is_contiguous()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_it_may_be_compiled(fullgraph, builds):
    torch.compiler.reset()
    (q, k, v), table = inputs(key_heads=2, queries=256), randn(4, N).float().requires_grad_()
    offset = torch.tensor(0, device=DEVICE)
    score_mod, mask_mod = lambda s, b, h, i, j: s + table[h, j], lambda b, h, i, j: j <= i + offset
    block_mask = create_block_mask(mask_mod, None, None, 256, N)
    compiled = torch.compile(flex_attention, fullgraph=fullgraph, backend="aot_eager")
    for _ in range(2):
        out, aux = compiled(q, k, v, score_mod, block_mask, enable_gqa=True, return_aux=ALL)
        # The first block of keys is full for the second block of queries.
        is_full = (place := indices(2, 4, 256, N))[2] // 128 > place[3] // 128
        expected = definition(q, k, v, score_mod, is_full | mask_mod(*place))
        assert out.is_contiguous()
        assert_close(aux.max_scores, expected[2])
        assert_right([out, aux.lse], expected[:2], [q, k, v, table])
        offset -= 30
    assert len(builds) == (0 if fullgraph else 2)


class Layer(torch.nn.Module):
    """Its query, key and value are views of one tensor, and so are its two tables."""

    def __init__(self):
        super().__init__()
        self.tables = torch.nn.Parameter(randn(2, 4, M).float())

    def functions(self):
        first, second = self.tables
        return lambda s, b, h, i, j: (s + first[h, j] * second[h, i] + SHARED[j]).clamp_(max=3)

    def forward(self, x, block_mask=None):
        return flex_attention(*x.permute(2, 0, 3, 1, 4), self.functions(), block_mask)


SHARED = torch.linspace(0, 1, M, device=DEVICE)


def test_a_layer_compiles_whole_with_a_mask_that_it_makes():
    torch.compiler.reset()
    layer, x = Layer(), randn(2, M, 3, 4, HEAD).requires_grad_()

    def model(x):
        lists = listed(torch.ones(1, 1, 2, 2, dtype=torch.bool, device=DEVICE).tril())
        return layer(x, BlockMask.from_kv_blocks(*lists, None, None, 128, causal, (M, M), False))

    out = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    expected = definition(*x.permute(2, 0, 3, 1, 4), layer.functions(), causal)[0]
    assert out.transpose(1, 2).is_contiguous()
    assert_right(out, expected, [x, layer.tables])


def test_a_layer_is_exported_strictly():
    layer, x = Layer(), randn(2, M, 3, 4, HEAD)
    assert_close(torch.export.export(layer, (x,), strict=True).module()(x), layer(x))


@pytest.mark.gpu
def test_a_cuda_graph_follows_what_the_mask_reads():
    (q, k, v), offset = (x.detach() for x in inputs()), torch.tensor(0, device=DEVICE)
    lists = listed(torch.ones(1, 1, 2, 2, dtype=torch.bool, device=DEVICE))
    block_mask = BlockMask.from_kv_blocks(
        *lists, mask_mod=lambda b, h, i, j: j <= i + offset, seq_lengths=(M, N)
    )
    flex_attention(q, k, v, block_mask=block_mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flex_attention(q, k, v, block_mask=block_mask)
    offset += 20
    graph.replay()
    assert_close(out, definition(q, k, v, None, block_mask.mask_mod)[0])


def test_a_function_that_changes_nothing_is_dropped():
    with fmha.record() as record:
        flex_attention(*inputs(), lambda score, b, h, i, j: score)
    assert "score function" not in str(record.entries[0].decision)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda q, k, v: {"query": q[0]}, ValueError, r"each must be \[batch, heads"),
        (lambda q, k, v: {"key": k[:, :2], "value": v[:, :2]}, ValueError, "enable_gqa=True"),
        (lambda q, k, v: {"query": q[:, :3], "enable_gqa": True}, ValueError, "must divide"),
        (lambda q, k, v: {"query": q[:1]}, ValueError, "batch size, or 1"),
        (lambda q, k, v: {"value": v[:, :, :9]}, ValueError, "first three sizes"),
        (lambda q, k, v: {"query": q[:, :, :9]}, ValueError, "created for 150 queries and 200"),
        (lambda q, k, v: {"block_mask": q > 0}, TypeError, "must be a BlockMask"),
        (lambda q, k, v: {"score_mod": q}, TypeError, "score_mod must be a function"),
        (lambda q, k, v: {"return_lse": True, "return_aux": ALL}, ValueError, "both given"),
        (lambda q, k, v: {"return_aux": True}, TypeError, "must be an AuxRequest"),
    ],
)
def test_bad_arguments(change, error, words):
    q, k, v = inputs()
    block_mask = create_block_mask(causal, None, None, M, N)
    arguments = {"query": q, "key": k, "value": v, "block_mask": block_mask}
    with pytest.raises(error, match=words):
        flex_attention(**arguments | change(q, k, v))


def test_the_import_leaves_pytorchs_flex_and_dynamo_alone():
    program = (
        "import sys; from fmha.integrations.flex_attention import flex_attention;"
        "assert not {'torch._dynamo', 'torch.nn.attention.flex_attention'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
