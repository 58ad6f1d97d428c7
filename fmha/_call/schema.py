"""A call as the arguments of a `torch.library` operator, and back.

Exported programs hold these arguments, so their order and meaning are fixed. An option that has no
place among them travels in the last two: a list of tensors, and their names. One that is a
constant of the graph has no tensor, and follows those names as ``name=value``.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fmha._expressions.graph import Expression
from fmha._ops.base import OPS_BY_KEY
from fmha._spec.float8 import is_float8
from fmha._spec.mask import Band, LayoutForm
from fmha._spec.problem import Tensors
from fmha._spec.request import Request

SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? dense, Tensor? q_start, "
    "Tensor? k_start, Tensor? k_len, Tensor? pages, Tensor? seed, Tensor? k_scale_shift, "
    "Tensor? v_scale_shift, Tensor? cells, Tensor? by_query, Tensor? by_key, Tensor? range_start, "
    "Tensor? range_end, Tensor? slopes, Tensor? sinks, "
    "SymInt[] extents, SymInt[] band, str layout, float p, float? scale, "
    "float? softcap, ScalarType? output_dtype, bool is_partial, "
    "bool needs_gradient, bool needs_bias_grad, str forward_op, str backward_op, str overrides, "
    'Tensor[]? others=None, str other_names=""'
)
# fmha's names for the schema's tensors, which are in the standard form.
_TENSORS = (
    *("q", "k", "v", "bias", "dense", "q_start", "k_start", "k_len", "pages", "seed"),
    *("k_scale_shift", "v_scale_shift", "cells", "by_query", "by_key", "range_start", "range_end"),
    *("alibi_slopes", "sinks"),
)
_UNBOUNDED = -1


def to_arguments(request: Request, tensors: Tensors, leading: Sequence[str] = ()) -> list[Any]:
    """`leading` names the tensors that an operator takes ahead of the schema's."""
    layout, band, numbers = request.layout, request.band, dict(request.numbers)
    softcap, expression = numbers.pop("softcap", None), numbers.pop("score_mod", None)
    others = {name: x for name, x in tensors.items() if name not in (*leading, *_TENSORS)}
    others.update({name: as_number_tensor(x) for name, x in numbers.items() if name not in others})
    names = list(others)
    if request.scale_block is not None:
        names.append(f"scale_block={request.scale_block}")
    if request.precision is not None:
        names.append(f"precision={request.precision}")
    if expression is not None:
        names.append(f"score_mod={expression.to_text()}")
    if request.trained:
        names.append(f"trained={' '.join(map(str, request.trained))}")
    # Only the FP8 kernel saves time by it, and then gives the bits of an eager call.
    is_in_fp8 = request.precision is not None or is_float8(tensors["q"])
    if is_in_fp8 and not (request.wants_lse or request.needs_gradient):
        names.append("lse=unused")
    reaches = (
        [] if band is None else [_UNBOUNDED if x is None else x for x in (band.left, band.right)]
    )
    return [
        *[tensors.get(name) for name in (*leading, *_TENSORS)],
        # Symbolic, so that new lengths do not recompile.
        [] if layout is None else _extents(layout),
        [] if band is None else [*reaches, int(band.bottom_right)],
        "" if layout is None else layout.kind,
        *[None if x is None else float(x) for x in (request.p, request.scale, softcap)],
        *(request.output_dtype, request.is_partial),
        *(request.needs_gradient, request.needs_bias_grad),
        *["" if op is None else op._key for op in (request.forward, request.backward)],
        request.overrides,
        *((list(others.values()) or None, ",".join(names)) if names else ()),
    ]


def _extents(layout: LayoutForm) -> list[int]:
    """Those at the end are left out where they are 0."""
    sizes = [layout.max_q, layout.max_k, layout.page_size]
    if layout.is_stated:
        return [*sizes, layout.shared_prefix, 1]
    return sizes if layout.shared_prefix == 0 else [*sizes, layout.shared_prefix]


def from_arguments(
    arguments: Sequence[Any], leading: Sequence[str] = ()
) -> tuple[Request, Tensors]:
    count = len(leading) + len(_TENSORS)
    own = zip(_TENSORS, arguments[len(leading) : count], strict=True)
    tensors = {
        name: x for name, x in (*own, *zip(leading, arguments, strict=False)) if x is not None
    }
    # fmt: off
    (extents, reaches, kind, p, scale, softcap, output_dtype, is_partial, needs_gradient,
     needs_bias_grad, forward, backward, overrides, *others) = arguments[count:]
    # fmt: on
    constants = {}
    if len(others) == 2 and others[1]:
        names, values = others[1].split(","), others[0] or ()
        tensors.update(zip(names[: len(values)], values, strict=True))
        constants = dict(name.split("=") for name in names[len(values) :])
    band = layout = None
    if reaches:
        left, right, bottom_right = reaches
        # A symbolic reach is a real one, and its value may not be known yet.
        left, right = (None if isinstance(x, int) and x == _UNBOUNDED else x for x in (left, right))
        band = Band(left, right, bool(bottom_right))
    if kind:
        max_q, max_k, page_size, prefix, is_stated = (*extents, 0, 0)[:5]
        shares_starts = tensors.get("k_start") is tensors["q_start"]
        layout = LayoutForm(kind, max_q, max_k, page_size, shares_starts, prefix, bool(is_stated))
    ops = OPS_BY_KEY[forward] if forward else None, OPS_BY_KEY[backward] if backward else None
    numbers: list[tuple[str, Any]] = [] if softcap is None else [("softcap", softcap)]
    if "score_mod" in constants:
        numbers.append(("score_mod", Expression.from_text(constants["score_mod"])))
    is_backward = "grad_out" in leading
    request = Request(
        *(p, scale, output_dtype, is_partial, *ops, overrides),
        numbers=tuple(numbers),
        trained=tuple(map(int, constants.get("trained", "").split())),
        band=band,
        layout=layout,
        needs_gradient=needs_gradient,
        needs_bias_grad=needs_bias_grad,
        # A backward that names its forward may follow an eager one, whose dropout no graph carried.
        is_traced=not (is_backward and forward),
        scale_block=int(constants["scale_block"]) if "scale_block" in constants else None,
        precision=constants.get("precision"),
        wants_lse="lse" not in constants,
        is_backward=is_backward,
        chosen=(ops[0] if is_backward else None, None),
        per_head=is_backward,
    )
    return request, tensors


def as_number_tensor(number: Any) -> torch.Tensor:
    """How a number travels that has no place in the schema, or that a graph cannot know."""
    return torch.as_tensor(number, dtype=torch.float64, device="cpu")
