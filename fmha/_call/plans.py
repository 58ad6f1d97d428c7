"""The plan cache, and the one place that runs a plan. Every call pays for each microsecond here."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import torch

from fmha._call.lowering import Origin, examine
from fmha._call.planning import Plan, new_plan
from fmha._ops import base
from fmha._spec.addressing import VECTOR, VECTOR_BYTES
from fmha._spec.extents import FEW_QUERIES, rough_length
from fmha._spec.memory import are_addressable
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.target import Target
from fmha.dispatch import _failures
from fmha.dispatch._decision import Decision
from fmha.dispatch._record import notify, observers
from fmha.dispatch._selection import Selection
from fmha.dispatch._warnings import warn_of_failure
from fmha.native import BuildError

_CAPACITY = 4096
_FLOAT32 = torch.float32
# In bytes. A view of no memory has its offset as its address, and real ones are mostly higher.
_LARGEST_OFFSET = 2**40
_is_autocast_on = torch._C._is_any_autocast_enabled
# The settings that a plan may depend on. torch's public functions for them take longer.
_is_deterministic = torch._C._get_deterministic_algorithms
_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")

_plans: dict[Any, Plan] = {}
base.change_listeners.append(_plans.clear)


def run(
    request: Request,
    tensors: Tensors,
    origin: Origin = None,
    context: Any = None,
    plan: Plan | None = None,
) -> tuple[Plan, Tensors]:
    """Runs a forward or a backward on plain tensors, and returns the results by name.

    The results are among whatever else the steps left. The output is in the query's dtype or in
    float32, as kernels write it. `context` is the `Context` of a forward op's `apply`. `plan` is
    for a caller that has found it already.
    """
    if plan is None:
        plan = known_plan(request, tensors, request.axes) or add_plan(request, tensors, origin)
    results = tensors.copy()
    if plan.reads_inputs:
        results.update(origin=origin, context=context)
    try:
        if plan.device_index is None and not _is_autocast_on():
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


def known_plan(options: Hashable, tensors: Tensors, axes: int) -> Plan | None:
    """The plan of an earlier call with this signature. There is none unless the tensors are plain.

    `options` are the call's `Request`, or all that would decide it.
    """
    try:
        plan = _plans.get(signature := _signature(options, tensors))
        # A record shows each call's own shapes, which a plan for any length has forgotten.
        if observers:
            return None if plan and plan.latest else plan
        if plan is None and signature and (plan := _plans.get(_rough(signature, axes))):
            _plans.pop(plan.latest, None)
            _plans[signature], plan.latest = plan, signature  # For the model's other layers.
    except (TypeError, RuntimeError, IndexError):  # Validation says what is wrong with the call.
        return None
    return plan


def add_plan(request: Request, tensors: Tensors, origin: Origin, options: Hashable = None) -> Plan:
    """Validates, dispatches and plans a call on plain tensors."""
    plan = new_plan(request, tensors, origin)
    # An op's own not_supported_reasons may look at anything, not only at the signature.
    is_reusable = not any(op._style.has_own_reasons for op, _ in plan.decision.candidates)
    if is_reusable and (signature := _signature(options or request, tensors)):
        if len(_plans) >= _CAPACITY:
            _plans.clear()
        _plans[signature] = plan
        may_grow = plan.steps_for_any_length and not (request.needs_gradient or request.layout)
        if may_grow and (rough := _rough(signature, request.axes)):
            _plans[rough] = dataclasses.replace(plan, steps=plan.steps_for_any_length)
    return plan


def _signature(options: Hashable, tensors: Tensors) -> Any:
    """None if a tensor has no memory. Whatever else makes one not plain is a part of it."""
    q = tensors["q"]
    signature = [options, _is_deterministic(), q.dtype is _FLOAT32 and q.is_cuda and _precision()]
    for name, x in tensors.items():
        at = x.data_ptr()
        if at < _LARGEST_OFFSET and at <= 16 * x.storage_offset() and not are_addressable((x,)):
            return None
        # fmt: off
        signature.append((
            x.shape, x.stride(), name, x.dtype, x.device, at % VECTOR_BYTES, x.requires_grad,
            type(x), x.is_neg(),
        ))
        # fmt: on
    return tuple(signature)


def _rough(signature: tuple[Any, ...], axes: int) -> tuple[Any, ...] | None:
    """What steps of decoding have in common while a cache grows by less than an eighth.

    That leaves out the length and the strides of the batch and the groups. The plan reads those in
    each call. They must stay aligned, and zero where they were.
    """
    query, key, value = signature[3:6]
    if (key[2], value[2]) != ("k", "v"):
        return None
    k, k_strides, v, v_strides = key[0], key[1], value[0], value[1]
    axis, other = (2, 1) if axes else (1, 2)
    if len(k) < 4 or query[0][axis] > FEW_QUERIES or (keys := k[axis]) < 2 or keys != v[axis]:
        return None
    a, b, c, d = k_strides[0], k_strides[other], v_strides[0], v_strides[other]
    if (a | b | c | d) % VECTOR:
        return None
    # fmt: off
    return (
        signature[:4], key[2:], value[2:], signature[6:], rough_length(keys),
        k[0], k[other], k[3], k[-1], k_strides[axis], k_strides[3:], not a, not b,
        v[0], v[other], v[3], v[-1], v_strides[axis], v_strides[3:], not c, not d,
    )
    # fmt: on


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
