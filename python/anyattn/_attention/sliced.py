"""The `sliced` back end: torch operations over slices of the queries, for every device, dtype and option.

A slice holds whole rows of scores, so its softmax is the plain one. The backward computes each slice's weights again,
which keeps memory linear in length. Both passes are themselves differentiable.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._attention.call import Call, Gradients
from anyattn._attention.dropout import kept_weights
from anyattn._attention.layout import empty_in_order

# Scores in one slice: few enough for a CPU's cache, and enough to hide an accelerator's launches.
CPU_SCORES = 1 << 20
ACCELERATOR_SCORES = 1 << 25


class _Slice(NamedTuple):
    queries: tuple[slice, slice, slice]  # indexes (batch, heads, tokens) of query
    keys: tuple[slice, slice, slice]  # the same of key and value


class _Weights(NamedTuple):
    probabilities: Tensor
    lse: Tensor
    hidden: Tensor | None
    tanh: Tensor | None  # of the scores over the softcap


def forward(call: Call) -> tuple[Tensor, Tensor]:
    """Gives the output, and the log-sum-exp with its rounding residual along a last axis."""
    query, value, seed = call.query, call.value, call.seed
    zero = _zero_from(query, call.key, value, call.mask)
    output = _filled_in_order(zero, query, value.shape[3])
    lse = zero.new_full(query.shape[:3], -math.inf, dtype=torch.float32) + zero.float()
    with _without_autocast(query):
        for part in _slices(call):
            weights = _weights(call, part)
            kept = weights.probabilities
            if seed is not None:
                kept = kept * _dropout_factors(call, part, seed)
            output[part.queries] = _times(kept, _widen(value[part.keys])).to(output.dtype)
            lse[part.queries] = weights.lse.float()
    return output, torch.stack((lse, torch.zeros_like(lse)), -1)


def tangents(
    call: Call, of_query: Tensor | None, of_key: Tensor | None, of_value: Tensor | None, of_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Gives the tangents of the output and of the log-sum-exp.

    With P the probabilities, F the dropout factors and dS the scores' tangent:
        dlse = rowsum(P dS)        dO = (F P (dS - dlse)) V + (F P) dV
    """
    query, key, value = call[:3]
    zero = _zero_from(query, of_query, of_key, of_value, of_mask)
    of_output = _filled_in_order(zero, query, value.shape[3])
    of_lse = zero.new_zeros(query.shape[:3], dtype=torch.float32)
    with _without_autocast(query):
        for part in _slices(call):
            probabilities, _, hidden, tanh = _weights(call, part)
            of_scores = torch.zeros_like(probabilities)
            for rows, columns in (of_query, key), (query, of_key):
                if rows is not None and columns is not None:
                    product = _times(_widen(_cut(rows, part.queries)), _widen(_cut(columns, part.keys)).mT)
                    of_scores = of_scores + product * _scale(call)
            if tanh is not None:
                of_scores = of_scores * (1 - tanh.square())
            if of_mask is not None:
                of_scores = of_scores + _mask_part(of_mask, part)
            if hidden is not None:
                of_scores = of_scores.masked_fill(hidden, 0)
            mean = (probabilities * of_scores).sum(3, keepdim=True)
            kept = probabilities if call.seed is None else probabilities * _dropout_factors(call, part, call.seed)
            of_rows = _times(kept * (of_scores - mean), _widen(value[part.keys]))
            if of_value is not None:
                of_rows = of_rows + _times(kept, _widen(_cut(of_value, part.keys)))
            _cut(of_output, part.queries).copy_(of_rows)
            _cut(of_lse, part.queries).copy_(mean.squeeze(3))
    return of_output, of_lse


