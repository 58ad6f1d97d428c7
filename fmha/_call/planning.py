"""Makes the plan for a call whose signature is new: validate, dispatch, and collect the steps."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from fmha import _tiles
from fmha._call.lowering import RESULT_TENSORS, Lowering, Origin, examine
from fmha._call.results import Presenter
from fmha._ops import steps
from fmha._ops.capability import Question
from fmha._ops.draft import Draft, Step
from fmha._ops.xformers import adapter
from fmha._ops.xformers.inputs import Context
from fmha._spec import widening
from fmha._spec.constants import constant
from fmha._spec.dropout import draw_seed
from fmha._spec.float8 import ALL_SCALES, SCALE_TENSORS
from fmha._spec.formats import lse_dtype
from fmha._spec.geometry import Heads
from fmha._spec.mask import MaskPart, Tiles
from fmha._spec.problem import DIRECTIONS, BackwardInputs, Problem, Tensors
from fmha._spec.request import HEADS_FIRST, Request
from fmha._spec.sinks import add_sinks
from fmha._spec.target import Target, on_device
from fmha.dispatch import _failures
from fmha.dispatch._decision import Decision
from fmha.dispatch._selection import Selection
from fmha.dispatch._warnings import warn_of_fallback
from fmha.native import BuildError


@dataclass(slots=True, eq=False)
class Plan:
    """All that can be worked out from a call's signature. Running it is running its steps."""

    steps: list[Step]
    request: Request
    op: Any
    decision: Decision
    is_forced: bool  # If its kernel fails to build, no other op may take over.
    kind: _failures.Kind
    device_index: int | None  # Set only where another GPU could be the current one.
    sums_repeats: bool  # An expanded key or value counts as its one head.
    reads_inputs: bool  # An op needs the call's `Origin`.
    backward_request: Request | None
    arguments: tuple[str, ...]  # The names of the call's tensors.
    saved: tuple[str, ...]  # Those, the output and the LSE.
    saves_more: bool  # Autograd must keep something else, too or instead.
    shows_lse: bool  # The LSE is in the graph: it is wanted, or a derivative flows through it.
    may_differentiate: bool  # No backward op without second derivatives is forced.
    # The steps for a cache of about this length, whatever the exact one. Most plans have none.
    steps_for_any_length: list[Step] | None = None
    latest: Any = None  # For such steps, the cache's key for the last length.
    follower: Any = None  # The guard and the plan of its latest backward.
    elsewhere: dict[object, Decision] = field(default_factory=dict)  # What `record` has asked.


def new_plan(request: Request, tensors: Tensors, origin: Origin) -> Plan:
    lowering, question = examine(request, tensors, origin)
    tensors, first_steps = tensors.copy(), []
    if directions := [name for name in DIRECTIONS if name in tensors]:
        first_steps.append(lower_directions := _lowering_directions(lowering, directions))
        lower_directions(tensors)
        along = {name: tensors[name] for name in directions}
        question = question._replace(problem=question.problem._replace(**along))
    selection = Selection(question, request)
    decision = selection.insist()
    ops = decision.forward, decision.backward
    op: Any = ops[request.is_backward]
    backward_request = None
    if not request.is_backward:
        warn_of_fallback(selection, decision)
        backward_request = request._replace(
            precision=request.precision if op.SUPPORTS_FLOAT8_QUERY else None,
            is_backward=True,
            chosen=ops,
            per_head=True,
            has_packed_lse=op.VARLEN_LSE_PACKED,
        )
    device = question.problem.q.device
    has_choice = device.type == "cuda" and torch.cuda.device_count() > 1
    sums_repeats = lowering.geometry.sums_repeats
    reads_inputs = any(x._style.reads_inputs for x in ops if x)
    is_differentiable = decision.backward is not None and decision.backward._DIFFERENTIABLE
    is_replaced = "dense" in tensors or any(x.is_inference() for x in tensors.values())
    plan = Plan(
        steps=first_steps,
        request=request,
        op=op,
        decision=decision,
        is_forced=selection.is_forced(op._DIRECTION),
        kind=_failures.kind_of(question),
        device_index=device.index if has_choice else None,
        sums_repeats=sums_repeats,
        reads_inputs=reads_inputs,
        backward_request=backward_request,
        arguments=tuple(tensors),
        saved=(*tensors, "out", "lse"),
        saves_more=is_replaced or request.p > 0 or sums_repeats or reads_inputs,
        shows_lse=request.wants_lse or is_differentiable or "sinks" in tensors,
        may_differentiate=is_differentiable or not selection.is_forced("backward"),
    )
    add_steps = _add_backward_steps if request.is_backward else _add_forward_steps
    try:
        with torch.no_grad(), torch._C._DisableAutocast(), on_device(device):
            add_steps(plan, lowering, question, tensors)
    except BuildError as error:
        plan.steps = [_raising(error)]  # So that one handler meets failures early and late.
    return plan


