"""Checks results against plain float64 attention."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyattn._measure.cases import Inputs
from anyattn._measure.criterion import EIGHT_BIT_LIMITS, RESULTS, allowed_error

# Under a limit in percent, one element may be off by this many times that share of the largest one.
_OUTLIER_SHARES = 4

# Counts of scores: how many a check may cover (beyond the first and last head), and how many it holds at a time.
_SAMPLED_SCORES = {"cpu": 1 << 22, "cuda": 1 << 27}
_BLOCK_SCORES = {"cpu": 1 << 20, "cuda": 1 << 25}


@dataclass(frozen=True)
class Verdict:
    """For each tensor, its error as a share of the error allowed: over 1 is wrong."""

    shares: dict[str, float]

    @property
    def ok(self) -> bool:
        return all(share <= 1 for share in self.shares.values())

    def __str__(self) -> str:
        name = max(self.shares, key=self.shares.__getitem__)
        if math.isinf(self.shares[name]):
            return f"{name} is not finite, or has the wrong shape or dtype"
        return f"{name} has {self.shares[name]:.3g} times the error allowed"


class Checker:
    """Holds the float64 results of some whole key heads, so that many candidates are checked for the price of one.

    The criterion is applied to the largest error, which finds one bad element, and to the root mean square, which finds
    a small bias. The heads that are not sampled must be finite.
    """

    def __init__(self, inputs: Inputs, seed: int = 0, most_heads: int = 32) -> None:
        self.inputs = inputs
        self._heads = _sample_heads(inputs, seed, most_heads)
        self._exact = self._plain(torch.float64)
        self._rounded = self._plain(inputs.query.dtype)
        # Rounding in the sums shows even where a true result cancels to zero, so the largest result sets their size.
        self._sums = [2 * max(sizes) for sizes in zip(*map(_sizes, self._exact), strict=True)]

    def __call__(self, results: Sequence[Tensor], precision: str | None = None) -> Verdict:
        """Checks (output,) or (output, grad_query, grad_key, grad_value), as computed in `precision`."""
        return self.within(results, EIGHT_BIT_LIMITS.get(precision or "exact"))

    def within(self, results: Sequence[Tensor], limits: Sequence[float] | None) -> Verdict:
        """Holds each head to limits in percent, or without them all heads to the criterion."""
        return Verdict({RESULTS[i]: self._share(i, x, limits[i] if limits else None) for i, x in enumerate(results)})

    def _share(self, index: int, result: Tensor, percent: float | None) -> float:
        like = (self.inputs.grad_output, self.inputs.query, self.inputs.key, self.inputs.value)[index]
        if result.shape != like.shape or result.dtype != like.dtype or not result.isfinite().all():
            return math.inf
        exact = self._exact[index]
        errors = _stack(result, self._heads, self.inputs).double() - exact
        if percent is None:
            eps = torch.finfo(like.dtype).eps
            sizes = zip(_sizes(errors), _sizes(self._rounded[index] - exact), _sizes(exact), self._sums, strict=True)
            return max(error / allowed_error(plain, size, eps, sums=sums) for error, plain, size, sums in sizes)
        return max(
            error / (shares * percent / 100 * size + allowed_error(0, 0, 0, sums=sums))
            for head, wanted in zip(errors, exact, strict=True)
            for error, size, shares, sums in zip(
                _sizes(head), _sizes(wanted), (_OUTLIER_SHARES, 1), self._sums, strict=True
            )
        )

    def _plain(self, dtype: torch.dtype) -> list[Tensor]:
        return [tensor.double() for tensor in _plain_heads(self.inputs, self._heads, dtype)]


def _rows(tensor: Tensor, head: tuple[int, int], inputs: Inputs) -> Tensor:
    """Those under one key head, one query head after another."""
    group = tensor.shape[1] // inputs.key.shape[1]
    return tensor[head[0], head[1] * group : (head[1] + 1) * group].flatten(0, 1)


def _stack(tensor: Tensor, heads: Sequence[tuple[int, int]], inputs: Inputs) -> Tensor:
    return torch.stack([_rows(tensor, head, inputs) for head in heads])


def _sizes(tensor: Tensor) -> tuple[float, float]:
    return tensor.abs().max().item(), tensor.square().mean().sqrt().item()


def _sample_heads(inputs: Inputs, seed: int, most: int) -> list[tuple[int, int]]:
    """The first and the last, where addressing goes wrong first, and as many others as are cheap."""
    batch, heads, keys, _ = inputs.key.shape
    affordable = _SAMPLED_SCORES[inputs.query.device.type] // (len(_rows(inputs.query, (0, 0), inputs)) * keys)
    inner = range(1, batch * heads - 1)
    others = random.Random(seed).sample(inner, max(0, min(affordable - 2, len(inner), most - 2)))
    return [divmod(index, heads) for index in sorted({0, batch * heads - 1, *others})]


@torch.enable_grad()
def _plain_heads(inputs: Inputs, heads: Sequence[tuple[int, int]], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """softmax(q k^T) v and its gradients in `dtype`, a block of rows at a time."""
    # Products are summed in float32 and rounded, as torch's own 16-bit ones are. Those are very slow on many CPUs.
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value = (_stack(x, heads, inputs).detach().to(wide) for x in (inputs.query, inputs.key, inputs.value))
    key.requires_grad_()
    value.requires_grad_()
    queries, keys = query.shape[1], key.shape[1]
    whole_mask = None if inputs.mask is None else inputs.mask.expand(*inputs.query.shape[:3], keys)
    masks = [] if whole_mask is None else [_rows(whole_mask, head, inputs) for head in heads]
    grad_output = _stack(inputs.grad_output, heads, inputs)
    positions = torch.arange(max(queries, keys), device=query.device)
    outputs, grad_queries = [], []
    grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)
    step = max(1, _BLOCK_SCORES[query.device.type] // (len(heads) * keys))
    for start in range(0, queries, step):
        rows = slice(start, min(start + step, queries))
        block = query[:, rows].requires_grad_()
        scores = (block @ key.mT).to(dtype) * query.shape[-1] ** -0.5
        if masks:
            mask = torch.stack([of_head[rows] for of_head in masks])
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        if inputs.causal:
            scores = scores.masked_fill(positions[:keys] > positions[rows, None] % inputs.query.shape[2], -math.inf)
        output = (scores.softmax(-1).to(dtype).to(wide) @ value).to(dtype)
        gradients = torch.autograd.grad(output, (block, key, value), grad_output[:, rows].to(dtype))
        outputs.append(output.detach())
        grad_queries.append(gradients[0])
        grad_key += gradients[1]
        grad_value += gradients[2]
    return tuple(x.to(dtype) for x in (torch.cat(outputs, 1), torch.cat(grad_queries, 1), grad_key, grad_value))
