"""Prints how far diffusers' backend "xformers" is from its native one, on padded prompts."""

import json

import torch
from diffusers import QwenImageTransformer2DModel
from diffusers.models.attention_dispatch import dispatch_attention_fn

assert QwenImageTransformer2DModel  # Imported as a program does, before the backends.
q, k, v = torch.randn(3, 2, 12, 2, 64)
kept = torch.arange(12) < torch.tensor([[12], [5]])
errors = []
for mask in kept, kept[:, None, None], kept[:, None, None].expand(2, 1, 12, 12):
    native, ours = (dispatch_attention_fn(q, k, v, mask, backend=x) for x in ("native", "xformers"))
    errors.append((ours - native).abs().max().item())
print(json.dumps(errors))