def _lowering_directions(lowering: Lowering, names: list[str]) -> Step:
    def step(tensors: Tensors) -> None:
        for name in names:
            tensors[name] = lowering.lowered(name.removeprefix("along_"), tensors[name])

    return step


def _raising(error: BuildError) -> Step:
    def step(tensors: Tensors) -> None:
        raise error

    return step


def _add_forward_steps(
    plan: Plan, lowering: Lowering, question: Question, tensors: Tensors
) -> None:
    op, problem, (request, geometry, dtype) = plan.op, question.problem, lowering
    if not op.SUPPORTS_FLOAT8_QUERY:
        problem = widening.with_wide_options(problem)
    shapes = {"out": geometry.out_shape}
    if request.wants_lse or request.needs_gradient or problem.sinks is not None:
        shapes["lse"] = geometry.lse_shape
    presenter = Presenter(lowering, shapes, tensors)
    fuses_sinks = op.FUSES_SINKS and not (op._style.has_apply or geometry.is_empty)
    if problem.sinks is not None and not fuses_sinks:
        presenter.second_pass = _adding_sinks(problem.out_dtype)
        wide = lse_dtype(dtype) if op.SUPPORTS_OUTPUT_DTYPE else problem.out_dtype
        problem = problem._replace(sinks=None, out_dtype=wide)  # So that it is rounded once.
    if op._style.has_apply:
        plan.steps = [_applying_forward(plan, lowering), *presenter.steps_from_standard()]
        return

    if problem.p and "seed" not in tensors:
        plan.steps.append(_seeding(op, problem.q.device))
        tensors["seed"] = problem.q.new_empty(1, dtype=torch.int64)
    if absent := (problem.tensors().keys() & ALL_SCALES) - tensors.keys():
        plan.steps.append(add_ones := _adding_ones(absent, problem.q.device))
        add_ones(tensors)
    if _keeps_tiles(plan.decision, problem) and not geometry.is_empty:
        plan.steps.append(classify := _classifying(lowering))
        classify(tensors)
        tiles = Tiles(*(geometry.lower(*named) for named in tensors["tiles"].items()))
        problem = problem._replace(mask=problem.mask._replace(dense=None, tiles=tiles))
    wants_lse = "lse" in shapes or not op._MAY_SKIP_LSE
    problem = problem._replace(seed=tensors.get("seed"), wants_lse=wants_lse)
    draft = _draft(plan, lowering, question.target, tensors, problem)
    if not op.SUPPORTS_FLOAT8_QUERY:
        steps.widen(draft, plan.decision._widened, question.problem.scale_block)
    draft.wanted_out_strides = presenter.wanted_out_strides()
    if problem.directions and not geometry.is_empty:
        op._plan_tangents(draft)
    elif op._has_plan and not geometry.is_empty:
        op._plan(draft, request.needs_gradient)
    else:
        steps.run_forward(op, draft, request.needs_gradient)
    plan.steps += presenter.steps(draft)

    is_first_choice = vars(op).get("_TAKES_ANY_KEY_LENGTH") and not plan.decision.passed_over
    is_free = not draft.is_tied_to_length and geometry.heads is not Heads.DISTINCT
    if is_first_choice and is_free and draft.for_any_length:
        axis, twins = 2 if request.axes >= HEADS_FIRST else 1, draft.for_any_length
        plan.steps_for_any_length = [twins[x](axis) if x in twins else x for x in plan.steps]


def _add_backward_steps(
    plan: Plan, lowering: Lowering, question: Question, tensors: Tensors
) -> None:
    op, (request, geometry, _) = plan.op, lowering
    shapes = {name: geometry.result_shape(name) for name in ("dq", "dk", "dv")}
    presenter = Presenter(lowering, shapes, tensors)
    if request.needs_bias_grad:
        bias = tensors["bias"]
        shapes["dbias"] = lowering.standard("bias", bias).shape
        presenter.bias = bias.shape, bias.dtype
    if op._style.has_apply and not geometry.is_empty:
        applying = _applying_backward(op, lowering, shapes.get("dbias"))
        plan.steps, plan.sums_repeats = [applying, *presenter.steps_from_standard()], False
        return

    out_dtype = tensors["out"].dtype
    given = (name for name in RESULT_TENSORS if name in tensors)
    results = {name: lowering.lowered(name, tensors[name], out_dtype) for name in given}
    saved = BackwardInputs.of(results, request.needs_bias_grad)
    # To a backward op, sinks are keys that were merged in from elsewhere.
    problem = question.problem._replace(
        seed=tensors.get("seed"), out_dtype=saved.out.dtype, sinks=None
    )
    if problem.score_mod is not None and request.trained:
        plan.steps.append(add_zeros := _adding_zeros(problem.score_mod.starts[-1], saved.lse))
        add_zeros(tensors)
        problem = problem._replace(
            score_mod=problem.score_mod._replace(dcaptured=tensors["dcaptured"])
        )
    draft = _draft(plan, lowering, question.target, tensors, problem, saved)
    if op._has_plan and not geometry.is_empty:
        op._plan(draft)
    else:
        steps.run_backward(op, draft)
    plan.steps += presenter.steps(draft)


