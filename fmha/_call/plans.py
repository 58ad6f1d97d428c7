"""The plan cache, and the one place that runs a plan. Every call pays for each microsecond here."""

import dataclasses
import functools
from typing import Any

import torch

from fmha._call.lowering import Origin, examine
from fmha._call.planning import Plan, new_plan
from fmha._ops import base
from fmha._spec.addressing import VECTOR, VECTOR_BYTES
from fmha._spec.extents import FEW_QUERIES, rough_length
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.target import Target
from fmha.dispatch import _failures
from fmha.dispatch._decision import Decision
from fmha.dispatch._record import notify, observers
from fmha.dispatch._selection import Selection
from fmha.dispatch._warnings import warn_of_failure
from fmha.native import BuildError

_Sizes = tuple[int, ...]
_CAPACITY = 4096
_QKV, _FLOAT32 = frozenset("qkv"), torch.float32
# The settings that a plan may depend on. torch's public functions for them take longer.
_is_deterministic = torch._C._get_deterministic_algorithms
_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")

_plans: dict[tuple[Any, ...], Plan] = {}
base.change_listeners.append(_plans.clear)


def run(
    request: Request,
    tensors: Tensors,
    origin: Origin = None,
    context: Any = None,
    after: Plan | None = None,
) -> tuple[Plan, Tensors]:
    """Runs a forward or a backward on plain tensors, and returns the results by name.

    The results are among whatever else the steps left. The output is in the query's dtype or in
    float32, as kernels write it. `context` is the `Context` of a forward op's `apply`. `after`
    is the plan of a backward's forward, if the tensors are the very ones that it saved.
    """
    plan = _follow(after, request, tensors) if after else find_plan(request, tensors, origin)
    results = tensors.copy()
    if plan.reads_inputs:
        results.update(origin=origin, context=context)
    try:
        if plan.device_index is None and not torch._C._is_any_autocast_enabled():
            for step in plan.steps:
                step(results)
        else:
            _run_guarded(plan, results)
    except BuildError as error:
        _abandon(plan, error)
        if request.is_backward:
            # The next op must repeat the dropout of the forward that has run.
            drew = plan.decision.forward or request.chosen[1]
            request = request._replace(chosen=(drew, None))
        elif "seed" in results:  # Checkpointing will draw only one again.
            tensors = tensors | {"seed": results["seed"]}
        return run(request, tensors, origin, context)
    if observers and not request.is_backward:
        notify(plan.decision, functools.partial(_elsewhere, plan, request, tensors, origin))
    return plan, results


def _run_guarded(plan: Plan, results: Tensors) -> None:
    """With autocast off, and the tensors' GPU current."""
    previous = -1 if plan.device_index is None else torch.cuda._exchange_device(plan.device_index)
    try:
        with torch._C._DisableAutocast():
            for step in plan.steps:
                step(results)
    finally:
        if previous >= 0:
            torch.cuda._maybe_exchange_device(previous)


