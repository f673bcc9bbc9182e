"""The definition of norm_rope, forward and backward, in torch operations."""

import torch
from torch import Tensor

from anyattn._rowwise import norms
from anyattn._rowwise.call import Options, Tensors, rounded, widened

_AXES: dict[str | None, tuple[int, ...]] = {"head": (-1,), "token": (-2, -1)}


def forward(options: Options, tensors: Tensors) -> Tensors:
    parts = []
    for first in range(0, len(tensors), 4):
        x, weight, cos, sin = widened(tensors[first : first + 4], like=tensors[0])
        if options.norm is not None:
            x = norms.normalise(x, _AXES[options.norm], options.eps)[0]
        if weight is not None:
            x = x * _factors(options, weight, x)
        parts.append(x if cos is None else _rotate(x, cos, sin, options.pairs))
    return (rounded(torch.cat(parts, 1) if len(parts) > 1 else parts[0], tensors[0].dtype),)


def backward(options: Options, tensors: Tensors, wanted: Tensors) -> Tensors:
    """The output's gradient follows the forward's tensors. It has no gradients for the tables."""
    gradients: list[Tensor | None] = [None] * len(wanted)
    for part, grad in enumerate(tensors[-1].split([x.shape[1] for x in tensors[:-1:4]], 1)):
        first = 4 * part
        x, weight, cos, sin, grad = widened((*tensors[first : first + 4], grad), like=grad)
        if cos is not None:
            grad = _rotate(grad, cos, sin, options.pairs, transposed=True)
        if options.norm is not None:
            x, factor = norms.normalise(x, _AXES[options.norm], options.eps)
        if weight is not None:
            factors = _factors(options, weight, x)
            if wanted[first + 1]:
                total = (grad * x).sum_to_size(factors.shape).reshape(weight.shape)
                gradients[first + 1] = rounded(total, tensors[first + 1].dtype)
            grad = grad * factors
        if wanted[first]:
            grad = grad if options.norm is None else norms.backward(grad, x, factor, _AXES[options.norm])
            gradients[first] = rounded(grad, tensors[first].dtype)
    return gradients


def _factors(options: Options, weight: Tensor, x: Tensor) -> Tensor:
    return (weight if weight.shape[-1] == x.shape[3] else weight.reshape(x.shape[2:])) + options.weight_offset


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, pairs: str, *, transposed: bool = False) -> Tensor:
    is_full = cos.shape[-1] == x.shape[3]
    half = x.shape[3] // 2 if is_full else cos.shape[-1]
    axis, shape = (-1, (half, 2)) if pairs == "adjacent" else (-2, (2, half))

    def members(tensor: Tensor) -> Tensors:
        return tensor.reshape(*tensor.shape[:-1], *shape).unbind(axis)

    turning, rest = x.split([2 * half, x.shape[3] - 2 * half], -1)
    first, second = members(turning)
    cosines, sines = (members(cos), members(sin)) if is_full else ((cos, cos), (sin, sin))
    up, down = (sines[1], -sines[0]) if transposed else (-sines[0], sines[1])
    turned = torch.stack((first * cosines[0] + second * up, second * cosines[1] + first * down), axis)
    turned = turned.reshape(turning.shape)
    return torch.cat((turned, rest), -1) if rest.shape[3] else turned
