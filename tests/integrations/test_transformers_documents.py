"""Packed documents, and calls without a mask, in transformers."""

import pytest
import torch
from cases import DEVICE
from torch._dynamo.testing import CompileCounter

import fmha

transformers = pytest.importorskip("transformers")
from test_transformers import small, with_each  # noqa: E402
from transformers import masking_utils  # noqa: E402

from fmha.integrations.transformers import _attention, _masks  # noqa: E402

LENGTHS = [9, 1, 14]
MODELS = {
    "llama": {},
    "mistral": {},
    "gpt_oss": {},
    "modernbert": {"local_attention": 8, "hidden_size": 256},
}


def flattened(**options):
    documents = [torch.randint(1, 97, (n,)).tolist() for n in LENGTHS]
    collate = transformers.DataCollatorWithFlattening(**options)
    inputs = collate([{"input_ids": x} for x in documents])
    del inputs["labels"]
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items()}


def assert_documents_are_apart(model, inputs, forward=None):
    """The output and the gradients are those of eager attention on each document alone."""

    def run():
        if model.config._attn_implementation == "eager":
            pieces = inputs["input_ids"].split(LENGTHS, 1)
            output = torch.cat([model(input_ids=x)[0] for x in pieces], 1)
        else:
            output = (model if forward is None else forward)(**inputs)[0]
        loss = (output * torch.arange(output.numel(), device=DEVICE).view_as(output).sin()).sum()
        gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        return output, torch.cat([x.flatten() for x in gradients])

    expected, found, report = with_each(model, run)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()
    return report


@pytest.mark.parametrize("positions", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_cumulative_lengths_keep_documents_apart(kind, positions):
    inputs = flattened(return_flash_attn_kwargs=True, return_position_ids=positions)
    model = small(kind, transformers.AutoModel, **MODELS[kind])
    assert "packed" in assert_documents_are_apart(model, inputs)


@pytest.mark.parametrize("extra", ["nothing", "a mask of ones"])
def test_positions_keep_documents_apart_despite_a_cache(extra):
    inputs = flattened()
    if extra != "nothing":
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    assert "packed" in assert_documents_are_apart(small("mistral", transformers.AutoModel), inputs)


@pytest.mark.parametrize("lengths", [True, False])
def test_documents_stay_apart_in_one_compiled_graph(lengths):
    torch._dynamo.reset()
    inputs = flattened(return_flash_attn_kwargs=lengths)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    model = small("llama", transformers.AutoModel, num_hidden_layers=1)
    assert_documents_are_apart(model, inputs, torch.compile(model, fullgraph=True, backend="eager"))


def test_new_documents_do_not_recompile_a_layer():
    torch._dynamo.reset()
    model, counter = small("llama", transformers.AutoModel, num_hidden_layers=1), CompileCounter()
    model.layers[0].compile(fullgraph=True, backend=counter)
    tokens = torch.ones(1, 12, dtype=torch.int64, device=DEVICE)
    for lengths in [5, 7], [2, 3, 7], [3] * 4:
        positions = torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None]
        model(tokens, position_ids=positions, use_cache=False)
    assert counter.frame_count == 1


def attend(module, mask, batch=1, queries=6, keys=6, **arguments):
    """Which keys each query sees."""
    q, k = (torch.zeros(batch, 1, n, 64, device=DEVICE) for n in (queries, keys))
    v = torch.eye(keys, 64, device=DEVICE).expand(batch, 1, -1, -1)
    return _attention.attention(module, q, k, v, mask, **arguments)[0][:, :, 0, :keys] > 0


def rows(*pictures):
    return torch.tensor([[[c == "#" for c in r] for r in x.split()] for x in pictures]).to(DEVICE)


def starts(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def causal_mask(batch, queries, keys, padding=None):
    sizes = batch, queries, keys, keys - queries
    return _masks.create_mask(*sizes, attention_mask=padding, device=DEVICE)


def test_each_document_aligns_its_last_query_to_its_last_key():
    lengths = {"cu_seq_lens_q": starts(0, 2, 3), "cu_seq_lens_k": starts(0, 3, 6)}
    expected = rows("##.... ###... ...###")
    module = torch.nn.Module()
    assert torch.equal(attend(module, causal_mask(1, 3, 6), queries=3, **lengths), expected)
    assert torch.equal(attend(module, None, queries=3, is_causal=True, **lengths), expected)
    windowed = attend(module, None, queries=3, is_causal=True, sliding_window=2, **lengths)
    assert torch.equal(windowed, rows("##.... .##... ....##"))


def test_cumulative_lengths_count_through_the_rows_of_a_batch():
    lengths = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], starts(0, 1, 3, 5, 6))
    expected, module = rows("#.. .#. .##", "#.. ##. ..#"), torch.nn.Module()
    for mask in causal_mask(2, 3, 3), causal_mask(2, 3, 3) + 0:
        assert torch.equal(attend(module, mask, 2, 3, 3, **lengths), expected)


