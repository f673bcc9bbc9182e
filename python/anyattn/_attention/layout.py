"""Brings SDPA's dtypes, ranks and broadcasts to what the passes take, and lays out results.

The passes take four axes: (batch, heads, tokens, channels).
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from anyattn import _native
from anyattn._attention.call import TENSORS, Call, Results
from anyattn._native import are_plain
from anyattn._torch.private import dual_level, is_any_autocast_enabled, may_be_replayed

_Tensors = Sequence[Tensor | None]


def evaluate(call: Call, run: Callable[[Call], Results]) -> Results:
    """Runs any call as calls with four axes. The state is given only if it had them."""
    if is_any_autocast_enabled() or not (call.query.is_cuda or call.query.is_cpu):  # "any" leaves out MPS
        call = autocast(call)
    if has_four_axes(call):
        return run(call)
    calls, leading = split_into_calls(call)
    outputs, lses, _ = zip(*map(run, calls), strict=True)
    return _join(outputs, leading), _join(lses, leading) if call.options.return_lse else None, None


def has_four_axes(call: Call) -> bool:
    """And query, key and value broadcast along none."""
    query, key, value, mask = call.query.shape, call.key.shape, call.value.shape, call.mask
    ready = len(query) == len(key) == len(value) == 4 and (mask is None or mask.ndim == 4)
    ready = ready and query[0] == key[0] == value[0] and key[1] == value[1]
    return ready and (query[1] == key[1] or (call.options.enable_gqa and key[1] > 0))


def autocast(call: Call) -> Call:
    query, key, value, mask = call[:4]
    device_type = "cuda" if query.is_cuda else "cpu" if query.is_cpu else query.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return call
    dtype = torch.get_autocast_dtype(device_type)
    if query.dtype is key.dtype is value.dtype is dtype and (mask is None or mask.dtype in (torch.bool, dtype)):
        return call
    _check_inputs(call)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    mask = None if mask is None else _keeping_expanded(cast, mask)
    return Call(cast(query), cast(key), cast(value), mask, *call[4:])


def empty_in_order(like: Tensor, channels: int) -> Tensor:
    """A dense tensor with unit last stride, whose other axes have the sizes and the memory order of `like`."""
    strides = like.stride()
    # Broadcast axes have no order of their own, so they keep their place.
    placed = [axis for axis in range(3) if strides[axis] != 0]
    outermost_first = iter(sorted(placed, key=lambda axis: -strides[axis]))
    order = [next(outermost_first) if axis in placed else axis for axis in range(4)]
    return torch.empty_permuted((*like.shape[:3], channels), order, dtype=like.dtype, device=like.device)


def compact(mask: Tensor) -> Tensor:
    """Shrinks expanded axes to size 1, so that a cast or a copy does not write them out."""
    if may_be_replayed() or 0 not in mask.stride():
        return mask
    if mask.requires_grad and torch.is_grad_enabled():
        return mask  # each element has a gradient of its own
    return mask[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in mask.stride())]


def private_copy(name: str, tensor: Tensor) -> Tensor:
    """One that the caller cannot change, and that stays expanded."""
    check_storage(name, tensor)
    return _keeping_expanded(Tensor.clone, tensor)


def check_storage(name: str, tensor: Tensor | None) -> None:
    """The binding checks what it reads, but torch's copies and casts do not."""
    if tensor is not None and not is_compiling() and not may_be_replayed() and are_plain((tensor,)):
        _native.check_storage(name, tensor)
        if dual_level() >= 0 and (tangent := _tangent_of(tensor)) is not None:
            _native.check_storage(f"{name}'s tangent", tangent)


