"""The definition of activate, forward and backward, in torch operations."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from anyattn._rowwise.call import Options, Tensors, rounded, widened


def forward(options: Options, tensors: Tensors) -> Tensors:
    given, behind = tensors
    x, y = _halves(options, widened([given], like=given)[0])
    output = rounded(_values(options, x) if y is None else _values(options, x) * y, given.dtype)
    return (output if behind is None else torch.cat((behind, output), -1).contiguous(),)


def backward(options: Options, tensors: Tensors, wanted: Tensors) -> Tensors:
    """The last tensor is the gradient of the activated channels alone. It gives only x's."""
    both, _, grad = widened(tensors, like=tensors[0])
    x, y = _halves(options, both)
    result = grad * _slopes(options, x)
    if y is not None:
        halves = result * y, grad * _values(options, x)
        result = torch.cat(halves if options.gate == "first" else halves[::-1], -1)
    return rounded(result, tensors[0].dtype), None


def _halves(options: Options, x: Tensor) -> Tensors:
    """The activated channels, and any that multiply them."""
    if options.gate is None:
        return x, None
    first, second = x.split([x.shape[-1] // 2] * 2, -1)
    return (first, second) if options.gate == "first" else (second, first)


def _values(options: Options, x: Tensor) -> Tensor:
    if options.activation == "silu":
        return functional.silu(x)
    return functional.gelu(x, approximate="none" if options.activation == "gelu" else "tanh")


def _slopes(options: Options, x: Tensor) -> Tensor:
    if options.activation == "gelu":
        return (1 + torch.erf(x / math.sqrt(2))) / 2 + x * torch.exp(x * x / -2) / math.sqrt(2 * math.pi)
    a, b = (1.0, 0.0) if options.activation == "silu" else (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
    share = torch.sigmoid(x * (a + b * x * x))
    return share + x * share * (1 - share) * (a + 3 * b * x * x)
