"""A mask's tensors are its one truth, however they were changed."""

import copy
import dataclasses
import pickle

import cases
import oracle
import paths
import pytest
import torch
from cases import DEVICE, qkv
from torch._dynamo.testing import CompileCounter

import fmha
from fmha import attn_bias as ab
from fmha.attn_bias._lowering import lower

PORTABLE = (fmha.portable.FwOp, fmha.portable.BwOp)
Packed = ab.BlockDiagonalCausalMask
Padded = ab.BlockDiagonalCausalWithOffsetPaddedKeysMask
Gappy = ab.BlockDiagonalCausalWithOffsetGappyKeysMask
Paged = ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
PagedGappy = ab.PagedBlockDiagonalCausalWithOffsetGappyKeysMask
QUERIES, KEYS = 32, 64


def table(device):
    return torch.tensor([[3, 0], [1, 2]], dtype=torch.int32, device=device)


def build(kind, device=DEVICE, *, after=False):
    """A mask before the update, or a new one with the lengths that it has after."""
    queries, keys = ([10, 22], [6, 27]) if after else ([16, 16], [5, 5])
    if kind == "packed":
        return Packed.from_seqlens(queries, [2 * n for n in queries], device=device)
    if kind == "padded":
        return Padded.from_seqlens(queries, 32, keys, device=device)
    if kind == "gappy":
        return Gappy.from_seqlens(queries, [1, 32, KEYS], keys, device=device)
    if kind == "paged":
        return Paged.from_seqlens(queries, keys, table(device), 16)
    return PagedGappy.from_seqlens(queries, [1, 2], keys, table(device), 16)


KINDS = ["packed", "padded", "gappy", "paged", "paged gappy"]
WRITES = {
    "in place": lambda info, name, new: getattr(info, name).copy_(new),
    "assigned": lambda info, name, new: setattr(info, name, new.long()),
    "data": lambda info, name, new: getattr(info, name).data.copy_(new),
    "numpy": lambda info, name, new: getattr(info, name).numpy().__setitem__(..., new.numpy()),
}


def update(mask, kind, write, device=DEVICE):
    new = build(kind, device, after=True)
    WRITES[write](mask.q_seqinfo, "seqstart", new.q_seqinfo.seqstart)
    name = "seqstart" if kind == "packed" else "seqlen"
    WRITES[write](mask.k_seqinfo, name, getattr(new.k_seqinfo, name))
    return mask


def attend(mask, q, k, v):
    return fmha.memory_efficient_attention(q, k, v, mask, op=PORTABLE)


def on_cpu(queries=QUERIES, keys=KEYS):
    return [torch.randn(1, n, 2, 8) for n in (queries, keys, keys)]


def test_every_op_follows_updated_lengths():
    for kind in "packed", "gappy":
        expected, (q, k, v) = build(kind, after=True), qkv(1, QUERIES, KEYS)
        mask = build(kind)
        attend(mask, q, k, v)
        update(mask, kind, "in place")
        ops = [op for op in cases.FORWARD_OPS if op.supports(fmha.Inputs(q, k, v, mask))]
        assert fmha.portable.FwOp in ops
        for op in ops:
            out = fmha.memory_efficient_attention_forward(q, k, v, mask, op=op)
            oracle.assert_accurate({"out": out}, q, k, v, expected)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", KINDS)
def test_everything_follows_the_tensors(kind, write):
    device = "cpu" if write == "numpy" else DEVICE
    new = build(kind, device, after=True)
    readers = [
        lambda mask: mask.materialize((QUERIES, KEYS)).tolist(),
        lambda mask: [*mask.q_seqinfo.intervals(), *mask.k_seqinfo.intervals()],
        lambda mask: mask.to("cpu").k_seqinfo.seqstart_py,
        lambda mask: [*pickle.loads(pickle.dumps(mask)).k_seqinfo.intervals()],
        lambda mask: [*copy.deepcopy(mask).q_seqinfo.intervals()],
        repr,
    ]
    if (
        write != "data" or DEVICE.type == "cpu"
    ):  # Such a write leaves no trace that is free to read.
        readers.append(lambda mask: (mask.q_seqinfo.seqstart_py, mask.q_seqinfo.max_seqlen))
    for reader in readers:
        assert reader(update(build(kind, device), kind, write, device)) == reader(new)

    inputs, mask = on_cpu(), build(kind, "cpu")
    attend(mask, *inputs)
    update(mask, kind, write, "cpu")
    assert torch.equal(attend(mask, *inputs), attend(build(kind, "cpu", after=True), *inputs))
    layout = lower(mask, *inputs[:2]).layout
    assert layout.max_q >= 22 and layout.max_k >= (44 if kind == "packed" else 27)


