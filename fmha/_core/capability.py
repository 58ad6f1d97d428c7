"""Turns what an op declares into the reasons why it cannot run a call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from fmha import attn_bias
from fmha._core.inputs import Bias, Inputs
from fmha._core.mask import MaskPart
from fmha._core.problem import Problem
from fmha._core.target import Target

if TYPE_CHECKING:
    from fmha._core.ops import AttentionOpBase


class Call(NamedTuple):
    """One validated call, both as the user gave it and as backends run it."""

    inputs: Inputs
    problem: Problem
    target: Target
    needs_bias_grad: bool
    is_traced: bool = False  # By torch.compile or a function transform.


_LAYOUTS = {
    attn_bias.BlockDiagonalMask: MaskPart.PACKED,
    attn_bias.BlockDiagonalPaddedKeysMask: MaskPart.PADDED,
    attn_bias.BlockDiagonalGappyKeysMask: MaskPart.GAPPY,
    attn_bias.PagedBlockDiagonalPaddedKeysMask: MaskPart.PAGED,
    attn_bias.PagedBlockDiagonalGappyKeysMask: MaskPart.PAGED,
}


def _parts_of_bias_types() -> dict[type, frozenset[MaskPart]]:
    base = attn_bias.AttentionBias
    table: dict[type, frozenset[MaskPart]] = {
        type(None): frozenset(),
        torch.Tensor: frozenset({MaskPart.BIAS}),
    }
    for cls in (getattr(attn_bias, name) for name in attn_bias.__all__):
        if isinstance(cls, type) and issubclass(cls, base) and cls is not base:
            parts = [part for family, part in _LAYOUTS.items() if issubclass(cls, family)]
            parts += [MaskPart.BAND] * (cls._band is not base._band)
            parts += [MaskPart.BIAS] * (cls._tensor is not base._tensor)
            table[cls] = frozenset(parts)
    table[attn_bias.MaskedBias] = frozenset({MaskPart.DENSE, MaskPart.BIAS})
    table[attn_bias.TileMask] = frozenset({MaskPart.TILES})
    table[attn_bias.KeyRangeMask] = frozenset({MaskPart.RANGES})
    return table


PARTS_OF_BIAS_TYPES = _parts_of_bias_types()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def either(names: Iterable[str]) -> str:
    *others, last = sorted(names) or ["nothing"]
    return f"{', '.join(others)} or {last}" if others else last


def hardware_reasons(op: type[AttentionOpBase], target: Target) -> list[str]:
    """Why `op` can run nothing on `target`."""
    if target.capability is not None and "cuda" in op.SUPPORTED_DEVICES:
        oldest, newest = op.CUDA_MINIMUM_COMPUTE_CAPABILITY, op.CUDA_MAXIMUM_COMPUTE_CAPABILITY
        if target.capability < oldest:
            wanted = f"sm{oldest[0]}{oldest[1]}" + " or newer" * (oldest != newest)
            return [f"GPU is {target} (too old); needs {wanted}"]
        if newest is not None and target.capability > newest:
            wanted = f"sm{newest[0]}{newest[1]}" + " or older" * (oldest != newest)
            return [f"GPU is {target} (too new); needs {wanted}"]
    # The op's own words cover SUPPORTED_DEVICES and say more.
    reasons = list(op.unavailable_reasons(target))
    if not reasons and target.device_type not in op.SUPPORTED_DEVICES:
        return [f"device is {target.device_type}; needs {either(op.SUPPORTED_DEVICES)}"]
    return reasons


def declared_reasons(op: type[AttentionOpBase], call: Call) -> list[str]:
    """Every obstacle that the attributes and hooks of `op` state."""
    inputs, problem, target = call[:3]
    size = inputs.query.shape[-1]
    value_size = size if inputs.value.dtype == torch.int32 else inputs.value.shape[-1]
    reasons = [
        *hardware_reasons(op, target),
        *_dtype_reasons(op, call),
        *op.shape_not_supported_reasons(
            inputs.query.shape[1], inputs.key.shape[1], size, value_size
        ),
        *_mask_reasons(op, call),
        *_feature_reasons(op, call),
    ]
    if op._overrides_apply and not op._implements_run and not op.is_available():
        reasons.append("its kernel is not installed")
    if problem.q.numel() and problem.v.numel():
        try:
            reasons += op.problem_reasons(problem, target)
        except Exception:
            # The hook may take for granted what the attributes promise.
            if not reasons:
                raise
    return list(dict.fromkeys(reasons))


def _dtype_reasons(op: type[AttentionOpBase], call: Call) -> Iterator[str]:
    inputs, problem = call[:2]
    dtype = problem.q.dtype
    if dtype not in op.SUPPORTED_DTYPES:
        yield f"dtype is {dtype_name(dtype)}; needs {either(map(dtype_name, op.SUPPORTED_DTYPES))}"
    if problem.k.dtype != dtype and not op.SUPPORTS_QUANTIZED_KV:
        yield f"key and value are quantized (int32); needs {dtype_name(dtype)}"
    # An op in xFormers' style may answer a partial call in the query's dtype.
    wanted = problem.out_dtype if op._implements_run else inputs.output_dtype or dtype
    if wanted != dtype and not op.SUPPORTS_OUTPUT_DTYPE and op._DIRECTION == "forward":
        yield f"output dtype is {dtype_name(wanted)}; only writes the query's, {dtype_name(dtype)}"


def _mask_reasons(op: type[AttentionOpBase], call: Call) -> Iterator[str]:
    mask, bias = call.problem.mask, call.inputs.attn_bias
    if op._implements_run:
        for part in sorted(mask.parts - op.SUPPORTED_MASK_PARTS, key=list(MaskPart).index):
            yield f"does not support {part.value}"
    elif mask.dense is not None and isinstance(bias, torch.Tensor):
        yield "attn_bias is a boolean mask; needs an additive one"
    if op._lists_bias_types and not _is_listed(bias, op.SUPPORTED_ATTN_BIAS_TYPES):
        names = ("None" if t is type(None) else t.__name__ for t in op.SUPPORTED_ATTN_BIAS_TYPES)
        found = "None" if bias is None else type(bias).__name__
        yield f"attn_bias is {found}; needs {either(names)}"


def _is_listed(bias: Bias, listed: Iterable[type]) -> bool:
    """A subclass passes for a listed class unless it changes what the mask means."""
    listed = tuple(listed)
    for cls in type(bias).__mro__:
        if cls in listed:
            return True
        if cls in PARTS_OF_BIAS_TYPES or "materialize" in vars(cls):
            break
    return False


def modifier_reasons(op: type[AttentionOpBase], problem: Problem) -> Iterator[str]:
    if problem.softcap is not None and not op.SUPPORTS_SOFTCAP:
        yield f"does not support softcap (softcap={problem.softcap:g})"
    if problem.alibi_slopes is not None and not op.SUPPORTS_ALIBI:
        yield "does not support alibi_slopes"


def _feature_reasons(op: type[AttentionOpBase], call: Call) -> Iterator[str]:
    inputs, problem = call[:2]
    if inputs.is_partial and not op.SUPPORTS_PARTIAL:
        yield "does not support partial attention"
    if problem.p and not op.SUPPORTS_DROPOUT:
        yield f"does not support dropout (p={problem.p:g})"
    elif problem.p and call.is_traced and not op.DROPOUT_FOLLOWS_SEED:
        yield "its dropout cannot pass through torch.compile or a function transform"
    if inputs.scale is not None and not op.SUPPORTS_CUSTOM_SCALE:
        yield f"does not support a custom scale (scale={problem.scale:g})"
    yield from modifier_reasons(op, problem)
    if problem.deterministic and not op.IS_DETERMINISTIC:
        yield "is not deterministic, and torch.use_deterministic_algorithms is on"
    if inputs.query.ndim == 5 and not op.SUPPORTS_BMGHK:
        yield "does not support grouped heads (rank 5)"
    if op._DIRECTION == "backward" and call.needs_bias_grad and not op.SUPPORTS_ATTN_BIAS_GRAD:
        yield "does not compute the gradient of the bias"
