"""Base classes of forward and backward operators.

An op implements either `run`, on a `Problem`, or xFormers' `apply`, on `Inputs`. For the first
kind `apply`, `not_supported_reasons` and ``SUPPORTED_ATTN_BIAS_TYPES`` are derived; a subclass may
still override any of them, and the dispatcher then goes through the override.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import torch

from fmha._core import capability, dropout, execution
from fmha._core.binding import BoundBackward, BoundForward
from fmha._core.geometry import Geometry
from fmha._core.inputs import Context, Gradients, Inputs, bias_tensor, lse_dtype
from fmha._core.mask import MaskPart, MaskSpec
from fmha._core.memory import resolved
from fmha._core.problem import BackwardInputs, Problem, ProblemGradients, Resources, SecondGradients
from fmha._core.target import Target, default_device, target_of

# Compiled graphs refer to ops by these names, which are the same from one process to the next.
OPS_BY_KEY: dict[str, type[AttentionOpBase]] = {}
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


def _bias_needs_gradient(inputs: Inputs, mask: MaskSpec) -> bool:
    # Inside a custom operator, views do not inherit requires_grad.
    held = bias_tensor(inputs.attn_bias)
    return mask.needs_gradient or (held is not None and held.requires_grad)


class _DerivedBiasTypes:
    def __get__(self, instance: object, op: type[AttentionOpBase]) -> tuple[type, ...]:
        table = capability.PARTS_OF_BIAS_TYPES
        return tuple(cls for cls, parts in table.items() if parts <= op.SUPPORTED_MASK_PARTS)


class _AnyDevice(frozenset[str]):
    """Contains every device type, and lists the usual ones to a program that iterates."""

    def __contains__(self, device_type: object) -> bool:
        return True


class BaseOperator:
    NAME: ClassVar[str]
    OPERATOR: ClassVar[Any] = None
    OPERATOR_CATEGORY: ClassVar[str]

    @classmethod
    def is_available(cls) -> bool:
        """Whether the op's kernel is installed."""
        return cls.OPERATOR is not None


