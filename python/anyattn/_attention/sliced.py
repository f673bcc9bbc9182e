"""The `sliced` back end: torch operations over slices of the queries, for every device, dtype and option.

A slice holds whole rows of scores, so its softmax is the plain one. The backward computes each slice's weights again,
which keeps memory linear in length. Both passes are themselves differentiable.

Where the offsets of packed sequences can be read, a slice lies within one sequence. Elsewhere it is `mixed`: it holds
all keys, and hides those of other sequences.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._attention.blocks import outside_blocks
from anyattn._attention.call import Call, Gradients, Options
from anyattn._attention.dropout import kept_weights
from anyattn._attention.layout import empty_in_order
from anyattn._attention.lse import add_to_lse
from anyattn._torch.private import is_eager

# Scores in one slice: few enough for a CPU's cache, and enough to hide an accelerator's launches.
CPU_SCORES = 1 << 20
ACCELERATOR_SCORES = 1 << 25


class Slice(NamedTuple):
    queries: tuple[slice, slice, slice]  # indexes (batch, heads, tokens) of query
    keys: tuple[slice, slice, slice]  # the same of key and value
    diagonal: int | None  # from a query's index to that of the key in its place; None if the slice is mixed


class _Weights(NamedTuple):
    probabilities: Tensor
    lse: Tensor  # beside its residual
    hidden: Tensor | None
    apart: Tensor | None  # the same, in a mixed slice
    tanh: Tensor | None  # of the scores over the softcap


def forward(call: Call) -> tuple[Tensor, Tensor]:
    """Gives the output, and the log-sum-exp with its rounding residual along a last axis."""
    query, value, seed = call.query, call.value, call.seed
    zero = _zero_from(query, call.key, value, call.mask)
    output = _filled_in_order(zero, query, value.shape[3])
    lse = add_to_lse(zero.new_full(query.shape[:3], -math.inf), zero)
    with without_autocast(query):
        for part in _slices(call):
            weights = _weights(call, part)
            kept = weights.probabilities
            if seed is not None:
                kept = kept * _dropout_factors(call, part, seed)
            output[part.queries].add_(_times(kept, _widen(value[part.keys]), weights.apart).to(output.dtype))
            lse[part.queries].zero_().add_(weights.lse)
    return output, lse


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
    with without_autocast(query):
        for part in _slices(call):
            probabilities, _, hidden, apart, tanh = _weights(call, part)
            of_scores = torch.zeros_like(probabilities)
            for rows, columns in (of_query, key), (query, of_key):
                if rows is not None and columns is not None:
                    product = _times(_widen(_cut(rows, part.queries)), _widen(_cut(columns, part.keys)).mT)
                    of_scores = of_scores + product * scale_of(query, call.options)
            if tanh is not None:
                of_scores = of_scores * (1 - tanh.square())
            if of_mask is not None:
                of_scores = of_scores + mask_part(of_mask, part)
            if hidden is not None:
                of_scores = of_scores.masked_fill(hidden, 0)
            mean = (probabilities * of_scores).sum(3, keepdim=True)
            kept = probabilities if call.seed is None else probabilities * _dropout_factors(call, part, call.seed)
            of_rows = _times(kept * (of_scores - mean), _widen(value[part.keys]), apart)
            if of_value is not None:
                of_rows = of_rows + _times(kept, _widen(_cut(of_value, part.keys)), apart)
            _cut(of_output, part.queries).copy_(of_rows)
            _cut(of_lse, part.queries).copy_(mean.squeeze(3))
    return of_output, of_lse


def backward(call: Call, grad_output: Tensor, grad_lse: Tensor | None) -> Gradients:
    """Gives the gradients of query, key, value and, if the call asks for it, the mask.

    With P the probabilities and F the dropout factors:
        dV = (P F)^T dO        dP = F (dO V^T)        dS = P (dP - rowsum(P dP) + dlse)
    dS is the mask's gradient. Through the softcap and the scale it gives dQ = dS K and dK = dS^T Q.
    """
    query, key, value, mask, _, _, seed, *_, options = call
    wide, scale = _wide_dtype(query), scale_of(query, options)
    zero = _zero_from(grad_output, grad_lse)
    grad_query = _filled_in_order(zero, query, query.shape[3])
    grad_key, grad_value = zero.new_zeros(key.shape, dtype=wide), zero.new_zeros(value.shape, dtype=wide)
    grad_mask = zero.new_zeros(mask.shape, dtype=wide) if mask is not None and options.mask_gradient else None
    # A hidden key has weight 0, which must not meet a NaN in it. A visible NaN has already spoilt the weights.
    finite_key = key.nan_to_num(0.0, 0.0, 0.0)
    with without_autocast(query):
        for part in _slices(call):
            probabilities, _, hidden, apart, tanh = _weights(call, part)
            grad_rows, values = _widen(_cut(grad_output, part.queries)), _widen(value[part.keys])
            kept, grad_scores = probabilities, _times(grad_rows, values.mT)
            if apart is not None:
                grad_scores = grad_scores.masked_fill(apart, 0)
            if seed is not None:
                factors = _dropout_factors(call, part, seed)
                kept, grad_scores = kept * factors, grad_scores * factors
            _cut(grad_value, part.keys).add_(_transposed_times(kept, grad_rows, values.shape[1], apart))

            grad_scores = grad_scores - (probabilities * grad_scores).sum(3, keepdim=True)
            if grad_lse is not None:
                grad_scores = grad_scores + _cut(grad_lse, part.queries).unsqueeze(3)
            grad_scores = probabilities * grad_scores
            if grad_mask is not None:
                target = mask_part(grad_mask, part)
                target.add_(grad_scores.sum_to_size(target.shape))
            if tanh is not None:
                grad_scores = grad_scores * (1 - tanh.square())
            if hidden is not None and (tanh is not None or apart is not None):
                grad_scores = grad_scores.masked_fill(hidden, 0)
            _cut(grad_query, part.queries).copy_(_times(grad_scores, _widen(finite_key[part.keys])) * scale)
            rows = _widen(query[part.queries])
            _cut(grad_key, part.keys).add_(_transposed_times(grad_scores, rows, values.shape[1], apart), alpha=scale)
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
    """`empty_in_order`, filled from `source` and with its axis or tangent.

    Under torch.func.functionalize, `copy_` would have no derivative.
    """
    layout = empty_in_order(torch.empty_strided(like.shape, like.stride(), device="meta"), channels)
    return source.new_empty_strided(layout.shape, layout.stride(), dtype=like.dtype).zero_().add_(source.to(like.dtype))


def _slices(call: Call) -> Iterator[Slice]:
    """Covers the queries that may see a key, each slice with just the keys inside its band."""
    batch, heads, queries, _ = call.query.shape
    _, kv_heads, keys, _ = call.key.shape
    if batch * heads * queries * keys == 0:
        return
    group, (left, right) = heads // kv_heads, band(call)
    sequences: Iterable[tuple[tuple[int, int], tuple[int, int]]] = [((0, queries), (0, keys))]
    mixed = False
    if call.query_starts is not None and call.key_starts is not None:
        starts = call.query_starts, call.key_starts
        if mixed := not all(side.is_cpu and is_eager(side) for side in starts):  # reading would wait for the device
            left, right = queries, keys
        else:
            sequences = zip(*(itertools.pairwise(side.tolist()) for side in starts), strict=True)
    for (first_query, end_query), (first_key, end_key) in sequences:
        if first_query == end_query or first_key == end_key:
            continue
        rows = max(1, (CPU_SCORES if call.query.is_cpu else ACCELERATOR_SCORES) // (group * (end_key - first_key)))
        head_step = max(1, rows // (end_query - first_query))
        batch_step, diagonal = max(1, head_step // kv_heads), first_key - first_query
        firsts = range(0, batch, batch_step), range(0, kv_heads, head_step), range(first_query, end_query, rows)
        for first_sample, first_head, first_row in itertools.product(*firsts):
            samples = slice(first_sample, first_sample + batch_step)
            tokens = slice(first_row, min(first_row + rows, end_query))
            visible = slice(max(first_key, first_row + diagonal - left), min(end_key, tokens.stop + diagonal + right))
            if visible.start < visible.stop:
                yield Slice(
                    (samples, slice(first_head * group, (first_head + head_step) * group), tokens),
                    (samples, slice(first_head, first_head + head_step), visible),
                    None if mixed else diagonal,
                )


def _weights(call: Call, part: Slice) -> _Weights:
    scores = _times(_widen(call.query[part.queries]), _widen(call.key[part.keys]).mT)
    scores, tanh = scores.mul_(scale_of(call.query, call.options)), None
    if call.options.softcap > 0:
        tanh = (scores / call.options.softcap).tanh_()
        scores = tanh * call.options.softcap
    hidden: Tensor | None
    if part.diagonal is None:
        hidden, are_bad = _outside_sequence(call, part)
        scores = scores.masked_fill(are_bad, math.nan)
    else:
        hidden = outside_band(call, part, part.diagonal)
    if call.partial_blocks is not None:
        unlisted = outside_blocks(call, part.queries, part.keys[2])
        hidden = unlisted if hidden is None else hidden | unlisted
    if call.mask is not None:
        mask = mask_part(call.mask, part)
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
    if peak.dtype == torch.float64:  # the lse and its residual are float32, and must not lose the total to a huge peak
        most = torch.finfo(torch.float32).max
        peak = peak.where(empty | (peak.abs() < 2**53), peak.clamp(-most, most).float())
    lse = add_to_lse(peak.squeeze(3), total.log().squeeze(3))
    return _Weights(exponentials / total, lse, hidden, hidden if part.diagonal is None else None, tanh)


def _dropout_factors(call: Call, part: Slice, seed: Tensor) -> Tensor:
    """0 or 1 / (1 - p) for each score."""
    batch, heads, _, _ = call.query.shape
    matrices = torch.arange(batch * heads, device=seed.device).view(batch, heads)[part.queries[:2]]
    dropout = call.options.dropout
    kept = kept_weights(seed, dropout, matrices, part.queries[2], part.keys[2])
    return kept.to(_wide_dtype(call.query)) * (1 / (1 - dropout) if dropout < 1 else 0.0)


def band(call: Call) -> tuple[int, int]:
    """Query i sees the keys i - left <= j <= i + right."""
    options, queries, keys = call.options, call.query.shape[2], call.key.shape[2]
    left = queries if options.window_left < 0 else options.window_left
    right = keys if options.window_right < 0 else options.window_right
    return min(left, queries), 0 if options.is_causal else min(right, keys)


def outside_band(call: Call, part: Slice, diagonal: int) -> Tensor | None:
    left, right = band(call)
    rows, keys = part.queries[2], part.keys[2]
    if keys.start >= rows.stop - 1 + diagonal - left and keys.stop - 1 <= rows.start + diagonal + right:
        return None
    row, key = _positions(call, part)
    return (key < row + (diagonal - left)) | (key > row + (diagonal + right))


def _outside_sequence(call: Call, part: Slice) -> tuple[Tensor, Tensor]:
    """The scores that packing and the band hide, and whether the offsets are bad. Then none is hidden."""
    assert call.query_starts is not None and call.key_starts is not None
    (left, right), (row, key) = band(call), _positions(call, part)
    query_starts, key_starts = call.query_starts.long(), call.key_starts.long()
    sides = (query_starts, call.query.shape[2]), (key_starts, call.key.shape[2])
    are_bad = torch.cat([(starts < 0) | (starts > end) | (starts < starts.cummax(0)[0]) for starts, end in sides]).any()
    # A query of no sequence gets the same entry twice, and so no keys.
    following = torch.searchsorted(query_starts, row, right=True)
    own, following = (following - 1).clamp(min=0), following.clamp(max=len(query_starts) - 1)
    first, end = key_starts[own], key_starts[following]
    diagonal = row - query_starts[own] + first
    hidden = (key < torch.maximum(first, diagonal - left)) | (key >= torch.minimum(end, diagonal + right + 1))
    return hidden & ~are_bad, are_bad


def _positions(call: Call, part: Slice) -> tuple[Tensor, Tensor]:
    rows, keys = (torch.arange(x.start, x.stop, device=call.query.device) for x in (part.queries[2], part.keys[2]))
    return rows.unsqueeze(1), keys


def mask_part(mask: Tensor, part: Slice) -> Tensor:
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


def _times(rows: Tensor, shared: Tensor, apart: Tensor | None = None) -> Tensor:
    """No NaN or infinity passes through the elements of `rows` that are `apart`."""
    if apart is not None:
        shared, spoilt = _without_non_finite(shared)
        rows = (rows + spoilt.mT.repeat_interleave(rows.shape[1] // shared.shape[1], 1)).masked_fill(apart, 0)
    return (_by_key_head(rows, shared.shape[1]) @ shared).reshape(*rows.shape[:3], shared.shape[3])


def _transposed_times(left: Tensor, right: Tensor, kv_heads: int, apart: Tensor | None) -> Tensor:
    if apart is not None:
        right, spoilt = _without_non_finite(right)
        left = (left + spoilt).masked_fill(apart, 0)
    return _by_key_head(left, kv_heads).mT @ _by_key_head(right, kv_heads)


def _without_non_finite(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Gives them with zeros instead, and for each token NaN if it had one, or else 0."""
    return tokens.nan_to_num(0.0, 0.0, 0.0), (tokens.detach() * 0).sum(3, keepdim=True)


def scale_of(query: Tensor, options: Options) -> float:
    return options.scale if options.scale is not None else 1 / math.sqrt(max(1, query.shape[3]))


def _wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(_wide_dtype(tensor))


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)