def find_plan(request: Request, tensors: Tensors, origin: Origin = None) -> Plan:
    """Validates, dispatches and plans a call, unless one with the same signature came before."""
    exact: Any = None
    rough: Any = None
    try:
        q, k, v = tensors["q"], tensors["k"], tensors["v"]
        # fmt: off
        others = [] if len(tensors) == 3 else [
            (name, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES,
             x.requires_grad)
            for name, x in tensors.items() if name not in _QKV
        ]
        shape, dtype = q.shape, q.dtype
        precision = dtype is _FLOAT32 and not q.is_cpu and _precision()
        rest = (
            request, _is_deterministic(), precision,
            shape, q.stride(), dtype, q.device, q.data_ptr() % VECTOR_BYTES,
            k.dtype, k.device, k.data_ptr() % VECTOR_BYTES,
            v.dtype, v.device, v.data_ptr() % VECTOR_BYTES, *others,
        )
        # fmt: on
        cache = k.shape, k.stride(), v.shape, v.stride()
        # A record shows each call's own shapes, which a plan for any length has forgotten.
        if (plan := _plans.get(exact := (rest, cache))) and not (observers and plan.latest):
            return plan
        if not (observers or request.needs_gradient or request.layout):
            rough = _whatever_the_length(2 if request.axes else 1, shape, *cache)
            if rough and (plan := _plans.get(rough := (rest, rough))):
                _plans.pop(plan.latest, None)
                _plans[exact], plan.latest = plan, exact  # For the model's other layers.
                return plan
    except (TypeError, RuntimeError, IndexError):  # Validation says what is wrong with the call.
        exact = rough = None
    plan = new_plan(request, tensors, origin)
    # An op's own not_supported_reasons may look at anything, not only at the signature.
    if exact and not any(op._style.has_own_reasons for op, _ in plan.decision.candidates):
        if len(_plans) >= _CAPACITY:
            _plans.clear()
        _plans[exact] = plan
        if rough and plan.steps_for_any_length:
            _plans[rough] = dataclasses.replace(plan, steps=plan.steps_for_any_length)
    return plan


def _follow(forward: Plan, request: Request, tensors: Tensors) -> Plan:
    """`find_plan`, by a shorter signature: the forward's plan stands for shapes and dtypes."""
    given, is_float32 = tensors.values(), tensors["q"].dtype is _FLOAT32
    alignments = map(VECTOR_BYTES.__rmod__, map(torch.Tensor.data_ptr, given))
    settings = request.per_head, _is_deterministic(), is_float32 and _precision()
    signature = forward, settings, *map(torch.Tensor.stride, given), *alignments
    if (plan := _plans.get(signature)) is None:
        plan = find_plan(request, tensors)
        # Assigning to `.data` can change a shape and leave the address.
        if plan.decision.call[:4] == forward.decision.call[:4]:
            _plans[signature] = plan
    return plan


def _whatever_the_length(
    axis: int, q: _Sizes, k: _Sizes, k_strides: _Sizes, v: _Sizes, v_strides: _Sizes
) -> tuple[Any, ...] | None:
    """What steps of decoding have in common while a cache grows by less than an eighth.

    That leaves out the length, on `axis`, and the strides of the batch and the groups. The plan
    reads those in each call. They must stay aligned, and zero where they were.
    """
    keys, other = k[axis], 3 - axis
    if q[axis] > FEW_QUERIES or keys < 2 or keys != v[axis] or len(k) < 4:
        return None
    a, b, c, d = k_strides[0], k_strides[other], v_strides[0], v_strides[other]
    if (a | b | c | d) % VECTOR:
        return None
    sizes = rough_length(keys), k[0], k[other], k[-2] * (len(k) > 4), k[-1], v[0], v[other], v[-1]
    inner = k_strides[axis], k_strides[3:], v_strides[axis], v_strides[3:], v[-2] * (len(v) > 4)
    return *sizes, *inner, not a, not b, not c, not d


def _abandon(plan: Plan, error: BuildError) -> None:
    """After this, dispatch finds another op for such calls. Raises `error` if it was forced."""
    # Plans of other kinds stay: their kernels may have been built.
    for signature, other in list(_plans.items()):
        leads_to_it = other.backward_request is not None and other.decision.backward is plan.op
        if other is plan or (leads_to_it and other.kind == plan.kind):
            _plans.pop(signature, None)
    if plan.is_forced:
        raise error
    _failures.remember(plan.op, plan.kind, error)
    warn_of_failure(plan.op, error)


def _elsewhere(
    plan: Plan, request: Request, tensors: Tensors, origin: Origin, target: Target
) -> Decision:
    if (key := (target, _precision())) not in plan.elsewhere:
        question = examine(request, tensors, origin)[1]._replace(target=target)
        plan.elsewhere[key] = Selection(question, request).decide()
    return plan.elsewhere[key]
