"""The host side of the forward pass."""

from fmha._ops.draft import Draft
from fmha.backends.triton import _operands, _plan
from fmha.native._triton import Launch


def launches(draft: Draft) -> list[Launch]:
    """They fill "out", its heads still padded, and "lse". Adds copies and buffers to the draft."""
    _operands.prepare(draft, "q", "k", "v")
    call, size = _plan.as_call(draft), draft.problem.v.shape[-1]
    tiling = _plan.tuning_of(call, draft).forward
    config = _plan.config_of(call, tiling, draft)
    draft.allocate_results(size, any_strides=True)
    out, lse = draft.operands["out"], draft.operands["lse"]
    streamed = _plan.streamed_keys(call, tiling, config)
    arguments = *streamed, _plan.as_rows(out), lse, draft.operands.get("sinks")
    schedule, configs = _plan.query_schedule(call, tiling), config.with_fallback()
    attend = _plan.attention(
        "forward:attention_forward", tiling, call, schedule, arguments, configs
    )
    return [*_plan.survey(draft, call, out, lse), attend]