def test_split_and_derived_masks_follow_the_tensors():
    mask, x = Packed.from_seqlens([16, 16], device=DEVICE), torch.zeros(1, 32)
    derived = mask.make_local_attention(3)
    mask.q_seqinfo.seqstart.data[1] = 10
    assert [piece.shape[1] for piece in mask.split(x)] == [10, 22]
    expected = Packed.from_seqlens([10, 22]).make_local_attention(3).materialize((32, 32))
    assert torch.equal(derived.materialize((32, 32)), expected)
    mask._batch_sizes = [2]
    with pytest.raises(ValueError, match=r"one batch, but their lengths are \[10, 22\]"):
        mask.split(x)


@pytest.mark.parametrize("kind", ["padded", "gappy"])
def test_make_paged_follows_the_tensors(kind):
    def paged(mask):
        rest = (Paged,) if kind == "padded" else (32, PagedGappy)
        return mask.make_paged(table(DEVICE), 16, *rest).materialize((QUERIES, KEYS))

    assert torch.equal(paged(update(build(kind), kind, "data")), paged(build(kind, after=True)))


@pytest.mark.parametrize("kind", ["padded", "paged"])
def test_a_padded_length_may_grow_up_to_its_slot(kind):
    mask = build(kind)
    mask.k_seqinfo.from_seqlens_padded_inplace([32, 0])
    assert mask.k_seqinfo.seqlen.tolist() == mask.k_seqinfo.seqlen_py == [32, 0]
    assert (mask.k_seqinfo.min_seqlen, mask.k_seqinfo.max_seqlen) == (0, 32)
    cases.check(PORTABLE, *qkv(1, QUERIES, KEYS), mask)
    with pytest.raises(ValueError, match="33 keys, but its slot holds 32"):
        mask.k_seqinfo.from_seqlens_padded_inplace([33, 0])


def test_a_program_may_keep_the_lists_itself():
    info = build("padded").k_seqinfo
    for lengths in [6, 7], [8, 9]:
        info.seqlen_py = lengths
        info.seqlen.copy_(torch.tensor(info.seqlen_py))
        assert info.seqlen.tolist() == lengths
    assert dataclasses.replace(info, padding=40).seqlen_py == [8, 9]


def test_an_understated_maximum_is_corrected():
    info = ab._SeqLenInfo(torch.tensor([0, 10, 32], dtype=torch.int32), 4, 4, [0, 10, 32])
    assert lower(Packed(info, info), *on_cpu(32, 32)[:2]).layout.max_q == 22


@pytest.mark.parametrize("built_for_inference", [False, True])
@pytest.mark.parametrize("write", ["in place", "assigned"])
@pytest.mark.parametrize("kind", ["packed", "gappy"])
def test_bounds_hold_for_tensors_that_cannot_be_read(kind, write, built_for_inference):
    q, k = (torch.empty(1, n, 2, 8, device="meta") for n in (QUERIES, KEYS))
    with torch.inference_mode(built_for_inference):
        mask = build(kind, "cpu").to("meta")
        assert mask.q_seqinfo.seqstart.is_meta  # Looking at a tensor costs nothing.
        assert lower(mask, q, k).layout[4:6] == (16, 32 if kind == "packed" else 5)
        update(mask, kind, write, "meta")
        assert lower(mask, q, k).layout[4:6] == (QUERIES, KEYS)


