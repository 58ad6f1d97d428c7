"""Models on "fmha" under PyTorch's tracers and transforms, and in continuous batching."""

import warnings

import pytest
import torch
from cases import DEVICE, DTYPE, ON_GPU
from test_transformers import batch, small, transformers
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fmha
from fmha._call import plans


class Hidden(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        return (
            self.model(tokens, attention_mask=mask, use_cache=False).last_hidden_state
            * mask[..., None]
        )


def example(kind):
    inputs = batch(kind)
    return inputs["input_ids"], inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))


def exported(module, inputs, **options):
    return torch.export.export(module, inputs, **options).module()


def of_any_size(module, inputs):
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = exported(module, inputs, dynamic_shapes=(sizes, sizes))
    fewer = [x[:2, :17] for x in inputs]
    torch.testing.assert_close(program(*fewer), module(*fewer), atol=1e-4, rtol=0)
    return program


def decomposed(module, inputs):
    program = torch.export.export(module, inputs).run_decompositions(fmha.decompositions())
    assert not any("fmha." in str(node.target) for node in program.graph.nodes)
    return program.module()


def jit_traced(module, inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(module, inputs, check_trace=False)


TRACERS = {
    "export": exported,
    "strict export": lambda *x: exported(*x, strict=True),
    "dynamic export": of_any_size,
    "decomposed": decomposed,
    "make_fx": lambda module, inputs: make_fx(
        module, tracing_mode="fake", _allow_non_fake_inputs=True
    )(*inputs),
    "jit.trace": jit_traced,
    "vmap": lambda module, _: lambda *x: torch.vmap(module)(*(y[:, None] for y in x))[:, 0],
    "functionalize": lambda module, _: torch.func.functionalize(module),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("kind", ["llama", "mistral", "bert"])
def test_a_trace_holds_for_other_padding(kind, tracer):
    module = Hidden(small(kind, transformers.AutoModel, num_hidden_layers=1, hidden_size=256))
    module.model.set_attn_implementation("sdpa")
    inputs = example("holes")
    expected = module(*inputs)
    try:
        torch.testing.assert_close(TRACERS[tracer](module, example("right"))(*inputs), expected)
    except Exception as error:
        pytest.skip(f'"sdpa" cannot do this either: {error!s:.80}')
    module.model.set_attn_implementation("fmha")
    traced = TRACERS[tracer](module, example("right"))
    with fmha.record() as report:
        found = traced(*inputs)
    assert bool(report.calls) == (tracer != "decomposed")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("inputs", ["plain", "packed"])
def test_export_without_a_mask(inputs):
    model, inputs = small("llama", num_hidden_layers=1), batch(inputs) | {"use_cache": False}
    program = torch.export.export(model, (), inputs).module()
    torch.testing.assert_close(program(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=0)


def test_any_rule_is_exported_for_any_size():
    module = Hidden(
        small(
            "llama4_text",
            transformers.AutoModel,
            attention_chunk_size=8,
            moe_layers=[],
            intermediate_size_mlp=32,
        )
    )
    inputs = example("left")
    program = of_any_size(module, example("right"))
    torch.testing.assert_close(program(*inputs), module(*inputs), atol=1e-4, rtol=0)


def test_gradients_for_each_sample():
    model = small("llama", num_hidden_layers=1)
    weights, tokens = dict(model.named_parameters()), batch("plain")["input_ids"]

    def loss(weights, row):
        return (
            torch.func.functional_call(model, weights, (row[None],), {"use_cache": False})
            .logits.square()
            .mean()
        )

    found = []
    for name in "eager", "fmha":
        model.set_attn_implementation(name)
        found.append(torch.vmap(torch.func.grad(loss), (None, 0))(weights, tokens))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", ["meta", "fake"])
def test_a_model_without_values_counts_as_on_sdpa(mode):
    counts = []
    for name in "eager", "fmha":
        with FakeTensorMode() if mode == "fake" else torch.device("meta"):
            config = transformers.LlamaConfig(num_hidden_layers=1)
            model = transformers.AutoModel.from_config(config, attn_implementation=name)
            with FlopCounterMode(display=False) as counter:
                model(torch.ones(2, 512, dtype=torch.long))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_continuous_batching(kind, monkeypatch):
    if not ON_GPU:  # transformers offers a table of pages only to an accelerator.
        setup = transformers.generation.continuous_batching.initialization
        monkeypatch.setattr(setup, "is_torch_xpu_available", lambda: True)
    else:  # It writes the inputs on one stream and reads them on another, which a busy GPU shows.
        inputs = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs
        prepare = inputs.prepare_batch_tensors

        def prepare_and_wait(*arguments, **options):
            prepare(*arguments, **options)
            torch.cuda.synchronize()

        monkeypatch.setattr(inputs, "prepare_batch_tensors", prepare_and_wait)
    model = small(kind, hidden_size=256).to(DTYPE)
    if kind == "gpt_oss":  # Its default experts cannot be captured in a CUDA graph in float16.
        model.set_experts_implementation("batched_mm")
    prompts = [torch.randint(1, 97, (n,)).tolist() for n in (5, 40, 17)]
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    page = (
        "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    )
    batching = transformers.ContinuousBatchingConfig(
        **{page: 16}, num_blocks=64, max_batch_tokens=32
    )
    calls = set()  # It runs in a thread of its own, which `record` does not follow.
    monkeypatch.setattr(plans, "notify", lambda decision, _: calls.add(decision.call.mask))
    with fmha.record():
        results = model.generate_batch(
            prompts, config, continuous_batching_config=batching, progress_bar=False
        )
    assert model.config._attn_implementation == "fmha"
    assert any("paged" in x for x in calls) == (kind == "llama") and any(
        "packed" in x for x in calls
    )

    model.float().set_attn_implementation("eager")
    assert len(results) == len(prompts)
    for result in results.values():
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=DEVICE)
        logits = model(tokens).logits[0, -7:-1]
        chosen = logits.gather(1, tokens[0, -6:, None])[:, 0]
        # Rounding may decide between two tokens that are all but equally likely.
        assert len(result.generated_tokens) == 6
        assert (logits.amax(1) - chosen).max() <= 64 * torch.finfo(DTYPE).eps * logits.abs().max()
