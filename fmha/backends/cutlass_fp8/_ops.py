"""What the FP8 forward can run."""

import itertools

import torch

from fmha._ops.base import AttentionFwOpBase, GeneralOp
from fmha._ops.draft import Draft
from fmha._spec.addressing import VECTOR_BYTES
from fmha._spec.extents import CACHES, Extents
from fmha._spec.float8 import is_float8
from fmha._spec.formats import dtype_name
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem, Resources
from fmha._spec.target import Target
from fmha.backends._native_training import ScoreKind
from fmha.backends.cutlass import _caches
from fmha.backends.cutlass._machine import WGMMA_ELEMENTS, Machine
from fmha.backends.cutlass._ops import size_reasons
from fmha.backends.cutlass_fp8 import _forward, _quantize
from fmha.backends.cutlass_fp8._variants import TUNINGS, UNIT_PREFIX, Variant, head_sizes
from fmha.native import _load
from fmha.native._compile import BuildScope, Unit
from fmha.native._nvidia import compiler_reasons

_CODES = torch.float8_e4m3fn
_HOPPER = (9, 0)


class FwOp(GeneralOp, AttentionFwOpBase):
    """Both products in float8_e4m3fn, on wgmma. Results repeat bit for bit."""

    NAME = "cutlass_fp8F"
    SUPPORTED_DEVICES = frozenset({"cuda"})
    SUPPORTED_DTYPES = frozenset({_CODES, *WGMMA_ELEMENTS})
    SUPPORTED_MAX_K = max(max(TUNINGS))
    SUPPORTED_MASK_PARTS = frozenset(MaskPart) - {MaskPart.BIAS}
    CUDA_MINIMUM_COMPUTE_CAPABILITY = CUDA_MAXIMUM_COMPUTE_CAPABILITY = _HOPPER
    SUPPORTS_FLOAT8_QUERY = SUPPORTS_FLOAT8_KV = SUPPORTS_PAGE_AXIS = FUSES_SINKS = True
    SUPPORTS_DROPOUT = SUPPORTS_ALIBI = False
    # The weights are rounded to e4m3. From 16 bits, so are the query, key and value.
    ERROR_ATOL = {_CODES: 0.15, torch.float16: 0.4, torch.bfloat16: 0.4}  # noqa: RUF012
    ERROR_RTOL = {_CODES: 0.05, torch.float16: 0.1, torch.bfloat16: 0.1}  # noqa: RUF012
    ERROR_L2 = {_CODES: 0.04, torch.float16: 0.075, torch.bfloat16: 0.075}  # noqa: RUF012
    _MAY_SKIP_LSE = True

    @classmethod
    def _machine(cls, target: Target) -> Machine:
        return Machine.of(target)

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        if target.capability != _HOPPER:
            return [f"the target is {target}; needs an NVIDIA Hopper GPU (sm90)"]
        if target.hypothetical:
            return []
        return _load.unavailable_reasons(UNIT_PREFIX) + compiler_reasons(target, UNIT_PREFIX)

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        if not is_float8(problem.q) and problem.precision != "fp8":
            return ['it lowers the precision; needs float8 inputs or precision="fp8"']
        reasons = [
            *_format_reasons(problem, target),
            *size_reasons(Extents.of(problem), head_multiple=VECTOR_BYTES),
            *(_caches.paging_reasons(problem) or _page_reasons(problem)),
        ]
        if reasons or target.hypothetical or cls.unavailable_reasons(target):
            return reasons
        return [x for unit in cls._units_for(problem, target) for x in _load.unit_reasons(unit)]

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        return _forward.resources(problem, cls._machine(target))

    @classmethod
    def _plan(cls, draft: Draft, needs_gradient: bool) -> None:
        _forward.plan(draft, cls._machine(draft.target))

    @classmethod
    def _units_for(cls, problem: Problem, target: Target) -> list[Unit]:
        """The plan decides only later whether the LSE is wanted."""
        variants = (_forward.variant_for(problem._replace(wants_lse=x)) for x in (False, True))
        return [variant.unit() for variant in dict.fromkeys(variants)]

    @classmethod
    def _native_units(cls, target: Target, selection: BuildScope) -> list[Unit]:
        if target.capability != _HOPPER or _CODES not in selection.dtypes:
            return []
        fitting = [x for x in selection.head_sizes or TUNINGS if max(x) <= cls.SUPPORTED_MAX_K]
        every = itertools.product(
            [x for x in WGMMA_ELEMENTS if x == torch.bfloat16 or x in selection.dtypes],
            sorted({head_sizes(*sizes) for sizes in fitting}),
            (ScoreKind.PLAIN, ScoreKind.CAPPED)[: 1 + selection.masks],
            # Whether a mask may be sparse, and whether the keys are a cache.
            [(False, False), (False, True), (True, False)][: 2 + selection.masks],
            # Whether each key has its scales, and else whether the LSE is written.
            [(False, False), (False, True), (True, False)],
        )
        return [
            Variant(dtype, *sizes, scores, *kind, *sums).unit()
            for dtype, sizes, scores, kind, sums in every
        ]


def _format_reasons(problem: Problem, target: Target) -> list[str]:
    layout = problem.mask.layout
    if is_float8(problem.k) and problem.k.dtype != _CODES:
        return [f"key and value are {dtype_name(problem.k.dtype)}; needs {dtype_name(_CODES)}"]
    if not is_float8(problem.k) and layout is not None and layout.kind in CACHES:
        found = dtype_name(problem.k.dtype)
        return [f"the cache is {found}, and is not quantized anew; needs {dtype_name(_CODES)}"]
    return [] if is_float8(problem.q) else _quantize.reasons(problem, target)


def _page_reasons(problem: Problem) -> list[str]:
    layout, sizes = problem.mask.layout, (problem.q.shape[-1], problem.v.shape[-1])
    if layout is None or layout.pages is None or max(sizes) > FwOp.SUPPORTED_MAX_K:
        return []
    # A copy must start at a multiple of 128 bytes, which a single narrow row does not.
    if layout.page_size % 2 and any(size % 128 for size in head_sizes(*sizes)):
        return [f"page size is {layout.page_size}; needs an even one at these head sizes"]
    if not _caches.has_countable_places(problem):
        return ["the cache's pages and rows have strides too unlike for TMA; make it contiguous"]
    return []
