"""The alias of FlashAttention, and its functions for training."""

import importlib
import importlib.metadata
import inspect
import subprocess
import sys

import cases
import flash
import numpy as np
import paths
import pytest
import torch
from cases import DEVICE, DTYPE, HEAD, randn
from flash import from_version_2, integers, judge, starts

import fmha
from fmha._cli import main
from fmha.integrations.flash_attn import _padding, install
from fmha.integrations.flash_attn import _version2 as two
from fmha.integrations.flash_attn import _version3 as three

pytestmark = pytest.mark.filterwarnings("ignore:.*has decided that FlashAttention is missing")
RULES = {
    "all": {},
    "causal": {"causal": True},
    "window": {"window_size": (7, 3)},
    "causal window": {"causal": True, "window_size": [5, 9]},
    "left": {"window_size": (4, -1)},
    "right": {"window_size": (-1, 2)},
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
Q_LENGTHS = cases.sized([150, 0, 70, 3, 200], [20, 0, 9, 3, 17])
K_LENGTHS = cases.sized([300, 6, 20, 0, 200], [31, 6, 4, 0, 17])


def leaves(*rows, keys=None):
    shapes = (*rows, 4, HEAD), *[(*(keys or rows), 2, HEAD)] * 2
    return [randn(*shape).requires_grad_() for shape in shapes]


def with_gradients(out, lse, inputs, grad):
    found = out, lse, *torch.autograd.grad(out, inputs, grad)
    return dict(zip(["out", "lse", "dq", "dk", "dv"], found, strict=True))


def test_detection(without_alias):
    install(replace=True)
    import flash_attn
    import flash_attn_interface
    from flash_attn.bert_padding import unpad_input

    assert importlib.metadata.version("flash-attn") == flash_attn.__version__
    owners = importlib.metadata.packages_distributions()
    assert "flash_attn" in owners["flash_attn"] and "flash_attn_3" in owners["flash_attn_interface"]
    assert flash_attn.flash_attn_interface.flash_attn_func is two.flash_attn_func
    assert flash_attn_interface.flash_attn_func is three.flash_attn_func
    assert unpad_input is _padding.unpad_input
    with pytest.raises(ImportError, match=r"flash_attn\.layers is not available"):
        importlib.import_module("flash_attn.layers.rotary")
    with pytest.raises(NotImplementedError, match="private function"):
        flash_attn.flash_attn_interface._wrapped_flash_attn_forward()


@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_interface"])
def test_a_real_one_is_not_hidden_silently(without_alias, tmp_path, capsys, name):
    (tmp_path / f"{name}.py").write_text("is_real = True")
    sys.path.insert(0, str(tmp_path))
    with pytest.raises(RuntimeError, match="replace=True"):
        install()
    with pytest.raises(SystemExit):
        main(["run", "--flash-attn", "script.py"])
    assert "--replace-flash-attn" in capsys.readouterr().err
    assert importlib.import_module(name).is_real
    with pytest.raises(RuntimeError, match="already imported"):
        install(replace=True)
    del sys.modules[name]
    install(replace=True)
    assert not hasattr(importlib.import_module(name), "is_real")


# The order of the arguments in flash-attn 2.8.3, and in FlashAttention-3 as fa3-fwd 0.0.3 has it.
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
OPTIONS = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic"
SCALES = "q_descale k_descale v_descale"
OPTIONS_3 = f"""softmax_scale causal qv {SCALES} window_size attention_chunk softcap num_splits
    pack_gqa deterministic sm_margin return_attn_probs"""
CACHE = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
ARGUMENTS = {
    two.flash_attn_func: f"q k v {OPTIONS} return_attn_probs",
    two.flash_attn_varlen_func: f"q k v {LENGTHS} {OPTIONS} return_attn_probs block_table",
    two.flash_attn_with_kvcache: f"""q k_cache v_cache k v {CACHE} block_table softmax_scale causal
        window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse""",
    three.flash_attn_func: f"q k v {OPTIONS_3}",
    three.flash_attn_varlen_func: f"q k v {LENGTHS} seqused_q seqused_k {OPTIONS_3}",
    three.flash_attn_qkvpacked_func: f"""qkv softmax_scale causal {SCALES} window_size
        attention_chunk softcap deterministic num_heads_q sm_margin return_attn_probs""",
    three.flash_attn_with_kvcache: f"""q k_cache v_cache k v qv {CACHE} page_table cu_seqlens_q
        cu_seqlens_k_new max_seqlen_q rotary_seqlens {SCALES} softmax_scale causal window_size
        attention_chunk softcap rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin
        return_softmax_lse""",
}


def test_arguments_have_their_places():
    for function, names in ARGUMENTS.items():
        assert list(inspect.signature(function).parameters) == names.split()


@every_rule
@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (9, 50), (50, 9)])
def test_a_batch(rule, queries, keys):
    inputs = leaves(2, queries, keys=(2, keys))
    grad = torch.randn_like(inputs[0])
    out, lse, probabilities = two.flash_attn_func(*inputs, **rule, return_attn_probs=True)
    assert out.is_contiguous() and probabilities.numel() == 0
    judge(with_gradients(out, from_version_2(lse), inputs, grad), *inputs, grad, **rule)
    out, lse = three.flash_attn_func(*inputs, **rule, return_attn_probs=True)
    judge(with_gradients(out, lse, inputs, grad), *inputs, grad, **rule)
    assert torch.equal(two.flash_attn_func(*inputs, **rule), out)


