"""Turns FlexAttention's BlockMask into the lists and bit tiles of a call, and those into a slice's dense mask."""

import math
import sys
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from anyattn._attention import mask_mod, mask_program, mask_trace
from anyattn._attention.call import Call
from anyattn._torch.private import DEVICES_WITH_KERNELS, are_transforms_active, is_eager, may_be_replayed

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# Importing it takes seconds, and no BlockMask can exist before something else has.
FLEX = "torch.nn.attention.flex_attention"

_HIDDEN, _FULL = -1, -2

_Lists = tuple[Tensor, Tensor]  # counts and indices, each with four axes
_Pair = tuple[int, int]


class _Room(NamedTuple):
    """For the listed entries if they can be counted; else for every entry or for every block, whichever is less."""

    first_tiles: Tensor
    tiles: int
    by_entry: bool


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


def with_blocks(call: Call, mask: "BlockMask", *, is_compared: bool) -> Call:
    """The call gets copies of the lists, so the caller may change them before the backward.

    `is_compared` says that its tensors' bits must be the same if it is made again.
    """
    query, key, value, *_, options = call
    if reason := misfit(mask, query, key, value):
        raise ValueError(reason)
    lengths = query.shape[2], key.shape[2]
    size = min(mask.BLOCK_SIZE[0], max(lengths[0], 1)), min(mask.BLOCK_SIZE[1], max(lengths[1], 1))
    full = tiles = None
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = torch.cat(_read_lists(mask.full_kv_num_blocks, mask.full_kv_indices), 3)
    counts, indices = _read_lists(mask.kv_num_blocks, mask.kv_indices)
    if mask.mask_mod is sys.modules[FLEX].noop_mask or 0 in (*indices.shape, *query.shape[:2], lengths[1]):
        partial = _joined((counts, indices), counts)
    else:
        spread, lists = _samples_and_heads(query, key, value), (counts, indices)
        made = _run_program(mask.mask_mod, lists, spread, size, lengths, options.needs_backward, is_compared)
        partial, tiles = made or _run_in_torch(mask.mask_mod, lists, spread, size, lengths)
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


def _has_kernel(counts: Tensor) -> bool:
    """Not in a graph, whose tensors may later have other strides than its steps would hold."""
    if torch.compiler.is_compiling() or are_transforms_active() or may_be_replayed():
        return False
    return type(counts) is Tensor and counts.device.type in DEVICES_WITH_KERNELS


def _read_lists(counts: Tensor, indices: Tensor) -> _Lists:
    if _can_read(counts) and counts.numel() > 0:
        indices = indices[..., : max(int(counts.max()), 0)]
    axes = (None,) * (4 - indices.ndim)
    return _narrowed(counts.unsqueeze(-1)[axes]), _narrowed(indices[axes])


def _narrowed(numbers: Tensor) -> Tensor:
    """One that lies out of range stays so."""
    return numbers if numbers.dtype == torch.int32 else numbers.clamp(-1, 2**31 - 1).int()


def _joined(lists: _Lists, first_tiles: Tensor) -> Tensor:
    """Samples and heads that share lists may differ in their tiles."""
    counts, first_tiles = torch.broadcast_tensors(lists[0], first_tiles)
    return torch.cat((counts, first_tiles, lists[1].expand(*counts.shape[:3], -1)), 3)


def _room_for_tiles(lists: _Lists, apart: _Pair, columns: int) -> _Room:
    """`apart` are the samples and heads that `mask_mod` tells apart."""
    (counts, indices), (batch, heads, rows, width) = lists, lists[1].shape
    of_entries, of_blocks = (max(apart[0], batch), max(apart[1], heads), rows, width), (*apart, rows, columns)
    if _can_read(counts):
        counts = counts.expand(*of_entries[:3], 1).clamp(0, width)
        return _Room(counts.flatten().cumsum(0, dtype=torch.int32).view(counts.shape) - counts, int(counts.sum()), True)
    by_entry = math.prod(of_entries) < math.prod(of_blocks)
    sizes = of_entries if by_entry else of_blocks
    steps = (0, math.prod(sizes), width) if by_entry else (-1, -1 - math.prod(sizes), -columns)
    first_tiles = torch.arange(*steps, dtype=torch.int32, device=indices.device).view(*sizes[:3], 1)
    return _Room(first_tiles, math.prod(sizes), by_entry)


def _run_program(
    function: mask_mod.MaskMod, lists: _Lists, spread: _Pair, size: _Pair, lengths: _Pair, needs_backward: bool,
    zeroed: bool,
) -> tuple[Tensor, Tensor] | None:  # fmt: skip
    """The partial blocks and their tiles, if a kernel can make them."""
    if not _has_kernel(lists[0]) or (program := mask_trace.trace(function, lists[0].device)) is None:
        return None
    apart = spread[0] if program.reads_sample else 1, spread[1] if program.reads_head else 1
    room = _room_for_tiles(lists, apart, -(-lengths[1] // size[1]))
    partial, recipe = _joined(lists, room.first_tiles), mask_program.Recipe(program.steps, room.tiles, size, lengths)
    if (tiles := recipe.make_tiles(partial, zeroed)) is None:
        return None
    if needs_backward:
        mask_program.attach(tiles, recipe)
    return partial, tiles


def _run_in_torch(
    function: mask_mod.MaskMod, lists: _Lists, spread: _Pair, size: _Pair, lengths: _Pair
) -> tuple[Tensor, Tensor]:
    device, columns = lists[0].device, -(-lengths[1] // size[1])
    room = _room_for_tiles(lists, mask_mod.spread(function, *spread, device), columns)
    partial = _joined(lists, room.first_tiles)
    if _can_read(partial):
        *places, entry = (torch.arange(partial.shape[3] - 2, device=device) < partial[..., :1]).nonzero().unbind(1)
        places.append(partial[(*places, entry + 2)].long())
    elif room.by_entry:
        places = [*mask_mod.every_place(partial[..., 2:].shape, device)[:3], partial[..., 2:].flatten().long()]
    else:
        places = mask_mod.every_place((*room.first_tiles.shape[:3], columns), device)
    return partial, mask_mod.evaluate(function, places, size, lengths)
