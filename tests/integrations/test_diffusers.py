"""The backend "fmha" against diffusers' native one, on tiny models with padded prompts."""

import copy

import oracle
import pytest
import torch
from cases import DEVICE, DTYPE

import fmha

diffusers = pytest.importorskip("diffusers")
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn  # noqa: E402

fmha.integrations.diffusers.install()

HEADS = {"num_attention_heads": 2, "attention_head_dim": 64}


def prompt(width=16):
    return {"encoder_hidden_states": torch.randn(2, 7, width), "timestep": torch.tensor([1.0, 5.0])}


def real_tokens():
    return torch.arange(7) < torch.tensor([[7], [3]])


def flux():
    sizes = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (8, 28, 28)}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, **HEADS, **sizes
    )
    mask = torch.cat([real_tokens(), torch.ones(2, 16, dtype=torch.bool)], 1)[:, None, None]
    inputs = {"hidden_states": torch.randn(2, 16, 4), "pooled_projections": torch.randn(2, 16)}
    inputs |= {"img_ids": torch.randn(16, 3), "txt_ids": torch.zeros(7, 3)}
    return model, inputs | prompt() | {"joint_attention_kwargs": {"attention_mask": mask}}, 2


def wan():
    sizes = {
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": 16,
        "ffn_dim": 32,
        "rope_max_seq_len": 32,
    }
    model = diffusers.WanTransformer3DModel(num_layers=1, **HEADS, **sizes)
    return model, {"hidden_states": torch.randn(2, 4, 2, 8, 8)} | prompt(), 2


def sd3():
    sizes = {"joint_attention_dim": 16, "caption_projection_dim": 128, "pooled_projection_dim": 16}
    model = diffusers.SD3Transformer2DModel(
        8, in_channels=4, out_channels=4, num_layers=2, **HEADS, **sizes
    )
    inputs = {"hidden_states": torch.randn(2, 4, 8, 8), "pooled_projections": torch.randn(2, 16)}
    return model, inputs | prompt(), 2


def qwen_image():
    sizes = {"joint_attention_dim": 16, "axes_dims_rope": (8, 28, 28)}
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=2, **HEADS, **sizes
    )
    inputs = {"hidden_states": torch.randn(2, 16, 16), "img_shapes": [(1, 4, 4)] * 2}
    return model, inputs | prompt() | {"encoder_hidden_states_mask": real_tokens().long()}, 2


def hunyuan_video():
    layers = dict.fromkeys(["num_layers", "num_single_layers", "num_refiner_layers"], 1)
    sizes = {"text_embed_dim": 16, "pooled_projection_dim": 16, "rope_axes_dim": (8, 28, 28)}
    model = diffusers.HunyuanVideoTransformer3DModel(
        4, 4, **HEADS, **layers, **sizes, guidance_embeds=False
    )
    inputs = {"hidden_states": torch.randn(2, 4, 2, 8, 8), "pooled_projections": torch.randn(2, 16)}
    return model, inputs | prompt() | {"encoder_attention_mask": real_tokens()}, 3


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 128),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    inputs = {"sample": torch.randn(2, 4, 8, 8), "encoder_attention_mask": real_tokens()}
    return model, inputs | prompt(), 4


def run(model, inputs, dtype):
    def moved(x):
        return x.to(DEVICE, dtype if x.is_floating_point() else x.dtype)

    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, moved, inputs)
    text = inputs["encoder_hidden_states"].requires_grad_()
    out = model.to(DEVICE, dtype)(**inputs)[0]
    return out, *torch.autograd.grad(out.float().square().sum(), text)


@pytest.mark.parametrize("make", [flux, wan, sd3, qwen_image, hunyuan_video, unet])
def test_a_model_errs_no_more_than_on_the_native_backend(make):
    model, inputs, layers = make()
    exact = run(
        copy.deepcopy(model.eval()), inputs, torch.float32 if torch.half == DTYPE else torch.double
    )
    native = run(model, inputs, DTYPE)
    model.set_attention_backend("fmha")
    with fmha.record() as report:
        found = run(model, inputs, DTYPE)
    assert report.calls == layers
    for ours, theirs, right in zip(found, native, exact, strict=True):
        floor = oracle.FLOOR[DTYPE] * torch.finfo(DTYPE).eps * right.norm()
        assert (ours - right).norm() <= 2 * (theirs - right).norm() + floor


@pytest.mark.parametrize("make", [flux, sd3])
def test_choosing_and_leaving_the_backend(make):
    model, inputs, layers = make()

    def calls(model=model):
        with fmha.record() as report:
            run(model, inputs, DTYPE)
        return report.calls

    assert calls() == 0
    with attention_backend("fmha"):
        assert calls() == layers
        model.set_attention_backend("native")
        assert calls() == 0
    model.set_attention_backend("fmha")
    assert calls(copy.deepcopy(model)) == layers
    assert calls(torch.compile(model, fullgraph=True, backend="eager")) == layers
    model.reset_attention_backend()
    assert calls() == 0


def test_the_log_sum_exp_and_a_key_that_all_share():
    q, k = (torch.randn(n, 9, 2, 64).to(DEVICE, DTYPE) for n in (3, 1))
    options = {"attention_kwargs": {"return_lse": True}, "backend": "fmha"}
    out, lse = dispatch_attention_fn(q, k, k, is_causal=True, **options)
    k = k.expand_as(q)
    oracle.assert_accurate({"out": out, "lse": lse.mT}, q, k, k, fmha.LowerTriangularMask())