@pytest.mark.parametrize("slopes", [(4,), (2, 4)])
def test_modifiers(slopes):
    inputs = leaves(2, 20, keys=(2, 30))
    grad = torch.randn_like(inputs[0])
    options = {"softmax_scale": 0.3, "softcap": 2.0, "alibi_slopes": torch.rand(slopes).to(DEVICE)}
    out, lse, _ = two.flash_attn_func(*inputs, **options, return_attn_probs=True)
    judge(with_gradients(out, lse, inputs, grad), *inputs, grad, **options)


def judge_packed(results, q, k, v, grad, k_lengths=K_LENGTHS, alibi_slopes=None, **rule):
    q_starts, k_starts = starts(Q_LENGTHS).tolist(), starts(K_LENGTHS).tolist()
    unused = torch.ones(len(k), dtype=torch.bool)
    for s, used in enumerate(k_lengths):
        rows, keys = slice(*q_starts[s : s + 2]), slice(k_starts[s], k_starts[s] + used)
        own = {
            name: (x[:, rows] if name == "lse" else x[keys if name in ("dk", "dv") else rows])[None]
            for name, x in results.items()
        }
        slopes = None if alibi_slopes is None else alibi_slopes[s]
        inputs = q[None, rows], k[None, keys], v[None, keys], grad[None, rows]
        judge(own, *inputs, alibi_slopes=slopes, **rule)
        unused[keys] = False
    assert not results["out"][q_starts[-1] :].any() and not results["dq"][q_starts[-1] :].any()
    assert not results["dk"][unused].any() and not results["dv"][unused].any()


def packed_call():
    """Servers pad their tensors to a fixed size, so rows follow the last sequence."""
    inputs = leaves(sum(Q_LENGTHS) + 5, keys=(sum(K_LENGTHS) + 3,))
    for x in inputs[1:]:
        x.detach()[-3:] = torch.nan
    lengths = starts(Q_LENGTHS), starts(K_LENGTHS), max(Q_LENGTHS), max(K_LENGTHS)
    return inputs, lengths, torch.randn_like(inputs[0])


@cases.every_op
@pytest.mark.parametrize("rule", ["causal", "window", "right"])
def test_packed_sequences_on_every_op(op, rule):
    (inputs, lengths, grad), rule = packed_call(), RULES[rule]
    with flash.forced(op):
        out, lse, _ = two.flash_attn_varlen_func(*inputs, *lengths, **rule, return_attn_probs=True)
    judge_packed(with_gradients(out, from_version_2(lse), inputs, grad), *inputs, grad, **rule)


@every_rule
def test_packed_sequences_are_not_read_on_the_host(rule):
    inputs, lengths, grad = packed_call()
    bounds = integers(lengths[2:]).unbind()
    with flash.without_waiting():
        out, lse = three.flash_attn_varlen_func(
            *inputs, *lengths[:2], *bounds, **rule, return_attn_probs=True
        )
        results = with_gradients(out, lse, inputs, grad)
    judge_packed(results, *inputs, grad, **rule)