def backward(call: Call, grad_output: Tensor, grad_lse: Tensor | None) -> Gradients:
    """Gives the gradients of query, key, value and, if the call asks for it, the mask.

    With P the probabilities and F the dropout factors:
        dV = (P F)^T dO        dP = F (dO V^T)        dS = P (dP - rowsum(P dP) + dlse)
    dS is the mask's gradient. Through the softcap and the scale it gives dQ = dS K and dK = dS^T Q.
    """
    query, key, value, mask, _, _, seed, options = call
    wide = _wide_dtype(query)
    zero = _zero_from(grad_output, grad_lse)
    grad_query = _filled_in_order(zero, query, query.shape[3])
    grad_key, grad_value = zero.new_zeros(key.shape, dtype=wide), zero.new_zeros(value.shape, dtype=wide)
    grad_mask = zero.new_zeros(mask.shape, dtype=wide) if mask is not None and options.mask_gradient else None
    # A hidden key has weight 0, which must not meet a NaN in it. A visible NaN has already spoilt the weights.
    finite_key = key.nan_to_num(0.0, 0.0, 0.0)
    with _without_autocast(query):
        for part in _slices(call):
            probabilities, _, hidden, tanh = _weights(call, part)
            grad_rows, values = _widen(_cut(grad_output, part.queries)), _widen(value[part.keys])
            kept, grad_scores = probabilities, _times(grad_rows, values.mT)
            if seed is not None:
                factors = _dropout_factors(call, part, seed)
                kept, grad_scores = kept * factors, grad_scores * factors
            _cut(grad_value, part.keys).add_(_transposed_times(kept, grad_rows, values.shape[1]))

            grad_scores = grad_scores - (probabilities * grad_scores).sum(3, keepdim=True)
            if grad_lse is not None:
                grad_scores = grad_scores + _cut(grad_lse, part.queries).unsqueeze(3)
            grad_scores = probabilities * grad_scores
            if grad_mask is not None:
                target = _mask_part(grad_mask, part)
                target.add_(grad_scores.sum_to_size(target.shape))
            if tanh is not None:
                grad_scores = grad_scores * (1 - tanh.square())
                if hidden is not None:
                    grad_scores = grad_scores.masked_fill(hidden, 0)
            _cut(grad_query, part.queries).copy_(_times(grad_scores, _widen(finite_key[part.keys])) * _scale(call))
            rows = _widen(query[part.queries])
            _cut(grad_key, part.keys).add_(_transposed_times(grad_scores, rows, values.shape[1]), alpha=_scale(call))
    return (
        grad_query,
        _filled_in_order(grad_key, key, key.shape[3]),
        _filled_in_order(grad_value, value, value.shape[3]),
        None if grad_mask is None or mask is None else grad_mask.to(mask.dtype),
    )


def _zero_from(first: Tensor, *others: Tensor | None) -> Tensor:
    """A sum over nothing. It has whatever axis or tangent vmap or jvp has put on any of the tensors."""
    zeros = [tensor.narrow(0, 0, 0).sum(dtype=first.dtype) for tensor in (first, *others) if tensor is not None]
    return sum(zeros[1:], start=zeros[0])


def _filled_in_order(source: Tensor, like: Tensor, channels: int) -> Tensor:
    """`empty_in_order`, filled from `source` and with its axis or tangent."""
    layout = empty_in_order(torch.empty_strided(like.shape, like.stride(), device="meta"), channels)
    return source.new_empty_strided(layout.shape, layout.stride(), dtype=like.dtype).copy_(source)


