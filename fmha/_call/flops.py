"""What the operators count for in `torch.utils.flop_counter.FlopCounterMode`.

As PyTorch does for its own attention, this counts each query against every key of its sequence,
whatever a mask hides. So a model's figure is the same on either.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from fmha._call import operators
from fmha._call.schema import from_arguments
from fmha._spec.formats import output_size
from fmha._spec.mask import MaskSpec
from fmha._spec.memory import are_plain
from fmha._spec.sequences import key_spans


def _formula(operator: operators.Operator, by_key: int, by_value: int) -> Callable[..., int]:
    """For a pass with so many matrix products along the key's head, and along the value's."""

    def count(*arguments: Any, out_val: object = None) -> int:
        request, tensors = from_arguments(arguments, operator.leading)
        query, keys = tensors["q"], tensors["k"].shape[1]
        layout = MaskSpec.of(None, request.layout, tensors).layout
        if layout is None:
            pairs = query.shape[0] * query.shape[1] * keys
        elif are_plain((layout.q_start,)) and not layout.q_start.is_meta:
            begin, end = key_spans(layout)
            pairs = int((layout.q_start.diff() * (end - begin)).sum())
        else:
            pairs = query.shape[1] * layout.max_k
        columns = by_key * query.shape[-1] + by_value * output_size(query, tensors["v"])
        return 2 * pairs * math.prod(query.shape[2:-1]) * columns

    return count


def _register(flop_counter: Any) -> None:
    forwards = (operators.attention, 1, 1), (operators.attention_and_max, 1, 1)
    derivatives = (operators.attention_and_tangents, 3, 3), (operators.attention_backward, 3, 2)
    for operator, *products in *forwards, *derivatives:
        packet = getattr(torch.ops.fmha, operator.name)
        flop_counter.register_flop_formula(packet, get_raw=True)(_formula(operator, *products))


def register() -> None:
    """Once the counter is imported: doing that here would import Triton for every user."""
    wrapt.register_post_import_hook(_register, "torch.utils.flop_counter")
