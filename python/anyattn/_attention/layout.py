"""Brings SDPA's ranks and broadcasts to the four axes (batch, heads, tokens, channels), and lays out results."""

import math

import torch
from torch import Tensor

from anyattn._attention.call import Call, Options


def empty_in_order(like: Tensor, channels: int) -> Tensor:
    """A dense tensor with unit last stride, whose other axes have the sizes and the memory order of `like`."""
    strides, shape = like.stride(), like.shape
    if strides[3] == 1 and shape[3] == channels and strides[0] > 1 and strides[1] > 1 and strides[2] > 1:
        return torch.empty_like(like)
    # Broadcast axes have no order of their own, so they keep their place.
    placed = [axis for axis in range(3) if strides[axis] != 0]
    outermost_first = iter(sorted(placed, key=lambda axis: -strides[axis]))
    order = [next(outermost_first) if axis in placed else axis for axis in range(4)]
    return torch.empty_permuted((*shape[:3], channels), order, dtype=like.dtype, device=like.device)


def compact(mask: Tensor) -> Tensor:
    """Shrinks expanded axes to size 1, so that a cast or a copy does not write them out."""
    if 0 not in mask.stride():
        return mask
    if mask.requires_grad and torch.is_grad_enabled():
        return mask  # each element has a gradient of its own
    return mask[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in mask.stride())]


def split_into_calls(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, enable_gqa: bool
) -> tuple[list[Call], tuple[int, ...]]:
    """Gives calls whose results, joined along the batch, are the whole result, and that result's leading shape."""
    given = (query, key, value)
    ranks = (query.ndim, key.ndim, value.ndim)
    if min(ranks) < 2:
        raise ValueError(f"{_shapes(*given)} each need at least two axes, (tokens, head size)")
    rank = max(ranks)
    if mask is not None and mask.ndim > rank:
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}, with more axes than {_shapes(*given)}")
    query, key, value = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    query, key, value = _match_heads(query, key, value, enable_gqa, given)
    batch = [_broadcast(sizes) for sizes in zip(query.shape[:-3], key.shape[:-3], value.shape[:-3], strict=True)]
    if min(batch) < 0:
        raise ValueError(f"{_shapes(*given)} differ in batch size; on each leading axis the sizes must be equal or 1")
    query, key, value = (_with_batch(tensor, batch) for tensor in (query, key, value))
    if mask is not None:
        _check_mask(mask, (*query.shape[:-1], key.shape[-2])[-rank:])
        mask = _with_rank(compact(mask), query.ndim)
    leading = (*batch, query.shape[-3])
    return _flatten_batch(query, key, value, mask, options), leading[len(leading) + 2 - rank :]


def _shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.ndim)] if tensor.ndim < rank else tensor


def _broadcast(sizes: tuple[int, ...]) -> int:
    """The size that these broadcast to, or -1."""
    result = 1
    for size in sizes:
        if size != 1:
            if result != 1 and size != result:
                return -1
            result = size
    return result


def _match_heads(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, given: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    heads, key_heads, value_heads = query.shape[-3], key.shape[-3], value.shape[-3]
    if enable_gqa and heads > 0 and key_heads > 0 and value_heads > 0:
        if heads % key_heads != 0 or heads % value_heads != 0:
            raise ValueError(f"query's {heads} heads must be a multiple of key's and of value's, in {_shapes(*given)}")
    else:
        heads = _broadcast((heads, key_heads, value_heads))
        if heads < 0:
            raise ValueError(f"{_shapes(*given)} differ in number of heads; pass enable_gqa=True to share keys")
    shared = key_heads if key_heads == value_heads else heads
    return _with_heads(query, heads), _with_heads(key, shared), _with_heads(value, shared)


def _with_batch(tensor: Tensor, batch: list[int]) -> Tensor:
    return tensor if list(tensor.shape[:-3]) == batch else tensor.expand(*batch, -1, -1, -1)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[-3] == heads:
        return tensor
    if tensor.shape[-3] == 1:
        return tensor.expand(*tensor.shape[:-3], heads, -1, -1)
    return tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)


def _check_mask(mask: Tensor, full: tuple[int, ...]) -> None:
    for size, wanted in zip(mask.shape, full[len(full) - mask.ndim :], strict=True):
        if size != 1 and size != wanted:
            raise ValueError(
                f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to (..., heads, queries, keys) = "
                f"{full}; each of its sizes must be 1 or the full size"
            )


def _flatten_batch(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> list[Call]:
    if query.ndim == 4:
        return [Call(query, key, value, mask, options)]
    if mask is None or math.prod(mask.shape[:-3]) in (1, math.prod(query.shape[:-3])):
        flat_mask = None if mask is None else mask.flatten(0, -4)
        return [Call(query.flatten(0, -4), key.flatten(0, -4), value.flatten(0, -4), flat_mask, options)]
    # The mask is broadcast along some batch axes only, and flattening them would write it out.
    masks = mask.expand(query.shape[0], *mask.shape[1:]).unbind()
    if not masks:
        return _flatten_batch(query, key, value, mask.expand(*query.shape[:-3], -1, -1, -1), options)
    parts = zip(query.unbind(), key.unbind(), value.unbind(), masks, strict=True)
    return [call for part in parts for call in _flatten_batch(*part, options)]
