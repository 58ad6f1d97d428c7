"""From a `Request` and its tensors to the `Problem` that ops see, and back for the results.

A tensor has up to three forms. The caller's may have its heads on one axis, or be a mask of any
rank that broadcasts. The standard form is that of `Inputs` and `MaskSpec`. The lowered one is the
problem's.
"""

import copy
import dataclasses
from typing import Any, NamedTuple

import torch

from fmha._ops.capability import Question
from fmha._ops.xformers.inputs import Inputs, InputsFp8
from fmha._ops.xformers.rebuild import rebuild_bias
from fmha._spec import flat_heads
from fmha._spec.float8 import ALL_SCALES
from fmha._spec.formats import SCALE_SHIFT_TENSORS, kernel_output_dtype, lse_dtype
from fmha._spec.functions import ScoreFunction
from fmha._spec.geometry import Geometry, cache_rows
from fmha._spec.mask import LAYOUT_TENSORS, RANGE_TENSORS, SCORE_TENSORS, TILE_TENSORS, MaskSpec
from fmha._spec.problem import Tensors
from fmha._spec.request import HEADS_FIRST, LENGTH_FIRST, Request
from fmha._spec.scores import MODIFIERS
from fmha._spec.target import target_of
from fmha._spec.validation import check_results, check_types
from fmha.attn_bias import MaskedBias
from fmha.attn_bias._base import Bias
from fmha.attn_bias._causal_bias import without_causal_bias
from fmha.attn_bias._lowering import lower, lower_tensor
from fmha.attn_bias._positions import kernel_ready
from fmha.dispatch import _overrides, _registry

Tensor = torch.Tensor
# What an op in xFormers' style may want to see: the caller's bias object, or its whole `Inputs`.
Origin = Bias | Inputs
RESULT_TENSORS = ("out", "lse", "grad_out", "grad_lse")


