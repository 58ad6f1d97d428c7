"""``attn_implementation="fmha"`` against transformers' eager attention."""

import os

import pytest
import torch
from cases import DEVICE

import fmha
from fmha import attn_bias as ab

transformers = pytest.importorskip("transformers")
from transformers import masking_utils  # noqa: E402

from fmha.integrations.transformers import _attention, _masks  # noqa: E402

fmha.integrations.transformers.install()

LENGTH = 24
SMALL = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 7},
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 2},  # Sinks.
}


def small(kind, auto=transformers.AutoModelForCausalLM, **options):
    config = transformers.AutoConfig.for_model(kind, **(SMALL | DECODERS.get(kind, {}) | options))
    return auto.from_config(config, attn_implementation="fmha").to(DEVICE).eval()


def pretrained(auto, name):
    try:
        model = auto.from_pretrained(name, attn_implementation="fmha", dtype=torch.float32)
        return model.to(DEVICE), transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        if os.environ.get("FMHA_REQUIRE_MODELS") == "1":
            raise
        pytest.skip(f"cannot download {name}")


def batch(kind):
    inputs = {"input_ids": torch.randint(1, 97, (3, LENGTH))}
    position, lengths = torch.arange(LENGTH), torch.tensor([[LENGTH], [9], [20]])
    if kind == "packed":
        rows = [[LENGTH], [5, 1, 18], [12, 12]]
        inputs["position_ids"] = torch.stack([torch.cat([*map(torch.arange, x)]) for x in rows])
    elif kind != "plain":
        masks = {"right": position < lengths, "left": position >= LENGTH - lengths}
        inputs["attention_mask"] = masks.get(kind, masks["left"] & (position % 5 != 2)).long()
    return {name: x.to(DEVICE) for name, x in inputs.items()}


def with_each(model, function):
    """The results with eager attention and with ours, and what fmha recorded."""
    model.set_attn_implementation("eager")
    expected = function()
    model.set_attn_implementation("fmha")
    with fmha.record() as report:
        found = function()
    assert list(report)
    return expected, found, str(report)


def assert_trains_alike(model, inputs, forward=None):
    # What a padding token sees is undefined: eager attention averages over the hidden keys.
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()

    def step():
        torch.manual_seed(0)
        output = (forward or model)(**inputs, use_cache=False)[0][real]
        loss = (output * torch.randn_like(output)).sum()
        gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        return output, torch.cat([x.flatten() for x in gradients])

    expected, found, report = with_each(model, step)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()
    return report


def assert_generates_alike(model, inputs, tokens=10, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, found, report = with_each(
        model, lambda: model.generate(**inputs, max_new_tokens=tokens, **options)
    )
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-3, rtol=0)
    return found.sequences, report


@pytest.mark.parametrize("inputs", ["plain", "left", "right", "holes", "packed"])
@pytest.mark.parametrize("kind", DECODERS)
def test_training(kind, inputs):
    report = assert_trains_alike(small(kind), batch(inputs))
    if kind != "gpt_oss":  # Only some versions of it look for documents.
        assert ("packed" in report) == (inputs == "packed")


