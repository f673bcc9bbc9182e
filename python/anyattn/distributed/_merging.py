"""Joins attention to one block of keys after another, in float32, and differentiates the joined result.

With O and lse the merged results, block b has the weight w = exp(lse_b - lse) in O. The gradients of its own results
are dO_b = w dO and dlse_b = w (dO . (O_b - O) + dlse).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from anyattn import _native
from anyattn._attention import dispatch as _dispatch
from anyattn._attention.call import Call
from anyattn._attention.layout import empty_in_order
from anyattn._attention.sliced import _scale

from ._block import attend, differentiate

_HIDING_BIAS = -1024.0  # keys under a lower one stay out of the centre
_ABSORBING_BIAS = 2.0**28  # float32 loses the scores and log(sum) beside a larger one


class _Block(NamedTuple):
    call: Call  # as it ran: a shift that a row's scores share may have been taken out
    output: Tensor
    lse: Tensor  # of that call
    whole_lse: Tensor  # with that shift, which alone compares between blocks
    centre: Tensor | None = None  # for each query head, times the scale


def takes_merged_results(call: Call) -> bool:
    """Whether this block's backward is right when given the output and the log-sum-exp over all blocks.

    The 8-bit kernels and the mask's gradient count on a row of dS summing to dlse, and `sliced` normalises by itself.
    """
    backend, precision = _native.plan(call)
    return backend != _dispatch.SLICED and not precision and not call.options.flags & _native.MASK_GRADIENT


class Merger:
    """Unlike `anyattn.merge` it holds one output however many blocks come, and keeps the log-sum-exp's residual."""

    def __init__(self, query: Tensor, value_size: int) -> None:
        self.output = _float_zeros(query, value_size)
        self._total = self.output.new_zeros(query.shape[:3])  # of exp(score - peak)
        self._peak = torch.full_like(self._total, torch.finfo(torch.float32).min)

    def add(self, call: Call) -> None:
        block = _attend_block(call)
        lse, residual = block.whole_lse
        peak = torch.maximum(self._peak, lse)
        before, weight = self._total * (self._peak - peak).exp(), (lse - peak + residual).exp()
        self._peak, self._total = peak, before + weight
        divisor = self._total.masked_fill(self._total == 0, 1)
        self.output.mul_((before / divisor)[..., None]).addcmul_(block.output, (weight / divisor)[..., None])

    def lse(self) -> Tensor:
        return _sum_with_residual(self._peak, self._total.log())


class Differentiator:
    """Gives each block's gradients, and sums those of the query. With `recompute` it runs their forwards again."""

    def __init__(
        self, query: Tensor, output: Tensor, lse: Tensor, grad_output: Tensor, grad_lse: Tensor, *, recompute: bool
    ) -> None:
        self._merged = output, lse, grad_output, grad_lse
        self._recompute = recompute
        self._grad_query = _float_zeros(query, query.shape[3])
        self._excess = -grad_lse  # the sum of dlse_b over dlse, which only the rounding of O keeps from 0
        self._centres: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, call: Call) -> list[Tensor]:
        """Gives the gradients of key, value and any mask."""
        grad_query, *others = self._from_own_results(call) if self._recompute else differentiate(call, *self._merged)
        self._grad_query += grad_query
        return others

    def grad_query(self) -> Tensor:
        """Call it once. The terms of the centres are large and all but cancel, so they never pass through 16 bits."""
        for centre, weight, grad_lse in self._centres:
            self._grad_query.addcmul_(grad_lse - weight * self._excess, centre)
        return self._grad_query

    def _from_own_results(self, call: Call) -> list[Tensor]:
        output, lse, grad_output, grad_lse = self._merged
        block = _attend_block(call)
        weight = (block.whole_lse - lse).sum(0).exp().masked_fill(lse[0] == -math.inf, 0)[..., None]
        grad_lse = weight * ((block.output.float() - output).mul_(grad_output).sum(3, keepdim=True) + grad_lse)
        self._excess = self._excess + grad_lse
        if block.centre is not None:
            self._centres.append((block.centre, weight, grad_lse))
        return differentiate(block.call, block.output, block.lse, (weight * grad_output).to(output.dtype), grad_lse)


def _attend_block(call: Call) -> _Block:
    backend, precision = _native.plan(call)
    if precision:
        return _attend_centred(call)
    if backend == _dispatch.SLICED and call.mask is not None and call.mask.is_floating_point():
        return _attend_levelled(call, call.mask.float())
    output, lse = attend(call)
    return _Block(call, output, lse, lse)


def _attend_centred(call: Call) -> _Block:
    """In 8 bits the keys lose their mean here, or else its term in this block's dQ would be rounded to 16 bits."""
    centre = _mean_key(call)
    call = call._replace(key=call.key - centre)
    output, lse = attend(call)
    centre = centre.float().repeat_interleave(call.query.shape[1] // call.key.shape[1], 1) * _scale(call)
    whole_lse = _sum_with_residual(lse[0], (call.query * centre).sum(3))
    whole_lse[1] += lse[1]
    return _Block(call, output, lse, whole_lse, centre)


def _attend_levelled(call: Call, bias: Tensor) -> _Block:
    """`sliced` gives no residual, so a bias that all keys share, such as -10000, is added to its result instead.

    A huge one stays, since it makes all scores equal. The residual is then the logarithm of their number.
    """
    top = bias.amax(3, keepdim=True)
    huge = top.abs() >= _ABSORBING_BIAS
    level = top.masked_fill(huge, 0)
    call = call._replace(mask=bias - level)
    output, lse = attend(call)
    whole_lse = _sum_with_residual(lse[0], level[..., 0])
    whole_lse[1] += (bias == top).sum(3).log().where(huge[..., 0], 0)
    return _Block(call, output, lse, whole_lse)


def _mean_key(call: Call) -> Tensor:
    """Any finite vector gives the right result, and one near the visible keys the smallest error."""
    key, mask = call.key, call.mask
    if mask is None:
        mean = key.mean(2, keepdim=True, dtype=torch.float32)
    else:
        visible = mask if mask.dtype == torch.bool else mask >= _HIDING_BIAS
        visible = visible.mT.unflatten(1, (key.shape[1], -1)).any(2)
        mean = key.where(visible, 0).sum(2, keepdim=True, dtype=torch.float32) / visible.sum(2, keepdim=True)
    return mean.nan_to_num(0, 0, 0).to(key.dtype)


def _sum_with_residual(first: Tensor, second: Tensor) -> Tensor:
    """Their sum, and behind it what rounding took from that."""
    total = first + second
    taken = total - first
    return torch.stack((total, ((first - (total - taken)) + (second - taken)).where(total.isfinite(), 0)))


def _float_zeros(query: Tensor, channels: int) -> Tensor:
    """In the query's memory order."""
    return torch.zeros_like(empty_in_order(query.to("meta"), channels), dtype=torch.float32, device=query.device)
