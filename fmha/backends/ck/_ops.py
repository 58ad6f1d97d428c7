"""What the composable_kernel instances can run."""

import itertools

import torch

from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, AttentionOpBase
from fmha._ops.capability import either
from fmha._ops.draft import Draft
from fmha._ops.steps import problem_at_run_time
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem, Resources, Tensors
from fmha._spec.target import Target
from fmha.backends import _native_training, _seen_keys
from fmha.backends._confined import Confined
from fmha.backends.ck import _arguments, _backward, _limits, _variants
from fmha.backends.ck._variants import ARCHITECTURES, Variant
from fmha.native import _hip, _load
from fmha.native._compile import BuildScope, Unit


class _CkOp(AttentionOpBase):
    SUPPORTED_DEVICES = frozenset({"cuda"})  # As ROCm's torch calls them.
    SUPPORTED_DTYPES = frozenset(_variants.ELEMENTS)
    SUPPORTED_MAX_K = _variants.MAX_HEAD_SIZE
    SUPPORTED_MASK_PARTS = frozenset(
        {MaskPart.PACKED, MaskPart.PADDED, MaskPart.BAND, MaskPart.BIAS}
    )
    SUPPORTS_DROPOUT = True
    SUPPORTS_CUSTOM_SCALE = True
    SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_OUTPUT_DTYPE = True
    SUPPORTS_BMGHK = True
    SUPPORTS_PARTIAL = True
    DROPOUT_GENERATOR = "ck"

    @classmethod
    def _units_for(cls, problem: Problem, target: Target) -> list[Unit]:
        return [_variants.unit(Variant.of(problem), cls._DIRECTION, target.arch)]

    @classmethod
    def _native_units(cls, target: Target, selection: BuildScope) -> list[Unit]:
        if target.arch not in ARCHITECTURES:
            return []
        sizes = [max(pair) for pair in selection.head_sizes or ()]
        sizes = sizes or [row.head_size for row in _variants.ROWS]
        dtypes = [dtype for dtype in selection.dtypes if dtype in cls.SUPPORTED_DTYPES]
        biases, dropouts = ((False, True)[: 1 + x] for x in (selection.masks, selection.dropout))
        return [
            _variants.unit(Variant.serving(dtype, size, bias, dropout), cls._DIRECTION, target.arch)
            for size, dtype, bias, dropout in itertools.product(sizes, dtypes, biases, dropouts)
            if size <= _variants.MAX_HEAD_SIZE
        ]

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        wanted = either(ARCHITECTURES)
        if target.vendor != "amd":
            return [f"the target is {target}; needs an AMD GPU ({wanted})"]
        if not target.arch.startswith("gfx9"):
            return [f"{target} lacks the MFMA matrix instructions that CK uses; needs {wanted}"]
        if target.arch not in ARCHITECTURES:
            return [f"GPU is {target}; needs {wanted}"]
        if target.hypothetical:
            return []
        return _load.unavailable_reasons(_variants.PREFIX, _hip.find_toolchain(True))

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        reasons = list(_limits.reasons(problem, cls._DIRECTION))
        if _has_variant(problem) and not target.hypothetical:
            (unit,) = cls._units_for(problem, target)
            reasons += [] if cls.unavailable_reasons(target) else _load.unit_reasons(unit)
        return reasons

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        copies = _native_training.copies(problem)
        bias = problem.mask.bias
        if bias is not None and _arguments.must_copy_bias(bias, problem.k.shape[1]):
            copies += ("bias (its rows are not contiguous)",)
        return Resources(copies)


def _has_variant(problem: Problem) -> bool:
    head_size = max(problem.q.shape[-1], problem.v.shape[-1])
    return problem.q.dtype in _variants.ELEMENTS and head_size <= _variants.MAX_HEAD_SIZE


def _confine(draft: Draft) -> None:
    """Gives CK only the keys that are seen, and sequences that are in bounds."""
    if (layout := draft.problem.mask.layout) is None:
        return _seen_keys.narrow(draft)
    rebuild = problem_at_run_time(draft)

    def step(tensors: Tensors) -> None:
        problem = rebuild(tensors)[0]
        assert problem.mask.layout is not None
        tensors["confined"] = safe = Confined.of(problem, problem.mask.layout)
        tensors.update(q_start=safe.q_start, k_start=safe.k_begin, k_len=safe.k_count)

    draft.then(step)
    draft.operands["k_len"] = draft.operands["k_start"]
    mask = draft.problem.mask._replace(layout=layout._replace(kind=MaskPart.GAPPY))
    draft.problem = draft.problem._replace(mask=mask)


def _correct(draft: Draft, name: str, axis: int, unowned: float = 0.0) -> None:
    if draft.problem.mask.layout is not None:
        draft.finish(name, lambda x, safe: safe.correct(x, axis, unowned), name, "confined")


class FwOp(_CkOp, AttentionFwOpBase):
    """ck_tile's forward. It rounds to the query's dtype, even where float32 is asked for."""

    NAME = "ckF"
    SUPPORTED_MASK_PARTS = _CkOp.SUPPORTED_MASK_PARTS | {MaskPart.GAPPY}

    @classmethod
    def _plan(cls, draft: Draft, needs_gradient: bool) -> None:
        _confine(draft)
        problem, variant = draft.problem, Variant.of(draft.problem)
        _native_training.prepare_inputs(draft)
        _arguments.prepare_bias(draft, variant)
        draft.problem = draft.problem._replace(out_dtype=variant.dtype)
        draft.allocate_results(problem.v.shape[-1])
        _arguments.launch(draft, variant, "forward")
        draft.finish_as("out", problem.out_dtype)
        _correct(draft, "out", 1)
        _correct(draft, "lse", 3, -torch.inf)


class BwOp(_CkOp, AttentionBwOpBase):
    """ck_tile's backward. It overwrites dk and dv, so sequences cannot share keys."""

    NAME = "ckB"
    SUPPORTS_ATTN_BIAS_GRAD = True
    IS_DETERMINISTIC = False  # dq is added up with atomics.

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        copies = super().resources(problem, target).copies
        if problem.mask.bias is not None and Variant.of(problem).may_swamp:
            copies += ("bias (clamped, so that scaling it cannot overflow)",)
        scratch = _backward.workspace_bytes(problem) + _backward.accumulator_bytes(problem)
        return Resources(copies, scratch)

    @classmethod
    def _plan(cls, draft: Draft) -> None:
        problem = draft.problem
        _confine(draft)
        _backward.plan(draft)
        _seen_keys.widen(draft, problem)
        _correct(draft, "dq", 1)
