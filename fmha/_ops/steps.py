"""Steps that many plans share: calling an op's `run`, widening, and preparing sparse masks."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fmha import _tiles
from fmha._ops.draft import Draft, Step
from fmha._spec import widening
from fmha._spec.formats import lse_dtype, output_size
from fmha._spec.functions import ScoreFunction
from fmha._spec.mask import RANGE_TENSORS, TILE_TENSORS, MaskSpec, PooledTiles, Ranges
from fmha._spec.pages import key_rows
from fmha._spec.problem import BackwardInputs, Problem, ProblemGradients, Tensors
from fmha.native._triton import Launch, bind

Tensor = torch.Tensor
# With more, an H100 saves time by skipping tiles. With fewer, the host's launch takes far longer.
_MOST_SCORES_UNCLASSIFIED = 2**22


def run_forward(op: Any, draft: Draft, needs_gradient: bool) -> None:
    """Adds the step that calls the op's `run`. No op sees a size of 0."""
    if not op._reads_pool():
        unpool(draft)
    run = op.run if _has_work(draft.problem) else empty_results
    draft.then(forward_step(draft, lambda problem: run(problem, needs_gradient)))


def run_backward(op: Any, draft: Draft) -> None:
    def run(problem: Problem, saved: BackwardInputs) -> ProblemGradients:
        gradients = (op.run if _has_work(problem) else empty_gradients)(problem, saved)
        if saved.needs_bias_grad and gradients[3] is None:
            raise RuntimeError(f"{op.NAME} declares SUPPORTS_ATTN_BIAS_GRAD but returned none.")
        return gradients

    if not op._reads_pool():
        unpool(draft)
    draft.then(backward_step(draft, run))


def forward_step(draft: Draft, forward: Callable[[Problem], tuple[Tensor, Tensor]]) -> Step:
    rebuild = problem_at_run_time(draft)

    def step(tensors: Tensors) -> None:
        tensors["out"], tensors["lse"] = forward(rebuild(tensors)[0])

    return step


def backward_step(
    draft: Draft, backward: Callable[[Problem, BackwardInputs], ProblemGradients]
) -> Step:
    rebuild, needs_bias_grad = problem_at_run_time(draft), draft.needs_bias_grad

    def step(tensors: Tensors) -> None:
        problem, views = rebuild(tensors)
        gradients = backward(problem, BackwardInputs.of(views, needs_bias_grad))
        tensors.update(zip(ProblemGradients._fields, gradients, strict=True))

    return step


def _has_work(problem: Problem) -> bool:
    return all(x.numel() for x in problem[:3])


def empty_results(problem: Problem, needs_gradient: bool = False) -> tuple[Tensor, Tensor]:
    """The results of queries that see no key."""
    q = problem.q
    batch, rows, groups, heads, _ = q.shape
    out = q.new_zeros((*q.shape[:-1], output_size(q, problem.v)), dtype=problem.out_dtype)
    return out, q.new_full((batch, groups, heads, rows), -torch.inf, dtype=lse_dtype(q.dtype))


def empty_gradients(problem: Problem, saved: BackwardInputs) -> ProblemGradients:
    inputs = *problem[:3], problem.mask.bias
    return ProblemGradients._make(None if x is None else x.new_zeros(x.shape) for x in inputs)


def problem_at_run_time(draft: Draft) -> Callable[[Tensors], tuple[Problem, Tensors]]:
    """A function from a call's tensors to its `Problem`, and to all the views that it made."""
    problem, views = draft.problem, [(name, draft.view(name)) for name in draft.examples]
    own = [name for name in draft.examples if name in Problem._fields]
    fixed = {name: x for name, x in problem._asdict().items() if name not in (*own, "mask")}
    band, form = problem.mask.band, problem.mask.layout and problem.mask.layout.form
    expression, _, trained, _ = fixed.pop("score_mod") or (None, (), (), None)

    def rebuild(tensors: Tensors) -> tuple[Problem, Tensors]:
        found: Tensors = {name: view(tensors) for name, view in views}
        mask = MaskSpec.of(band, form, found)
        function = expression and ScoreFunction.of(expression, found, trained)
        given = {name: found[name] for name in own}
        return Problem(mask=mask, score_mod=function, **fixed, **given), found

    return rebuild


def launch_triton(draft: Draft, launches: Iterable[Launch]) -> None:
    for launch in launches:
        draft.then(bind(launch, draft.target, draft.device.index))


def is_small_row_mask(problem: Problem) -> bool:
    """Whether the call is short, and has no other mask tensor than a row for each sequence.

    A kernel that can read such a row as a bias of 0 and -inf then saves the launch of `classify`.
    """
    layout, _, dense, bias, _, _ = problem.mask
    is_row = dense is not None and dense.shape[3] == 1 and bias is None and layout is None
    return is_row and problem.q.shape[:-1].numel() * problem.k.shape[1] <= _MOST_SCORES_UNCLASSIFIED


def widen(draft: Draft, names: tuple[str, ...], block: int) -> None:
    """Replaces these float8 inputs by their values, and any scales for blocks by those of rows."""

    def widen_one(name: str) -> None:
        scale = f"{name}_scale"
        draft.derive(lambda x, factor: {name: widening.widen(x, factor, block)}, name, scale)

    for name in widening.spread_scales(draft.problem, names):
        rows = draft.examples[name[0]].shape[1]
        draft.prepare(name, functools.partial(widening.spread, rows=rows, block=block))
    for name in names:
        widen_one(name)


def classify(draft: Draft, *, reads_pool: bool = False) -> None:
    """Replaces a dense mask by its tiles, and pooled ones too unless the kernel `reads_pool`."""
    if not reads_pool:
        unpool(draft)
    sizes = draft.problem.q.shape[1], key_rows(draft.problem)
    if "dense" in draft.examples:
        draft.derive(lambda dense: _tiles.classify(dense, *sizes)._asdict(), "dense")


def unpool(draft: Draft) -> None:
    """Replaces pooled tiles by those that hold every bit."""
    sizes = draft.problem.q.shape[1], key_rows(draft.problem)

    def unpooled(*parts: Tensor) -> Tensors:
        return _tiles.unpool(PooledTiles(*parts), *sizes)._asdict()

    if "slots" in draft.examples:
        draft.derive(unpooled, *TILE_TENSORS)


def summarize(draft: Draft) -> None:
    """Gives the two tensors of key ranges equal strides, and adds their `RangeSummary`."""
    keys, is_backward = key_rows(draft.problem), "grad_out" in draft.examples

    def with_summary(start: Tensor, end: Tensor) -> Tensors:
        if start.stride() != end.stride():
            start, end = start.contiguous(), end.contiguous()
        bounds, reach = _tiles.summarize(Ranges(start, end), keys, with_reach=is_backward)
        found = {"range_start": start, "range_end": end, "range_bounds": bounds.flatten(-2)}
        return found if reach is None else {**found, "range_reach": reach}

    if draft.problem.mask.ranges is not None:
        draft.derive(with_summary, *RANGE_TENSORS)
