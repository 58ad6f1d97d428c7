"""Score modifiers: what may happen to ``scale * q . k`` before the softmax, beside the mask.

A modifier has one name throughout: as a keyword, a field of `Inputs` and `Problem`, and a field of
the kernels' C structs. The framework handles all of them alike, from their records in `MODIFIERS`.
"""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import torch

from fmha._spec.functions import ScoreMod, check_is_function
from fmha._spec.mask import Layout
from fmha._spec.sinks import sinks_gradient

Tensor = torch.Tensor
_SMALLEST_SOFTCAP = 1e-20  # Kernels divide by it in float32.


class Scores(TypedDict, total=False):
    """The modifiers of one call. `fmha.memory_efficient_attention` defines them."""

    softcap: float | None
    score_mod: ScoreMod | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None


class Modifier(NamedTuple):
    label: str  # In reports. A number's value fills the braces.
    declared_by: str | None  # The attribute of an op that takes it. None if every op can.
    check: Callable[[Any, Tensor, Layout | None], None]  # Given the query and the layout.
    # A tensor reaches ops as contiguous float32 [G, H], or [sequences or 1, G, H].
    is_tensor: bool = False
    by_sequence: bool = False
    # From the tensor, the output, the LSE and the gradients of those two.
    gradient: Callable[..., Tensor] | None = None

    def lower(self, x: Tensor, *heads: int) -> Tensor:
        rows = (x.numel() // max(math.prod(heads), 1),) if self.by_sequence else ()
        return x.reshape(*rows, *heads).float().contiguous()


def _check_softcap(softcap: object, query: Tensor, layout: Layout | None) -> None:
    if not isinstance(softcap, (float, int, numbers.Real)):
        raise TypeError(f"softcap must be a float or None, not {type(softcap).__name__}.")
    if not _SMALLEST_SOFTCAP <= float(softcap) <= 1 / _SMALLEST_SOFTCAP:
        raise ValueError(
            f"softcap must be from {_SMALLEST_SOFTCAP:g} to {1 / _SMALLEST_SOFTCAP:g}, not "
            f"{softcap}. For no cap, pass None."
        )


def _check_slopes(slopes: Tensor, query: Tensor, layout: Layout | None) -> None:
    heads, shape = tuple(query.shape[2:-1]), tuple(slopes.shape)
    count = math.prod(heads)
    sequences = query.shape[0] if layout is None else layout.num_sequences
    if shape == heads or shape == (count,):
        return
    if not shape or not (shape[1:] == heads or shape[1:] == (count,)):
        raise ValueError(
            f"alibi_slopes has shape {list(shape)}, but a query of {list(query.shape)} needs "
            f"{list(heads or (1,))}, a slope for each of its heads, or "
            f"{[sequences, *(heads or (1,))]}."
        )
    if shape[0] != 1 and shape[0] != sequences:
        raise ValueError(
            f"alibi_slopes has shape {list(shape)}, whose axis 0 (sequences) must have size 1 "
            f"or {sequences}: a row for each {'batch entry' if layout is None else 'sequence'}."
        )


def _check_sinks(sinks: Tensor, query: Tensor, layout: Layout | None) -> None:
    heads = tuple(query.shape[2:-1])
    if sinks.shape != heads and sinks.shape != (math.prod(heads),):
        raise ValueError(
            f"sinks has shape {list(sinks.shape)}, but a query of {list(query.shape)} needs "
            f"{list(heads or (1,))}: one score for each head."
        )


MODIFIERS = {
    "softcap": Modifier("softcap {:g}", "SUPPORTS_SOFTCAP", _check_softcap),
    # A `Request` has its expression, and `Inputs` and a `Problem` a `ScoreFunction`.
    "score_mod": Modifier("score function", "SUPPORTS_SCORE_MOD", check_is_function),
    "alibi_slopes": Modifier("ALiBi", "SUPPORTS_ALIBI", _check_slopes, True, by_sequence=True),
    "sinks": Modifier("sinks", None, _check_sinks, True, gradient=sinks_gradient),
}


def scores_of(holder: object) -> dict[str, Any]:
    """The modifiers that an `Inputs` or a `Problem` has."""
    found = {name: getattr(holder, name) for name in MODIFIERS}
    return {name: value for name, value in found.items() if value is not None}


def check_scores(scores: Mapping[str, Any], query: Tensor, layout: Layout | None) -> None:
    for name, value in scores.items():
        modifier = MODIFIERS[name]
        if modifier.is_tensor:
            _check_tensor(name, value, query)
        modifier.check(value, query, layout)


def _check_tensor(name: str, x: object, query: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor or None, not {type(x).__name__}.")
    if x.device != query.device or not x.is_floating_point():
        raise ValueError(
            f"{name} is {x.dtype} on {x.device}; it must be floating point and on the query's "
            f"device, {query.device}."
        )
    if MODIFIERS[name].gradient is None and x.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but gets no gradient. Pass {name}.detach(), or learn it "
            "through a bias tensor."
        )
