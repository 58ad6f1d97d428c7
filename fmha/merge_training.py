"""xFormers' interface for training through a merge.

`fmha.memory_efficient_attention_partial` and `fmha.merge_attentions` are differentiable
themselves, so new code needs only those.
"""

from collections.abc import Callable
from typing import Any

import torch

from fmha._api.attention import memory_efficient_attention_partial
from fmha._call import autocast
from fmha._merge import merge_attentions
from fmha._ops.base import AttentionOp, FwOpType
from fmha.attn_bias._base import Bias

__all__ = ["Partial", "memory_efficient_attention_partial_autograd", "merge_attentions_autograd"]


class Partial:
    """Attention over one chunk of the keys. `placeholder` is accepted, and not needed."""

    def __init__(
        self, attn: torch.Tensor, lse: torch.Tensor, placeholder: torch.Tensor | None = None
    ) -> None:
        self._attn = attn
        self._lse = lse
        self._result_dtype = attn.dtype  # A partial output is held wider than its merge.

    def is_bmghk(self) -> bool:
        return self._attn.ndim == 5

    def apply(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "Partial":
        """Runs `fn`, which must leave the last axis alone, on the output and on the LSE.

        For that, the LSE is arranged as the output is: ``[B, M, (G,) H, 1]``.
        """
        lse = fn(self._lse.movedim(-1, 1).unsqueeze(-1))
        changed = Partial(fn(self._attn), lse.squeeze(-1).movedim(1, -1))
        if changed._attn.dtype == self._attn.dtype:
            changed._result_dtype = self._result_dtype
        return changed


def memory_efficient_attention_partial_autograd(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOpType | str | None = None,
    output_dtype: torch.dtype | None = None,
    **modifiers: Any,
) -> Partial:
    """`fmha.memory_efficient_attention_partial`, with its results in a `Partial`."""
    partial = Partial(
        *memory_efficient_attention_partial(
            query, key, value, attn_bias, p, scale, op=op, output_dtype=output_dtype, **modifiers
        )
    )
    # An empty query shows the dtype that autocast gave the inputs, at no cost.
    partial._result_dtype = (
        output_dtype or autocast.cast_inputs(*[query.new_empty(0, 0, 0)] * 3)[0].dtype
    )
    return partial


def merge_attentions_autograd(*partials: Partial) -> torch.Tensor:
    """The output of attention over the keys of all the `partials`.

    It has the dtype that `memory_efficient_attention` would give the first of them.
    """
    if not partials:
        raise ValueError("No partials to merge; give at least one.")
    outs, lses = [x._attn for x in partials], [x._lse for x in partials]
    return merge_attentions(outs, lses, output_dtype=partials[0]._result_dtype)[0]
