"""The definition of group_norm, forward and backward, in torch operations."""

import math

from torch import Tensor

from anyattn._rowwise import activation, norms
from anyattn._rowwise.call import Options, Tensors, rounded, widened


def forward(options: Options, tensors: Tensors) -> Tensors:
    x, offset, weight, bias = _in_groups(options, tensors)
    normed = norms.normalise(norms.affine(x, None, offset), (2, 3), options.eps, centred=True)[0]
    output = activation.values(options, norms.affine(normed, weight, bias))
    return (rounded(output.reshape(tensors[0].shape), tensors[0].dtype),)


def backward(options: Options, tensors: Tensors, wanted: Tensors) -> Tensors:
    """The output's gradient follows the forward's tensors."""
    x, offset, weight, bias, grad = grouped = _in_groups(options, tensors)
    normed, factor = norms.normalise(norms.affine(x, None, offset), (2, 3), options.eps, centred=True)
    if options.activation is not None:
        grad = grad * activation.slopes(options, norms.affine(normed, weight, bias))
    grad_x = norms.backward(norms.affine(grad, weight), normed, factor, (2, 3), centred=True)

    def total(index: int, terms: Tensor) -> Tensor:
        return rounded(terms.sum_to_size(grouped[index].shape).reshape(tensors[index].shape), tensors[index].dtype)

    terms = grad_x, grad_x, grad * normed if wanted[2] else grad, grad
    return [total(index, terms[index]) if is_wanted else None for index, is_wanted in enumerate(wanted)]


def _in_groups(options: Options, tensors: Tensors) -> Tensors:
    """Each as (batch or 1, groups, planes, positions or 1)."""
    planes = options.groups, tensors[0].shape[1] // options.groups
    return [
        None
        if tensor is None
        else tensor.reshape(tensor.shape[0] if tensor.dim() > 1 else 1, *planes, math.prod(tensor.shape[2:]))
        for tensor in widened(tensors, like=tensors[0])
    ]
