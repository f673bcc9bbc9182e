"""Checks results against plain float64 attention."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyattn._measure.cases import Inputs

NAMES = ("output", "grad_query", "grad_key", "grad_value")

# The L2 error of a head that each 8-bit precision may have on normal inputs, as a share of the true result.
_EIGHT_BIT_LIMITS = {"int8": (0.015, 0.02, 0.02, 0.02), "int8_fp8": (0.055, 0.04, 0.04, 0.025)}
# One element may be off by this many such shares of the largest one.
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
    """Holds the float64 results of some whole heads, so that many candidates are checked for the price of one.

    A result may be twice as far from float64 as plain PyTorch in the same dtype is, plus a rounding floor. That holds
    for the largest error, which finds one bad element, and for the root mean square, which finds a small bias. The
    heads that are not sampled must be finite. The 8-bit precisions have fixed limits, which assume normal inputs.
    """

    def __init__(self, inputs: Inputs, seed: int = 0, most_heads: int = 32) -> None:
        self._inputs = inputs
        self._heads = _sample_heads(inputs, seed, most_heads)
        self._exact = self._plain(torch.float64)
        plain = self._plain(inputs.query.dtype)
        # Sums are float32 in every dtype. Their rounding shows even where the true result cancels to zero.
        sum_floor = 16 * torch.finfo(torch.float32).eps * torch.stack([_sizes(x) for x in self._exact]).amax(0)
        self._floor = sum_floor
        half_ulp = torch.finfo(inputs.query.dtype).eps / 2
        self._allowed = [
            2 * _sizes(rounded - exact) + half_ulp * _sizes(exact) + sum_floor
            for rounded, exact in zip(plain, self._exact, strict=True)
        ]

    def __call__(self, results: Sequence[Tensor], precision: str | None = None) -> Verdict:
        """Checks (output,) or (output, grad_query, grad_key, grad_value), as computed in `precision`."""
        return Verdict({NAMES[i]: self._share(i, result, precision or "exact") for i, result in enumerate(results)})

    def _share(self, index: int, result: Tensor, precision: str) -> float:
        like = (self._inputs.grad_output, self._inputs.query, self._inputs.key, self._inputs.value)[index]
        if result.shape != like.shape or result.dtype != like.dtype or not result.isfinite().all():
            return math.inf
        sampled = torch.stack([result[head] for head in self._heads]).double()
        exact = self._exact[index]
        if precision == "exact":
            return (_sizes(sampled - exact) / self._allowed[index]).max().item()
        limits = _EIGHT_BIT_LIMITS[precision][index] * exact.new_tensor([_OUTLIER_SHARES, 1])
        shares = [_sizes(a - b) / (limits * _sizes(b) + self._floor) for a, b in zip(sampled, exact, strict=True)]
        return torch.stack(shares).max().item()

    def _plain(self, dtype: torch.dtype) -> list[Tensor]:
        by_head = [_plain_head(self._inputs, head, dtype) for head in self._heads]
        return [torch.stack(tensors).double() for tensors in zip(*by_head, strict=True)]


def _sizes(tensor: Tensor) -> Tensor:
    return torch.stack([tensor.abs().max(), tensor.square().mean().sqrt()])


def _sample_heads(inputs: Inputs, seed: int, most: int) -> list[tuple[int, int]]:
    """The first and the last, where addressing goes wrong first, and as many others as are cheap."""
    batch, heads, queries, _ = inputs.query.shape
    affordable = _SAMPLED_SCORES[inputs.query.device.type] // (queries * inputs.key.shape[2])
    inner = range(1, batch * heads - 1)
    others = random.Random(seed).sample(inner, max(0, min(affordable - 2, len(inner), most - 2)))
    return [divmod(index, heads) for index in sorted({0, batch * heads - 1, *others})]


@torch.enable_grad()
def _plain_head(inputs: Inputs, head: tuple[int, int], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """softmax(q k^T) v and its gradients in `dtype`, a block of rows at a time."""
    # Products are summed in float32 and rounded, as torch's own 16-bit ones are. Those are very slow on many CPUs.
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value = (x[head].detach().to(wide) for x in (inputs.query, inputs.key, inputs.value))
    key.requires_grad_()
    value.requires_grad_()
    queries, keys = len(query), len(key)
    mask = None if inputs.mask is None else inputs.mask.expand(*inputs.query.shape[:3], keys)[head]
    positions = torch.arange(max(queries, keys), device=query.device)
    outputs, grad_queries = [], []
    grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)
    step = max(1, _BLOCK_SCORES[query.device.type] // keys)
    for start in range(0, queries, step):
        rows = slice(start, min(start + step, queries))
        block = query[rows].requires_grad_()
        scores = (block @ key.T).to(dtype) * query.shape[-1] ** -0.5
        if mask is not None:
            scores = scores.masked_fill(~mask[rows], -math.inf) if mask.dtype == torch.bool else scores + mask[rows]
        if inputs.causal:
            scores = scores.masked_fill(positions[:keys] > positions[rows, None], -math.inf)
        output = (scores.softmax(-1).to(dtype).to(wide) @ value).to(dtype)
        gradients = torch.autograd.grad(output, (block, key, value), inputs.grad_output[head][rows].to(dtype))
        outputs.append(output.detach())
        grad_queries.append(gradients[0])
        grad_key += gradients[1]
        grad_value += gradients[2]
    return tuple(x.to(dtype) for x in (torch.cat(outputs), torch.cat(grad_queries), grad_key, grad_value))
