"""The definition of activate, forward and backward, in torch operations."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from anyattn._rowwise.call import Options, Tensors, rounded, widened


def forward(options: Options, tensors: Tensors) -> Tensors:
    both, behind = widened(tensors, like=tensors[0])
    x, y = _halves(options, both)
    output = values(options, x) if y is None else values(options, x) * y
    return (rounded(output if behind is None else torch.cat((behind, output), -1), tensors[0].dtype),)


def backward(options: Options, tensors: Tensors, wanted: Tensors) -> Tensors:
    """The last tensor is the gradient of the activated channels alone. It gives only x's."""
    both, _, grad = widened(tensors, like=tensors[0])
    x, y = _halves(options, both)
    result = grad * slopes(options, x)
    if y is not None:
        halves = result * y, grad * values(options, x)
        result = torch.cat(halves if options.gate == "first" else halves[::-1], -1)
    return rounded(result, tensors[0].dtype), None


def _halves(options: Options, x: Tensor) -> Tensors:
    """The activated channels, and any that multiply them."""
    if options.gate is None:
        return x, None
    first, second = x.split([x.shape[-1] // 2] * 2, -1)
    return (first, second) if options.gate == "first" else (second, first)


def values(options: Options, x: Tensor) -> Tensor:
    if options.activation is None:
        return x
    if options.activation == "silu":
        return functional.silu(x)
    return functional.gelu(x, approximate="none" if options.activation == "gelu" else "tanh")


def slopes(options: Options, x: Tensor) -> Tensor:
    if options.activation == "gelu":
        return (1 + torch.erf(x / math.sqrt(2))) / 2 + x * torch.exp(x * x / -2) / math.sqrt(2 * math.pi)
    a, b = (1.0, 0.0) if options.activation == "silu" else (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
    share = torch.sigmoid(x * (a + b * x * x))
    return share + x * share * (1 - share) * (a + 3 * b * x * x)
