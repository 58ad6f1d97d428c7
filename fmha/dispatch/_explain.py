"""`explain`: the dispatcher's answer, without running anything."""

from __future__ import annotations

import copy
from typing import Any

import torch

from fmha._core import autocast, chunks
from fmha._core.capability import Call, hardware_reasons
from fmha._core.causal_bias import without_causal_bias
from fmha._core.geometry import Geometry, Heads, is_expanded
from fmha._core.inputs import Bias, Inputs, InputsFp8, ScaleShift
from fmha._core.mask import MaskSpec
from fmha._core.repeats import expansion_of
from fmha._core.scalars import python_number
from fmha._core.sinks import check_sinks
from fmha._core.target import Target, parse_target, target_of
from fmha._core.validation import check_scale_shift, check_types, refuse_dropout
from fmha.dispatch import _overrides, _registry
from fmha.dispatch._decision import Decision
from fmha.dispatch._routes import Options
from fmha.dispatch._selection import Selection


def explain(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    target: str | Target | None = None,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    fp8_scale_shift: ScaleShift | None = None,
    is_partial: bool = False,
    keys_after: chunks.KeysAfter | None = None,
    needs_gradient: bool | None = None,
) -> Decision:
    """Which ops `memory_efficient_attention` would run on these arguments, and why.

    Nothing is compiled or launched, and the tensors may be on the meta device. `force`, `disable`
    and autocast count as they would for the call.

    Args:
        target: Answers for a machine that is not here, such as "sm80", "gfx942" or "cpu", as if
            its toolchains were installed.
        is_partial: Asks about `memory_efficient_attention_partial` instead.
        keys_after: As for that function, though it may be left out.
        needs_gradient: Whether a backward follows. By default, whether the call would record one.
    """
    check_types(query, key, value)
    query, key, value = autocast.cast_inputs(query, key, value)
    if sinks is not None:
        check_sinks(sinks, query)
    if fp8_scale_shift is not None:
        check_scale_shift(fp8_scale_shift, query, key, value)
    attn_bias = without_causal_bias(attn_bias, query, key)
    p, scale, softcap = python_number(p), python_number(scale), python_number(softcap)
    if is_partial:
        refuse_dropout(p, "memory_efficient_attention_partial")
    options = Options(p, scale, output_dtype, is_partial, None, None, "", softcap)
    inputs = options.inputs(query, key, value, attn_bias, fp8_scale_shift, alibi_slopes)
    mask = inputs._lower_mask()
    if needs_gradient is None:
        tensors = (query, key, value, mask.bias, sinks)
        needs_gradient = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in tensors
        )
    copies: list[str] = []
    needs_bias_grad = needs_gradient and mask.needs_gradient
    if (after := chunks.checked_keys_after(keys_after, alibi_slopes, False)) is not None:
        inputs, mask, copies = _placed(inputs, mask, after)
    if needs_gradient and any(
        x.requires_grad and is_expanded(x) and expansion_of(x) is None for x in (key, value)
    ):
        copies.append("key and value: each repeat gets a gradient, as expand() did not come last")
    geometry = Geometry.of(query, inputs.key, inputs.value)
    where = target_of(query.device) if target is None else parse_target(target)
    call = Call(inputs, inputs._problem(geometry, mask), where, needs_bias_grad)
    forward, backward = _registry.requested_ops(op)
    selection = Selection(call, forward, backward, _overrides.state.text, exhaustive=True)
    decision = selection.decide(needs_gradient)
    for candidate, reasons in decision.candidates:
        if len(reasons) > 1 and not candidate._overrides_reasons:
            decision._unavailable[candidate] = hardware_reasons(candidate, where)
    if sinks is not None:
        decision.call.options.append("sinks")
    if not geometry.is_empty:
        _add_resources(decision, call, geometry)
        decision.copies += copies
        if sinks is not None and decision.forward and not decision.forward.FUSES_SINKS:
            decision.copies.append("output: a second pass over it counts the sinks")
    return decision


def _placed(
    inputs: Inputs, mask: MaskSpec, after: chunks.KeysAfter
) -> tuple[Inputs, MaskSpec, list[str]]:
    """The call that ops get for a chunk that other keys follow, worked out on the meta device."""
    slopes = inputs._lower_slopes(mask)
    assert slopes is not None
    query, key, value, slopes = (
        x.to("meta") for x in (inputs.query, inputs.key, inputs.value, slopes)
    )
    on_meta = mask.with_tensors([x if x is None else x.to("meta") for x in mask.tensors()])
    after = after.to("meta") if isinstance(after, torch.Tensor) else after
    chunk = chunks.place(query, key, on_meta, slopes, after)
    if chunk.rows is None:
        return inputs, mask, []
    inputs = copy.copy(inputs)
    inputs.key, inputs.value = chunk.keys(key), chunk.keys(value)
    if isinstance(inputs, InputsFp8) and (words := inputs._scale_shift()):
        inputs.k_fp8_scale_shift, inputs.v_fp8_scale_shift = (
            chunk.keys(x.to("meta")) for x in words
        )
    return inputs, chunk.mask, ["key and value: hidden keys are added, to give ALiBi their place"]


def _add_resources(decision: Decision, call: Call, geometry: Geometry) -> None:
    copies = []
    if geometry.heads is Heads.DISTINCT:
        inputs, problem = call[:2]
        for name, given, lowered in zip(
            ("query", "key", "value"),
            (inputs.query, inputs.key, inputs.value),
            (problem.q, problem.k, problem.v),
            strict=True,
        ):
            if given.untyped_storage() is not lowered.untyped_storage():
                copies.append(
                    f"{name}: its G and H axes are merged, and their strides do not allow a view"
                )
    for op in (decision.forward, decision.backward):
        if op is not None:
            resources = op.resources(call.problem, call.target)
            copies += resources.copies
            # The forward's workspace is free again before the backward takes its own.
            decision.workspace_bytes = max(decision.workspace_bytes, resources.workspace_bytes)
    decision.copies = list(dict.fromkeys(copies))
