"""A diffusers user's program, with and without xFormers. It uses fmha only to count the calls."""

import copy
import json

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import XFormersAttnProcessor

import fmha

on_gpu = torch.cuda.is_available()
device, dtype, wide = (
    ("cuda", torch.half, torch.float) if on_gpu else ("cpu", torch.float, torch.double)
)
torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.backends.cudnn.allow_tf32 = False

# Stable Diffusion's first two levels, whose heads have sizes 40 and 80, or a narrow copy.
unet = (
    UNet2DConditionModel(
        block_out_channels=(320, 640) if on_gpu else (32, 64),
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        layers_per_block=1,
        cross_attention_dim=48,
    )
    .to(device, dtype)
    .eval()
)
size = 64 if on_gpu else 16
latents, text = (
    torch.randn(2, 4, size, size).to(device, dtype),
    torch.randn(2, 77, 48).to(device, dtype),
)
real_tokens = (torch.arange(77) < torch.tensor([[77], [20]])).to(device)


def denoise(model):
    inputs = latents.to(model.dtype), 500, text.to(model.dtype)
    return model(*inputs, encoder_attention_mask=real_tokens).sample.double()


exact, default = denoise(copy.deepcopy(unet).to(wide)), denoise(unet)
if on_gpu:
    unet.enable_xformers_memory_efficient_attention()
else:  # diffusers refuses that call without a GPU.
    unet.set_attn_processor(XFormersAttnProcessor())
with fmha.record() as report:
    found = denoise(unet)
print(report)
facts = {
    "enabled": on_gpu,
    "attention_layers": len(unet.attn_processors),
    "calls": sum(entry.count for entry in report),
    "default_error": ((default - exact).norm() / exact.norm()).item(),
    "xformers_error": ((found - exact).norm() / exact.norm()).item(),
}
print(json.dumps(facts))
