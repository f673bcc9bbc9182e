"""Turns FlexAttention's BlockMask into the lists and bit tiles of a call, and those into a slice's dense mask.

include/anyattn/anyattn.h defines the tiles. Nothing is kept between calls, as `mask_mod` may read anything.
"""

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from anyattn._attention.call import Call
from anyattn._torch.private import is_eager

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# Importing it takes seconds, and no BlockMask can exist before something else has.
FLEX = "torch.nn.attention.flex_attention"

# Scores for which `mask_mod` runs at once.
_CPU_SCORES = 1 << 20
_ACCELERATOR_SCORES = 1 << 25
_HIDDEN, _FULL = -1, -2

_Lists = tuple[Tensor, Tensor]  # counts and indices, each with four axes


class _ScalarIndices(TorchFunctionMode):
    """`mask_mod` indexes tensors with scalar ones, which torch would read as numbers. Under vmap they have many."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            tensor, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if indices and all(isinstance(index, (Tensor, int)) for index in indices):
                given = [x if isinstance(x, Tensor) else torch.full((), x, device=tensor.device) for x in indices]
                # Traced, vmap's rule fails on indices with no axis.
                found = torch.ops.aten.index.Tensor(tensor, [x if x.ndim else x.unsqueeze(0) for x in given])
                return found if any(x.ndim for x in given) else found.squeeze(0)
        return func(*args, **(kwargs or {}))


def is_block_mask(mask: object) -> bool:
    return not isinstance(mask, Tensor) and FLEX in sys.modules and isinstance(mask, sys.modules[FLEX].BlockMask)


def misfit(mask: "BlockMask", query: Tensor, key: Tensor, value: Tensor) -> str:
    """Why the mask is not one for these tensors; empty if it is."""
    if query.ndim != 4 or key.ndim != 4 or value.ndim != 4:
        return "with a BlockMask, query, key and value must be (batch, heads, tokens, head size)"
    (batch, heads), queries, keys = _samples_and_heads(query, key, value), query.shape[2], key.shape[2]
    if mask.seq_lengths[0] != queries or mask.seq_lengths[1] != keys:
        return f"the BlockMask is for {mask.seq_lengths} queries and keys, but the call has {(queries, keys)}"
    if min(mask.BLOCK_SIZE) < 1:
        return f"the BlockMask's BLOCK_SIZE is {mask.BLOCK_SIZE}; both sides must be at least 1"
    rows = -(-queries // mask.BLOCK_SIZE[0])
    for counts, indices in (mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices):
        if counts is None or indices is None:
            continue
        if counts.device != query.device or indices.device != query.device:
            return f"the BlockMask is on {indices.device} but query is on {query.device}; move it with its `to`"
        if counts.dtype not in (torch.int32, torch.int64) or indices.dtype not in (torch.int32, torch.int64):
            return f"the BlockMask's counts are {counts.dtype} and its indices {indices.dtype}; cast them to int32"
        sizes = (1, 1, 1, *counts.shape)[-3:]
        fits = (sizes[0] == 1 or sizes[0] == batch) and (sizes[1] == 1 or sizes[1] == heads) and sizes[2] == rows
        if not fits or counts.ndim > 3 or indices.shape[:-1] != counts.shape:
            return (
                f"the BlockMask has counts of shape {tuple(counts.shape)} and indices of shape {tuple(indices.shape)}, "
                f"but (batch, heads, rows of blocks) is {(batch, heads, rows)}; only the first two may be 1"
            )
    return ""


def with_blocks(call: Call, mask: "BlockMask") -> Call:
    """The call gets copies of the lists, so the caller may change them before the backward."""
    query, key, value, *_, options = call
    if reason := misfit(mask, query, key, value):
        raise ValueError(reason)
    lengths = query.shape[2], key.shape[2]
    size = min(mask.BLOCK_SIZE[0], max(lengths[0], 1)), min(mask.BLOCK_SIZE[1], max(lengths[1], 1))
    full = tiles = None
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = torch.cat(_read_lists(mask.full_kv_num_blocks, mask.full_kv_indices), 3)
    counts, indices = _read_lists(mask.kv_num_blocks, mask.kv_indices)
    first_tiles = counts
    if mask.mask_mod is not sys.modules[FLEX].noop_mask and 0 not in (*indices.shape, *query.shape[:2], lengths[1]):
        spread = _spread(mask.mask_mod, counts, *_samples_and_heads(query, key, value))
        counts, indices = counts.expand(*spread, -1, -1), indices.expand(*spread, -1, -1)
        first_tiles, places = _number_tiles(counts, indices)
        tiles = _evaluate(mask.mask_mod, places, size, lengths)
    partial = torch.cat((counts, first_tiles, indices), 3)
    *given, _, _, backward, mask_gradient = options  # torch 2.6 cannot compile `_replace`
    options = type(options)(*given, *size, backward, mask_gradient)
    return Call(query, key, value, None, None, None, None, full, partial, tiles, options)


def outside_blocks(call: Call, queries: tuple[slice, slice, slice], keys: slice) -> Tensor:
    """The scores of one slice that the lists hide. Entries that lie out of range list nothing."""
    assert call.partial_blocks is not None
    height, width, device = call.options.block_queries, call.options.block_keys, call.query.device
    samples, heads, tokens = queries
    rows, columns = slice(tokens.start // height, -(-tokens.stop // height)), -(-call.key.shape[2] // width)

    def table(lists: Tensor, header: int, has_tiles: bool) -> Tensor:
        lists = lists[samples if len(lists) > 1 else slice(None), heads if lists.shape[1] > 1 else slice(None), rows]
        indices, entries = lists[..., header:].long(), torch.arange(lists.shape[3] - header, device=device)
        places = indices.where((entries < lists[..., :1]) & (indices >= 0) & (indices < columns), columns)
        kinds = lists[..., 1:2] + entries if has_tiles else torch.full_like(places, _FULL)
        return places.new_full((*places.shape[:3], columns + 1), _HIDDEN).scatter(3, places, kinds)[..., :columns]

    kinds = table(call.partial_blocks, 2, call.tiles is not None)
    if call.full_blocks is not None:
        kinds = kinds.where(table(call.full_blocks, 1, False) != _FULL, _FULL)
    row, key = (torch.arange(span.start, span.stop, device=device) for span in (tokens, keys))
    kinds = kinds.index_select(2, row // height - rows.start)
    if call.tiles is None:
        return (kinds != _FULL).index_select(3, key // width)
    words = call.tiles[kinds.clamp(min=0), (row % height).unsqueeze(1)]
    words = words.masked_fill((kinds == _HIDDEN).unsqueeze(4), 0).masked_fill((kinds == _FULL).unsqueeze(4), -1)
    word = words.flatten(3).index_select(3, key // width * words.shape[4] + key % width // 32)
    return word & (1 << key % width % 32).int() == 0


def _samples_and_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int]:
    batch, heads = (max(query.shape[axis], key.shape[axis], value.shape[axis]) for axis in (0, 1))
    return batch, heads


def _can_read(counts: Tensor) -> bool:
    """Elsewhere reading would wait for a device, or write this mask's values into a graph."""
    return counts.is_cpu and is_eager(counts)


