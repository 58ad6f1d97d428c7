"""Refuses a layout that does not fit the rows of the query and the key."""

import torch

from fmha._spec.mask import Layout, MaskPart
from fmha._spec.sequences import check_sequences

Tensor = torch.Tensor


def check_totals(
    kind: MaskPart, q_total: int | None, k_total: int | None, queries: int, keys: int
) -> None:
    """A total is the last start, or None if unknown. A cache may have rows to spare."""
    if q_total is not None and q_total != queries:
        raise ValueError(
            f"attn_bias describes {q_total} query rows, but query has {queries}; the mask must "
            "account for every row"
        )
    if k_total is None or kind is MaskPart.PAGED:
        return
    if k_total != keys if kind is MaskPart.PACKED else k_total > keys:
        fix = "account for every row" if kind is MaskPart.PACKED else "fit in the cache"
        raise ValueError(
            f"attn_bias describes {k_total} key rows, but key has {keys}; the mask must {fix}"
        )


def check_layout(layout: Layout, queries: int, keys: int) -> None:
    """It reads the layout's tensors."""
    k_total = None if layout.k_start is None else int(layout.k_start[-1])
    check_totals(layout.kind, int(layout.q_start[-1]), k_total, queries, keys)
    if first := int(layout.q_start[0]):
        raise ValueError(
            f"attn_bias starts its first sequence at query row {first}; q_seqinfo.seqstart must "
            f"rise from 0 to {queries}"
        )
    check_sequences(layout, queries, keys)


def checked_when_run(layout: Layout, queries: int, keys: int) -> Layout:
    """For a traced call on a CPU: the graph runs `check_layout` on each call's values."""
    kind, q_start, k_start, k_len, _, max_k, pages, page_size, *_ = layout
    sizes = [queries, keys, max_k, page_size]
    checked = _checked_starts(q_start, k_start, k_len, pages, sizes, kind.name)
    k_start = checked if k_start is q_start else k_start
    paging = pages, page_size, layout.shared_prefix
    return Layout(kind, checked, k_start, k_len, layout.max_q, max_k, *paging)


@torch.library.custom_op("fmha::checked_starts", mutates_args=())
def _checked_starts(
    q_start: Tensor,
    k_start: Tensor | None,
    k_len: Tensor | None,
    pages: Tensor | None,
    sizes: list[int],
    kind: str,
) -> Tensor:
    """A copy of `q_start`, since a graph drops an operator whose result nothing uses."""
    queries, keys, max_k, page_size = sizes
    if q_start.is_cpu:  # An exported program may have been moved to a GPU.
        layout = Layout(MaskPart[kind], q_start, k_start, k_len, queries, max_k, pages, page_size)
        check_layout(layout, queries, keys)
    return q_start.clone()


_checked_starts.register_fake(lambda q_start, *_: torch.empty_like(q_start))
