"""Layouts whose tensors were rewritten after the mask was built, on every op that claims the mask.

On a GPU calls are public ones. On a CPU those raise, so kernels are run on a lowered problem.
"""

import cases
import decoding
import oracle
import pytest
import torch
from cases import DEVICE, ON_GPU, randn, sized
from decoding import every_split_k_op
from gpu_on_cpu import SIMULATED_OPS
from poison import poisoned_memory
from simulated import every_op_or_its_simulation

import fmha
from fmha import attn_bias as ab
from fmha._ops.xformers.inputs import InputsFp8
from fmha._spec.problem import BackwardInputs

QUERIES = sized([5, 150, 3, 2, 4], [2, 5, 1, 2, 3])
KEYS = sized([40, 900, 33, 20, 70], [9, 200, 20, 5, 30])  # The second is long enough to be cut.
ROWS, PAGE, SLOT = sum(QUERIES), 16, sized(928, 224)
WIDTH = SLOT // PAGE
CACHE_ROWS = SLOT * len(KEYS)
HEADS = sized((2, 2), (1, 1))
LARGEST = 2**31 - 1
CHECKING_OPS = (fmha.portable.FwOp, fmha.reference.FwOp)  # They read the layout on a CPU.


def make_mask(kind, keys=KEYS):
    if kind == "packed":
        return ab.BlockDiagonalMask.from_seqlens(QUERIES, keys, device=DEVICE)
    if kind == "padded":
        return ab.BlockDiagonalPaddedKeysMask.from_seqlens(QUERIES, SLOT, keys, device=DEVICE)
    if kind == "gappy":
        starts = list(range(0, CACHE_ROWS + 1, SLOT))
        return ab.BlockDiagonalGappyKeysMask.from_seqlens(QUERIES, starts, keys, device=DEVICE)
    table = torch.randperm(len(keys) * WIDTH).view(-1, WIDTH).to(DEVICE, torch.int32)
    if kind == "paged":
        return ab.PagedBlockDiagonalPaddedKeysMask.from_seqlens(QUERIES, keys, table, PAGE)
    starts = [0, PAGE + 1, 0, 3, 0]
    return ab.PagedBlockDiagonalGappyKeysMask.from_seqlens(QUERIES, starts, keys, table, PAGE)


def tensor_of(mask, name):
    if name == "pages":
        return mask.block_tables
    info = mask.q_seqinfo if name == "q_start" else mask.k_seqinfo
    return info.seqlen if name == "k_len" else info.seqstart


def fenced(x):
    """The same values between rows of NaN, so that a stray read shows."""
    fence = torch.full_like(x[:, :64], torch.nan)
    return torch.cat([fence, x, fence], 1)[:, 64:-64]