class AttentionOpBase(BaseOperator, metaclass=_OpType):
    """An op is a class, never instantiated, that declares what it can run."""

    OPERATOR_CATEGORY = "memory_efficient_attention"
    SUPPORTED_DEVICES: ClassVar[Collection[str]] = _AnyDevice({"cpu", "cuda", "mps", "xpu"})
    SUPPORTED_DTYPES: ClassVar[Collection[torch.dtype]] = frozenset(
        {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    )
    SUPPORTED_MIN_K: ClassVar[int] = 0
    SUPPORTED_MAX_K: ClassVar[float] = math.inf
    SUPPORTED_MASK_PARTS: ClassVar[frozenset[MaskPart]] = frozenset()
    SUPPORTED_ATTN_BIAS_TYPES: ClassVar[Any] = _DerivedBiasTypes()
    CUDA_MINIMUM_COMPUTE_CAPABILITY: ClassVar[tuple[int, int]] = (5, 0)
    CUDA_MAXIMUM_COMPUTE_CAPABILITY: ClassVar[tuple[int, int] | None] = None
    SUPPORTS_DROPOUT: ClassVar[bool] = False
    SUPPORTS_CUSTOM_SCALE: ClassVar[bool] = False
    SUPPORTS_DIFFERENT_VALUE_EMBED: ClassVar[bool] = False
    SUPPORTS_OUTPUT_DTYPE: ClassVar[bool] = False
    SUPPORTS_BMGHK: ClassVar[bool] = False
    SUPPORTS_PARTIAL: ClassVar[bool] = False
    SUPPORTS_ATTN_BIAS_GRAD: ClassVar[bool] = False
    SUPPORTS_QUANTIZED_KV: ClassVar[bool] = False
    SUPPORTS_SOFTCAP: ClassVar[bool] = False
    SUPPORTS_ALIBI: ClassVar[bool] = False
    FUSES_SINKS: ClassVar[bool] = False  # `run` reads Problem.sinks. Other ops get a second pass.
    IS_DETERMINISTIC: ClassVar[bool] = True
    VARLEN_LSE_PACKED: ClassVar[bool] = True
    # With dropout, a forward pairs only with a backward that names the same generator.
    DROPOUT_GENERATOR: ClassVar[str] = "fmha"
    # With False, the forward draws from torch's generator as it runs, and leaves the state that the
    # backward needs in Problem.seed. A traced graph could not carry that.
    DROPOUT_FOLLOWS_SEED: ClassVar[bool] = True
    ERROR_ATOL: ClassVar[Mapping[torch.dtype, float]]
    ERROR_RTOL: ClassVar[Mapping[torch.dtype, float]]
    _TEST_BATCH_SIZES: ClassVar[list[int]] = [1, 300]
    _TEST_K: ClassVar[list[int]] = [32, 128]

    _DIRECTION: ClassVar[str]
    _key: ClassVar[str]
    _overridden: ClassVar[frozenset[str]] = frozenset()
    _implements_run: ClassVar[bool] = False
    _overrides_apply: ClassVar[bool] = False
    _overrides_reasons: ClassVar[bool] = False
    _lists_bias_types: ClassVar[bool] = False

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
        """Notes which of the two interfaces the op speaks."""
        own = {name for base in cls.__mro__ if base.__module__ != __name__ for name in vars(base)}
        cls._overridden = frozenset(own)
        cls._implements_run = "run" in own
        cls._overrides_apply = "apply" in own
        cls._overrides_reasons = "not_supported_reasons" in own or "supports" in own
        cls._lists_bias_types = "SUPPORTED_ATTN_BIAS_TYPES" in own or (
            "apply" in own and "run" not in own
        )

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        """Why the op can run nothing on `target` (wrong hardware, no toolchain), with the fix."""
        return []

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        """Obstacles that the class attributes cannot state. Tensors may be on the meta device."""
        return []

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        """The copies and workspace that `run` would need."""
        return Resources()

    @classmethod
    def is_available(cls) -> bool:
        """Whether the op can run anything on this machine."""
        # An op in xFormers' style says OPERATOR = None when its kernel failed to import.
        if not cls._implements_run and "OPERATOR" in cls._overridden and cls.OPERATOR is None:
            return False
        devices = {default_device(), torch.device("cpu")}
        return any(not cls.unavailable_reasons(target_of(device)) for device in devices)

    @classmethod
    def shape_not_supported_reasons(cls, Mq: int, Mkv: int, K: int, Kv: int) -> list[str]:
        reasons = []
        if Kv != K and not cls.SUPPORTS_DIFFERENT_VALUE_EMBED:
            reasons.append(f"value head size is {Kv}; needs the query's, {K}")
        if max(K, Kv) > cls.SUPPORTED_MAX_K:
            reasons.append(f"head size is {max(K, Kv)}; needs at most {cls.SUPPORTED_MAX_K}")
        if min(K, Kv) < cls.SUPPORTED_MIN_K:
            reasons.append(f"head size is {min(K, Kv)}; needs at least {cls.SUPPORTED_MIN_K}")
        return reasons

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        """Every reason why the op cannot run `d`; none means that it can."""
        try:
            problem = d.to_problem()
        except (ValueError, TypeError) as error:
            return [f"the inputs are invalid: {error}"]
        call = capability.Call(
            d, problem, target_of(d.device), _bias_needs_gradient(d, problem.mask)
        )
        return capability.declared_reasons(cls, call)

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)


