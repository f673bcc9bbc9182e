"""Random BlockMasks, each beside the dense mask that it stands for."""

import torch
from torch.nn.attention.flex_attention import BlockMask


def lists_of(chosen):
    """In random order, with rubbish past each count."""
    counts = chosen.sum(-1, dtype=torch.int32)
    indices = (chosen + torch.rand(chosen.shape, device=chosen.device) / 2).argsort(descending=True).int()
    rubbish = torch.randint_like(indices, -(2**31), 2**31 - 1)
    return counts, indices.where(torch.arange(chosen.shape[-1], device=chosen.device) < counts[..., None], rubbish)


def make_mask(partial, full, size, lengths, mask_mod=None):
    return BlockMask.from_kv_blocks(
        *lists_of(partial), *(() if full is None else lists_of(full)), BLOCK_SIZE=size, mask_mod=mask_mod,
        seq_lengths=lengths,
    )  # fmt: skip


def spread(blocks, size, lengths):
    return blocks.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)[..., : lengths[0], : lengths[1]]


def random_mask(lists, lengths, size, elements=None, device="cpu"):
    """`lists` and `elements` are the (batch, heads) of the lists and of what `mask_mod` reads. One row is empty."""
    draws = torch.rand(*lists, -(-lengths[0] // size[0]), -(-lengths[1] // size[1]), device=device)
    if draws.shape[2] > 2:
        draws[0, 0, 1] = 1
    partial, full = draws < 0.3, (draws >= 0.3) & (draws < 0.6)
    if elements is None:
        return make_mask(partial, full, size, lengths), spread(partial | full, size, lengths)
    shown = torch.rand(*elements, *lengths, device=device) < 0.6

    def mask_mod(sample, head, query, key):
        return shown[sample if elements[0] > 1 else 0, head if elements[1] > 1 else 0, query, key]

    dense = spread(full, size, lengths) | (spread(partial, size, lengths) & shown)
    return make_mask(partial, full, size, lengths, mask_mod), dense


def dense_of(mask, batch=1, heads=1):
    """What compiled FlexAttention shows: the full blocks, and of the partial ones what `mask_mod` keeps."""
    from torch.nn.attention.flex_attention import create_mask

    device = mask.kv_indices.device

    def listed(counts, indices):
        columns = torch.arange(-(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1]), device=device)
        is_entry = torch.arange(indices.shape[-1], device=device) < counts[..., None]
        return spread(
            ((indices[..., None] == columns) & is_entry[..., None]).any(-2), mask.BLOCK_SIZE, mask.seq_lengths
        )

    dense = listed(mask.kv_num_blocks, mask.kv_indices) & create_mask(
        mask.mask_mod, batch, heads, *mask.seq_lengths, device
    )
    return dense if mask.full_kv_indices is None else dense | listed(mask.full_kv_num_blocks, mask.full_kv_indices)
