"""Merging the results of attention over separate chunks of the keys."""

from collections.abc import Sequence

import torch

from fmha._merge import fused, pytorch
from fmha._merge.parts import Chunks
from fmha._merge.validation import Rows, as_chunks, checked_merge


def merge_attentions(
    attn_split: Chunks,
    lse_split: Chunks,
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
    *,
    layout: str = "bshd",
    rows: Sequence[Rows] | None = None,
    seqlens: Sequence[int] | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attention over all the keys, from `memory_efficient_attention_partial` on each chunk.

    On a GPU one kernel reads every chunk where it lies and sums in float32. Differentiable in
    both arguments. A row that no chunk saw a key for gives 0 and ``-inf``.

    Args:
        attn_split: Outputs, with any strides: a sequence, or stacked on a leading axis.
        lse_split: Their log-sum-exps ``[B, (G,) H, M]``, likewise.
        write_lse: With False, the second result is None. For inference only.
        output_dtype: By default the first chunk's.
        layout: The axes of an output. "bshd" is ``[B, M, (G,) H, K]`` and "sbhd" is
            ``[M, B, (G,) H, K]``. "thd" is ``[M, (G,) H, K]``, with no ``B`` in the LSE either.
        rows: For each chunk, the rows of the result that it holds: None for all, a slice or,
            with `seqlens`, a list with a slice of each sequence.
        seqlens: The lengths of the sequences that are packed along ``M``. With them, an LSE may
            also be padded by sequence: ``[sequences, (G,) H, at least the longest]``.

    Returns:
        The output, contiguous in `layout`, and its LSE without padding.

    Raises:
        ValueError: A chunk does not fit the others. The message names it and the axis.
    """
    outs, lses = as_chunks("attn_split", attn_split), as_chunks("lse_split", lse_split)
    plan = checked_merge(outs, lses, output_dtype, layout, rows, seqlens)
    out_tensors, lse_tensors = fused.tensors_of(outs), fused.tensors_of(lses)
    needs_gradient = torch.is_grad_enabled() and any(
        x.requires_grad for x in (*out_tensors, *lse_tensors)
    )
    if needs_gradient and not write_lse:
        raise ValueError(
            "write_lse=False is for inference, but a chunk requires grad. Leave write_lse=True, "
            "or call under torch.no_grad()."
        )
    merged = None
    if fused.can_run(out_tensors, lse_tensors, plan.out_shape) and fused.is_dense_enough(plan):
        arguments = plan, outs, lses, write_lse, needs_gradient
        merged = fused.attempt(out_tensors[0].device, lambda: fused.merge_chunks(*arguments))
    out, lse = merged or pytorch.merge_chunks(plan, outs, lses)
    return out, lse.to(lse_tensors[0].dtype) if write_lse else None
