"""Attention in float32 over slices of the queries. The graph compiler must be able to read this file.

A 910A saturates where others give an infinity, so none is computed with.
"""

from typing import Any, NamedTuple

from mindspore import Tensor, bool_, float32, nn

from . import primitives as P

LOWEST = -(2.0**128 - 2.0**104)  # of float32


class Problem(NamedTuple):
    """The shapes have four axes."""

    query: tuple[int, ...]
    value: tuple[int, ...]
    mask: tuple[int, ...] | None
    dtype: Any
    mask_dtype: Any
    is_causal: bool
    scale: float


def cut(queries: int, row_size: int, budget: int) -> tuple[tuple[int, int], ...]:
    """Each slice's first row and number of rows."""
    step = max(1, budget // row_size) if row_size else queries
    return tuple((first, min(step, queries - first)) for first in range(0, queries, step))


class Sliced(nn.Cell):  # type: ignore[misc]
    """A forward and a backward, for `Layer`. The backward computes each slice's weights again.

    `depend` keeps a graph from starting a slice while it still holds the one before.
    """

    def __init__(self, problem: Problem, budget: int) -> None:
        super().__init__()
        self.batch, self.heads, self.queries, _ = problem.query
        _, self.kv_heads, self.keys, _ = problem.value
        self.has_bias = problem.mask is not None and problem.mask_dtype != bool_
        self.has_mask = problem.mask is not None and not self.has_bias
        self.broadcast_axes = tuple(axis for axis, size in enumerate(problem.mask or ()) if size == 1)
        self.is_causal, self.scale = problem.is_causal, problem.scale
        self.slices = cut(self.queries, self.batch * self.heads * self.keys, budget)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the output, and the softmax's statistics if the backward needs any."""
        key, value = P.cast(key, float32), P.cast(value, float32)
        outputs = []
        for part in self.slices:
            weights = self.weights(P.cast(self.rows(query, part), float32) * self.scale, key, mask, part)
            outputs.append(self.unstacked(P.times(self.stacked(weights), value)))
            query = P.depend(query, outputs[-1])
        return P.cast(P.join_rows(outputs), query.dtype), P.zeros((1,), float32)

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, output: Tensor, statistics: Tensor,
        grad_output: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        return self.gradients(query, key, value, mask, grad_output)

    def gradients(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, grad_output: Tensor
    ) -> tuple[Tensor, ...]:
        """MindSpore does not say which are wanted, so a bias always gets its own."""
        dtype, key, value = query.dtype, P.cast(self.without_padding(key, mask), float32), P.cast(value, float32)
        grad_key, grad_value = P.zeros_like(key), P.zeros_like(value)
        grad_queries, grad_biases = [], []
        for part in self.slices:
            rows = P.cast(self.rows(query, part), float32) * self.scale
            grad_rows = self.stacked(P.cast(self.rows(P.depend(grad_output, rows), part), float32))
            weights = self.stacked(self.weights(rows, key, mask, part))
            grad_scores = weights * P.times_transposed(grad_rows, value)
            grad_scores = grad_scores - weights * P.sums(grad_scores, 3)
            grad_queries.append(self.unstacked(P.times(grad_scores, key)) * self.scale)
            grad_key = grad_key + P.transposed_times(grad_scores, self.stacked(rows))
            grad_value = grad_value + P.transposed_times(weights, grad_rows)
            query = P.depend(query, (grad_queries[-1], grad_key, grad_value))
            if self.has_bias:
                grad_biases.append(self.like_mask(self.unstacked(grad_scores)))
                query = P.depend(query, grad_biases[-1])
        grad_mask = (
            P.cast(self.like_mask(P.join_rows(grad_biases)), mask.dtype) if self.has_bias else P.zeros_like(mask)
        )
        return P.cast(P.join_rows(grad_queries), dtype), P.cast(grad_key, dtype), P.cast(grad_value, dtype), grad_mask

    def weights(self, rows: Tensor, key: Tensor, mask: Tensor, part: tuple[int, int]) -> Tensor:
        scores, hidden = self.unstacked(P.times_transposed(self.stacked(rows), key)), self.hidden(mask, part)
        if hidden is None:
            return P.softmax(scores)
        if self.has_bias:
            scores = scores + P.cast(self.rows(mask, part), float32)
        scores = P.fill(scores, hidden, LOWEST)
        weights = P.fill(P.exp(scores - P.maxima(scores, 3)), hidden, 0.0)
        return weights / P.maximum(P.sums(weights, 3), 1.0)

    def hidden(self, mask: Tensor, part: tuple[int, int]) -> Any:
        """What a boolean mask, -inf in a bias, or `is_causal` hides from these queries. None without any."""
        hidden = None
        if self.has_mask:
            hidden = P.negate(self.rows(mask, part))
        if self.has_bias:
            hidden = P.cast(self.rows(mask, part), float32) < LOWEST
        if self.is_causal:
            queries = P.reshape(P.positions(part[0], part[0] + part[1], 1), (1, 1, -1, 1))
            later = P.reshape(P.positions(0, self.keys, 1), (1, 1, 1, -1)) > queries
            hidden = later if hidden is None else P.either(hidden, later)
        return hidden

    def without_padding(self, key: Tensor, mask: Tensor) -> Tensor:
        """Zeros replace the keys that no query of a sample sees, as they may hold anything."""
        if not self.has_mask:
            return key
        return self.zeroed(key, P.reshape(P.all_of(P.negate(mask), (1, 2)), (mask.shape[0], 1, -1, 1)))

    def zeroed(self, tensor: Tensor, where: Tensor) -> Tensor:
        return P.cast(P.fill(P.cast(tensor, float32), where, 0.0), tensor.dtype)

    def rows(self, tensor: Tensor, part: tuple[int, int]) -> Tensor:
        """A mask's one row stands for all."""
        if tensor.shape[2] == 1 or part[1] == self.queries:
            return tensor
        return P.window(tensor, (0, 0, part[0], 0), (tensor.shape[0], tensor.shape[1], part[1], tensor.shape[3]))

    def stacked(self, rows: Tensor) -> Tensor:
        """Those of the query heads that share a key head, so that keys and values are not repeated."""
        return P.reshape(rows, (self.batch, self.kv_heads, -1, rows.shape[3]))

    def unstacked(self, rows: Tensor) -> Tensor:
        return P.reshape(rows, (self.batch, self.heads, -1, rows.shape[3]))

    def like_mask(self, grad_scores: Tensor) -> Tensor:
        return P.sums(grad_scores, self.broadcast_axes) if self.broadcast_axes else grad_scores