@cases.every_op
def test_keys_that_are_allocated_but_unused(op):
    inputs, lengths, grad = packed_call()
    used = [n // 2 for n in K_LENGTHS]
    with flash.forced(op):
        out, lse = three.flash_attn_varlen_func(
            *inputs, *lengths, seqused_k=integers(used), causal=True, return_attn_probs=True
        )
    judge_packed(with_gradients(out, lse, inputs, grad), *inputs, grad, used, causal=True)


def test_other_spellings_of_the_lengths():
    inputs, (q_starts, k_starts, *longest), grad = packed_call()
    slopes = torch.rand(len(Q_LENGTHS), 4).to(DEVICE)
    lengths = q_starts.long(), k_starts.repeat_interleave(2)[::2], *map(np.int64, longest)
    for _ in range(2):
        out, lse, _ = two.flash_attn_varlen_func(
            *inputs,
            *lengths,
            window_size=np.array([6, 0]),
            alibi_slopes=slopes,
            return_attn_probs=True,
        )
        results = with_gradients(out, from_version_2(lse), inputs, grad)
        judge_packed(results, *inputs, grad, alibi_slopes=slopes, window_size=(6, 0))


def test_the_packed_forms_are_the_plain_ones():
    qkv, lengths = randn(2, 20, 3, 2, HEAD).requires_grad_(), (starts([15, 25]), 25)
    q, k, v = qkv.unbind(2)
    tokens, both = qkv.flatten(0, 1), (*[lengths[0]] * 2, 25, 25)
    batched = [
        two.flash_attn_func(q, k, v, causal=True),
        two.flash_attn_qkvpacked_func(qkv, causal=True),
        two.flash_attn_kvpacked_func(q, qkv[:, :, 1:], 0.0, None, True),
        three.flash_attn_qkvpacked_func(qkv, causal=True),
        three.flash_attn_qkvpacked_func(qkv.flatten(2, 3), causal=True, num_heads_q=2),
    ]
    packed = [
        two.flash_attn_varlen_func(*tokens.unbind(1), *both, causal=True),
        two.flash_attn_varlen_qkvpacked_func(tokens, *lengths, causal=True),
        two.flash_attn_varlen_kvpacked_func(tokens[:, 0], tokens[:, 1:], *both, causal=True),
    ]
    for outs in batched, packed:
        grad = torch.randn_like(outs[0])
        first, *others = ((x, *torch.autograd.grad(x, qkv, grad, retain_graph=True)) for x in outs)
        for other in others:
            torch.testing.assert_close(other, first)


def test_dropout_is_that_of_the_direct_call():
    q, k, v = leaves(2, 20)
    torch.manual_seed(1)
    out = two.flash_attn_func(q, k, v, 0.3)
    torch.manual_seed(1)
    direct = fmha.memory_efficient_attention(
        q.unflatten(2, (2, 2)), k[:, :, :, None], v[:, :, :, None], p=0.3
    )
    assert torch.equal(out, direct.flatten(2, 3)) and not torch.equal(
        out, two.flash_attn_func(q, k, v)
    )


@pytest.mark.parametrize("compiles", [False, True])
def test_deterministic_and_sm_margin_reach_the_backward(monkeypatch, compiles):
    asked, examine = [], fmha._call.planning.examine
    monkeypatch.setattr(
        fmha._call.planning, "examine", lambda *x: asked.append(examine(*x)) or asked[-1]
    )
    attend = three.flash_attn_func
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiles else attend
    attend(*leaves(2, 40), deterministic=True, sm_margin=3).sum().backward()
    processors = max(fmha._spec.target.target_of(DEVICE).multiprocessors - 3, 1)
    found = [(x.problem.deterministic, x.target.multiprocessors) for _, x in asked]
    assert found == [(True, processors)] * 2


def test_new_lengths_compile_once():
    attend = torch.compile(
        two.flash_attn_varlen_func, fullgraph=True, backend="aot_eager", dynamic=True
    )
    for index, lengths in enumerate([[9, 20, 4, 1], [30, 5, 7, 11, 2, 0]]):
        inputs, rows = leaves(sum(lengths)), starts(lengths)
        arguments = *inputs, rows, rows, max(lengths), max(lengths)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            out = attend(*arguments, causal=True)
        expected, grad = two.flash_attn_varlen_func(*arguments, causal=True), torch.randn_like(out)
        found = [(x, *torch.autograd.grad(x, inputs, grad)) for x in (out, expected)]
        torch.testing.assert_close(*found)


def test_combining_parts():
    q, k, v = leaves(2, 20)
    parts = [
        three.flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True)
        for keys in (slice(7), slice(7, 20))
    ]
    outs, lses = (torch.stack(x).float() for x in zip(*parts, strict=True))
    out, lse = three.flash_attn_combine(outs, lses.mT, out_dtype=DTYPE)
    judge({"out": out, "lse": lse.mT}, q, k, v)