def test_the_methods_that_update_in_place_keep_tight_bounds():
    mask, q = Packed.from_seqlens([20, 12], device="meta"), torch.empty(1, 32, 8, device="meta")
    mask.q_seqinfo.from_seqlens_inplace([14, 18])
    assert lower(mask, q, q).layout.max_q == 20


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_an_updated_mask_is_not_read_back(kind):
    mask, (q, k, _) = update(build(kind), kind, "in place"), qkv(1, QUERIES, KEYS)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert lower(mask, q, k).layout.max_q == QUERIES
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_call_follows_the_tensors_without_recompiling(kind):
    torch._dynamo.reset()
    counter, inputs = CompileCounter(), on_cpu()
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    mask = build(kind, "cpu")
    compiled(mask, *inputs)
    update(mask, kind, "data", "cpu")
    assert torch.equal(compiled(mask, *inputs), attend(build(kind, "cpu", after=True), *inputs))
    assert counter.frame_count == 1
    mask.q_seqinfo.seqstart[1] = 40
    with pytest.raises(ValueError, match="query rows 0:40"):
        compiled(mask, *inputs)


def test_a_compiled_call_gets_bounds_that_hold_for_tensors_that_cannot_be_read():
    torch._dynamo.reset()
    q, mask = torch.empty(1, 32, 8, device="meta"), Packed.from_seqlens([16, 16], device="meta")
    bound = torch.compile(lambda m: lower(m, q, q).layout.max_q, backend="eager", fullgraph=True)
    assert bound(mask) == 16
    mask.q_seqinfo.seqstart.add_(0)
    assert bound(mask) == 32


def test_a_transform_follows_the_tensors():
    (q, k, v), new = on_cpu(), build("gappy", "cpu", after=True)
    mask = update(build("gappy", "cpu"), "gappy", "numpy", "cpu")
    gradient = torch.func.grad(lambda q, mask: attend(mask, q, k, v).square().sum())
    assert torch.equal(gradient(q, mask), gradient(q, new))


def _set(path, index, value, dtype=torch.int32):
    def change(mask):
        *owners, name = path.split(".")
        owner = getattr(mask, owners[0]) if owners else mask
        setattr(owner, name, getattr(owner, name).to(dtype))
        getattr(owner, name)[index] = value

    return change


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("packed", _set("q_seqinfo.seqstart", 0, 2), "first sequence at query row 2"),
        ("packed", _set("q_seqinfo.seqstart", 1, 33), "query rows 0:33"),
        ("packed", _set("q_seqinfo.seqstart", 2, 31), "describes 31 query rows"),
        ("packed", _set("k_seqinfo.seqstart", 1, -1), "keys 0:-1"),
        ("padded", _set("k_seqinfo.seqlen", 0, 33), "its slot holds 32"),
        ("padded", _set("k_seqinfo.seqlen", 1, -1), "keys 32:31"),
        ("padded", _set("k_seqinfo.seqlen", 0, 2**32 + 3, torch.int64), "its slot holds 32"),
        ("padded", _set("k_seqinfo.seqlen", 0, 2.5, torch.float32), "must hold integers"),
        ("padded", lambda m: setattr(m.k_seqinfo, "seqlen", torch.tensor([3])), "one length"),
        ("gappy", _set("k_seqinfo.seqlen", 1, 33), "key has 64 rows"),
        ("paged", _set("k_seqinfo.seqlen", 0, 33), "its pages hold 32"),
        ("paged", _set("block_tables", (1, 0), -1), r"\[1, 0\] is -1"),
        ("paged", _set("block_tables", (0, 0), 2**32 + 1, torch.int64), "block_tables"),
        ("paged gappy", _set("k_seqinfo.seqstart", 0, 9), "keys 9:6"),
    ],
)
def test_a_broken_sequence_on_a_cpu_is_refused(kind, change, message):
    mask, inputs = build(kind, "cpu"), on_cpu()
    attend(mask, *inputs)
    change(mask)
    with pytest.raises(ValueError, match=message):
        lower(mask, *inputs[:2])
    with pytest.raises(ValueError, match=message):
        mask.materialize((QUERIES, KEYS))


