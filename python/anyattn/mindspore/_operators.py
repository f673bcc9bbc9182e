"""The two custom operators, whose kernels are in python/aot/mindspore.cpp.

forward:  query, key, value, mask, options -> output, state
backward: query, key, value, mask, options, output, state, grad_output -> grad_query, grad_key, grad_value, grad_mask

`options` is float64 (flags, scale). `state` is flat float32: the log-sum-exp, its residual and, in 16 bits, that of
the output. The other tensors have up to four axes. MindSpore has no optional ones, so five axes stand for no mask or no
gradient of it.
"""

import math
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from .. import _native

_LIBRARY = Path(_native.__file__).with_name("libanyattn_mindspore.so")

_ABSENT = [1] * 5

NO_MASK = Tensor([[[[[True]]]]])


def _forward_shapes(query: list[int], key: list[int], value: list[int], halves: bool) -> tuple[list[int], ...]:
    if min(*query, *key, *value) < 0:
        raise NotImplementedError(
            f"anyattn.mindspore takes no dynamic shapes in a graph, and got query {query}, key {key} and value {value}"
        )
    return [*query[:-1], value[-1]], [math.prod(query[:-1]) * (2 + halves * 2 * math.ceil(value[-1] / 8))]


def _backward_operator(mask_gradient: bool) -> Any:
    return ops.Custom(
        f"{_LIBRARY}:anyattn_mindspore_backward",
        lambda query, key, value, mask, *_: (query, key, value, mask if mask_gradient else _ABSENT),
        lambda query, key, value, *_: (query, key, value, ms.float32),
        "aot",
    )


_backward, _backward_with_mask = _backward_operator(False), _backward_operator(True)


def _bprop(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Tensor, results: Any, grad_results: Any
) -> tuple[Tensor, ...]:
    """MindSpore does not say which gradients are wanted, so an additive mask always gets its own."""
    given = (query, key, value, mask, options, results[0], results[1], grad_results[0])
    if mask.dtype == ms.bool_:
        grad_query, grad_key, grad_value, _ = _backward(*given)
        return grad_query, grad_key, grad_value, ops.zeros_like(mask), ops.zeros_like(options)
    grad_query, grad_key, grad_value, grad_mask = _backward_with_mask(*given)
    return grad_query, grad_key, grad_value, grad_mask.astype(mask.dtype), ops.zeros_like(options)


def _forward_operator(halves: bool) -> Any:
    return ops.Custom(
        f"{_LIBRARY}:anyattn_mindspore_forward",
        lambda query, key, value, *_: _forward_shapes(query, key, value, halves),
        lambda query, *_: (query, ms.float32),
        "aot",
        _bprop,
    )


forward_in_32_bits, forward_in_16_bits = _forward_operator(False), _forward_operator(True)