def _draft(
    plan: Plan,
    lowering: Lowering,
    target: Target,
    tensors: Tensors,
    problem: Problem,
    saved: BackwardInputs | None = None,
) -> Draft:
    """The caller's tensor stands in for a lowered one at its address. Others are made by a step."""
    draft, copied = Draft(problem, target, saved), []
    for name, example in draft.examples.items():
        given = tensors[name]
        if given.data_ptr() != example.data_ptr() or given.dtype != example.dtype:
            copied.append(name)
        elif given.shape != example.shape or given.stride() != example.stride():
            draft.stand_ins.add(name)
    # A guard for any length would let the cache outgrow the scales of its rows.
    scales = [tensors[name] for name in SCALE_TENSORS if name in draft.examples]
    has_row_scales = any(x.ndim == tensors["k"].ndim - 1 and x.shape[1] > 1 for x in scales)
    draft.is_tied_to_length = "k" in copied or "v" in copied or has_row_scales
    out_dtype = None if saved is None else tensors["out"].dtype

    def make_copies(tensors: Tensors) -> None:
        for name in copied:
            tensors[name] = lowering.lowered(name, tensors[name], out_dtype)

    plan.steps += [make_copies] * bool(copied)
    return draft


def _seeding(op: Any, device: torch.device) -> Step:
    def step(tensors: Tensors) -> None:
        if op.DROPOUT_FOLLOWS_SEED:
            tensors["seed"] = draw_seed(device)
        else:  # The op fills it in.
            tensors["seed"] = torch.empty(1, dtype=torch.int64, device=device)

    return step


def _adding_ones(names: set[str], device: torch.device) -> Step:
    def step(tensors: Tensors) -> None:
        for name in names:
            tensors[name] = constant(name, 1.0, device)

    return step


def _adding_zeros(length: int, lse: torch.Tensor) -> Step:
    dtype, device = lse.dtype, lse.device

    def step(tensors: Tensors) -> None:
        tensors["dcaptured"] = torch.zeros(length, dtype=dtype, device=device)

    return step


def _keeps_tiles(decision: Decision, problem: Problem) -> bool:
    """Whether the backward is left a dense mask's tiles, so that the mask is read only once."""
    ops = decision.forward, decision.backward
    return (
        problem.mask.dense is not None
        and problem.q.is_cuda
        and not steps.is_small_row_mask(problem)
        and all(op and MaskPart.TILES in op.SUPPORTED_MASK_PARTS for op in ops)
        and not any(op._style.reads_inputs for op in ops if op)
    )


def _classifying(lowering: Lowering) -> Step:
    sizes = lowering.geometry.q_shape[1], lowering.geometry.key_rows

    def step(tensors: Tensors) -> None:
        tiles = _tiles.classify(lowering.standard("dense", tensors.pop("dense")), *sizes)._asdict()
        tensors.update(tiles, tiles=tiles)

    return step


def _adding_sinks(dtype: torch.dtype) -> Step:
    def step(tensors: Tensors) -> None:
        results = add_sinks(tensors["out"], tensors["lse"], tensors["sinks"], dtype)
        tensors["out"], tensors["lse"] = results

    return step


def _applying_forward(plan: Plan, lowering: Lowering) -> Step:
    op, backward, (request, geometry, dtype) = plan.op, plan.decision.backward, lowering
    widened = plan.decision._widened

    def step(tensors: Tensors) -> None:
        inputs, layout = lowering.inputs(tensors, tensors["origin"]), lowering.mask(tensors).layout
        if widened or request.scale_block:
            inputs = inputs._widened(widened)
        wants_context = request.wants_lse or request.needs_gradient or "sinks" in tensors
        tensors["out"], context = adapter.forward(op, geometry, inputs, wants_context)
        if context is None:
            return
        lse = geometry.packed_lse(context.lse, layout).to(lse_dtype(dtype))
        tensors.update(context=context, lse=lse.contiguous())
        if op._style.has_run and context.rng_state is not None:
            tensors["seed"] = context.rng_state
        if request.is_traced and request.needs_gradient:
            adapter.check_context_survives(op, backward, context, request.p, layout)

    return step


def _applying_backward(op: Any, lowering: Lowering, bias: tuple[int, ...] | None) -> Step:
    def step(tensors: Tensors) -> None:
        out, grad_out = (lowering.standard(name, tensors[name]) for name in ("out", "grad_out"))
        own = Context(tensors["lse"], out, rng_state=tensors.get("seed"))
        context = copy.copy(tensors["context"] or own)
        context.grad_lse = grad_lse = tensors.get("grad_lse")
        # A compiled graph passes zeros for the gradient of an LSE that nothing used.
        if grad_lse is not None and not op._style.has_run and not grad_lse.any():
            context.grad_lse = None
        inputs = lowering.inputs(tensors, tensors["origin"])
        tensors.update(adapter.backward(op, inputs, context, grad_out, bias))

    return step
