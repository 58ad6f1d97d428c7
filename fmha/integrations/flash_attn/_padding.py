"""``flash_attn.bert_padding``: between padded batches and packed tokens.

The number of tokens depends on a mask's values, so the two functions that unpad wait for a GPU.
"""

import torch

Tensor = torch.Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, with `values` in the rows that `indices` lists."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens that either mask keeps, as `_packed` gives them, and each row's count in use."""
    is_used = attention_mask != 0
    is_kept = is_used if unused_mask is None else is_used | (unused_mask != 0)
    return *_packed(hidden_states, is_kept, is_kept.sum(1)), is_used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the second argument lists the lengths of that row's sequences, then zeros."""
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, is_kept, lengths[lengths != 0])


def _packed(states: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """The tokens, their rows in the flattened batch, the sequences' starts, and the longest."""
    if states.shape[:2] != is_kept.shape:
        raise ValueError(
            f"hidden_states is {list(states.shape)} and the mask is {list(is_kept.shape)}; the "
            "mask must have the first two of those axes."
        )
    indices = is_kept.flatten().nonzero()[:, 0]
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    starts = lengths.cumsum(0, dtype=torch.int32)
    return states.flatten(0, 1).index_select(0, indices), indices, starts, int(lengths.max())
