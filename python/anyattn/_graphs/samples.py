"""Compares a first replay with the trial, so that work which escaped the capture is found before it is relied on."""

from collections.abc import Iterable

import torch
from torch import Tensor

_VALUES = 256  # of each tensor
# Sums in another order move a deep 16-bit model's gradients by about a hundredth of their norm.
_MOST_GAP = 0.1


def probe(output: Tensor) -> Tensor:
    """A gradient for it that is the same each time, and takes no random numbers."""
    return torch.arange(output.numel(), device=output.device).float().cos().view(output.shape).to(output.dtype)


def sample(tensors: Iterable[Tensor]) -> Tensor:
    parts = [tensor.detach().flatten()[:: tensor.numel() // _VALUES | 1] for tensor in tensors]
    values = [(part.abs() if part.is_complex() else part).float() for part in parts]
    return torch.cat(values).cpu().double().nan_to_num(0, 0, 0) if values else torch.zeros(0)


def agree(found: Tensor, wanted: Tensor) -> bool:
    return found.shape == wanted.shape and bool((found - wanted).norm() <= _MOST_GAP * wanted.norm())
