"""The host side of forward mode."""

import torch

from fmha._ops.draft import Draft
from fmha._spec.problem import Problem
from fmha.backends.triton import _division, _operands, _plan
from fmha.backends.triton._tuning import tangent_tiling
from fmha.native._triton import Launch

_WIDEST = 128  # A wider output and its tangent would not both stay in registers.


def reasons(problem: Problem) -> list[str]:
    others = {"along_bias": "a bias", "along_captured": "score_mod's tensors"}
    found = [f"takes no tangent of {others[x]}" for x in problem.directions if x in others]
    if (size := max(problem.q.shape[-1], problem.v.shape[-1])) > _WIDEST:
        found.append(f"head size is {size}; in forward mode it needs at most {_WIDEST}")
    return found


def launches(draft: Draft) -> list[Launch]:
    """They fill `ResultsAndRates`, its heads still padded. Adds copies and buffers to the draft."""
    _operands.prepare(draft, "q", "k", "v", *draft.problem.directions)
    call, problem, find = _plan.as_call(draft), draft.problem, draft.operands.get
    widths = _division.width(call.qk_size) + _division.width(call.v_size)
    tiling = tangent_tiling(draft.target, problem.q.dtype == torch.float32, widths)
    config = _plan.config_of(call, tiling, draft)._replace(natural=True)
    division = _division.forward(problem, draft.target)._replace(packed_heads=1, splits=1)

    draft.allocate_results(problem.v.shape[-1])
    out, lse, layout = draft.operands["out"], draft.operands["lse"], problem.mask.layout
    out_rate, lse_rate = (  # A layout may leave rows that the kernel does not write.
        draft.allocate(f"{x.name}_rate", x.shape, x.dtype, zeroed=layout is not None)
        for x in (out, lse)
    )
    q_rate = (x := find("along_q")) and _plan.as_rows(x)
    k_rate, v_rate = (x and _plan.as_cache(x, layout) for x in map(find, ("along_k", "along_v")))
    moving = call._replace(k=k_rate or call.k, v=v_rate or call.v)
    k_rate_tiles, v_rate_tiles = _plan.streamed_keys(moving, tiling, config)
    arguments = (
        *_plan.streamed_keys(call, tiling, config),
        *(q_rate, k_rate, v_rate, k_rate and k_rate_tiles, v_rate and v_rate_tiles),
        *(_plan.as_rows(out), _plan.as_rows(out_rate), lse, lse_rate),
    )
    kernel, schedule = "tangents:attention_tangents", _plan.query_schedule(call, tiling, division)
    attend = _plan.attention(kernel, tiling, call, schedule, arguments, (config,))
    return [*_plan.survey(draft, call, out, lse), attend]
