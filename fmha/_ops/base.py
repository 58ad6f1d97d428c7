"""The base classes of forward and backward ops.

An op implements one of three methods, and inherits the others in terms of it:

- `_plan` adds steps to a `Draft`, once for all calls of one signature. fmha's kernels do this.
- `run` computes a `Problem`. It is the documented way to write an op.
- `apply` computes xFormers' `Inputs`.
"""

import collections
import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from fmha._ops import steps
from fmha._ops.draft import Draft
from fmha._ops.xformers import adapter
from fmha._ops.xformers.inputs import Context, Gradients, Inputs
from fmha._ops.xformers.protocol import Style, XFormersOp
from fmha._spec.formats import output_size
from fmha._spec.mask import MaskPart
from fmha._spec.problem import (
    BackwardInputs,
    Problem,
    ProblemGradients,
    ResultsAndRates,
    SecondGradients,
    Tensors,
)
from fmha._spec.target import target_of
from fmha.attn_bias._masked import without_pools

# Compiled graphs refer to ops by these names, which are the same from one process to the next.
OPS_BY_KEY: dict[str, type["AttentionOpBase"]] = {}
_name_counts: collections.Counter[str] = collections.Counter()
# Called when an attribute of an op is assigned, so that no cached decision outlives it.
change_listeners: list[Callable[[], None]] = []


class _OpType(type):
    def __setattr__(cls, name: str, value: object) -> None:
        super().__setattr__(name, value)
        _changed(name)

    def __delattr__(cls, name: str) -> None:
        super().__delattr__(name)
        _changed(name)


def _changed(attribute: str) -> None:
    if not attribute.startswith("_"):
        for op in OPS_BY_KEY.values():
            op._inspect()
        for listener in change_listeners:
            listener()


class AttentionOpBase(XFormersOp, metaclass=_OpType):
    """An op is a class, never instantiated, that declares what it can run."""

    _key: ClassVar[str]
    _has_plan: ClassVar[bool] = False  # Its `_plan` is its own, and no subclass has replaced `run`.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        name = f"{cls.__module__}.{cls.__qualname__}"
        _name_counts[name] += 1
        cls._key = f"{name}#{_name_counts[name]}"
        if cls.__module__ != __name__ and not hasattr(cls, "NAME"):
            type.__setattr__(cls, "NAME", cls.__name__)
        cls._inspect()
        OPS_BY_KEY[cls._key] = cls

    @classmethod
    def _inspect(cls) -> None:
        own = [vars(base) for base in cls.__mro__ if not base.__module__.startswith("fmha._ops.")]
        cls._style = Style.of(frozenset().union(*own))
        cls._has_plan = "_plan" in next((x for x in own if "_plan" in x or "run" in x), ())

    @classmethod
    def _reads_pool(cls) -> bool:
        """Whether `run` takes `PooledTiles`. A subclass that replaces it has promised nothing."""
        own: Any = cls
        return issubclass(cls, GeneralOp) and own.run.__module__.startswith("fmha.")

    @classmethod
    def _readable(cls, inputs: Inputs) -> Inputs:
        """For `run`, where no plan stands before it."""
        if cls._reads_pool():
            return inputs
        inputs = copy.copy(inputs)
        inputs.attn_bias = without_pools(inputs.attn_bias)
        return inputs

    @classmethod
    def _draft_of(cls, problem: Problem, saved: BackwardInputs | None = None) -> Draft:
        if "_plan" not in cls._style.defined:
            raise NotImplementedError(f"{cls.NAME} implements neither run() nor apply().")
        return Draft(problem, target_of(problem.q.device), saved)


class GeneralOp(AttentionOpBase):
    """The base of backends that take every mask and option, unless they say otherwise."""

    SUPPORTED_MASK_PARTS = frozenset(MaskPart)
    SUPPORTS_DROPOUT = SUPPORTS_SOFTCAP = SUPPORTS_ALIBI = SUPPORTS_CUSTOM_SCALE = True
    SUPPORTS_BMGHK = SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_PARTIAL = SUPPORTS_OUTPUT_DTYPE = True


