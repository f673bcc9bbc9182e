"""The definitions of gated_add, modulate and add_modulate, forward and backward, in torch operations."""

from torch import Tensor

from anyattn._rowwise import norms
from anyattn._rowwise.call import Options, Tensors, rounded, widened


def forward(options: Options, tensors: Tensors) -> Tensors:
    total = tensors[0]
    x, y, gate, weight, bias, scale, shift = widened(tensors, like=total)
    if y is not None:
        total = rounded(x + (y if gate is None else gate * y), total.dtype)
        if options.operation == "gated_add":
            return (total,)
        x = total.to(x.dtype)
    if options.norm is not None:
        x = norms.normalise(x, (-1,), options.eps, centred=options.norm == "layer")[0]
    output = norms.affine(norms.affine(x, weight, bias), None if scale is None else 1 + scale, shift)
    output = rounded(output, options.dtype or total.dtype)
    return (output,) if options.operation == "modulate" else (total, output)


def backward(options: Options, tensors: Tensors, wanted: Tensors) -> Tensors:
    """The sum stands in x's place, and the gradients of the sum and of the modulated tensor follow the seven."""
    x, y, gate, weight, bias, scale, _, grad_sum, grad = widened(tensors, like=tensors[7 if tensors[0] is None else 0])
    gradients: list[Tensor | None] = [None] * 7

    def give(index: int, grad: Tensor, factor: Tensor | None = None) -> None:
        if wanted[index]:
            product, like = norms.affine(grad, factor), tensors[index]
            gradients[index] = rounded(product.sum_to_size(like.shape), like.dtype)

    if grad is not None:
        centred = options.norm == "layer"
        if options.norm is not None:
            x, factor = norms.normalise(x, (-1,), options.eps, centred=centred)
        give(6, grad)
        give(5, grad, norms.affine(x, weight, bias) if wanted[5] else None)
        grad = grad if scale is None else grad * (1 + scale)
        give(4, grad)
        give(3, grad, x)
        grad = norms.affine(grad, weight)
        if options.norm is not None:
            grad = norms.backward(grad, x, factor, (-1,), centred=centred)
        grad_sum = norms.affine(grad, None, grad_sum)
    give(0, grad_sum)
    give(2, grad_sum, y)
    if wanted[1]:
        assert options.dtype is not None
        gradients[1] = rounded(norms.affine(grad_sum, gate), options.dtype)
    return gradients