def _slices(call: Call) -> Iterator[_Slice]:
    """Covers the queries that may see a key, each slice with just the keys inside its band."""
    batch, heads, queries, _ = call.query.shape
    _, kv_heads, keys, _ = call.key.shape
    if batch * heads * queries * keys == 0:
        return
    group = heads // kv_heads
    rows = max(1, (CPU_SCORES if call.query.is_cpu else ACCELERATOR_SCORES) // (group * keys))
    head_step = max(1, rows // queries)
    batch_step = max(1, head_step // kv_heads)
    # Narrowing the keys of packed sequences would mean waiting for the device to tell their offsets.
    left, right = _band(call) if call.query_starts is None else (queries, keys)
    starts = range(0, batch, batch_step), range(0, kv_heads, head_step), range(0, queries, rows)
    for first_sample, first_head, first_row in itertools.product(*starts):
        samples = slice(first_sample, first_sample + batch_step)
        tokens = slice(first_row, min(first_row + rows, queries))
        visible = slice(max(0, tokens.start - left), min(keys, tokens.stop + right))
        if visible.start < visible.stop:
            yield _Slice(
                (samples, slice(first_head * group, (first_head + head_step) * group), tokens),
                (samples, slice(first_head, first_head + head_step), visible),
            )


def _weights(call: Call, part: _Slice) -> _Weights:
    scores = _times(_widen(call.query[part.queries]), _widen(call.key[part.keys]).mT).mul_(_scale(call))
    tanh = None
    if call.options.softcap > 0:
        tanh = (scores / call.options.softcap).tanh_()
        scores = tanh * call.options.softcap
    hidden = _out_of_reach(call, part)
    if call.mask is not None:
        mask = _mask_part(call.mask, part)
        if mask.dtype == torch.bool:
            hidden = ~mask if hidden is None else hidden | ~mask
        else:
            scores = scores + mask
    if hidden is not None:
        scores = scores.masked_fill(hidden, -math.inf)
    peak = scores.detach().amax(3, keepdim=True)
    empty = peak == -math.inf
    exponentials = (scores - peak.masked_fill(empty, 0)).exp_()
    total = exponentials.sum(3, keepdim=True).masked_fill(empty, 1)
    return _Weights(exponentials / total, (peak + total.log()).squeeze(3), hidden, tanh)


def _dropout_factors(call: Call, part: _Slice, seed: Tensor) -> Tensor:
    """0 or 1 / (1 - p) for each score."""
    batch, heads, _, _ = call.query.shape
    matrices = torch.arange(batch * heads, device=seed.device).view(batch, heads)[part.queries[:2]]
    dropout = call.options.dropout
    kept = kept_weights(seed, dropout, matrices, part.queries[2], part.keys[2])
    return kept.to(_wide_dtype(call.query)) * (1 / (1 - dropout) if dropout < 1 else 0.0)


def _band(call: Call) -> tuple[int, int]:
    """Query i sees the keys i - left <= j <= i + right."""
    options, queries, keys = call.options, call.query.shape[2], call.key.shape[2]
    left = queries if options.window_left < 0 else options.window_left
    right = keys if options.window_right < 0 else options.window_right
    return min(left, queries), 0 if options.is_causal else min(right, keys)


def _out_of_reach(call: Call, part: _Slice) -> Tensor | None:
    """The scores that position hides: those outside the band, or outside a packed query's sequence."""
    left, right = _band(call)
    rows, keys = part.queries[2], part.keys[2]
    if call.query_starts is None and keys.start >= rows.stop - 1 - left and keys.stop - 1 <= rows.start + right:
        return None
    row = torch.arange(rows.start, rows.stop, device=call.query.device).unsqueeze(1)
    key = torch.arange(keys.start, keys.stop, device=call.query.device)
    if call.query_starts is None or call.key_starts is None:
        return (key < row - left) | (key > row + right)
    # A query of no sequence gets the same entry twice, and so no keys.
    following = torch.searchsorted(call.query_starts.long(), row, right=True)
    own, following = (following - 1).clamp(min=0), following.clamp(max=len(call.query_starts) - 1)
    first, end = call.key_starts[own], call.key_starts[following]
    diagonal = row - call.query_starts[own] + first
    return (key < torch.maximum(first, diagonal - left)) | (key >= torch.minimum(end, diagonal + right + 1))


def _mask_part(mask: Tensor, part: _Slice) -> Tensor:
    ranges = zip(mask.shape, (*part.queries, part.keys[2]), strict=True)
    return _cut(mask, tuple(slice(None) if size == 1 else wanted for size, wanted in ranges))


def _cut(tensor: Tensor, ranges: tuple[slice, ...]) -> Tensor:
    """tensor[ranges]. Under `is_grads_batched`, torch cannot index a tensor with ranges that take all of it."""
    sizes = zip(ranges, tensor.shape, strict=False)
    return tensor if all(wanted.indices(size) == (0, size, 1) for wanted, size in sizes) else tensor[ranges]


def _by_key_head(rows: Tensor, kv_heads: int) -> Tensor:
    """Stacks the rows of the query heads that share a key head, so that keys and values are not repeated."""
    batch, heads, tokens, channels = rows.shape
    return rows.reshape(batch, kv_heads, heads // kv_heads * tokens, channels)


def _times(rows: Tensor, shared: Tensor) -> Tensor:
    return (_by_key_head(rows, shared.shape[1]) @ shared).reshape(*rows.shape[:3], shared.shape[3])


def _transposed_times(left: Tensor, right: Tensor, kv_heads: int) -> Tensor:
    return _by_key_head(left, kv_heads).mT @ _by_key_head(right, kv_heads)


def _scale(call: Call) -> float:
    return call.options.scale if call.options.scale is not None else 1 / math.sqrt(max(1, call.query.shape[3]))


def _wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(_wide_dtype(tensor))


def _without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)