def test_wide_page_numbers_do_not_wrap_around():
    mask, (q, k, _) = build("paged"), qkv(1, QUERIES, KEYS)
    mask.block_tables = mask.block_tables.long()
    mask.block_tables[:, 1] = torch.tensor([2**32 + 1, 2 - 2**32], device=DEVICE)  # Unused.
    assert lower(mask, q, k).layout.pages[:, 1].tolist() == [2**31 - 1, -1]


def test_key_ranges_follow_their_tensors():
    mask, inputs = ab.KeyRangeMask(0, [3] * QUERIES, device="cpu"), on_cpu()
    mask.end.numpy()[:] = 50
    expected = attend(ab.KeyRangeMask(0, [50] * QUERIES, device="cpu"), *inputs)
    assert torch.equal(attend(mask, *inputs), expected)
    mask.end[0] = KEYS + 1
    with pytest.raises(ValueError, match="ends at 65"):
        attend(mask, *inputs)
    unchecked = ab.KeyRangeMask(0, [3] * QUERIES, check=False, device="cpu")
    unchecked.end = torch.full((QUERIES, 1), 2**32 + 3)
    torch.testing.assert_close(attend(unchecked, *inputs), attend(None, *inputs))


@pytest.mark.parametrize("kind", ["padded", "gappy"])
def test_a_cache_may_have_rows_to_spare(kind):
    mask, (q, k, v) = build(kind), qkv(1, QUERIES, KEYS + 9)
    k[:, KEYS:] = v[:, KEYS:] = torch.nan
    results = cases.check(PORTABLE, q, k, v, mask)
    assert not results["dk"][:, KEYS:].any()
    assert mask.materialize((QUERIES, KEYS + 9))[:, KEYS:].isneginf().all()


def test_masks_saved_by_the_first_release_still_run():
    saved = torch.load(paths.DATA / "saved-masks.pt", weights_only=False)
    pages, i = torch.tensor([[2, 0], [1, 3]], dtype=torch.int32), torch.arange(8)
    expected = {
        "packed": Packed.from_seqlens([3, 5]).make_local_attention(2),
        "padded": Padded.from_seqlens([4, 4], 4, [4, 3]),
        "gappy, grown in place": Gappy.__base__.from_seqlens([4, 4], [0, 4, 8], [3, 3]),
        "paged": Paged.__base__.from_seqlens([4, 4], [4, 3], pages, 2),
        "paged gappy": PagedGappy.__base__.from_seqlens([4, 4], [1, 0], [3, 3], pages, 2),
        "ranges": ab.KeyRangeMask.prefix_lm(8, 3),
        "tiles": ab.MaskedBias(i[:, None] % 2 == i % 2, base=ab.LowerTriangularMask()),
    }
    assert saved.keys() == expected.keys()
    q, k, v = qkv(1, 8, 8)
    for name, mask in saved.items():
        out = attend(mask.to(DEVICE), q, k, v)
        oracle.assert_accurate({"out": out}, q, k, v, expected[name].to(DEVICE))


def test_the_repr_of_many_documents_is_short():
    mask = Packed.from_seqlens([3, 4] * 50_000, device=DEVICE)
    mask._batch_sizes = [1] * 100_000
    assert len(repr(mask)) < 300 and "100000 sequences, lengths [3, 4, 3" in repr(mask)


@pytest.mark.parametrize("kind", KINDS)
def test_new_lengths_that_cannot_be_read_do_not_recompile(kind):
    torch._dynamo.reset()
    counter, inputs = CompileCounter(), [x.to("meta") for x in on_cpu()]
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for after in False, True:
        compiled(build(kind, "cpu", after=after).to("meta"), *inputs)
    assert counter.frame_count == 1


def test_a_compiled_function_may_update_the_lengths():
    def step(mask, *inputs):
        mask.k_seqinfo.seqlen += 1
        return attend(mask, *inputs)

    torch._dynamo.reset()
    compiled, inputs = torch.compile(step, backend="aot_eager", fullgraph=True), on_cpu()
    mask, expected = build("gappy", "cpu"), build("gappy", "cpu")
    for _ in range(2):
        assert torch.equal(compiled(mask, *inputs), step(expected, *inputs))
    assert mask.k_seqinfo.seqlen_py == [7, 7]
