"""Finds the sequences that a layout's tensors describe impossibly.

Lengths and page tables can be rewritten on the device, where no host check sees them. A sequence is
*broken* when its queries or keys run backwards or leave their tensor, when its keys overflow their
slot or their row of the page table, or when a page that holds one of its keys is not in the cache.

On a CPU that is a `ValueError`. On a GPU nothing is read back: the sequence reads no key, its
output, LSE and query gradient are NaN, and the other sequences are unaffected. Kernels apply the
same rule themselves, and extend it to a sequence that exceeds a `Layout` bound which they rely on.
"""

import torch

from fmha._spec.mask import Layout, MaskPart

Tensor = torch.Tensor


def key_spans(layout: Layout) -> tuple[Tensor, Tensor]:
    """Int64 ``[S]``: the position of each sequence's first key, and the one after its last."""
    starts = None if layout.k_start is None else layout.k_start.long()
    if layout.k_len is None:
        assert starts is not None
        return starts[:-1], starts[1:]
    stored = layout.k_len.long()
    begin = torch.zeros_like(stored) if starts is None else starts[: layout.num_sequences]
    return begin, stored if layout.kind is MaskPart.PAGED else begin + stored


def query_boundaries(layout: Layout, rows: int) -> Tensor:
    """Int64 ``[S + 1]``, within the tensor.

    One that lies outside breaks the sequences on both sides. It takes the value of the one before
    it, or `rows` if it is the last, so that those two claim nobody else's rows.
    """
    starts = layout.q_start.long()
    is_inside = (starts >= 0) & (starts <= rows)
    source = (torch.arange(starts.shape[0], device=starts.device) * is_inside).cummax(0).values
    moved = (starts * is_inside)[source]
    return torch.cat([moved[:-1], starts[-1:].masked_fill(~is_inside[-1:], rows)])


def owned_rows(layout: Layout, rows: int) -> Tensor:
    """Bool ``[rows]``: False after the last sequence."""
    return torch.arange(rows, device=layout.q_start.device) < query_boundaries(layout, rows)[-1]


def broken_sequences(layout: Layout, query_rows: int, key_rows: int) -> Tensor:
    """Bool ``[S]``, on the layout's device and without waiting for it."""
    broken = _bad_queries(layout, query_rows) | _bad_keys(layout, key_rows)
    return broken if layout.pages is None else broken | _bad_pages(layout, key_rows).any(1)


def check_sequences(layout: Layout, query_rows: int, key_rows: int) -> None:
    """Raises `ValueError` for the first broken sequence. It reads the layout's tensors."""
    for (s,) in _bad_queries(layout, query_rows).nonzero()[:1].tolist():
        first, last = layout.q_start[s : s + 2].tolist()
        rule = "q_seqinfo.seqstart must rise from 0 to"
        rule = "cu_seqlens_q must rise from 0 to at most" if layout.is_stated else rule
        raise ValueError(
            f"attn_bias gives sequence {s} the query rows {first}:{last}, but query has "
            f"{query_rows}; {rule} that number"
        )
    for (s,) in _bad_keys(layout, key_rows).nonzero()[:1].tolist():
        begin, end = (int(x[s]) for x in key_spans(layout))
        room = f"key has {key_rows} rows"
        if layout.kind is MaskPart.PADDED:
            room = f"its slot holds {layout.max_k} and {room}"
        elif layout.pages is not None:
            room = f"its pages hold {layout.pages.shape[1] * layout.page_size}"
        raise ValueError(
            f"attn_bias gives sequence {s} the keys {begin}:{end}, but {room}; correct its start "
            "or length in k_seqinfo"
        )
    if layout.pages is not None:
        for s, column in _bad_pages(layout, key_rows).nonzero()[:1].tolist():
            raise ValueError(
                f"block_tables[{s}, {column}] is {int(layout.pages[s, column])}, but key holds "
                f"{key_rows // layout.page_size} pages of {layout.page_size} rows"
            )
    if layout.is_stated:
        _check_statement(layout, key_rows)


def _check_statement(layout: Layout, key_rows: int) -> None:
    """What the caller of ``from_cu_seqlens`` promised, beyond sequences that fit the tensors."""
    if first := int(layout.q_start[0]):
        raise ValueError(
            f"cu_seqlens_q starts at {first}; it must be 0 and then the running sum of the lengths"
        )
    begin, end = key_spans(layout)
    for name, what, lengths, bound in (
        ("max_seqlen_q", "queries", layout.q_start.diff(), layout.max_q),
        ("max_seqlen_k", "keys", end - begin, layout.max_k),
    ):
        for (s,) in (lengths > bound).nonzero()[:1].tolist():
            raise ValueError(
                f"attn_bias gives sequence {s} {int(lengths[s])} {what}, but {name} is {bound}; "
                "state a bound that holds for every sequence"
            )
    if layout.kind is MaskPart.GAPPY and layout.k_start is not None:
        last = int(layout.k_start[-1])
        if not 0 <= last <= key_rows:
            raise ValueError(
                f"kv_seqstarts ends with {last}; it must end with a number of key rows, of which "
                f"key has {key_rows}"
            )


def _bad_queries(layout: Layout, rows: int) -> Tensor:
    begin, end = layout.q_start[:-1], layout.q_start[1:]
    return (begin < 0) | (end < begin) | (end > rows)


def _bad_keys(layout: Layout, rows: int) -> Tensor:
    begin, end = key_spans(layout)
    limit = rows if layout.pages is None else layout.pages.shape[1] * layout.page_size
    bad = (begin < 0) | (end < begin) | (end > limit)
    return bad | (end - begin > layout.max_k) if layout.kind is MaskPart.PADDED else bad


def _bad_pages(layout: Layout, rows: int) -> Tensor:
    """Bool, shaped as the table. Entries that hold no key of the sequence may be anything."""
    assert layout.pages is not None
    table, size = layout.pages, layout.page_size
    begin, end = (x[:, None] for x in key_spans(layout))
    first = torch.arange(table.shape[1], device=table.device) * size
    used = (first < end) & (first + size > begin) & (end > begin)
    return used & ((table < 0) | (table >= rows // size))