@pytest.mark.parametrize("inputs", ["plain", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation(kind, cache, inputs):
    assert_generates_alike(
        small(kind), batch(inputs), cache_implementation=cache, disable_compile=True
    )


@pytest.mark.parametrize("inputs", ["plain", "right"])
def test_an_encoder_with_a_two_sided_window(inputs):
    model = small("modernbert", transformers.AutoModel, local_attention=8, hidden_size=256)
    assert_trains_alike(model, batch(inputs))


def test_an_encoder_and_decoder_with_a_position_bias():
    sizes = {"d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 97}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).to(DEVICE).eval()
    inputs = batch("right")
    # Each stack has a copy of the configuration.
    model.set_attn_implementation = lambda name: [
        setattr(x.config, "_attn_implementation", name)
        for x in (model, model.encoder, model.decoder)
    ]
    assert_trains_alike(model, inputs | {"decoder_input_ids": inputs["input_ids"]})
    assert_generates_alike(model, inputs, tokens=4)


@pytest.mark.parametrize("inputs", ["left", "packed"])
def test_compiles_into_one_graph(inputs):
    model = small("llama", num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")

    def forward(**arguments):
        return (compiled if model.config._attn_implementation == "fmha" else model)(**arguments)

    assert_trains_alike(model, batch(inputs), forward)


@pytest.mark.parametrize("inputs", ["left", "packed"])
def test_a_compiled_layer_takes_the_mask_as_an_input(inputs, monkeypatch):
    model = small("llama", num_hidden_layers=1)
    monkeypatch.delattr(_masks.StructuredMask, "dense")
    model.model.layers[0].compile(fullgraph=True, backend="eager")
    report = assert_trains_alike(model, batch(inputs))
    assert {"left": "boolean [3, 1, 1, 1,", "packed": "packed"}[inputs] in report


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_builds_no_dense_mask(reentrant, monkeypatch):
    monkeypatch.delattr(_masks.StructuredMask, "dense")
    model, inputs = small("llama").train(), batch("left")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    assert model.model.layers[0].self_attn.q_proj.weight.grad.any()


def _documents():
    return masking_utils.find_packed_sequence_indices(batch("packed")["position_ids"])


RULES = {
    "causal": lambda: masking_utils.causal_mask_function,
    "full": lambda: masking_utils.bidirectional_mask_function,
    "window": lambda: masking_utils.sliding_window_causal_mask_function(5),
    "two-sided": lambda: masking_utils.sliding_window_bidirectional_mask_function(3),
}


def assert_lowers(function, padding, queries, q_offset, kv_offset=0):
    sizes = (3, queries, LENGTH - kv_offset, q_offset, kv_offset, function, padding)
    mask = _masks.create_mask(*sizes, device=DEVICE, allow_is_causal_skip=True)
    expected = masking_utils.eager_mask(*sizes, device=DEVICE)
    assert isinstance(mask, _masks.StructuredMask) and torch.equal(mask + 0, expected)
    return mask


@pytest.mark.parametrize("inputs", ["plain", "left", "holes"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("queries", "offset"), [(LENGTH, 0), (5, LENGTH - 5), (1, LENGTH - 1)])
def test_the_masks_of_a_static_cache(rule, inputs, queries, offset):
    padding = None if inputs == "plain" else batch(inputs)["attention_mask"].bool()
    sizes = (3, queries, LENGTH + 9, torch.tensor(offset, device=DEVICE), 0, RULES[rule](), padding)
    mask = _masks.create_mask(*sizes, device=DEVICE)
    assert torch.equal(mask + 0, masking_utils.eager_mask(*sizes, device=DEVICE))
    if (rule, offset) == ("causal", 0) and padding is not None:
        assert mask.structure.keys.shape == (3, 1, 1, LENGTH + 9)


@pytest.mark.parametrize("inputs", ["plain", "left", "right", "holes"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("queries", "kv_offset"), [(LENGTH, 0), (6, 4), (1, 0), (1, 17)])
def test_padding_is_lowered_to_one_row(rule, inputs, queries, kv_offset):
    padding = None if inputs == "plain" else batch(inputs)["attention_mask"].bool()
    mask = assert_lowers(RULES[rule](), padding, queries, LENGTH - queries, kv_offset)
    structure = mask.structure
    assert structure.keys is None or structure.keys.shape == (3, 1, 1, LENGTH - kv_offset)
    if structure.spans is not None:
        q, k, v = (
            torch.randn(3, *axes, 64, device=DEVICE) for axes in [(4, 1), *[(2, mask.shape[3])] * 2]
        )
        expected = fmha.scaled_dot_product_attention(q, k, v, mask == 0, enable_gqa=True)
        torch.testing.assert_close(
            _attention.decode(q, k, v, structure, {}), expected.transpose(1, 2)
        )


@pytest.mark.parametrize("rule", RULES)
def test_documents_are_lowered_to_sequences(rule):
    packed = masking_utils.packed_sequence_mask_function(_documents())
    structure = assert_lowers(
        masking_utils.and_masks(RULES[rule](), packed), None, LENGTH, 0
    ).structure
    assert isinstance(structure.keys, ab.KeyRangeMask)
    assert (structure.documents is None) == (rule == "two-sided")


def test_any_other_rule_is_evaluated():
    function = masking_utils.or_masks(RULES["window"](), lambda b, h, i, j: j == b)
    mask = assert_lowers(function, batch("left")["attention_mask"].bool(), LENGTH, 0)
    assert isinstance(mask.structure.keys, ab.TileMask)


def test_the_mask_passes_for_a_tensor():
    mask = assert_lowers(RULES["causal"](), None, LENGTH, 0)
    for same in mask.contiguous(), mask.to(DEVICE, torch.half), mask.detach():
        assert same.structure.band is mask.structure.band
    assert type(mask[..., :5]) is torch.Tensor and mask.double()[0, 0, 0, 1] < 0
    with pytest.raises(NotImplementedError, match="in place"):
        mask[..., 0] = 0


@pytest.mark.parametrize(
    ("kind", "runs"), [("bloom", "eager"), ("deberta-v2", "eager"), ("data2vec-vision", "sdpa")]
)
def test_a_model_that_would_never_call_fmha_says_so(kind, runs):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 97}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with pytest.warns(UserWarning, match=f'would never call "fmha".*"{runs}"'):
        model = transformers.AutoModel.from_config(config, attn_implementation="fmha")
    assert model.config._attn_implementation == runs
    inputs = (
        {"pixel_values": torch.randn(1, 3, 224, 224).to(DEVICE)}
        if runs == "sdpa"
        else batch("right")
    )
    assert model.to(DEVICE)(**inputs).last_hidden_state.isfinite().all()


def test_arguments_that_we_do_not_read_are_refused():
    q = torch.zeros(1, 1, 2, 8)
    with pytest.raises(NotImplementedError, match="Module passes indices"):
        _attention.attention(torch.nn.Module(), q, q, q, None, indices=q)


TEXTS = ["The capital of France is", "Counting from one to ten: one, two, three,", "Hello"]


def test_smollm2():
    auto = transformers.AutoModelForCausalLM
    model, tokenizer = pretrained(auto, "HuggingFaceTB/SmolLM2-135M-Instruct")
    inputs = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt").to(DEVICE)
    assert_trains_alike(model, inputs)
    sequences, _ = assert_generates_alike(model, inputs, tokens=6)
    assert "Paris" in tokenizer.decode(sequences[0])


def test_bert():
    model, tokenizer = pretrained(
        transformers.AutoModelForSequenceClassification, "cross-encoder/ms-marco-MiniLM-L6-v2"
    )
    assert isinstance(model.base_model, transformers.BertModel)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE)
    assert_trains_alike(model.base_model, inputs)
    expected, found, _ = with_each(model, lambda: model(**inputs).logits)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