class Call:
    """An intact call, whose mask a test then rewrites."""

    def __init__(self, op, kind, keys=KEYS, heads=HEADS, format=None, **options):
        self.op, self.kind, self.mask, self.options = op, kind, make_mask(kind, keys), options
        rows = sum(keys) if kind == "packed" else CACHE_ROWS
        self.q, k, v = cases.qkv(1, ROWS, rows, heads, dtype=torch.float16)
        self.cache = self.exact_cache = fenced(k), fenced(v)
        self.words = None
        if format is not None:
            parts = (decoding.quantized(x, format) for x in (k, v))
            self.cache, words, self.exact_cache = zip(*parts, strict=True)
            self.words = words if format == "fp8" else None
        else:
            cases.require(op, self.q, *self.cache, self.mask, **options)
        own_backward = op[1] and op[1].__module__.split(".")[:3] == op[0].__module__.split(".")[:3]
        self.grad_out = torch.randn_like(self.q) if own_backward else None
        inputs = InputsFp8(self.q, *self.cache, self.mask)
        inputs.k_fp8_scale_shift, inputs.v_fp8_scale_shift = self.words or (None, None)
        self.problem = inputs.to_problem()._replace(**options)

    def forward(self):
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(
            self.q,
            *self.cache,
            self.mask,
            op=self.op[0],
            fp8_scale_shift=self.words,
            **self.options,
        )
        return {"out": out, "lse": lse}

    def public(self):
        results = self.forward()
        if self.grad_out is not None:
            gradients = fmha.memory_efficient_attention_backward(
                self.grad_out, *results.values(), self.q, *self.cache, self.mask, op=self.op[1]
            )
            results |= zip(("dq", "dk", "dv"), gradients, strict=True)
        return results

    def lowered(self):
        out, lse = self.op[0].run(self.problem, True)
        results = {"out": out, "lse": lse}
        if self.grad_out is not None:
            saved = BackwardInputs(out, lse, self.grad_out, None, False)
            dq, dk, dv, _ = self.op[1].run(self.problem, saved)
            results |= {"dq": dq, "dk": dk.unsqueeze(3), "dv": dv.unsqueeze(3)}
        return results

    def run(self):
        with poisoned_memory():
            return self.public() if ON_GPU else self.lowered()

    def without_lse(self):
        with poisoned_memory():
            if ON_GPU:
                return fmha.memory_efficient_attention(self.q, *self.cache, self.mask, op=self.op)
            problem = self.problem._replace(wants_lse=not self.op[0]._MAY_SKIP_LSE)
            return self.op[0].run(problem, False)[0]

    def key_rows(self, s):
        begin, following = tensor_of(self.mask, "k_start")[s : s + 2].tolist()
        if self.kind == "packed":
            return torch.arange(begin, following, device=DEVICE)
        stored = int(tensor_of(self.mask, "k_len")[s])
        if not self.kind.startswith("paged"):
            return torch.arange(begin, begin + stored, device=DEVICE)
        positions = torch.arange(0 if self.kind == "paged" else begin, stored, device=DEVICE)
        return self.mask.block_tables[s, positions // PAGE].long() * PAGE + positions % PAGE

    def judge(self, results, broken=(), nan_rows=None):
        """The `broken` sequences' rows are NaN. All else is as if they had no keys."""
        starts = tensor_of(self.mask, "q_start").tolist()
        shape = ROWS, self.exact_cache[0].shape[1]
        visible = torch.zeros(shape, dtype=torch.bool, device=DEVICE)
        is_nan = torch.zeros(ROWS, dtype=torch.bool, device=DEVICE)
        for s in range(len(QUERIES)):
            if s not in broken:
                visible[starts[s] : starts[s + 1], self.key_rows(s)] = True
            elif nan_rows is None:
                is_nan[starts[s] : starts[s + 1]] = True
        if nan_rows is not None:
            is_nan[nan_rows] = True
        inputs = self.q, *self.exact_cache, visible, self.grad_out if "dq" in results else None
        exact, results = oracle.evaluate(torch.float64, *inputs, **self.options), dict(results)
        for name in results.keys() & {"out", "lse", "dq"}:
            rows = is_nan if name == "lse" else is_nan.view(-1, 1, 1, 1)
            assert (results[name].isnan() == rows).all(), f"{name} has NaN in the wrong rows"
            results[name] = torch.where(rows, exact[name], results[name])
        oracle.assert_accurate(results, *inputs, **self.options)


# The layout, the entry that is rewritten, its new value, and the sequences that this breaks.
FAULTS = {
    "negative-page": ("paged", "pages", (1, 3), -1, [1]),
    "last-page-past-the-cache": ("paged", "pages", (1, KEYS[1] // PAGE), CACHE_ROWS // PAGE, [1]),
    "first-page-huge": ("paged-gappy", "pages", (4, 0), LARGEST, [4]),
    "length-past-the-table": ("paged", "k_len", 1, SLOT + 1, [1]),
    "end-before-the-offset": ("paged-gappy", "k_len", 1, PAGE, [1]),
    "length-past-the-slot": ("padded", "k_len", 1, SLOT + 1, [1]),
    "negative-length": ("padded", "k_len", 0, -1, [0]),
    "length-that-overflows": ("gappy", "k_len", 2, LARGEST, [2]),
    "negative-start": ("gappy", "k_start", 1, -1, [1]),
    "keys-past-the-tensor": ("packed", "k_start", 5, sum(KEYS) + 1, [4]),
    "key-boundary-outside": ("packed", "k_start", 2, -LARGEST, [1, 2]),
    "queries-past-the-tensor": ("padded", "q_start", 5, ROWS + 1, [4]),
}


def broken_call(op, fault, **options):
    kind, name, index, value, broken = FAULTS[fault]
    call = Call(op, kind, **options)
    tensor_of(call.mask, name)[index] = value
    return call, broken


def check_broken(call, *expected):
    if call.op[0] in CHECKING_OPS and not ON_GPU:
        with pytest.raises(ValueError, match=r"sequence \d|block_tables"):
            call.lowered()
    else:
        call.judge(call.run(), *expected)


@every_op_or_its_simulation
@pytest.mark.parametrize("fault", FAULTS)
def test_only_the_broken_sequence_is_nan(op, fault):
    check_broken(*broken_call(op, fault))


@pytest.mark.skipif(ON_GPU, reason="nothing is read back from a GPU")
@cases.every_op
@pytest.mark.parametrize("fault", FAULTS)
def test_a_public_call_on_the_cpu_raises(op, fault):
    call, _ = broken_call(op, fault)
    with pytest.raises(ValueError, match=r"attn_bias|block_tables"):
        call.forward()


@every_op_or_its_simulation
def test_a_query_boundary_outside_the_tensor_spares_the_later_sequences(op):
    call = Call(op, "padded")
    tensor_of(call.mask, "q_start")[2] = LARGEST
    check_broken(call, [1, 2], slice(QUERIES[0], sum(QUERIES[:3])))


@every_op_or_its_simulation
def test_pages_without_a_key_may_be_anything(op):
    call = Call(op, "paged-gappy", keys=[PAGE, KEYS[1], 0, 3, 2 * PAGE])
    table = call.mask.block_tables
    table[0, 1:], table[1, 0], table[2], table[4, 2:] = -1, LARGEST, -1, -LARGEST
    call.judge(call.run())


@every_op_or_its_simulation
def test_a_sink_does_not_hide_a_broken_sequence(op):
    if not (ON_GPU or op[0].FUSES_SINKS):
        pytest.skip("sinks are added outside the op")
    sinks = randn(*HEADS, dtype=torch.float32)
    check_broken(*broken_call((op[0], None), "negative-length", sinks=sinks))


@every_split_k_op
@pytest.mark.parametrize(
    ("splits", "format", "fault"),
    [
        (1, None, "negative-page"),
        (3, None, "length-past-the-table"),
        (3, "int4", "last-page-past-the-cache"),
        (None, "fp8", "negative-page"),
    ],
)
def test_forced_splits_and_quantized_caches(op, splits, format, fault, monkeypatch):
    if op in SIMULATED_OPS:
        decoding.use_fp8_of_amd(monkeypatch)
    sinks = randn(*HEADS, dtype=torch.float32)
    check_broken(*broken_call((op.get_operator(splits), None), fault, format=format, sinks=sinks))


@every_op_or_its_simulation
def test_a_bad_page_counts_behind_the_window_too(op):
    call, broken = broken_call((op[0], None), "negative-page")
    window = ab.LocalAttentionFromBottomRightMask(10, 0)._band()
    call.problem = call.problem._replace(mask=call.problem.mask._replace(band=window))
    if op[0] in CHECKING_OPS and not ON_GPU:
        check_broken(call, broken)
    else:
        is_nan = call.lowered()["out"][0].isnan().flatten(1)
        expected = torch.arange(len(QUERIES)).repeat_interleave(torch.tensor(QUERIES)) == 1
        assert (is_nan.cpu() == expected[:, None]).all()


@every_op_or_its_simulation
@pytest.mark.parametrize("kind", ["packed", "padded"])
def test_rows_that_no_sequence_owns_are_zero(op, kind):
    call = Call(op, kind, heads=(2, 2))
    tensor_of(call.mask, "q_start")[0] = 1
    tensor_of(call.mask, "q_start")[-2:] = ROWS - QUERIES[-1] - 1
    call.judge(results := call.run())
    assert torch.equal(call.without_lse(), results["out"])


@every_op_or_its_simulation
@pytest.mark.parametrize("grown", ["gappy-keys", "packed-keys", "queries"])
def test_a_sequence_past_the_stated_maximum_is_right_or_all_nan(op, grown):
    """Only a kernel whose grid or workspace rests on that maximum may choose NaN."""
    if grown == "gappy-keys":
        call = Call(op, "gappy", keys=[5] * len(KEYS))
        tensor_of(call.mask, "k_len")[1] = SLOT
    elif grown == "packed-keys":
        call = Call(op, "packed", keys=[100] * len(KEYS))
        tensor_of(call.mask, "k_start")[1:3] = torch.tensor([10, 290])
    else:
        call = Call(op, "padded")
        tensor_of(call.mask, "q_start")[1] = 0
    results = call.run()
    forward = {name: results[name] for name in ("out", "lse")}
    gave_up = bool(forward["out"].isnan().any())
    call.judge(forward, [1] * gave_up)
    if "dq" in results:
        gave_up |= bool(results["dq"].isnan().any())
        call.judge({name: results[name] for name in ("dq", "dk", "dv")}, [1] * gave_up)
    is_decoder = op[0] in decoding.SPLIT_K_OPS
    if op[0] in (*CHECKING_OPS, fmha.triton.FwOp) or (is_decoder and grown != "queries"):
        assert not gave_up


@pytest.mark.gpu
@cases.every_op
@pytest.mark.parametrize("fault", ["negative-page", "length-past-the-slot", "keys-past-the-tensor"])
def test_a_graph_shows_a_sequence_break_and_heal(op, fault):
    if op[0] in CHECKING_OPS:
        pytest.skip("reads the lengths on the host")
    kind, name, index, value, broken = FAULTS[fault]
    call, graph = Call(op, kind), torch.cuda.CUDAGraph()
    call.public()
    with torch.cuda.graph(graph):
        results = call.public()
    tensor = tensor_of(call.mask, name)
    for entry, expected in (value, broken), (int(tensor[index]), []):
        tensor[index] = entry
        graph.replay()
        call.judge(results, expected)
