"""Turns FlexAttention's BlockMask into the lists and bit tiles of a call, and those into a slice's dense mask."""

import math
import sys
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from anyattn._attention import mask_mod
from anyattn._attention.call import Call
from anyattn._attention.kept_tiles import Keeper
from anyattn._torch.private import is_eager

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# Importing it takes seconds, and no BlockMask can exist before something else has.
FLEX = "torch.nn.attention.flex_attention"

_FEWEST_KEPT_SCORES = 1 << 22  # fewer take no longer to evaluate than to look up
_KEEPING_GAIN = 8  # tiles that can be kept may be this many times as many as those that cannot
_HIDDEN, _FULL = -1, -2

_Lists = tuple[Tensor, Tensor]  # counts and indices, each with four axes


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
        first_tiles, tiles = _make_tiles(mask, (counts, indices), _samples_and_heads(query, key, value), size, lengths)
        counts, first_tiles = torch.broadcast_tensors(counts, first_tiles)
    partial = torch.cat((counts, first_tiles, indices.expand(*counts.shape[:3], -1)), 3)
    *given, _, _, backward, mask_gradient = options  # torch 2.6 cannot compile `_replace`
    options = type(options)(*given, *size, backward, mask_gradient)  # type: ignore[arg-type, call-arg]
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
        first = lists[..., 1:2]
        kinds = (first + entries).where(first >= 0, ~first + places) if has_tiles else torch.full_like(places, _FULL)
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


def _keeps_tiles(counts: Tensor) -> bool:
    return counts.is_cuda and is_eager(counts)


def _read_lists(counts: Tensor, indices: Tensor) -> _Lists:
    if _can_read(counts) and counts.numel() > 0:
        indices = indices[..., : max(int(counts.max()), 0)]
    axes = (None,) * (4 - indices.ndim)
    return _narrowed(counts.unsqueeze(-1)[axes]), _narrowed(indices[axes])


def _narrowed(numbers: Tensor) -> Tensor:
    """One that lies out of range stays so."""
    return numbers if numbers.dtype == torch.int32 else numbers.clamp(-1, 2**31 - 1).int()


def _make_tiles(
    mask: "BlockMask", lists: _Lists, spread: tuple[int, int], size: tuple[int, int], lengths: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Each partial list's first tile, and the tiles. Samples and heads that share lists may differ in `mask_mod`."""
    (counts, indices), device = lists, lists[0].device
    is_worth_keeping = _keeps_tiles(counts) and lengths[0] * lengths[1] > _FEWEST_KEPT_SCORES
    keeper = Keeper(mask, (spread, size, lengths), device) if is_worth_keeping else None
    if keeper is not None and (kept := keeper.find()) is not None:
        return kept
    apart = mask_mod.spread(mask.mask_mod, *spread, device)
    shape = max(apart[0], counts.shape[0]), max(apart[1], counts.shape[1]), counts.shape[2]
    counts, indices = counts.expand(*shape, -1), indices.expand(*shape, -1)
    grid = *apart, shape[2], -(-lengths[1] // size[1])

    def evaluate(*places: Tensor) -> Tensor:
        return mask_mod.evaluate(mask.mask_mod, places, size, lengths)

    def numbered(sizes: tuple[int, ...]) -> Tensor:
        return torch.arange(math.prod(sizes[:3]), dtype=torch.int32, device=device).view(*sizes[:3], 1) * sizes[3]

    if _can_read(counts):  # a tile for each entry
        counts = counts.clamp(0, indices.shape[3])
        *places, entry = (torch.arange(indices.shape[3], device=device) < counts).nonzero().unbind(1)
        first_tiles = counts.flatten().cumsum(0, dtype=torch.int32).view(counts.shape) - counts
        return first_tiles, evaluate(*places, indices[(*places, entry)].long())
    gain = _KEEPING_GAIN if keeper is not None and keeper.can_keep else 1
    if math.prod(grid) > gain * indices.numel():  # one for each entry that the lists have room for
        places = mask_mod.every_place(indices.shape, device)[:3]
        return numbered(indices.shape), evaluate(*places, indices.flatten().long())
    tiles = ~numbered(grid), evaluate(*mask_mod.every_place(grid, device))  # one for each block, whatever the lists
    if keeper is not None:
        keeper.keep(tiles)
    return tiles