def test_padding_overrides_cumulative_lengths_as_in_flash_attention():
    mask = causal_mask(1, 3, 3, torch.tensor([[True, True, False]], device=DEVICE))
    seen = attend(torch.nn.Module(), mask, 1, 3, 3, cu_seq_lens_q=starts(0, 1, 2))
    assert torch.equal(seen, rows("#.. ##. ##."))


@pytest.mark.parametrize("values", [(0, 2, 5), (0, 4, 2, 6), (1, 6), (0, 2, 7)], ids=str)
def test_cumulative_lengths_that_do_not_fit_are_refused(values):
    with pytest.raises(ValueError, match="must rise from 0 to 6"):
        attend(torch.nn.Module(), causal_mask(1, 6, 6), cu_seq_lens_q=starts(*values))


@pytest.mark.parametrize(
    ("ids", "is_structured"),
    [([0, 0, 1, 1, 0, 0], False), ([7, 7, 2, 2, 2, 5], True), ([0, 1, 0, 1, 0, 1], False)],
)
@pytest.mark.parametrize("rule", ["causal_mask_function", "bidirectional_mask_function"])
def test_documents_may_have_any_numbers(rule, ids, is_structured):
    documents = masking_utils.packed_sequence_mask_function(torch.tensor([ids], device=DEVICE))
    sizes = 1, 6, 6, 0, 0, masking_utils.and_masks(getattr(masking_utils, rule), documents)
    mask = _masks.create_mask(*sizes, device=DEVICE)
    expected = masking_utils.eager_mask(*sizes, device=DEVICE)[:, 0] == 0
    assert torch.equal(attend(torch.nn.Module(), mask), expected)
    assert (mask.structure.documents is not None) == is_structured


def test_positions_that_do_not_count_by_one_are_evaluated():
    if not hasattr(masking_utils, "remap_positions_for_packed_sequence"):
        pytest.skip("this version of transformers applies no rule to positions")
    positions = torch.tensor([[0, 2, 1, 0, 5, 6]], device=DEVICE)
    window = masking_utils.sliding_window_causal_mask_function(2)
    function = masking_utils.and_masks(
        masking_utils.remap_positions_for_packed_sequence(window, positions),
        masking_utils.packed_sequence_mask_function(torch.arange(6, device=DEVICE)[None] // 3),
    )
    sizes = 1, 6, 6, 0, 0, function
    expected = masking_utils.eager_mask(*sizes, device=DEVICE)[:, 0] == 0
    assert torch.equal(
        attend(torch.nn.Module(), _masks.create_mask(*sizes, device=DEVICE)), expected
    )


def test_cross_attention_without_a_mask_sees_every_key():
    from transformers.models.mllama import modeling_mllama as mllama

    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = mllama.MllamaTextConfig(**sizes)
    layer = mllama.MllamaTextCrossAttention(config, layer_idx=0).to(DEVICE)
    layer.set_attn_implementation = lambda name: setattr(config, "_attn_implementation", name)
    text, image = (torch.randn(2, n, 128, device=DEVICE) for n in (5, 7))
    expected, found, _ = with_each(layer, lambda: layer(text, image)[0])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_without_a_mask_only_a_decoders_flag_counts():
    from transformers.models.lightglue.modeling_lightglue import LightGlueAttention

    decoder = small("llama").model.layers[0].self_attn
    encoder = LightGlueAttention(transformers.LightGlueConfig(), 0)
    encoder.is_causal = True
    assert torch.equal(attend(decoder, None, 1, 2, 2), rows("#. ##"))
    assert attend(decoder, None, is_causal=False).all()
    assert attend(encoder, None).all() and attend(torch.nn.Module(), None).all()


def test_dropout_is_off_in_evaluation_and_learned_queries_broadcast():
    q, k, v = (torch.randn(batch, 2, 5, 64, device=DEVICE) for batch in (1, 3, 3))
    found, _ = _attention.attention(torch.nn.Module().eval(), q, k, v, None, dropout=0.5)
    expected = fmha.scaled_dot_product_attention(q.expand_as(k), k, v).transpose(1, 2)
    torch.testing.assert_close(found, expected)
