"""`explain`: the dispatcher's answer, without running anything."""

from typing import Any

import torch
from typing_extensions import Unpack

from fmha._call import autocast, chunks, traced
from fmha._call.describe import describe
from fmha._call.lowering import examine
from fmha._call.repeats import expansion_of
from fmha._ops.capability import Question, hardware_reasons
from fmha._ops.xformers import scaled
from fmha._spec.float8 import ALL_SCALES, Precision, Scale
from fmha._spec.formats import ScaleShift, dtype_name
from fmha._spec.functions import captured_numbers
from fmha._spec.geometry import Geometry, Heads, is_expanded
from fmha._spec.scores import Scores
from fmha._spec.target import Target, parse_target
from fmha._spec.validation import check_types, refuse_dropout
from fmha.attn_bias._base import Bias
from fmha.dispatch import _float8
from fmha.dispatch._decision import Decision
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
    fp8_scale_shift: ScaleShift | None = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    scale_block: int | None = None,
    precision: Precision | None = None,
    is_partial: bool = False,
    keys_after: chunks.KeysAfter | None = None,
    needs_gradient: bool | None = None,
    **scores: Unpack[Scores],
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
    if is_partial:
        refuse_dropout(p, "memory_efficient_attention_partial")
    keywords: dict[str, Any] = {**scores, "fp8_scale_shift": fp8_scale_shift}
    keywords.update(q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
    keywords.update(scale_block=scale_block, precision=precision)
    query, key, value, output_dtype, keywords = scaled.unpacked(
        query, key, value, output_dtype, keywords, is_partial
    )
    query, key, value = autocast.cast_inputs(query, key, value)
    arguments = query, key, value, attn_bias, p, scale, op, output_dtype, keywords, is_partial
    request, tensors = describe(*arguments, lowers=True)
    if needs_gradient is not None:
        trains_bias = needs_gradient and "bias" in tensors and tensors["bias"].requires_grad
        request = request._replace(needs_gradient=needs_gradient, needs_bias_grad=trains_bias)
        trained = [name for name, x in tensors.items() if needs_gradient and x.requires_grad]
        request = request._replace(trained=captured_numbers(trained))
    lowering, question = examine(request, tensors, attn_bias)
    target, copies = question.target if target is None else parse_target(target), []
    after = chunks.checked_keys_after(keys_after, scores.get("alibi_slopes"), is_required=False)
    if after is not None:  # The call that ops get is worked out on the meta device.
        after = after.to("meta") if isinstance(after, torch.Tensor) else after
        on_meta = {name: x.to("meta") for name, x in tensors.items()}
        chunk, placed, moved = chunks.placed(*traced.checked(request, on_meta), after)
        if chunk.rows is not None:
            lowering, question = examine(placed, moved, attn_bias)
            copies.append("key and value: hidden keys are added, to give ALiBi their place")
    if request.needs_gradient and any(
        x.requires_grad and is_expanded(x) and expansion_of(x) is None for x in (key, value)
    ):
        copies.append("key and value: each repeat gets a gradient, as expand() did not come last")
    question = question._replace(target=target)
    selection = Selection(question, request, exhaustive=True)
    decision = selection.decide()
    for candidate, reasons in decision.candidates:
        if not reasons and (estimate := selection.estimate(candidate)):
            decision.estimates[candidate] = estimate
        if len(reasons) > 1 and not candidate._style.has_own_reasons:
            decision._unavailable[candidate] = _fatal_reasons(candidate, question)
    if not lowering.geometry.is_empty:
        _add_resources(decision, selection, lowering.geometry)
        decision.copies += copies
        if "sinks" in tensors and decision.forward and not decision.forward.FUSES_SINKS:
            decision.copies.append("output: a second pass over it counts the sinks")
    return decision


def _fatal_reasons(op: Any, question: Question) -> list[str]:
    """Those beside which the op's other reasons are not worth printing."""
    reasons = hardware_reasons(op, question.target)
    if reasons or not op.SUPPORTS_FLOAT8_QUERY or _float8.asks_for_float8(question.problem):
        return reasons
    return op.problem_reasons(question.problem, question.target)  # The call did not ask for FP8.


def _add_resources(decision: Decision, selection: Selection, geometry: Geometry) -> None:
    (inputs, problem, target, *_), copies = selection.question, []
    if not geometry.keeps_pages and geometry.in_place(inputs._tensors()).keeps_pages:
        copies.append("key and value: their pages are laid end to end, as gradients are needed")
    elif geometry.heads is Heads.DISTINCT:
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
    for name in ALL_SCALES:
        scale = getattr(inputs, name)
        if scale is not None and scale.dtype != torch.float32:
            copies.append(f"{name}: it is cast to float32")
    if decision.forward is not None and not decision.forward.SUPPORTS_FLOAT8_QUERY:
        copies += _float8.copies(problem, decision._widened)
    elif decision.backward is not None and problem.precision is not None:
        copies.append(f"output: the backward computes it again in {dtype_name(problem.q.dtype)}")
    for op in (decision.forward, decision.backward):
        if op is not None:
            resources = op.resources(selection.question_for(op).problem, target)
            copies += resources.copies
            # The forward's workspace is free again before the backward takes its own.
            decision.workspace_bytes = max(decision.workspace_bytes, resources.workspace_bytes)
    decision.copies = list(dict.fromkeys(copies))
