"""A transformers user's program that asks for FlashAttention. It uses fmha to count calls."""

import torch
import transformers

import fmha

on_gpu = torch.cuda.is_available()
if not on_gpu:  # transformers refuses FlashAttention without one.
    transformers.utils.import_utils.is_torch_cuda_available = lambda: True
device = "cuda" if on_gpu else "cpu"
torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 97}
config = transformers.MistralConfig(
    **sizes,
    num_attention_heads=4,
    num_key_value_heads=2,
    sliding_window=9,
    pad_token_id=0,
    initializer_range=0.1,
)
model = transformers.AutoModelForCausalLM.from_config(
    config, dtype=torch.half, attn_implementation="flash_attention_2"
).to(device)
tokens, index = torch.randint(1, 97, (2, 24), device=device), torch.arange(24, device=device)
padding = (index >= index[[0, 15], None]).long()
BATCHES = {
    "causal window of 9": {"input_ids": tokens},
    "from the bottom right, packed": {"input_ids": tokens, "attention_mask": padding},
    "packed": {"input_ids": tokens[:1], "position_ids": index[None] % 10},
}


def step(inputs):
    logits = model(**inputs, use_cache=False).logits.float()
    logits = logits * inputs.get("attention_mask", torch.ones((), device=device))[..., None]
    return logits, *torch.autograd.grad(
        logits.square().mean(), model.model.layers[0].self_attn.k_proj.weight
    )


def generate():
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    forced = {"prefix_allowed_tokens_fn": lambda _, so_far: [len(so_far)], "do_sample": False}
    return model.generate(tokens, attention_mask=padding, **options, **forced).logits


runs = {mask: lambda inputs=inputs: step(inputs) for mask, inputs in BATCHES.items()}
for name in "flash_attention_2", "flash_attention_3":
    for mask, run in (runs | {"causal": generate}).items():
        model.config._attn_implementation = "eager"
        expected = run()
        model.config._attn_implementation = name
        with fmha.record() as report:
            found = run()
        assert report.calls >= 2 and mask in str(report), report
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours - theirs).float().norm() <= 16 * torch.finfo(
                torch.half
            ).eps * theirs.float().norm()
print("matches")
