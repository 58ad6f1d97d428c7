"""What an op declares that it can run, and the reasons that follow when a call exceeds that."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch

from fmha._spec.cost import Estimate
from fmha._spec.float8 import working_dtype
from fmha._spec.formats import dtype_name, is_quantized, output_size
from fmha._spec.mask import MaskPart
from fmha._spec.pages import has_page_axis, key_rows
from fmha._spec.problem import Problem, Resources
from fmha._spec.scores import MODIFIERS, scores_of
from fmha._spec.target import Target


class Question(NamedTuple):
    """What the dispatcher asks each op: can you run this call on this target?"""

    inputs: Any  # The call's validated `Inputs`.
    problem: Problem
    target: Target
    needs_bias_grad: bool
    is_traced: bool = False  # By torch.compile or a function transform.


class _AnyDevice(frozenset[str]):
    """Contains every device type, and lists the usual ones to a program that iterates."""

    def __contains__(self, device_type: object) -> bool:
        return True


class Capabilities:
    """The attributes and hooks with which an op says what it can run."""

    NAME: ClassVar[str]
    SUPPORTED_DEVICES: ClassVar[Collection[str]] = _AnyDevice({"cpu", "cuda", "mps", "xpu"})
    SUPPORTED_DTYPES: ClassVar[Collection[torch.dtype]] = frozenset(
        {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    )
    SUPPORTED_MIN_K: ClassVar[int] = 0
    SUPPORTED_MAX_K: ClassVar[float] = math.inf
    SUPPORTED_MASK_PARTS: ClassVar[frozenset[MaskPart]] = frozenset()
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
    SUPPORTS_FLOAT8_KV: ClassVar[bool] = False
    SUPPORTS_FLOAT8_QUERY: ClassVar[bool] = False  # With scales for blocks of rows, too.
    SUPPORTS_PAGE_AXIS: ClassVar[bool] = False  # A paged cache as [pages, page_size, G, K].
    SUPPORTS_SOFTCAP: ClassVar[bool] = False
    SUPPORTS_ALIBI: ClassVar[bool] = False
    SUPPORTS_SCORE_MOD: ClassVar[bool] = False  # In a backward, with its tensors' gradients.
    SUPPORTS_MAX_SCORES: ClassVar[bool] = False
    FUSES_SINKS: ClassVar[bool] = False  # `run` reads Problem.sinks. Other ops get a second pass.
    IS_DETERMINISTIC: ClassVar[bool] = True
    # With dropout, a forward pairs only with a backward that names the same generator.
    DROPOUT_GENERATOR: ClassVar[str] = "fmha"
    # With False, the forward draws from torch's generator as it runs, and leaves the state that the
    # backward needs in Problem.seed. A traced graph could not carry that.
    DROPOUT_FOLLOWS_SEED: ClassVar[bool] = True
    _DIRECTION: ClassVar[str]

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
    def _estimate(cls, problem: Problem, target: Target) -> Estimate | None:
        """The op's time on an NVIDIA GPU. It may be asked about a call that the op refuses."""
        return None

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
    def _mask_reasons(cls, question: Question) -> Iterator[str]:
        lacking = question.problem.mask.parts - cls.SUPPORTED_MASK_PARTS
        return (f"does not support {part.value}" for part in MaskPart if part in lacking)

    @classmethod
    def _cache_reasons(cls, problem: Problem) -> Iterator[str]:
        if problem.k_scale is not None and not cls.SUPPORTS_FLOAT8_KV:
            found, needed = dtype_name(problem.k.dtype), dtype_name(problem.q.dtype)
            yield f"key and value are {found}; needs {needed}"
        yield from float8_reasons(cls, problem)
        if has_page_axis(problem) and not cls.SUPPORTS_PAGE_AXIS:
            yield "the cache's pages have a stride of their own; needs them end to end"

    @classmethod
    def _wanted_dtype(cls, question: Question) -> torch.dtype:
        """Of the output."""
        return question.problem.out_dtype


def either(names: Iterable[str]) -> str:
    *others, last = sorted(names) or ["nothing"]
    return f"{', '.join(others)} or {last}" if others else last


