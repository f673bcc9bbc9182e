"""Joins a forward to its own backward. The graph compiler must be able to read this file."""

from typing import Any

from mindspore import Tensor, nn

from . import primitives as P
from .sliced import Sliced


class Empty(nn.Cell):  # type: ignore[misc]
    """For a call with no scores."""

    def construct(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        return P.zeros((query.shape[0], query.shape[1], query.shape[2], value.shape[3]), query.dtype)


class Layer(nn.Cell):  # type: ignore[misc]
    """No backward may read the result of the cell with the `bprop`, so that result only adds zero to the output.

    In the gradient of a function under `jit`, MindSpore 2.10 takes one call's result for that of every call of such a
    cell. A constant would not do: it is folded away, with the gradient.
    """

    def __init__(self, passes: Sliced) -> None:
        super().__init__()
        self.passes, self.gradients = passes, _Gradients(passes)

    def construct(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        given = P.stop_gradient(query), P.stop_gradient(key), P.stop_gradient(value), P.stop_gradient(mask)
        output, statistics = self.passes.forward(*given)
        output = P.stop_gradient(output)
        same = self.gradients(query, key, value, mask, output, P.stop_gradient(statistics))
        return output + (same - P.stop_gradient(same))


class _Gradients(nn.Cell):  # type: ignore[misc]
    def __init__(self, passes: Sliced) -> None:
        super().__init__()
        self.passes = passes

    def construct(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, output: Tensor, statistics: Tensor
    ) -> Tensor:
        return output

    def bprop(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, output: Tensor, statistics: Tensor, same: Any,
        grad_output: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        gradients = self.passes.backward(query, key, value, mask, output, statistics, grad_output)
        return gradients[0], gradients[1], gradients[2], gradients[3], P.zeros_like(output), P.zeros_like(statistics)