class AttentionFwOpBase(AttentionOpBase):
    _DIRECTION = "forward"
    _HAS_TANGENTS: ClassVar[bool] = False  # It implements `_push_forward` or `_plan_tangents`.
    _MAY_SKIP_LSE: ClassVar[bool] = False  # It reads Problem.wants_lse.
    # Its reasons for a few queries do not depend on the exact number of keys, so one plan may serve
    # a growing cache. A subclass does not inherit this promise.
    _TAKES_ANY_KEY_LENGTH: ClassVar[bool] = False
    # The op that is tried first where this one is forced on a call that asks for FP8.
    _FLOAT8_TWIN: ClassVar[Any] = None
    # For an op with FP8 products, by the query's dtype: the most that its output may err on normal
    # inputs, as a share of that output's L2 norm.
    ERROR_L2: ClassVar[Mapping[torch.dtype, float]] = {}
    ERROR_ATOL = {torch.float32: 3e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}  # noqa: RUF012
    ERROR_RTOL = {torch.float32: 2e-5, torch.float16: 4e-4, torch.bfloat16: 5e-3}  # noqa: RUF012

    @classmethod
    def run(cls, problem: Problem, needs_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Contiguous output ``[B, M, G, H, Kv]`` and LSE ``[B, G, H, M]``.

        The LSE is float32, or float64 for float64 inputs. `needs_gradient` is a hint that a
        backward may follow.
        """
        draft = cls._draft_of(problem)
        cls._plan(draft, needs_gradient)
        results = draft.run_once(problem.tensors())
        return results["out"], results["lse" if problem.wants_lse else "out"]

    @classmethod
    def _plan(cls, draft: Draft, needs_gradient: bool) -> None:
        """Adds the steps that leave the results of `run` under the names "out" and "lse"."""
        steps.run_forward(cls, draft, needs_gradient)

    @classmethod
    def _tangent_reasons(cls, problem: Problem) -> list[str]:
        """Further obstacles in forward mode. A subclass that computes otherwise has no tangents."""
        is_own = cls._HAS_TANGENTS and cls._reads_pool() and not cls._style.has_apply
        return [] if is_own else ["has no forward mode (jvp)"]

    @classmethod
    def _push_forward(cls, problem: Problem, direction: Problem) -> ResultsAndRates:
        """`direction` holds the tangents in place of their tensors, as for `_differentiate`."""
        raise NotImplementedError

    @classmethod
    def _plan_tangents(cls, draft: Draft) -> None:
        """Adds the steps that leave `ResultsAndRates` under the names of their fields."""
        rebuild = steps.problem_at_run_time(draft)

        def step(tensors: Tensors) -> None:
            problem = rebuild(tensors)[0]
            tensors.update(cls._push_forward(problem, _direction_of(problem))._asdict())

        draft.then(step)

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[torch.Tensor, Context | None]:
        """The output and, with `needs_gradient`, what the backward needs. Records no graph."""
        return adapter.forward_by_run(cls, cls._readable(inp), needs_gradient)


def _direction_of(problem: Problem) -> Problem:
    q, k, v, function = *problem[:3], problem.score_mod
    shapes = q.shape, (*k.shape[:3], q.shape[-1]), (*v.shape[:3], output_size(q, v))
    given = zip((problem.along_q, problem.along_k, problem.along_v), shapes, strict=True)
    q, k, v = (problem.q.new_zeros(()).expand(shape) if x is None else x for x, shape in given)
    mask = problem.mask._replace(bias=problem.along_bias)
    function = function and function._replace(dcaptured=problem.along_captured)
    return Problem(q, k, v, mask, *problem[4:9], score_mod=function)


class AttentionBwOpBase(AttentionOpBase):
    _DIRECTION = "backward"
    _DIFFERENTIABLE: ClassVar[bool] = False  # It implements `_differentiate`.
    SUPPORTS_PARTIAL = True
    ERROR_ATOL = {torch.float32: 9e-4, torch.float16: 0.2, torch.bfloat16: 0.9}  # noqa: RUF012
    ERROR_RTOL = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 0.1}  # noqa: RUF012

    @classmethod
    def run(cls, problem: Problem, saved: BackwardInputs) -> ProblemGradients:
        """Gradients of the problem's tensors."""
        draft = cls._draft_of(problem, saved)
        tensors = draft.examples.copy()
        cls._plan(draft)
        return ProblemGradients._make(map(draft.run_once(tensors).get, ProblemGradients._fields))

    @classmethod
    def _plan(cls, draft: Draft) -> None:
        """Adds the steps that leave the results of `run` under the names of their fields."""
        steps.run_backward(cls, draft)

    @classmethod
    def _differentiate(
        cls, problem: Problem, saved: BackwardInputs, direction: Problem
    ) -> SecondGradients:
        """The derivative of `run`. `direction` holds a tensor for each one that `run` returns."""
        raise NotImplementedError

    @classmethod
    def apply(cls, ctx: Context, inp: Inputs, grad: torch.Tensor) -> Gradients:
        """The gradients of the inputs, given that of the output. Each repeat gets its own."""
        return adapter.backward_by_run(cls, ctx, cls._readable(inp), grad)


FwOpType = type[AttentionFwOpBase]
BwOpType = type[AttentionBwOpBase]
AttentionOp = tuple[FwOpType | None, BwOpType | None]
