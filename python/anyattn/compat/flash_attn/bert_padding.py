"""Between padded batches and packed sequences."""

import torch
from torch import Tensor


def index_first_axis(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of (batch, tokens, ...) that either (batch, tokens) mask keeps.

    Gives them, their indices in the flattened batch, the sequences' offsets, the longest length, and how many tokens of
    each sequence `attention_mask` keeps.
    """
    if attention_mask.shape != hidden_states.shape[:2]:
        shapes = tuple(attention_mask.shape), tuple(hidden_states.shape[:2])
        raise ValueError("attention_mask has shape {}; it must be the (batch, tokens) of {}".format(*shapes))
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    indices = kept.flatten().nonzero().squeeze(1)
    lengths = kept.sum(1, dtype=torch.int32)
    starts = torch.cat((lengths.new_zeros(1), lengths.cumsum(0, dtype=torch.int32)))
    packed = index_first_axis(hidden_states.flatten(0, 1), indices)
    return packed, indices, starts, int(lengths.max()), used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *padded.shape[1:])