class AttentionFwOpBase(AttentionOpBase):
    _DIRECTION = "forward"
    _MAY_SKIP_LSE: ClassVar[bool] = False  # `run` reads Problem.wants_lse.
    ERROR_ATOL = {torch.float32: 3e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}  # noqa: RUF012
    ERROR_RTOL = {torch.float32: 2e-5, torch.float16: 4e-4, torch.bfloat16: 5e-3}  # noqa: RUF012

    @classmethod
    def run(cls, problem: Problem, needs_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Contiguous output ``[B, M, G, H, Kv]`` and LSE ``[B, G, H, M]``.

        The LSE is float32, or float64 for float64 inputs. `needs_gradient` is a hint that a
        backward may follow.
        """
        raise NotImplementedError(f"{cls.NAME} implements neither run() nor apply().")

    @classmethod
    def _bind(
        cls, problem: Problem, geometry: Geometry, needs_gradient: bool
    ) -> BoundForward | None:
        """A faster way to repeat `run`, if the op has one: see `fmha._core.binding`."""
        return None

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[torch.Tensor, Context | None]:
        """The output and, with `needs_gradient`, what the backward needs. Records no graph."""
        inp._check_arguments()
        inp = inp._plain()
        mask = resolved("attn_bias", inp._lower_mask())  # A user's bias makes a tensor of its own.
        geometry = Geometry.of(inp.query, inp.key, inp.value)
        with torch.no_grad(), torch._C._DisableAutocast(), execution.on_device(inp.device):
            seed = dropout.draw_seed(inp.device) if inp.p else None
            problem = inp._problem(geometry, mask)._replace(seed=seed)
            out, lse = execution.run_forward(cls, geometry, problem, needs_gradient)
        out = geometry.restore_query(out).to(inp.get_output_dtype())
        if not needs_gradient:
            return out, None
        return out, Context(geometry.restore_lse(lse), out, rng_state=seed)


class AttentionBwOpBase(AttentionOpBase):
    _DIRECTION = "backward"
    _DIFFERENTIABLE: ClassVar[bool] = False  # It implements `_differentiate`.
    SUPPORTS_PARTIAL = True
    ERROR_ATOL = {torch.float32: 9e-4, torch.float16: 0.2, torch.bfloat16: 0.9}  # noqa: RUF012
    ERROR_RTOL = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 0.1}  # noqa: RUF012

    @classmethod
    def run(cls, problem: Problem, saved: BackwardInputs) -> ProblemGradients:
        """Gradients of the problem's tensors."""
        raise NotImplementedError(f"{cls.NAME} implements neither run() nor apply().")

    @classmethod
    def _differentiate(
        cls, problem: Problem, saved: BackwardInputs, direction: Problem
    ) -> SecondGradients:
        """The derivative of `run`. `direction` holds a tensor for each one that `run` returns."""
        raise NotImplementedError

    @classmethod
    def _bind(
        cls, problem: Problem, saved: BackwardInputs, geometry: Geometry
    ) -> BoundBackward | None:
        """A faster way to repeat `run`, if the op has one: see `fmha._core.binding`."""
        return None

    @classmethod
    def apply(cls, ctx: Context, inp: Inputs, grad: torch.Tensor) -> Gradients:
        """The gradients of the inputs, given that of the output. Each repeat gets its own."""
        if inp.p and ctx.rng_state is None:
            raise ValueError("With dropout, ctx must be the forward's: it has no rng_state.")
        inp._check_arguments()
        inp, ctx, grad = inp._plain(), resolved("ctx", ctx), resolved("grad", grad)
        with torch.enable_grad():  # So that the lowered bias tells whether it needs a gradient.
            mask = resolved("attn_bias", inp._lower_mask())
        geometry = Geometry.of(inp.query, inp.key, inp.value, per_head=True)
        with torch.no_grad(), torch._C._DisableAutocast(), execution.on_device(inp.device):
            problem = inp._problem(geometry, mask)._replace(seed=ctx.rng_state)
            dtype = (
                ctx.out.dtype if ctx.out.dtype == inp.query.dtype else lse_dtype(inp.query.dtype)
            )
            lse = execution.packed_lse(ctx.lse, geometry, mask.layout)
            saved = BackwardInputs(
                geometry.lower_query(ctx.out.to(dtype)),
                geometry.lower_lse(lse.to(lse_dtype(inp.query.dtype))),
                geometry.lower_query(grad.to(dtype)),
                None if ctx.grad_lse is None else geometry.lower_lse(ctx.grad_lse),
                cls.SUPPORTS_ATTN_BIAS_GRAD and _bias_needs_gradient(inp, mask),
            )
            problem = problem._replace(out_dtype=dtype)
            dq, dk, dv, db = execution.run_backward(cls, geometry, problem, saved, mask.bias)
        tensor = bias_tensor(inp.attn_bias)
        if db is not None and tensor is not None and db.numel() == tensor.numel():
            db = db.reshape(tensor.shape)
        return Gradients(dq, dk, dv, db)


FwOpType = type[AttentionFwOpBase]
BwOpType = type[AttentionBwOpBase]
AttentionOp = tuple[FwOpType | None, BwOpType | None]
