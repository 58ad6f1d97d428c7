"""Puts a call into the structs of csrc/include/fmha_params.h, as csrc/hip reads them."""

import torch

from fmha._ops.draft import Draft
from fmha._spec.addressing import unexpanded
from fmha.backends import _native_launch
from fmha.backends._native_training import params_of
from fmha.backends.ck import _variants
from fmha.backends.ck._variants import Variant

# CK compares one random byte for each score.
DROPOUT_STEPS = 256


def dropout_rate(p: float) -> float:
    """The nearest that CK can draw. Kept scores are scaled for it, so the result is unbiased."""
    return round(p * DROPOUT_STEPS) / DROPOUT_STEPS


def must_copy_bias(bias: torch.Tensor, keys: int) -> bool:
    return keys > 1 and (bias.shape[-1] == 1 or bias.stride(-1) != 1)


def prepare_bias(draft: Draft, variant: Variant) -> None:
    """Gives it contiguous rows and no repeated ones. Zeros where only the instance wants a bias."""
    keys = draft.problem.k.shape[1]

    def readable(bias: torch.Tensor) -> torch.Tensor:
        bias = unexpanded(bias)
        return bias.expand(*bias.shape[:-1], keys).contiguous()

    if (bias := draft.problem.mask.bias) is not None and must_copy_bias(bias, keys):
        draft.prepare("bias", readable)
    elif bias is None and variant.row.bias:
        draft.allocate("bias", (1, 1, 1, 1, keys), variant.dtype, zeroed=True)


def launch(draft: Draft, variant: Variant, direction: str) -> None:
    target = draft.target
    params = params_of(draft, target.multiprocessors, dropout_rate(draft.problem.p))
    unit = _variants.unit(variant, direction, target.arch)
    _native_launch.launch(draft, unit, _variants.SYMBOL, params)
