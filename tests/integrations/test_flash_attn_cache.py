"""``flash_attn_with_kvcache``, against caches that the test fills one token at a time."""

import itertools

import cases
import flash
import pytest
import torch
from cases import DEVICE, DTYPE, HEAD, randn
from flash import from_version_2, integers, judge, starts
from torch.autograd import forward_ad

from fmha._append import forms_of, launch, pytorch
from fmha._append.step import Options, describe
from fmha.integrations.flash_attn import _version2 as two
from fmha.integrations.flash_attn import _version3 as three

LENGTHS, ROOM, PAGE = [21, 0, 44], 48, 16
# How a server holds its keys and values, each of which is [entries, rows, heads, size].
STORAGE = {
    "plain": lambda n, rows: randn(2, n, rows, 2, HEAD),
    "by entry": lambda n, rows: randn(n, 2, rows, 2, HEAD).transpose(0, 1),
    "by row": lambda n, rows: randn(n, rows, 2, 2, HEAD).movedim(2, 0),
    "heads first": lambda n, rows: randn(2, n, 2, rows, HEAD).transpose(2, 3),
    "cut short": lambda n, rows: randn(2, n, rows + 3, 2, HEAD)[:, :, :rows],
    "rows first": lambda n, rows: randn(2, rows, n, 2, HEAD).transpose(1, 2),
}


class Server:
    """Unused slots hold NaN."""

    def __init__(self, kind, storage="plain"):
        self.options, self.first = {"cache_seqlens": integers(LENGTHS)}, [0] * 3
        self.table, shape = [[0], [1], [2]], (5, ROOM)
        if "paged" in kind:
            self.table, shape = torch.randperm(11)[:9].view(3, 3).tolist(), (11, PAGE)
            self.options["block_table"] = integers(self.table)
        if "indexed" in kind:
            self.table = [[4], [0], [3]]
            self.options["cache_batch_idx"] = integers(self.table)[:, 0]
        if "left" in kind:
            self.first = [18, 0, 3]
            self.options["cache_leftpad"] = integers(self.first)
        self.caches = STORAGE[storage](*shape).fill_(torch.nan)
        for s, length in enumerate(LENGTHS):
            for t in range(self.first[s], length):
                self.slot(self.caches, s, t).normal_()

    def slot(self, caches, s, t):
        rows = caches.shape[2]
        return caches[:, self.table[s][t // rows], t % rows]

    def judge(self, out, lse, q, new=0, alibi_slopes=None, **rule):
        for s, length in enumerate(LENGTHS):
            end = length + (new if isinstance(new, int) else new[s])
            slots = [self.slot(self.caches, s, t) for t in range(self.first[s], end)]
            k, v = torch.stack(slots, 1)[:, None] if slots else [q[s][None, :0]] * 2
            slopes = None if alibi_slopes is None else alibi_slopes[s]
            judge(
                {"out": out[s][None], "lse": lse[s][None]},
                q[s][None],
                k,
                v,
                alibi_slopes=slopes,
                **rule,
            )


def rotated(x, positions, cos, sin, is_interleaved):
    """As a product of complex numbers."""
    half, x = cos.shape[1], x.double().clone()
    turning = x[..., : 2 * half]
    pairs = (
        turning.unflatten(-1, (half, 2)) if is_interleaved else turning.unflatten(-1, (2, half)).mT
    )
    turn = torch.complex(cos.double(), sin.double())[positions][:, :, None]
    pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turn))
    return x.to(DTYPE)


