"""What the operators' calls consist of. binding/rowwise.cpp reads these fields in this order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Each is a tensor or None. norm_rope has its four for each part.
Tensors = Sequence[Any]
ROPE_TENSORS = "x", "weight", "cos", "sin"
ACTIVATION_TENSORS = "x", "behind"
GROUP_TENSORS = "x", "offset", "weight", "bias"
MODULATION_TENSORS = "x", "y", "gate", "weight", "bias", "scale", "shift"


class Options(NamedTuple):
    operation: str  # the public function's name
    norm: str | None = None
    eps: float = 0.0
    dtype: torch.dtype | None = None  # of the modulated tensor; in a backward, of y
    pairs: str = "adjacent"
    weight_offset: float = 0.0
    activation: str | None = None
    gate: str | None = None
    groups: int = 1


def widened(tensors: Tensors, like: Tensor) -> list[Any]:
    """In the dtype of the arithmetic on `like`."""
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A result as the kernels give it: new and contiguous."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
