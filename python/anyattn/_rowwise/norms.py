"""The layer norm and the RMS norm over some axes, in torch operations."""

from torch import Tensor


def normalise(x: Tensor, axes: tuple[int, ...], eps: float, *, centred: bool = False) -> tuple[Tensor, Tensor]:
    """Also gives the factor."""
    if centred:
        x = x - x.mean(axes, keepdim=True)
    factor = ((x * x).mean(axes, keepdim=True) + eps).rsqrt()
    return x * factor, factor


def backward(grad: Tensor, normed: Tensor, factor: Tensor, axes: tuple[int, ...], *, centred: bool = False) -> Tensor:
    result = grad - normed * (grad * normed).mean(axes, keepdim=True)
    return factor * (result - grad.mean(axes, keepdim=True) if centred else result)


def affine(x: Tensor, factor: Tensor | None = None, term: Tensor | None = None) -> Tensor:
    x = x if factor is None else x * factor
    return x if term is None else x + term