def angles(half=HEAD // 4):
    drawn = 6 * torch.rand(ROOM, half, device=DEVICE)
    return drawn.cos().to(DTYPE), drawn.sin().to(DTYPE)


KINDS = ["slots", "indexed", "left", "indexed left", "paged", "paged left"]


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_appends_and_attends(kind, storage):
    server, q, new = Server(kind, storage), randn(3, 2, 4, HEAD), randn(2, 3, 2, 2, HEAD)
    expected = server.caches.clone()
    for s, t in itertools.product(range(3), range(2)):
        server.slot(expected, s, LENGTHS[s] + t).copy_(new[:, s, t])
    with flash.without_waiting():
        out, lse = two.flash_attn_with_kvcache(
            q, *server.caches, *new, **server.options, causal=True, return_softmax_lse=True
        )
    torch.testing.assert_close(server.caches, expected, rtol=0, atol=0, equal_nan=True)
    assert server.options["cache_seqlens"].tolist() == LENGTHS
    server.judge(out, from_version_2(lse), q, 2, causal=True)


@cases.every_op
@pytest.mark.parametrize("kind", ["indexed left", "paged left"])
def test_a_window_on_every_op(op, kind):
    server, q = Server(kind, "by entry"), randn(3, 3, 4, HEAD)
    with flash.forced(op[0]):
        out, lse = two.flash_attn_with_kvcache(
            q, *server.caches, **server.options, window_size=(9, 1), return_softmax_lse=True
        )
    server.judge(out, from_version_2(lse), q, window_size=(9, 1))


def test_modifiers():
    server, q = Server("paged"), randn(3, 1, 4, HEAD).requires_grad_()
    scores = {"softmax_scale": 0.4, "softcap": 3.0, "alibi_slopes": torch.rand(3, 4).to(DEVICE)}
    out, lse = two.flash_attn_with_kvcache(
        q, *server.caches, **server.options, **scores, return_softmax_lse=True
    )
    assert not out.requires_grad
    server.judge(out, from_version_2(lse), q, **scores)


@pytest.mark.parametrize("rule", [{}, {"causal": True}, {"window_size": (30, 30)}], ids=str)
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_rotary_embedding(rule, is_interleaved):
    server, q, (k, v) = Server("indexed left"), randn(3, 3, 4, HEAD), randn(2, 3, 3, 2, HEAD)
    (cos, sin), steps = angles(), torch.arange(3, device=DEVICE)
    options = server.options | rule | {"rotary_interleaved": is_interleaved}
    out, lse = two.flash_attn_with_kvcache(
        q, *server.caches, k, v, cos, sin, **options, return_softmax_lse=True
    )
    first = integers(LENGTHS)[:, None]
    written = [
        server.slot(server.caches, s, n + t)[0] for s, n in enumerate(LENGTHS) for t in range(3)
    ]
    expected = rotated(k, first + steps, cos, sin, is_interleaved)
    torch.testing.assert_close(torch.stack(written), expected.flatten(0, 1))
    q = rotated(q, first + steps * bool(rule), cos, sin, is_interleaved)
    server.judge(out, lse, q, 3, **rule)


def test_version_3_takes_positions_for_the_rotation_and_indexes_pages():
    server, q, (k, v) = Server("paged"), randn(3, 1, 4, HEAD), randn(2, 3, 1, 2, HEAD)
    (cos, sin), positions = angles(HEAD // 2), integers([5, 40, 2])
    table = server.options.pop("block_table")
    out, lse = three.flash_attn_with_kvcache(
        q, *server.caches, k, v, None, cos, sin, **server.options, rotary_seqlens=positions,
        page_table=table.flip(0), cache_batch_idx=integers([2, 1, 0]), return_softmax_lse=True,
    )  # fmt: skip
    server.judge(out, lse, rotated(q, positions[:, None], cos, sin, True), 1)


def test_packed_queries_over_pages():
    server, lengths = Server("paged"), [20, 0, 1]
    q, rows = randn(21, 4, HEAD), starts(lengths)
    table = server.options.pop("block_table")
    out, lse = three.flash_attn_with_kvcache(
        q, *server.caches, **server.options, page_table=table, cu_seqlens_q=rows, max_seqlen_q=20,
        causal=True, return_softmax_lse=True,
    )  # fmt: skip
    server.judge(out.split(lengths), lse.split(lengths, 1), q.split(lengths), causal=True)
    keys = starts(LENGTHS)
    same = two.flash_attn_varlen_func(
        q, *server.caches, rows, keys, 20, 44, causal=True, block_table=table
    )
    assert torch.equal(same, out)


@pytest.mark.parametrize("kind", ["indexed", "paged"])
def test_packed_queries_with_packed_new_keys(kind):
    server, counts, (cos, sin) = Server(kind), [5, 0, 2], angles()
    q, (k, v), expected = randn(7, 4, HEAD), randn(2, 7, 2, HEAD), server.caches.clone()
    places = [(s, LENGTHS[s] + t) for s, count in enumerate(counts) for t in range(count)]
    positions = integers([[t for _, t in places]])
    turned_q, turned_k = (rotated(x[None], positions, cos, sin, True)[0] for x in (q, k))
    for row, place in enumerate(places):
        server.slot(expected, *place).copy_(torch.stack([turned_k[row], v[row]]))
    server.options["page_table"] = server.options.pop("block_table", None)
    packing = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k_new"], starts(counts))
    with flash.without_waiting():
        out, lse = three.flash_attn_with_kvcache(
            q, *server.caches, k, v, None, cos, sin, **server.options, **packing, max_seqlen_q=5,
            causal=True, return_softmax_lse=True,
        )  # fmt: skip
    torch.testing.assert_close(server.caches, expected, equal_nan=True)
    server.judge(
        out.split(counts), lse.split(counts, 1), turned_q.split(counts), counts, causal=True
    )


@pytest.mark.parametrize("kind", ["indexed", "paged"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_float8_with_descales_for_each_sequence(kind, is_packed):
    server, counts, float8 = Server(kind), [3, 1, 2] if is_packed else [2] * 3, torch.float8_e4m3fn
    q, (k, v) = randn(6, 4, HEAD).to(float8), randn(2, 6, 2, HEAD).to(float8)
    caches, expected = server.caches.to(float8), server.caches.to(float8).double()
    places = [(s, LENGTHS[s] + t) for s, count in enumerate(counts) for t in range(count)]
    for row, place in enumerate(places):
        server.slot(expected, *place).copy_(torch.stack([k[row].double(), v[row].double()]))
    # Powers of two, so that the query and the output are not rounded once more.
    descales = 2.0 ** torch.randint(-2, 2, (3, 3, 2), device=DEVICE)
    options = server.options | dict(
        zip(["q_descale", "k_descale", "v_descale"], descales, strict=True)
    )
    options["page_table"] = options.pop("block_table", None)
    if is_packed:
        options |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k_new"], starts(counts))
    query, *new = (x if is_packed else x.unflatten(0, (3, 2)) for x in (q, k, v))
    with flash.without_waiting():
        out = three.flash_attn_with_kvcache(query, *caches, *new, **options, causal=True)
    torch.testing.assert_close(caches.double(), expected, rtol=0, atol=0, equal_nan=True)
    for s, own in enumerate(torch.arange(6).split(counts)):
        stored = torch.stack(
            [server.slot(expected, s, t) for t in range(LENGTHS[s] + counts[s])], 1
        )
        real = (stored * descales[1:, s, None, :, None]).bfloat16()[:, None]
        queries = (q.float()[own] * descales[0, s].repeat_interleave(2)[:, None]).bfloat16()
        judge({"out": out.flatten(0, -3)[own][None]}, queries[None], *real, causal=True)
    with pytest.raises(ValueError, match=r"v_descale is torch.float32 \[3\]"):
        three.flash_attn_with_kvcache(query, *caches, **options | {"v_descale": descales[2, :, 0]})


@pytest.mark.parametrize("length", [None, 7])
def test_one_length_for_all(length):
    q, (k, v) = randn(2, 1, 4, HEAD), randn(2, 3, 10, 2, HEAD)
    out = two.flash_attn_with_kvcache(q, k, v, cache_seqlens=length)
    judge({"out": out}, q, k[:2, :length], v[:2, :length])


def test_a_compiled_step():
    server, q, new, rotary = (
        Server("paged"),
        randn(3, 1, 4, HEAD),
        randn(2, 3, 1, 2, HEAD),
        angles(),
    )
    compiled = torch.compile(two.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    results = []
    for attend in two.flash_attn_with_kvcache, compiled:
        caches = [x.clone() for x in server.caches]
        results.append((attend(q, *caches, *new, *rotary, **server.options, causal=True), caches))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["slots", "paged"])
def test_a_captured_step_follows_the_lengths(kind):
    server, q, new = Server(kind), randn(3, 1, 4, HEAD), randn(2, 3, 1, 2, HEAD)

    def step():
        return two.flash_attn_with_kvcache(
            q, *server.caches, *new, **server.options, return_softmax_lse=True
        )

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = step()
    for count in 1, 2, 3:
        new.normal_(), graph.replay()
        server.judge(out, lse, q, count)
        server.options["cache_seqlens"].add_(1)


FAULTS = {
    "no room": ("slots", "cache_seqlens", ROOM),
    "no page": ("paged", "block_table", -1),
    "no entry": ("indexed", "cache_batch_idx", 5),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_token_without_a_place_harms_no_other_sequence(fault):
    kind, name, value = FAULTS[fault]
    server, q, new = Server(kind), randn(3, 1, 4, HEAD), randn(2, 3, 1, 2, HEAD)
    server.options[name][1], expected = value, server.caches.clone()
    if q.is_cpu:
        with pytest.raises(ValueError, match="sequence 1 appends"):
            two.flash_attn_with_kvcache(q, *server.caches, *new, **server.options)
    else:
        out = two.flash_attn_with_kvcache(q, *server.caches, *new, **server.options)
        assert out[1].isnan().all() and out[::2].isfinite().all()
        for s in 0, 2:
            server.slot(expected, s, LENGTHS[s]).copy_(new[:, s, 0])
    torch.testing.assert_close(server.caches, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("place", ["own", "entries", "pages"])
@pytest.mark.parametrize("rotation", [None, "pairs", "halves"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_kernel_appends_as_pytorch_does(place, rotation, is_packed):
    """With more heads than one program takes, odd sizes, and a padded batch."""
    tensors = {
        "k": randn(3, 2, 19, 24),
        "v": randn(3, 2, 19, 80)[..., ::2],
        "lengths": integers([3, -2, 0]),
    }
    if place != "own":
        tensors[place] = integers([[4, 1], [-1, -1], [0, 9]] if place == "pages" else [4, 4, 0])
    if rotation:
        cos, sin = angles(10)
        tensors |= {
            "q": randn(3, 3, 18, 24),
            "cos": cos,
            "sin": sin,
            "first_positions": integers([1, 0, 7]),
        }
    caches = {"k_cache": randn(5, 4 if place == "pages" else 6, 19, 24)}
    caches["v_cache"] = randn(*caches["k_cache"].shape[:3], 40)
    if is_packed:
        tensors |= {name: tensors[name].flatten(0, 1)[None] for name in tensors.keys() & {*"qkv"}}
        tensors |= {"new_start": starts([3, 0, 2]), "q_start": starts([1, 2, 4])}
    first, second = (tensors | {name: x.clone() for name, x in caches.items()} for _ in "12")
    forms, options = forms_of(first), Options(rotation == "pairs")
    first |= launch.append(first, forms, options)
    second |= pytorch.append(second, describe(forms, options))
    torch.testing.assert_close(first, second)
    assert not torch.equal(first["v_cache"], caches["v_cache"])


def test_refusals_come_before_the_cache_is_written():
    server, q, (k, v) = Server("slots"), randn(3, 1, 4, HEAD), randn(2, 3, 1, 2, HEAD)
    (cos, sin), before = angles(), server.caches.clone()
    refusals = {
        "give both as tensors": {"v": None},
        "k must be": {"k": k[:2]},
        "v is torch.float64": {"v": v.double()},
        "pass cache_seqlens": {"cache_seqlens": None},
        "has room for 48": {"cache_seqlens": 49},
        r"cache_seqlens is torch.float32 \[3\]": {"cache_seqlens": integers(LENGTHS).float()},
        "rotary_sin is None": {"rotary_cos": cos},
        "rotary_cos is": {"rotary_cos": cos.repeat(1, 3), "rotary_sin": sin.repeat(1, 3)},
        "3, 2 and 2 heads": {"q": q[:, :, :3]},
        "softcap must be": {"softcap": 1e30},
        "alibi_slopes has shape": {"alibi_slopes": torch.ones(5, device=DEVICE)},
    }
    call = dict(zip(["q", "k_cache", "v_cache", "k", "v"], [q, *server.caches, k, v], strict=True))
    for message, change in refusals.items():
        with pytest.raises(ValueError, match=message):
            two.flash_attn_with_kvcache(**call | server.options | change)
    with pytest.raises(ValueError, match=r"k must be \[3, 2, "):
        three.flash_attn_with_kvcache(**call, **server.options, cu_seqlens_k_new=starts([1] * 3))
    torch.testing.assert_close(server.caches, before, rtol=0, atol=0, equal_nan=True)


def test_tangents_pass_through_a_read_and_a_write_refuses_them():
    q, k, v = (randn(2, rows, 2, HEAD).requires_grad_() for rows in (1, 9, 9))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q, randn(*q.shape))
        outs = two.flash_attn_with_kvcache(dual, k, v), two.flash_attn_func(dual, k, v)
        found, expected = (forward_ad.unpack_dual(x).tangent for x in outs)
        torch.testing.assert_close(found, expected)
        with pytest.raises(NotImplementedError, match="a write to a cache"):
            two.flash_attn_with_kvcache(q, k.detach(), v.detach(), dual, dual, cache_seqlens=3)