def hardware_reasons(op: type[Capabilities], target: Target) -> list[str]:
    """Why `op` can run nothing on `target`."""
    if target.capability is not None and "cuda" in op.SUPPORTED_DEVICES:
        oldest, newest = op.CUDA_MINIMUM_COMPUTE_CAPABILITY, op.CUDA_MAXIMUM_COMPUTE_CAPABILITY
        if target.capability < oldest:
            wanted = f"sm{oldest[0]}{oldest[1]}" + " or newer" * (oldest != newest)
            return [f"GPU is {target} (too old); needs {wanted}"]
        if newest is not None and target.capability > newest:
            wanted = f"sm{newest[0]}{newest[1]}" + " or older" * (oldest != newest)
            return [f"GPU is {target} (too new); needs {wanted}"]
    # The op's own words cover SUPPORTED_DEVICES and say more.
    reasons = list(op.unavailable_reasons(target))
    if not reasons and target.device_type not in op.SUPPORTED_DEVICES:
        return [f"device is {target.device_type}; needs {either(op.SUPPORTED_DEVICES)}"]
    return reasons


def declared_reasons(op: type[Capabilities], question: Question) -> list[str]:
    """Every obstacle that the attributes and hooks of `op` state."""
    problem, target = question.problem, question.target
    q, v, keys = problem.q, problem.v, key_rows(problem)
    reasons = [
        *hardware_reasons(op, target),
        *_dtype_reasons(op, question),
        *op.shape_not_supported_reasons(q.shape[1], keys, q.shape[-1], output_size(q, v)),
        *op._cache_reasons(problem),
        *op._mask_reasons(question),
        *_feature_reasons(op, question),
    ]
    if problem.q.numel() and problem.v.numel():
        try:
            reasons += op.problem_reasons(problem, target)
        except Exception:
            # The hook may take for granted what the attributes promise.
            if not reasons:
                raise
    return list(dict.fromkeys(reasons))


def float8_reasons(op: type[Capabilities], problem: Problem) -> Iterator[str]:
    """The dispatcher meets these only in a backward op: for a forward op it widens the call."""
    if problem.q_scale is not None and not op.SUPPORTS_FLOAT8_QUERY:
        yield "does not support a float8 query"
    if problem.scale_block > 1 and not op.SUPPORTS_FLOAT8_QUERY:
        yield f"does not support scales for blocks (scale_block={problem.scale_block})"


def modifier_reasons(op: type[Capabilities], problem: Problem) -> Iterator[str]:
    for name, value in scores_of(problem).items():
        modifier = MODIFIERS[name]
        if modifier.declared_by and not getattr(op, modifier.declared_by, False):
            detail = f" ({name}={value:g})" if isinstance(value, float) else ""
            yield f"does not support {name}{detail}"
    if problem.max_scores is not None and op._DIRECTION == "forward" and not op.SUPPORTS_MAX_SCORES:
        yield "does not report the largest scores"


def _dtype_reasons(op: type[Capabilities], question: Question) -> Iterator[str]:
    dtype, wanted = question.problem.q.dtype, op._wanted_dtype(question)
    if dtype not in op.SUPPORTED_DTYPES:
        yield f"dtype is {dtype_name(dtype)}; needs {either(map(dtype_name, op.SUPPORTED_DTYPES))}"
    if is_quantized(question.problem.k) and not op.SUPPORTS_QUANTIZED_KV:
        yield f"key and value are quantized (int32); needs {dtype_name(dtype)}"
    dtype = working_dtype(dtype)
    if wanted != dtype and not op.SUPPORTS_OUTPUT_DTYPE and op._DIRECTION == "forward":
        yield f"output dtype is {dtype_name(wanted)}; only writes the query's, {dtype_name(dtype)}"


def _feature_reasons(op: type[Capabilities], question: Question) -> Iterator[str]:
    inputs, problem = question[:2]
    if inputs.is_partial and not op.SUPPORTS_PARTIAL:
        yield "does not support partial attention"
    if problem.p and not op.SUPPORTS_DROPOUT:
        yield f"does not support dropout (p={problem.p:g})"
    elif problem.p and question.is_traced and not op.DROPOUT_FOLLOWS_SEED:
        yield "its dropout cannot pass through torch.compile or a function transform"
    if inputs.scale is not None and not op.SUPPORTS_CUSTOM_SCALE:
        yield f"does not support a custom scale (scale={problem.scale:g})"
    yield from modifier_reasons(op, problem)
    if problem.deterministic and not op.IS_DETERMINISTIC:
        yield "is not deterministic, as torch.use_deterministic_algorithms or the call asks"
    if inputs.query.ndim == 5 and not op.SUPPORTS_BMGHK:
        yield "does not support grouped heads (rank 5)"
    if op._DIRECTION == "backward" and question.needs_bias_grad and not op.SUPPORTS_ATTN_BIAS_GRAD:
        yield "does not compute the gradient of the bias"
