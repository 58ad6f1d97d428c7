"""`explain`: the dispatcher's answer, without running anything."""

from __future__ import annotations

from typing import Any

import torch

from fmha._core import autocast
from fmha._core.capability import Call, hardware_reasons
from fmha._core.geometry import Geometry, Heads, needs_per_head_gradients
from fmha._core.inputs import Bias, ScaleShift
from fmha._core.sinks import check_sinks
from fmha._core.target import Target, parse_target, target_of
from fmha._core.validation import check_scale_shift, check_types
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
    needs_gradient: bool | None = None,
) -> Decision:
    """Which ops `memory_efficient_attention` would run on these arguments, and why.

    Nothing is compiled or launched, and the tensors may be on the meta device. `force`, `disable`
    and autocast count as they would for the call.

    Args:
        target: Answers for a machine that is not here, such as "sm80", "gfx942" or "cpu", as if
            its toolchains were installed.
        is_partial: Asks about `memory_efficient_attention_partial` instead.
        needs_gradient: Whether a backward follows. By default, whether the call would record one.
    """
    check_types(query, key, value)
    query, key, value = autocast.cast_inputs(query, key, value)
    if sinks is not None:
        check_sinks(sinks, query)
    if fp8_scale_shift is not None:
        check_scale_shift(fp8_scale_shift, query, key, value)
    options = Options(p, scale, output_dtype, is_partial, None, None, "", softcap)
    inputs = options.inputs(query, key, value, attn_bias, fp8_scale_shift, alibi_slopes)
    mask = inputs._lower_mask()
    if needs_gradient is None:
        tensors = (query, key, value, mask.bias, sinks)
        needs_gradient = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in tensors
        )
    per_head = needs_gradient and needs_per_head_gradients(key, value)
    geometry = Geometry.of(query, key, value, per_head)
    where = target_of(query.device) if target is None else parse_target(target)
    call = Call(
        inputs, inputs._problem(geometry, mask), where, needs_gradient and mask.needs_gradient
    )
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
        if sinks is not None and decision.forward and not decision.forward.FUSES_SINKS:
            decision.copies.append("output: a second pass over it counts the sinks")
    return decision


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