def _read_lists(counts: Tensor, indices: Tensor) -> _Lists:
    if _can_read(counts) and counts.numel() > 0:
        indices = indices[..., : max(int(counts.max()), 0)]
    axes = (None,) * (4 - indices.ndim)
    return _narrowed(counts.unsqueeze(-1)[axes]), _narrowed(indices[axes])


def _narrowed(numbers: Tensor) -> Tensor:
    """One that lies out of range stays so."""
    return numbers if numbers.dtype == torch.int32 else numbers.clamp(-1, 2**31 - 1).int()


def _spread(mask_mod: Any, counts: Tensor, batch: int, heads: int) -> tuple[int, int]:
    """The samples and heads that need tiles of their own. Those that share lists may still differ in `mask_mod`."""
    if counts.shape[0] == batch and counts.shape[1] == heads:
        return batch, heads
    samples, each_head, first = (torch.arange(size, device=counts.device) for size in (batch, heads, 1))
    of_sample = torch.vmap(mask_mod, (None, 0, None, None))
    with _ScalarIndices():  # vmap expands its result along an argument that the function does not use
        strides = torch.vmap(of_sample, (0, None, None, None))(samples, each_head, first[0], first[0]).stride()
    return counts.shape[0] if strides[0] == 0 else batch, counts.shape[1] if strides[1] == 0 else heads


def _number_tiles(counts: Tensor, indices: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Gives each list's first tile, and each tile's sample, head, row and column.

    Where the counts cannot be read, every entry that the lists have room for gets a tile.
    """
    entries = torch.arange(indices.shape[3], device=counts.device)
    if _can_read(counts):
        counts = counts.clamp(0, indices.shape[3])
        *places, entry = (entries < counts).nonzero().unbind(1)
        first_tiles = counts.flatten().cumsum(0, dtype=torch.int32).view(counts.shape) - counts
        return first_tiles, [*places, indices[(*places, entry)].long()]
    axes = [torch.arange(size, device=counts.device) for size in counts.shape[:3]]
    places = [place.flatten() for place in torch.meshgrid(*axes, entries, indexing="ij")[:3]]
    first_tiles = torch.arange(counts.numel(), dtype=torch.int32, device=counts.device) * indices.shape[3]
    return first_tiles.view(counts.shape), [*places, indices.flatten().long()]


def _evaluate(mask_mod: Any, places: list[Tensor], size: tuple[int, int], lengths: tuple[int, int]) -> Tensor:
    """`mask_mod` sees no position outside the tensors, as it may index others with them."""
    width, device = -(-size[1] // 32) * 32, places[0].device
    in_tile = torch.vmap(torch.vmap(mask_mod, (None, None, None, 0)), (None, None, 0, None))

    def tiles_at(sample: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        queries = (row[:, None] * size[0] + torch.arange(size[0], device=device)).clamp(0, lengths[0] - 1)
        keys = (column[:, None] * size[1] + torch.arange(width, device=device)).clamp(0, lengths[1] - 1)
        with _ScalarIndices():
            visible = torch.vmap(in_tile)(sample, head, queries, keys)
        return _pack(visible.bool())

    if is_compiling():  # the compiler fuses it all, and stores only the bits
        return tiles_at(*places)
    step = max(1, (_CPU_SCORES if device.type == "cpu" else _ACCELERATOR_SCORES) // (size[0] * width))
    return torch.cat([tiles_at(*part) for part in zip(*(place.split(step) for place in places), strict=True)])


def _pack(visible: Tensor) -> Tensor:
    if not (visible.is_cpu and is_eager(visible)):
        bits = (1 << torch.arange(32, device=visible.device)).int()
        return (visible.unflatten(2, (-1, 32)) * bits).sum(3, dtype=torch.int32)
    # Ten times as fast: the product gathers the lowest bits of eight bytes in its highest byte.
    return ((visible.contiguous().view(torch.int64) * 0x0102040810204080) >> 56).to(torch.int8).view(torch.int32)
