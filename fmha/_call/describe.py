"""Sorts a call's arguments into a `Request` and a dictionary of tensors.

Every call pays for this, so it checks nothing that a plan can check once. Dynamo traces it too.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from fmha._spec.formats import SCALE_SHIFT_TENSORS, check_scale_shift
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.scalars import python_number
from fmha._spec.scores import MODIFIERS
from fmha._spec.validation import check_tensors
from fmha.attn_bias._base import Bias
from fmha.attn_bias._lowering import as_given, gather
from fmha.dispatch._overrides import state, with_named_op
from fmha.dispatch._registry import split_ops

Tensor = torch.Tensor
_AS_GIVEN = (float, type(None))
_NO_BAND = (None,)
_new_request = functools.partial(tuple.__new__, Request)  # It runs no Python.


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
    wants_lse: bool = True,
    axes: int = 0,
    lowers: bool = False,
    may_pad: bool = False,
) -> tuple[Request, Tensors]:
    """`keywords` are the score modifiers and ``fp8_scale_shift``.

    With `lowers`, or a bias that `as_given` does not take, the mask is lowered here. That cannot be
    done with the heads first, so such a request only says that it should have been. `may_pad` is
    that of `gather`.
    """
    tensors: Tensors = {"q": query, "k": key, "v": value}
    forward, backward, overrides = None, None, state.text
    if isinstance(op, str):
        overrides = with_named_op(overrides, op)
    elif op is not None:
        forward, backward = split_ops(op)
    if type(p) is not float or type(scale) not in _AS_GIVEN:
        p, scale = python_number(p), python_number(scale)
    numbers = _sort_keywords(keywords, tensors) if keywords else ()

    given = _NO_BAND if attn_bias is None else None if lowers else as_given(attn_bias, tensors)
    band, layout = given and given[0], None
    if given is None and not axes:
        try:
            band, layout = gather(attn_bias, query, key, tensors, not lowers, may_pad)
        except Exception:
            check_tensors(query, key, value)  # A fault in these is the one to report.
            raise

    needs_gradient = needs_bias_grad = False
    if torch.is_grad_enabled():
        for x in tensors.values():
            needs_gradient = needs_gradient or x.requires_grad
        needs_bias_grad = "bias" in tensors and tensors["bias"].requires_grad
    # fmt: off
    return (Request._make if lowers else _new_request)((
        p, scale, output_dtype, is_partial, forward, backward, overrides, numbers, band, layout,
        lowers or given is None, type(attn_bias), axes, needs_gradient, needs_bias_grad, wants_lse,
        False, False, (None, None), False, True,
    )), tensors
    # fmt: on


def _sort_keywords(keywords: Mapping[str, Any], tensors: Tensors) -> tuple[tuple[str, Any], ...]:
    """Puts those that are tensors into `tensors`, and returns the others."""
    numbers = []
    for name, given in keywords.items():
        if name not in MODIFIERS and name != "fp8_scale_shift":
            known = ", ".join(MODIFIERS)
            raise TypeError(f"{name} is no argument of this call; the score modifiers are {known}.")
        if given is None:
            continue
        if name == "fp8_scale_shift":
            is_pair = isinstance(given, (tuple, list)) and len(given) == 2
            if not (is_pair and isinstance(given[0], Tensor) and isinstance(given[1], Tensor)):
                check_tensors(tensors["q"], tensors["k"], tensors["v"])
                check_scale_shift(given, tensors["q"], tensors["k"], tensors["v"])
            tensors[SCALE_SHIFT_TENSORS[0]], tensors[SCALE_SHIFT_TENSORS[1]] = given
        elif MODIFIERS[name].is_tensor and isinstance(given, Tensor):
            tensors[name] = given
        else:  # Validation refuses what is no number, or should have been a tensor.
            numbers.append((name, given if type(given) is float else python_number(given)))
    return tuple(numbers)