def test_padding_and_unpadding():
    x = torch.arange(16.0).view(2, 4, 2).requires_grad_()
    mask, spare = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]]), torch.tensor([[0, 0, 1, 0], [0] * 4])
    tokens, indices, rows, longest, used = _padding.unpad_input(x, mask)
    assert (indices.tolist(), rows.tolist(), longest) == ([0, 1, 5, 6, 7], [0, 2, 5], 3)
    assert rows.dtype == used.dtype == torch.int32
    padded = _padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], mask.float())
    _, _, rows, _, used = _padding.unpad_input(x, mask, spare)
    assert (rows.tolist(), used.tolist()) == ([0, 3, 6], [2, 3])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, rows, longest = _padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), rows.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def test_refusals_name_the_argument():
    (q, k, v), rows = leaves(2, 8), starts([3, 13])
    tokens = [x.flatten(0, 1) for x in (q, k, v)]
    for name, value in {"qv": q, "attention_chunk": 4}.items():
        with pytest.raises(NotImplementedError, match=f"^{name} is not"):
            three.flash_attn_func(q, k, v, **{name: value})
    refusals = {
        "seqused_q": lambda: three.flash_attn_varlen_func(*tokens, rows, rows, 13, 13, rows[1:]),
        "return_attn_probs with dropout": lambda: two.flash_attn_func(
            q, k, v, 0.1, return_attn_probs=True
        ),
        "k_descale is for float8": lambda: three.flash_attn_func(q, k, v, k_descale=q),
        "window_size is 3": lambda: two.flash_attn_func(q, k, v, window_size=3),
        "2, 4 and 4 heads": lambda: two.flash_attn_func(k, q, q),
        r"each must be \[batch": lambda: two.flash_attn_func(*tokens),
        r"must be \[tokens": lambda: two.flash_attn_varlen_func(q, k, v, rows, rows, 13, 13),
        "cu_seqlens_q must be a tensor": lambda: two.flash_attn_varlen_func(
            *tokens, [0], rows, 9, 9
        ),
        r"cu_seqlens_k is torch.int32 \[2\]": lambda: two.flash_attn_varlen_func(
            *tokens, rows, rows[1:], 9, 9
        ),
        "max_seqlen_k is -1": lambda: two.flash_attn_varlen_func(*tokens, rows, rows, 13, -1),
        "qkv is": lambda: two.flash_attn_qkvpacked_func(q),
        "query must be a torch.Tensor": lambda: two.flash_attn_func(None, k, v, causal=True),
    }
    for message, call in refusals.items():
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
            call()


def test_a_sequence_past_the_last_token_is_broken():
    (q, k, v), rows = leaves(16), starts([3, 14])
    if q.is_cpu:
        with pytest.raises(ValueError, match="sequence 1 the query rows 3:17"):
            two.flash_attn_varlen_func(q, k, v, rows, rows, 14, 14)
    else:
        out = two.flash_attn_varlen_func(q, k, v, rows, rows, 14, 14)
        assert out[:3].isfinite().all() and out[3:].isnan().all()


def test_a_transformers_model_that_asks_for_flash_attention():
    pytest.importorskip("transformers")
    program = paths.SUPPORT / "programs" / "mistral_on_flash_attn.py"
    command = [sys.executable, "-m", "fmha", "run", "--replace-flash-attn", program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["matches"], done.stderr[-3000:]
