"""The host side of the forward pass."""

from fmha._ops.draft import Draft
from fmha._spec.addressing import Operand
from fmha.backends.triton import _division, _operands, _plan
from fmha.backends.triton._arguments import Config
from fmha.native._triton import Launch

_MERGE = "fmha.backends.triton._kernels.merge:merge_shares"


def launches(draft: Draft) -> list[Launch]:
    """They fill "out", its heads still padded, and "lse". Adds copies and buffers to the draft."""
    _operands.prepare(draft, "q", "k", "v")
    call, problem = _plan.as_call(draft), draft.problem
    tiling = _division.tuning_of(problem, draft.target).forward
    division = _division.forward(problem, draft.target)
    # Being ready to pack costs registers, so it is a variant of its own.
    config = _plan.config_of(call, tiling, draft)._replace(packs_heads=division.packed_heads > 1)
    draft.allocate_results(problem.v.shape[-1], any_strides=True)
    out, lse = draft.operands["out"], draft.operands["lse"]
    results: tuple[Operand, Operand, Operand | None] = out, lse, None
    merge = []
    if (splits := division.splits) > 1:
        config = config._replace(natural=True)  # Then every share's peak is a score, exactly.
        peaks, rests = (
            _plan.allocate_shares(draft, x, lse.shape, splits) for x in ("peaks", "rests")
        )
        results = _plan.allocate_shares(draft, "shares", out.shape, splits), peaks, rests
        merge.append(_merging(results, out, lse, splits, config))
    streamed = _plan.streamed_keys(call, tiling, config)
    optional = map(draft.operands.get, ("sinks", "max_scores"))
    arguments = *streamed, _plan.as_rows(results[0]), *results[1:], *optional
    schedule, configs = _plan.query_schedule(call, tiling, division), config.with_fallback()
    attend = _plan.attention(
        "forward:attention_forward", tiling, call, schedule, arguments, configs
    )
    return [*_plan.survey(draft, call, out, lse), attend, *merge]


def _merging(
    shares: tuple[Operand | None, ...], out: Operand, lse: Operand, splits: int, config: Config
) -> Launch:
    batch, queries, groups, heads, size = out.shape
    arguments = *shares, _plan.as_rows(out), lse, splits, queries, groups, heads, size
    constants = 8 if splits <= 8 else _division.MOST_SPLITS, config.v_width
    return Launch(_MERGE, batch * queries * groups * heads, arguments, constants, warps=1)
