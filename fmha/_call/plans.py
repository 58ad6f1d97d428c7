"""The plan cache, and the one place that runs a plan. Every call pays for each microsecond here."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import torch

from fmha._call.lowering import Origin, examine
from fmha._call.planning import Plan, new_plan
from fmha._call.signature import (
    Guard,
    guard_for_any_length,
    guard_of,
    is_usual,
    key_of,
    matmul_precision,
    rough_key_of,
)
from fmha._ops import base
from fmha._spec.problem import Tensors
from fmha._spec.request import LENGTH_FIRST, Request
from fmha._spec.target import Target
from fmha.dispatch import _failures
from fmha.dispatch._decision import Decision
from fmha.dispatch._record import notify, observers
from fmha.dispatch._selection import Selection
from fmha.dispatch._warnings import warn_of_failure
from fmha.native import BuildError

_CAPACITY = 4096
_is_autocast_on = torch._C._is_any_autocast_enabled

# By the key of a signature, its guard and its plan. A few signatures may have one key.
_plans: dict[Any, list[tuple[Guard, Plan]]] = {}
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
    values = tensors.values()
    try:
        for fits, plan in _plans.get(key := key_of(options, tensors), ()):
            if fits(*values):
                # A record shows each call's own shapes, which a plan for any length has forgotten.
                return None if observers and plan.latest else plan
        if key and not observers:
            for fits, plan in _plans.get(rough_key_of(key, tensors, axes), ()):
                if fits(*values):
                    _plans.pop(plan.latest, None)
                    plan.latest = key  # For the model's other layers.
                    _keep(key, guard_of(values), plan)
                    return plan
    except (TypeError, RuntimeError, IndexError):  # Validation says what is wrong with the call.
        pass
    return None


def known_backward(forward: Plan, request: Request, tensors: Tensors) -> Plan | None:
    """`known_plan`, after a look at the one that followed `forward` before.

    That spares the key, which is slow to make in autograd's thread: its caches are cold.
    """
    values = tensors.values()
    is_plain = request is forward.backward_request and "grad_lse" not in tensors
    if is_plain and (found := forward.follower) and is_usual(values) and found[0](*values):
        return found[1]
    plan = known_plan(request, tensors, LENGTH_FIRST)
    # In float32 a plan also depends on torch's setting for TF32.
    if plan and is_plain and tensors["q"].dtype != torch.float32 and is_usual(values):
        forward.follower = guard_of(values), plan
    return plan


def add_plan(request: Request, tensors: Tensors, origin: Origin, options: Hashable = None) -> Plan:
    """Validates, dispatches and plans a call on plain tensors."""
    plan = new_plan(request, tensors, origin)
    # An op's own not_supported_reasons may look at anything, not only at the signature.
    is_reusable = not any(op._style.has_own_reasons for op, _ in plan.decision.candidates)
    if is_reusable and (key := key_of(options or request, tensors)):
        if sum(map(len, _plans.values())) + 2 > _CAPACITY:  # A plan may be kept twice.
            _plans.clear()
        _keep(key, guard_of(tensors.values()), plan)
        steps = None if request.needs_gradient or request.layout else plan.steps_for_any_length
        if steps and (rough := rough_key_of(key, tensors, request.axes)):
            fits = guard_for_any_length(tensors, request.axes)
            _keep(rough, fits, dataclasses.replace(plan, steps=steps))
    return plan


def _keep(key: Hashable, fits: Guard, plan: Plan) -> None:
    """In a new list, since another thread may be reading the old one."""
    _plans[key] = [(fits, plan), *_plans.get(key, ())]


def _abandon(plan: Plan, error: BuildError) -> None:
    """After this, dispatch finds another op for such calls. Raises `error` if it was forced."""
    # Plans of other kinds stay: their kernels may have been built.
    for key, entries in list(_plans.items()):
        _plans[key] = [entry for entry in entries if not _leads_to(entry[1], plan)]
    if plan.is_forced:
        raise error
    _failures.remember(plan.op, plan.kind, error)
    warn_of_failure(plan.op, error)


def _leads_to(other: Plan, plan: Plan) -> bool:
    precedes = other.backward_request is not None and other.decision.backward is plan.op
    return other is plan or (precedes and other.kind == plan.kind)


def _elsewhere(
    plan: Plan, request: Request, tensors: Tensors, origin: Origin, target: Target
) -> Decision:
    if (key := (target, matmul_precision())) not in plan.elsewhere:
        question = examine(request, tensors, origin)[1]._replace(target=target)
        plan.elsewhere[key] = Selection(question, request).decide()
    return plan.elsewhere[key]
