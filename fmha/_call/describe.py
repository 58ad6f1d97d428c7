"""Sorts a call's arguments into a `Request` and a dictionary of tensors. Dynamo traces this too.

Only `sort` runs in every call, so it checks nothing that a plan can check once.
"""

from collections.abc import Mapping
from typing import Any

import torch

from fmha._call.schema import as_number_tensor
from fmha._spec import float8
from fmha._spec.float8 import ALL_SCALES
from fmha._spec.formats import SCALE_SHIFT_TENSORS, check_scale_shift
from fmha._spec.functions import ScoreFunction, captured_numbers
from fmha._spec.problem import Tensors
from fmha._spec.request import LENGTH_FIRST, Request
from fmha._spec.scalars import is_numpy, python_number
from fmha._spec.scores import MODIFIERS
from fmha._spec.validation import check_tensors
from fmha.attn_bias._base import Bias
from fmha.attn_bias._lowering import as_given, gather, page_size_of
from fmha.dispatch._overrides import Settings, state, with_rule
from fmha.dispatch._registry import split_ops

Tensor = torch.Tensor
_NO_MASK = None, None
# The keyword by which fmha's own functions pass `Problem.max_scores`, as a list of one tensor. An
# operator changes none of its arguments, so its result takes that one's place.
MAX_SCORES = "_max_scores"
_OTHER_KEYWORDS = ("fp8_scale_shift", *ALL_SCALES, *float8.OPTIONS, MAX_SCORES)
# The forward and the backward op, or else a rule; then a `Request` from `numbers` to `bias_type`.
Sorted = tuple[Any, Any, str | Settings | None, Any, Any, Any, bool, type]


def describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias,
    p: float,
    scale: float | None,
    op: Any,
    output_dtype: torch.dtype | None,
    keywords: Mapping[str, Any] | None,
    is_partial: bool = False,
    lowers: bool = False,
    may_pad: bool = False,
) -> tuple[Request, Tensors]:
    """`keywords` are the score modifiers and those of formats. See `sort` for the last two."""
    tensors: Tensors = {"q": query, "k": key, "v": value}
    rest = sort(attn_bias, op, keywords, tensors, LENGTH_FIRST, lowers, may_pad)
    options = p, scale, output_dtype, is_partial, True, LENGTH_FIRST, rest
    return request_of(tensors, *options), tensors


def sort(
    attn_bias: Bias,
    op: Any,
    keywords: Mapping[str, Any] | None,
    tensors: Tensors,
    axes: int,
    lowers: bool = False,
    may_pad: bool = False,
) -> Sorted:
    """Adds the tensors in these arguments to `tensors`, and returns all else that they say.

    With `lowers`, or a bias that `as_given` does not take, the mask is lowered here. That cannot be
    done with the heads on one axis, so the result then only says that it should have been.
    `may_pad` is that of `gather`.
    """
    forward, backward, rule = None, None, op
    if op is not None and not isinstance(op, (str, Settings)):
        (forward, backward), rule = split_ops(op), None
    numbers = _sort_keywords(keywords, tensors, attn_bias) if keywords else ()
    given = _NO_MASK if attn_bias is None else None if lowers else as_given(attn_bias, tensors)
    band, layout = given or _NO_MASK
    if given is None and not axes:
        query, key = tensors["q"], tensors["k"]
        try:
            band, layout = gather(attn_bias, query, key, tensors, not lowers, may_pad)
        except Exception:
            # A fault in these is the one to report.
            check_tensors(query, key, tensors["v"], page_size_of(attn_bias))
            raise
    return forward, backward, rule, numbers, band, layout, lowers or given is None, type(attn_bias)


def request_of(
    tensors: Tensors,
    p: float,
    scale: float | None,
    output_dtype: torch.dtype | None,
    is_partial: bool,
    wants_lse: bool,
    axes: int,
    rest: Sorted | None,
) -> Request:
    """It also reads the rules of `force` and `disable`, and whether gradients are enabled."""
    rest = rest or sort(None, None, None, tensors, axes)
    forward, backward, rule, numbers, band, layout, is_lowered, bias_type = rest
    overrides = state.text if rule is None else with_rule(state.text, rule)
    trained = [name for name, x in tensors.items() if torch.is_grad_enabled() and x.requires_grad]
    options = {name: x for name, x in numbers if name in float8.OPTIONS}
    numbers = tuple((name, x) for name, x in numbers if name not in options)
    return Request(
        python_number(p), python_number(scale), output_dtype, is_partial, forward, backward,
        overrides, numbers, band, layout, is_lowered, bias_type, axes,
        needs_gradient=bool(trained), needs_bias_grad="bias" in trained, wants_lse=wants_lse,
        trained=captured_numbers(trained), **options,
    )  # fmt: skip


def _sort_keywords(
    keywords: Mapping[str, Any], tensors: Tensors, attn_bias: Bias
) -> tuple[tuple[str, Any], ...]:
    """Puts those that are tensors into `tensors`, and returns the others."""
    numbers = []
    for name, given in keywords.items():
        if name not in MODIFIERS and name not in _OTHER_KEYWORDS:
            known = ", ".join(MODIFIERS)
            raise TypeError(f"{name} is no argument of this call; the score modifiers are {known}.")
        if given is None:
            continue
        if name == "fp8_scale_shift":
            is_pair = isinstance(given, (tuple, list)) and len(given) == 2
            if not (is_pair and isinstance(given[0], Tensor) and isinstance(given[1], Tensor)):
                check_tensors(tensors["q"], tensors["k"], tensors["v"], page_size_of(attn_bias))
                check_scale_shift(given, tensors["q"], tensors["k"], tensors["v"])
            tensors[SCALE_SHIFT_TENSORS[0]], tensors[SCALE_SHIFT_TENSORS[1]] = given
        elif name == "score_mod":
            if (expression := _expression_of(given, tensors)) is not None:
                numbers.append((name, expression))
        elif name == MAX_SCORES:
            tensors["max_scores"] = given[0]
        elif name in float8.OPTIONS:
            numbers.append((name, float8.checked_option(name, given)))
        elif name in ALL_SCALES:
            tensors[name] = _scale_tensor(name, given, tensors["q"], tensors["k"])
        elif MODIFIERS[name].is_tensor and isinstance(given, Tensor):
            tensors[name] = given
        else:  # Validation refuses what is no number, or should have been a tensor.
            numbers.append((name, given if type(given) is float else python_number(given)))
    return tuple(numbers)


def _expression_of(score_mod: Any, tensors: Tensors) -> Any:
    """Its captured tensors join `tensors`. Under Dynamo it stays a function until the operator."""
    if torch.compiler.is_dynamo_compiling():
        return score_mod
    function = ScoreFunction.traced(score_mod, tensors["q"].device)
    tensors.update(function.tensors())
    return None if function.changes_nothing else function.expression


def _scale_tensor(name: str, scale: Any, query: Tensor, key: Tensor) -> Tensor:
    """A number travels as a tensor too, so that one plan serves layers whose numbers differ."""
    float8.check_is_scaled(name, query, key)
    if not torch.compiler.is_compiling():
        return float8.on_device(name, scale, key.device)
    if isinstance(scale, Tensor):
        return scale
    # These are on the host. The operator checks the value, and finds its constant on the device.
    if is_numpy(scale):
        return as_number_tensor(scale)
    float8.check_is_number(name, scale)
    return torch.ones((), dtype=torch.float64, device="cpu") * scale  # As a factor it is no guard.
