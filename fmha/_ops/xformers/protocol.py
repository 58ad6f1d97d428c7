"""The part of an op's class that is xFormers': its flags, and its questions about `Inputs`.

An op written for xFormers implements `apply` and lists bias classes. For one that implements `run`,
these are derived. A subclass may still override any of them, and is then asked in that way.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from fmha._ops import capability
from fmha._ops.capability import Capabilities, Question, either
from fmha._ops.xformers.bias_types import PARTS_OF_BIAS_TYPES, beyond_its_class, is_listed
from fmha._ops.xformers.inputs import Inputs, bias_needs_gradient
from fmha._spec.pages import has_page_axis
from fmha._spec.problem import Problem
from fmha._spec.target import assume_target, default_device, target_of


class Style(NamedTuple):
    """Which of the two interfaces an op speaks, from the names that its own classes define."""

    defined: frozenset[str]
    has_run: bool  # Or a plan, which stands for it.
    has_apply: bool
    has_own_reasons: bool  # They may look at anything, so they are asked for in each call.
    lists_bias_types: bool
    reads_inputs: bool  # It needs the call's `Inputs`, bias object included.

    @staticmethod
    def of(defined: frozenset[str]) -> "Style":
        has_run, has_apply = bool(defined & {"run", "_plan"}), "apply" in defined
        has_own_reasons = bool(defined & {"not_supported_reasons", "supports"})
        lists = "SUPPORTED_ATTN_BIAS_TYPES" in defined or (has_apply and not has_run)
        reads_inputs = has_apply or has_own_reasons or lists
        return Style(defined, has_run, has_apply, has_own_reasons, lists, reads_inputs)


class _DerivedBiasTypes:
    def __get__(self, instance: object, op: type[Capabilities]) -> tuple[type, ...]:
        table = PARTS_OF_BIAS_TYPES
        return tuple(cls for cls, parts in table.items() if parts <= op.SUPPORTED_MASK_PARTS)


class BaseOperator:
    NAME: ClassVar[str]
    OPERATOR: ClassVar[Any] = None
    OPERATOR_CATEGORY: ClassVar[str]

    @classmethod
    def is_available(cls) -> bool:
        """Whether the op's kernel is installed."""
        return cls.OPERATOR is not None


class XFormersOp(Capabilities, BaseOperator):
    OPERATOR_CATEGORY = "memory_efficient_attention"
    SUPPORTED_ATTN_BIAS_TYPES: ClassVar[Any] = _DerivedBiasTypes()
    VARLEN_LSE_PACKED: ClassVar[bool] = True
    # xFormers' test suite reads these four.
    ERROR_ATOL: ClassVar[Mapping[torch.dtype, float]]
    ERROR_RTOL: ClassVar[Mapping[torch.dtype, float]]
    _TEST_BATCH_SIZES: ClassVar[list[int]] = [1, 300]
    _TEST_K: ClassVar[list[int]] = [32, 128]

    _style: ClassVar[Style] = Style.of(frozenset())

    @classmethod
    def is_available(cls) -> bool:
        """Whether the op can run anything on this machine."""
        # An op in xFormers' style says OPERATOR = None when its kernel failed to import.
        if not cls._style.has_run and "OPERATOR" in cls._style.defined and cls.OPERATOR is None:
            return False
        devices = {default_device(), torch.device("cpu")}
        return any(not cls.unavailable_reasons(target_of(device)) for device in devices)

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        """Every reason why the op cannot run `d`; none means that it can."""
        try:
            problem = d._checked_problem(is_backward=cls._DIRECTION == "backward")
        except (ValueError, TypeError) as error:
            return [f"the inputs are invalid: {error}"]
        question = Question(d, problem, target_of(d.device), bias_needs_gradient(d, problem.mask))
        return capability.declared_reasons(cls, question)

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)

    @classmethod
    def _reasons(cls, question: Question) -> list[str]:
        """`not_supported_reasons`, for a call that is already validated and for any target."""
        if not cls._style.has_own_reasons:
            return capability.declared_reasons(cls, question)
        with assume_target(question.target):
            reasons = list(cls.not_supported_reasons(question.inputs))
            has_supports = "supports" in cls._style.defined
            if not reasons and has_supports and not cls.supports(question.inputs):
                reasons.append("its supports() returns False")
        # A check that was written for xFormers cannot know to refuse these.
        reasons += capability.modifier_reasons(cls, question.problem)
        reasons += cls._class_reasons(question)
        return list(dict.fromkeys([*reasons, *cls._cache_reasons(question.problem)]))

    @classmethod
    def _cache_reasons(cls, problem: Problem) -> Iterator[str]:
        yield from super()._cache_reasons(problem)
        if not cls._style.has_apply:
            return
        # It may have inherited the attributes from an op whose `run` it no longer calls.
        if problem.k_scale is not None and cls.SUPPORTS_FLOAT8_KV:
            yield "its apply() could drop the scales of a float8 cache; needs run()"
        if problem.max_scores is not None and cls.SUPPORTS_MAX_SCORES:
            yield "its apply() cannot return the largest scores; needs run()"
        if problem.score_mod and problem.score_mod.trained and cls._DIRECTION == "backward":
            yield "its apply() cannot return the gradients of score_mod's tensors; needs run()"
        if has_page_axis(problem) and cls.SUPPORTS_PAGE_AXIS:
            yield "its apply() takes no pages with a stride of their own; needs run()"

    @classmethod
    def _class_reasons(cls, question: Question) -> list[str]:
        """For an op that may go by the bias's class."""
        may_miss = cls._style.has_apply or cls._style.lists_bias_types
        reason = beyond_its_class(question.inputs.attn_bias) if may_miss else None
        return [] if reason is None else [reason]

    @classmethod
    def _mask_reasons(cls, question: Question) -> Iterator[str]:
        style, bias = cls._style, question.inputs.attn_bias
        if style.has_run:
            yield from super()._mask_reasons(question)
        elif question.problem.mask.dense is not None and isinstance(bias, torch.Tensor):
            yield "attn_bias is a boolean mask; needs an additive one"
        if style.lists_bias_types and not is_listed(bias, listed := cls.SUPPORTED_ATTN_BIAS_TYPES):
            names = ("None" if t is type(None) else t.__name__ for t in listed)
            found = "None" if bias is None else type(bias).__name__
            yield f"attn_bias is {found}; needs {either(names)}"
        yield from cls._class_reasons(question)
        if style.has_apply and not style.has_run and not cls.is_available():
            yield "its kernel is not installed"

    @classmethod
    def _wanted_dtype(cls, question: Question) -> torch.dtype:
        if cls._style.has_run:
            return super()._wanted_dtype(question)
        return question.inputs.output_dtype or question.problem.q.dtype  # Even in a partial call.

    @classmethod
    def _dropout_generator(cls) -> str | None:
        """None for an op in xFormers' style, which names its backward op only once it has run."""
        return cls.DROPOUT_GENERATOR if cls._style.has_run else None

    @classmethod
    def _lse_reasons(cls, question: Question, is_packed: bool | None) -> list[str]:
        """Why this backward op cannot take the LSE of a forward."""
        layout = question.problem.mask.layout
        if cls._style.has_run or is_packed is None or layout is None or layout.num_sequences < 2:
            return []
        given, wanted = ("packed" if x else "padded" for x in (is_packed, cls.VARLEN_LSE_PACKED))
        return [] if given == wanted else [f"the forward's LSE is {given}; needs it {wanted}"]