def split_into_calls(call: Call) -> tuple[list[Call], tuple[int, ...]]:
    """Gives calls whose results, joined along the batch, are the whole result, and that result's leading shape."""
    query, key, value, mask = call[:4]
    given = (query, key, value)
    ranks = (query.ndim, key.ndim, value.ndim)
    if min(ranks) < 2:
        raise ValueError(f"{_shapes(*given)} each need at least two axes, (tokens, head size)")
    rank = max(ranks)
    if mask is not None and mask.ndim > rank:
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}, with more axes than {_shapes(*given)}")
    _check_inputs(call)
    query, key, value = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    query, key, value = _match_heads(query, key, value, call.options.enable_gqa, given)
    batch = [_broadcast(sizes) for sizes in zip(query.shape[:-3], key.shape[:-3], value.shape[:-3], strict=True)]
    if min(batch) < 0:
        raise ValueError(f"{_shapes(*given)} differ in batch size; on each leading axis the sizes must be equal or 1")
    query, key, value = (_with_batch(tensor, batch) for tensor in (query, key, value))
    if mask is not None:
        mask = _with_rank(mask, query.ndim)
        if any(size != 1 and size != wanted for size, wanted in zip(mask.shape, batch, strict=False)):
            raise ValueError(f"attn_mask has shape {tuple(mask.shape)}, whose batch is not that of {_shapes(*given)}")
    parts = _flatten_batch(query, key, value, mask)
    seeds = [call.seed + index if index and call.seed is not None else call.seed for index in range(len(parts))]
    options = call.options._replace(enable_gqa=True)  # a broadcast key head is now a group's
    starts, blocks = (call.query_starts, call.key_starts), (call.full_blocks, call.partial_blocks, call.tiles)
    calls = [Call(*part, *starts, seed, *blocks, options) for part, seed in zip(parts, seeds, strict=True)]
    leading = (*batch, query.shape[-3])
    return calls, leading[len(leading) + 2 - rank :]


def map_samples(run: Callable[..., _Tensors], count: int, axes: Sequence[int | None], tensors: _Tensors) -> _Tensors:
    """vmap for a function of a call's tensors, and of others with a batch. The results have the samples first."""
    stacked = [
        tensor if tensor is None else tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(tensors, axes, strict=True)
    ]
    query, mask = stacked[0], stacked[3]
    assert query is not None
    batch = query.shape[1]
    # The samples join the batch, unless that would renumber dropout's draws or write a mask out.
    joins = all(tensor is None for tensor in stacked[4:TENSORS])
    if mask is not None and batch > 1 and (axes[3] is None or mask.shape[1] == 1):
        joins = joins and axes[3] is None and mask.shape[1] == 1 and mask.dtype == torch.bool
        stacked[3] = mask.expand(-1, batch, -1, -1, -1) if joins else mask
    if joins:
        results = run(*(tensor if tensor is None else tensor.flatten(0, 1) for tensor in stacked))
        return [result if result is None else result.unflatten(0, (count, batch)) for result in results]
    samples = [run(*(tensor if tensor is None else tensor[index] for tensor in stacked)) for index in range(count)]
    return [None if parts[0] is None else torch.stack(parts) for parts in zip(*samples, strict=True)]


def _tangent_of(tensor: Tensor) -> Tensor | None:
    try:
        tangent: Tensor | None = unpack_dual(tensor).tangent
    except RuntimeError:  # below autograd and under vmap, torch cannot say
        return None
    return tangent


def _keeping_expanded(copy: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    smaller = compact(tensor)
    return copy(tensor) if smaller is tensor else copy(smaller).expand(tensor.shape)


def _check_inputs(call: Call) -> None:
    for name, tensor in zip(("query", "key", "value", "attn_mask"), call[:4], strict=True):
        check_storage(name, tensor)


def _join(parts: Sequence[Tensor], leading: tuple[int, ...]) -> Tensor:
    whole = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return whole if whole.shape[:2] == leading else whole.reshape(*leading, *whole.shape[2:])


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


def _flatten_batch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> list[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    if query.ndim == 4:
        return [(query, key, value, mask)]
    smaller = None if mask is None else compact(mask)
    if smaller is None or math.prod(smaller.shape[:-3]) in (1, math.prod(query.shape[:-3])):
        mask = None if mask is None or smaller is None else smaller.flatten(0, -4).expand(-1, *mask.shape[-3:])
        return [(query.flatten(0, -4), key.flatten(0, -4), value.flatten(0, -4), mask)]
    # The mask is broadcast along some batch axes only, and flattening them would write it out.
    assert mask is not None
    masks = mask.expand(query.shape[0], *mask.shape[1:]).unbind()
    if not masks:
        return _flatten_batch(query, key, value, mask.new_empty(*query.shape[:-3], *mask.shape[-3:]))
    parts = zip(query.unbind(), key.unbind(), value.unbind(), masks, strict=True)
    return [call for part in parts for call in _flatten_batch(*part)]
