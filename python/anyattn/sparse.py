"""Builders of FlexAttention's BlockMask, for `attention` or for compiled FlexAttention."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from anyattn._attention import check_tensor
from anyattn._attention.sliced import without_autocast
from anyattn._scalars import read_number

__all__ = ["causal_frames", "tile_order", "top_k", "top_p", "window_3d"]

_Device = torch.device | str | None


def top_k(query: Tensor, key: Tensor, k: int, *, block_size: int = 64, always: BlockMask | None = None) -> BlockMask:
    """Each block of queries sees the `k` blocks of keys whose means score highest with its own, as in VSA and SLA.

    Args:
        always: The blocks that this mask lists are kept too, whole.
    """
    scores = _pooled_scores(query, key, block_size)
    best = scores.topk(min(_read_count("k", k), scores.shape[3]), sorted=False).indices
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(3, best, True)
    return _of_chosen(chosen, query, key, block_size, always)


def top_p(
    query: Tensor, key: Tensor, p: float, *, block_size: int = 64, always: BlockMask | None = None,
    scale: float | None = None,
) -> BlockMask:  # fmt: skip
    """Each block of queries sees the fewest blocks that hold the share `p` of the softmax of the means, as in NABLA.

    Args:
        always: As for `top_k`.
        scale: As for `attention`.
    """
    if not 0 < (p := read_number("p", p)) <= 1:
        raise ValueError(f"p is {p}; it must be above 0 and at most 1")
    scores = _pooled_scores(query, key, block_size)
    scale = max(query.shape[3], 1) ** -0.5 if scale is None else read_number("scale", scale)
    weights, order = (scores * scale).softmax(3).sort(descending=True, stable=True)
    is_dropped = weights.cumsum(3) - weights >= (p if p < 1 else math.inf)  # a row with a NaN drops nothing
    return _of_chosen(torch.zeros_like(is_dropped).scatter(3, order, ~is_dropped), query, key, block_size, always)


def tile_order(grid: Sequence[int], tile: Sequence[int] = (4, 4, 4), *, device: _Device = None) -> Tensor:
    """The permutation that puts a video's tokens tile by tile: tokens[:, order]. `order.argsort()` undoes it.

    Tokens start in the order (frames, height, width), whose sizes are `grid`. Tiles that its edges cut short come last.
    """
    return _tiles(_read_sizes("grid", grid), _read_sizes("tile", tile))[0].to(device or torch.get_default_device())


def window_3d(
    grid: Sequence[int], window: Sequence[int], tile: Sequence[int] = (4, 4, 4), *, device: _Device = None
) -> BlockMask:
    """Sliding tile attention, for tokens in `tile_order`: each tile sees the `window` of tiles around it.

    At the grid's edges the window moves inward. A block has as many tokens as a tile.
    """
    grid, window, tile = _read_sizes("grid", grid), _read_sizes("window", window), _read_sizes("tile", tile)
    sees = torch.ones(1, 1, dtype=torch.bool, device="cpu")
    for tokens, width, side in zip(grid, window, tile, strict=True):
        places = torch.arange(-(-tokens // side), device="cpu")
        first = (places - width // 2).clamp(0, max(len(places) - width, 0))[:, None]
        sees = torch.kron(sees, (places >= first) & (places < first + width))
    return _of_groups(_tiles(grid, tile)[1], sees, math.prod(tile), device)


def causal_frames(
    frames: int, frame_tokens: int, *, chunk: int = 1, past: int | None = None, block_size: int = 128,
    device: _Device = None,
) -> BlockMask:  # fmt: skip
    """Each `chunk` of frames sees itself and the `past` chunks before it, or all of them. Frames follow each other."""
    frames, frame_tokens = _read_count("frames", frames), _read_count("frame_tokens", frame_tokens)
    groups = torch.arange(frames * frame_tokens, device="cpu") // (_read_count("chunk", chunk) * frame_tokens)
    sees = torch.ones(-(-frames // chunk), -(-frames // chunk), dtype=torch.bool, device="cpu").tril()
    if past is not None:
        sees = sees.triu(-_read_count("past", past, least=0))
    return _of_groups(groups, sees, _read_count("block_size", block_size), device)


def _read_count(name: str, value: Any, least: int = 1) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None
    if count < least:
        raise ValueError(f"{name} is {count}; it must be at least {least}")
    return count


def _read_sizes(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    if not hasattr(sizes, "__len__") or len(sizes) != 3:
        raise ValueError(f"{name} is {sizes!r}; it must have three sizes, (frames, height, width)")
    return tuple(_read_count(f"a size of {name}", size) for size in sizes)


def _pooled_scores(query: Tensor, key: Tensor, block_size: int) -> Tensor:
    block_size = _read_count("block_size", block_size)
    check_tensor("query", query)
    check_tensor("key", key)
    fits = query.ndim == key.ndim == 4 and key.shape[0] in (1, query.shape[0]) and query.shape[3] == key.shape[3]
    if not fits or key.shape[1] == 0 or query.shape[1] % key.shape[1] != 0:
        raise ValueError(
            f"query has shape {tuple(query.shape)} and key {tuple(key.shape)}; they must be (batch, heads, tokens, "
            "head size), and differ only in their tokens or by grouped heads"
        )

    def means(tokens: Tensor) -> Tensor:
        whole = tokens.shape[2] // block_size
        parts = [tokens[:, :, : whole * block_size].unflatten(2, (whole, block_size))]
        if tokens.shape[2] % block_size != 0:
            parts.append(tokens[:, :, None, whole * block_size :])
        return torch.cat([part.mean(3, dtype=torch.float32) for part in parts], 2)

    keys = means(key.detach()).repeat_interleave(query.shape[1] // key.shape[1], 1)
    with without_autocast(query):
        return means(query.detach()) @ keys.mT


def _of_chosen(chosen: Tensor, query: Tensor, key: Tensor, block_size: int, always: BlockMask | None) -> BlockMask:
    lengths = query.shape[2], key.shape[2]
    if always is not None:
        if not isinstance(always, BlockMask):
            raise TypeError(f"always is a {type(always).__name__}; it must be a BlockMask")
        if tuple(always.seq_lengths) != lengths or tuple(always.BLOCK_SIZE) != (block_size, block_size):
            raise ValueError(
                f"always is for {always.seq_lengths} tokens in blocks of {always.BLOCK_SIZE}, "
                f"but the call has {lengths} in blocks of {block_size}"
            )
        chosen = chosen | always.to_dense()[..., : chosen.shape[3]].bool()
    return _block_mask(torch.zeros_like(chosen), chosen, block_size, lengths, noop_mask)


def _tiles(grid: Sequence[int], tile: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The order, and in that order each token's tile. Whole tiles come first, so that each of them fills a block."""
    tiles = torch.zeros((), dtype=torch.int64, device="cpu")
    for tokens, side in zip(grid, tile, strict=True):
        tiles = tiles[..., None] * -(-tokens // side) + torch.arange(tokens, device="cpu") // side
    tiles = tiles.flatten()
    is_short = tiles.bincount() < math.prod(tile)
    order = (tiles + is_short[tiles] * len(is_short)).argsort(stable=True)
    return order, tiles[order]


def _of_groups(groups: Tensor, sees: Tensor, block_size: int, device: _Device) -> BlockMask:
    """Query i sees key j if sees[groups[i], groups[j]]. The blocks are sorted out without a look at each score."""
    tokens, device = len(groups), device or torch.get_default_device()
    members = torch.zeros(-(-tokens // block_size), len(sees), dtype=torch.float32, device="cpu")
    members[torch.arange(tokens, device="cpu") // block_size, groups] = 1
    shows, hides = ((members @ pairs.float() @ members.T > 0)[None, None] for pairs in (sees, ~sees))
    partial, full, groups, sees = shows & hides, ~hides, groups.to(device), sees.to(device)

    def mask_mod(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees[groups[query], groups[key]]

    elements = mask_mod if partial.any() else noop_mask
    return _block_mask(partial.to(device), full.to(device), block_size, (tokens, tokens), elements)


def _block_mask(
    partial: Tensor, full: Tensor, block_size: int, lengths: tuple[int, int], mask_mod: Callable[..., Tensor]
) -> BlockMask:
    def lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks.to(torch.int8).contiguous()
        return blocks.sum(3, dtype=torch.int32), blocks.argsort(dim=3, descending=True, stable=True).int()

    by_query, by_key = (*lists(partial), *lists(full)), (*lists(partial.mT), *lists(full.mT))
    return BlockMask(lengths, *by_query, *by_key, (block_size, block_size), mask_mod)
