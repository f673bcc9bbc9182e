"""The dense masks of the benchmark's cases, by name. Each takes (batch, heads, queries, keys)."""

from collections.abc import Callable

import torch
from torch import Tensor

Shape = tuple[int, int, int, int]


def _bias(shape: Shape, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """As T5 and Swin have it."""
    return torch.randn(1, *shape[1:], dtype=dtype, generator=generator, device=generator.device)


def _random(shape: Shape, _: torch.dtype, generator: torch.Generator) -> Tensor:
    """Half of the keys, but always the first."""
    mask = torch.rand(shape[0], 1, *shape[2:], generator=generator, device=generator.device) < 0.5
    mask[..., 0] = True
    return mask


def _regions(shape: Shape, _: torch.dtype, generator: torch.Generator) -> Tensor:
    """Two prompts, each an eighteenth of the tokens, see and are seen by alternate runs of 32 image tokens."""
    prompt = max(shape[3] // 18, 1)
    tokens = torch.arange(max(shape[2:]), device=generator.device)
    image = tokens >= 2 * prompt
    region = torch.where(image, (tokens - 2 * prompt) // 32 % 2, tokens // prompt)
    return ((region[:, None] == region) | (image[:, None] & image))[None, None, : shape[2], : shape[3]].contiguous()


def _padding(shape: Shape, _: torch.dtype, generator: torch.Generator) -> Tensor:
    """The padding of a prompt that is a ninth of the tokens sees and is seen by only itself."""
    tokens = torch.arange(max(shape[2:]), device=generator.device)
    padded = (tokens >= shape[3] * 15 // 1152) & (tokens < shape[3] // 9)
    return (padded[: shape[2], None] == padded[: shape[3]]).repeat(shape[0], 1, 1, 1)


DENSE_MASKS: dict[str, Callable[[Shape, torch.dtype, torch.Generator], Tensor]] = {
    "bias": _bias,
    "random": _random,
    "regions": _regions,
    "padding": _padding,
}