class Lowering(NamedTuple):
    """Converts the tensors of all calls with one signature. It holds none of them."""

    request: Request
    geometry: Geometry
    dtype: torch.dtype

    @staticmethod
    def of(request: Request, inputs: Inputs) -> "Lowering":
        geometry = inputs._geometry(request.needs_gradient or request.is_backward, request.per_head)
        return Lowering(request, geometry, inputs.query.dtype)

    def standard(self, name: str, x: Tensor) -> Tensor:
        """Differentiable, and a view wherever one will do."""
        request, shape = self.request, self.geometry.q_shape
        if name in ("dense", "bias") and not request.is_lowered:
            x = flat_heads.grouped(x, shape[2]) if request.axes else x
            return lower_tensor(name, x, len(shape), self.dtype, request.needs_bias_grad)
        if name in LAYOUT_TENSORS and not request.is_lowered:
            return kernel_ready(x, x.device)
        # Under vmap, the mapped axis may have lain among the last two.
        if name in RANGE_TENSORS or (name in TILE_TENSORS and not x[:1, :1, :1].is_contiguous()):
            return x.contiguous()
        return flat_heads.to_rank_five(name, x, request.axes, shape[2]) if request.axes else x

    def lowered(self, name: str, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """`out_dtype` is that of the forward's output, for a backward."""
        if name in RESULT_TENSORS and out_dtype is not None:
            narrow = kernel_output_dtype(self.dtype, out_dtype)
            x = x.to(lse_dtype(self.dtype) if name.endswith("lse") else narrow)
        return self.geometry.lower(name, self.standard(name, x))

    def mask(self, tensors: Tensors) -> MaskSpec:
        """In the standard form. Its bias requires grad if the request wants that gradient."""
        names = tensors.keys() & (*LAYOUT_TENSORS, *SCORE_TENSORS)
        found = {name: self.standard(name, tensors[name]) for name in names}
        if "bias" in found:
            found["bias"] = found["bias"].detach().requires_grad_(self.request.needs_bias_grad)
        return MaskSpec.of(self.request.band, self.request.layout, found)

    def inputs(self, tensors: Tensors, origin: Origin) -> Inputs:
        """With a bias object, even where the caller's is not at hand."""
        inputs = inputs_of(self.request, tensors, origin)
        if origin is None:
            sizes = inputs.query.ndim, self.geometry.key_rows, inputs.query.shape[1]
            inputs.attn_bias = rebuild_bias(self.mask(tensors), *sizes)
        return inputs


def inputs_of(request: Request, tensors: Tensors, origin: Origin) -> Inputs:
    if isinstance(origin, Inputs):
        return copy.copy(origin)
    query, key, value = tensors["q"], tensors["k"], tensors["v"]
    if request.axes:
        check_types(query, key, value)
        query, key, value, origin = in_rank_five(query, key, value, origin, request.axes)
    arguments = query, key, value, without_causal_bias(origin, query, key), *request[:4]
    named = tensors.keys() & (*MODIFIERS, *ALL_SCALES)
    keywords = dict(request.numbers) | {name: tensors[name] for name in named}
    keywords.update(scale_block=request.scale_block, precision=request.precision)
    if "score_mod" in keywords:
        keywords["score_mod"] = ScoreFunction.of(keywords["score_mod"], tensors)
    if SCALE_SHIFT_TENSORS[0] in tensors:
        return InputsFp8(*arguments, *map(tensors.get, SCALE_SHIFT_TENSORS), **keywords)
    return Inputs(*arguments, **keywords)


def in_rank_five(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Any, axes: int
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """The arguments of a call with its heads on one axis. A mask class is for rank 5 already."""
    if axes < HEADS_FIRST:
        flat_heads.check_heads_last(query, key, value, axes)
    groups, given = flat_heads.groups_of(key, axes), (("q", query), ("k", key), ("v", value))
    q, k, v = (flat_heads.to_rank_five(name, x, axes, groups) for name, x in given)
    scores = q.shape[0], q.shape[2] * q.shape[3], q.shape[1], cache_rows(q, k)

    def converted(part: Any) -> Any:
        if isinstance(part, MaskedBias):
            return MaskedBias(converted(part.mask), converted(part.bias), base=part.base)
        if not isinstance(part, Tensor):
            return part
        flat_heads.check_mask(part, scores)
        return flat_heads.grouped(part, groups)

    return q, k, v, converted(attn_bias)


def in_standard_form(request: Request, tensors: Tensors) -> tuple[Request, Tensors]:
    """The same call as the operators take it."""
    lowering = Lowering.of(request, inputs_of(request, tensors, None))
    standard = {name: lowering.standard(name, x) for name, x in tensors.items()}
    return request._replace(axes=LENGTH_FIRST, is_lowered=True), standard


def examine(request: Request, tensors: Tensors, origin: Origin) -> tuple[Lowering, Question]:
    """Validates a call, and lowers it for the dispatcher."""
    with torch.set_grad_enabled(request.needs_gradient and not request.is_backward):
        inputs = inputs_of(request, tensors, origin)
        inputs._check_arguments(request.layout.page_size if request.layout else 0)
        if not request.is_lowered:
            lower(inputs.attn_bias, inputs.query, inputs.key)  # For its checks.
        lowering = Lowering.of(request, inputs)
        mask = lowering.mask(tensors)
        inputs._check_scores(mask)
    if request.is_backward and not request.axes:
        check_results(lowering.geometry.out_shape, inputs.device, tensors)
    if origin is None and mask.parts and _may_read_inputs(request):
        inputs = lowering.inputs(tensors, None)
    with torch.no_grad():
        problem = inputs._problem(lowering.geometry, mask)
    if (bias := problem.mask.bias) is not None:  # A copy made without a graph has lost the flag.
        bias = bias.detach().requires_grad_(request.needs_bias_grad)
        problem = problem._replace(mask=problem.mask._replace(bias=bias))
    if problem.score_mod is not None:
        function = ScoreFunction.of(problem.score_mod.expression, tensors, request.trained)
        problem = problem._replace(score_mod=function)
    if "max_scores" in tensors and not request.is_backward:
        problem = problem._replace(max_scores=lowering.lowered("max_scores", tensors["max_scores"]))
    target, settings = target_of(inputs.device), _overrides.parse(request.overrides).settings
    if settings.deterministic:
        problem = problem._replace(deterministic=True)
    if settings.has_compacted_keys:
        problem = problem._replace(has_compacted_keys=True)
    if spare := settings.spare_multiprocessors:
        target = dataclasses.replace(target, multiprocessors=max(target.multiprocessors - spare, 1))
    return lowering, Question(inputs, problem, target, request.needs_bias_grad, request.is_traced)


def _may_read_inputs(request: Request) -> bool:
    """Rebuilding a bias object waits for the device, so it is done only for ops that need one."""
    if (earlier := request.chosen[1]) is not None:
        return earlier._style.reads_inputs
    forced = _overrides.parse(request.overrides)[:2]
    return _registry.any_reads_inputs(request.forward, request.backward, *forced)
