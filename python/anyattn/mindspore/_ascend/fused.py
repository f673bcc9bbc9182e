"""Attention by the two primitives behind `flash_attention_score`. The graph compiler must be able to read this file.

They take a mask only with a row for each query, so under one they run over slices of the queries, and each pass makes
a slice's mask anew. No derivative can be taken while a graph is being compiled, so the self-check could not test
MindSpore's own; `backward` calls the gradient's primitive itself.
"""

import functools

import numpy as np
from mindspore import Tensor, float16, float32, ops
from mindspore.ops import auto_generate

from . import primitives as P
from .sliced import LOWEST, Problem, Sliced, cut

_ALIGNMENT = 16
_ALL_TOKENS = 2**31 - 1
_GIVEN_MASK, _UPPER_LEFT_CAUSAL = 0, 2  # values of sparse_mode
_TRIANGLE = 2048  # the side of the mask that stands for any causal one
_LARGEST_UNSHIFTED = 2.0**10
_DROWNS_SCORES = 2.0**56  # in float64 too


@functools.cache
def _triangle() -> Tensor:
    return Tensor(~np.tri(_TRIANGLE, dtype=bool))


class Fused(Sliced):
    """Its statistics are the operator's maxima and sums, side by side."""

    def __init__(self, problem: Problem, budget: int) -> None:
        super().__init__(problem, budget)
        self.size = -(-max(problem.query[3], problem.value[3]) // _ALIGNMENT) * _ALIGNMENT
        self.has_triangle = problem.is_causal and problem.mask is None
        self.triangle = _triangle() if self.has_triangle else None
        self.mask_heads = 0 if problem.mask is None else problem.mask[1]
        row_size = self.batch * (self.heads if self.has_bias else self.mask_heads) * self.keys
        self.fused_slices = cut(self.queries, row_size, budget)
        self.lowest_bias = -65504.0 if problem.dtype == float16 else -(2.0**100)
        # The documents disagree on whether the scale applies to a bias, so with one it is applied to the query.
        settings = {
            "head_num": self.heads, "keep_prob": 1.0, "scale_value": 1.0 if self.has_bias else problem.scale,
            "pre_tokens": _ALL_TOKENS, "next_tokens": _ALL_TOKENS, "inner_precise": 0, "input_layout": "BNSD",
            "sparse_mode": _UPPER_LEFT_CAUSAL if self.has_triangle else _GIVEN_MASK,
        }  # fmt: skip
        self.operator = auto_generate.FlashAttentionScore(**settings)
        self.grad_operator = auto_generate.FlashAttentionScoreGrad(**settings)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        channels, key, value = value.shape[3], self.padded(self.without_padding(key, mask)), self.padded(value)
        outputs, statistics = [], []
        for part in self.fused_slices:
            rows, bias = self.rows(query, part), None
            if self.has_bias:
                rows, bias = self.with_bias(rows, P.depend(mask, rows), part)
            discarded, empty = self.discarded(P.depend(mask, rows), part)
            results = self.operator(self.padded(rows), key, value, bias, None, None, discarded)
            output = self.unpadded(results[3], channels)
            outputs.append(output if empty is None else self.zeroed(output, empty))
            statistics.append(P.join_channels((results[0], results[1])))
            query = P.depend(query, outputs[-1])
        return P.join_rows(outputs), P.join_rows(statistics)

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, output: Tensor, statistics: Tensor,
        grad_output: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        if self.has_bias:  # the operator is not documented to give its gradient
            return self.gradients(query, key, value, mask, grad_output)
        dtype, head_size, channels = query.dtype, key.shape[3], value.shape[3]
        grad_key, grad_value = P.zeros(key.shape, float32), P.zeros(value.shape, float32)
        key, value = self.padded(self.without_padding(key, mask)), self.padded(value)
        grad_queries = []
        for part in self.fused_slices:
            rows, grad_rows = self.rows(query, part), self.rows(grad_output, part)
            discarded, empty = self.discarded(P.depend(mask, (rows, grad_rows)), part)
            grad_rows = grad_rows if empty is None else self.zeroed(grad_rows, empty)
            maxima, sums = P.halve_channels(self.rows(statistics, part))
            gradients = self.grad_operator(
                self.padded(rows), key, value, self.padded(grad_rows), None, None, None, discarded, maxima, sums, None,
                self.padded(self.rows(output, part)),
            )  # fmt: skip
            grad_queries.append(self.unpadded(gradients[0], head_size))
            grad_key = grad_key + P.cast(self.unpadded(gradients[1], head_size), float32)
            grad_value = grad_value + P.cast(self.unpadded(gradients[2], channels), float32)
            query = P.depend(query, (grad_key, grad_value))
        return P.join_rows(grad_queries), P.cast(grad_key, dtype), P.cast(grad_value, dtype), P.zeros_like(mask)

    def padded(self, tensor: Tensor) -> Tensor:
        batch, heads, tokens, channels = tensor.shape
        if channels == self.size:
            return tensor
        return P.join_channels((tensor, P.zeros((batch, heads, tokens, self.size - channels), tensor.dtype)))

    def unpadded(self, tensor: Tensor, channels: int) -> Tensor:
        batch, heads, tokens, _ = tensor.shape
        return tensor if channels == self.size else P.window(tensor, (0, 0, 0, 0), (batch, heads, tokens, channels))

    def discarded(self, mask: Tensor, part: tuple[int, int]) -> tuple[Tensor | None, Tensor | None]:
        """The operator's mask, and the rows that see no key. It may not give those zeros, so it hides none there."""
        if self.mask_heads == 0:
            return self.triangle, None
        hidden = self.hidden(mask, part)
        empty = P.all_of(hidden, 3)
        return ops.BroadcastTo((self.batch, self.mask_heads, part[1], self.keys))(
            P.both(hidden, P.negate(empty))
        ), empty

    def with_bias(self, rows: Tensor, mask: Tensor, part: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Gives the scaled rows and their bias, less the largest of a row's if that is huge."""
        hidden = self.hidden(mask, part)
        bias = P.fill(ops.BroadcastTo(hidden.shape)(P.cast(self.rows(mask, part), float32)), hidden, LOWEST)
        top = P.maxima(bias, 3)
        bias = P.maximum(bias - P.fill(top, P.absolute(top) <= _LARGEST_UNSHIFTED, 0.0), self.lowest_bias)
        scaled = P.fill(P.cast(rows, float32) * self.scale, P.absolute(top) > _DROWNS_SCORES, 0.0)
        expand = ops.BroadcastTo((bias.shape[0], self.heads, part[1], self.keys))
        return P.cast(scaled, rows.dtype), expand(P.cast(bias, rows.dtype))
