"""The criterion of exactness.py for MindSpore, in numpy, as these tests run without torch."""

import zlib

import mindspore as ms
import numpy as np
import pytest

from anyattn._measure.criterion import allowed_error
from anyattn.mindspore import attention

EPSILON = {ms.float32: 2.0**-23, ms.float16: 2.0**-10, ms.bfloat16: 2.0**-7}
NAMES = ("output", "grad_query", "grad_key", "grad_value", "grad_attn_mask")


def tensor(array, dtype=ms.float32):
    array = np.asarray(array)
    return ms.Tensor(array) if array.dtype == bool else ms.Tensor(array.astype(np.float32)).astype(dtype)


def randn(*shape, dtype=ms.float32):
    return tensor(np.random.standard_normal(shape), dtype)


def array(tensor):
    return tensor.asnumpy() if tensor.dtype == ms.bool_ else tensor.astype(ms.float32).asnumpy().astype(np.float64)


def _rounded(values, dtype):
    """As unfused code would store them. An overflow of float16 would allow any error, so it is left out."""
    if dtype is None:
        return values
    result = array(tensor(values, dtype))
    return result if np.isfinite(result).all() else _rounded(values, ms.float32) if dtype != ms.float32 else values


def _summed_to(values, shape):
    values = values.sum(tuple(range(values.ndim - len(shape))))
    return values.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def plain_results(query, key, value, mask, grad_output, dtype=None, is_causal=False, scale=None):
    """Unfused attention and its gradients by name, in float64 or with each step rounded to `dtype`."""
    group = query.shape[-3] // key.shape[-3] if query.ndim > 2 else 1

    def product(left, right):
        wide = np.float64 if dtype is None else np.float32
        return _rounded(left.astype(wide) @ right.astype(wide), dtype)

    def per_key_head(values):
        return values.reshape(*values.shape[:-3], -1, group, *values.shape[-2:]).sum(-3) if group > 1 else values

    if group > 1:
        key, value = key.repeat(group, -3), value.repeat(group, -3)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    additive = mask is not None and mask.dtype != bool
    scores = _rounded(product(query, key.swapaxes(-1, -2)) * scale, dtype) + (mask if additive else 0)
    visible = np.tri(*scores.shape[-2:], dtype=bool) if is_causal else True
    scores = np.where(visible if additive or mask is None else visible & mask, scores, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isfinite(peak), peak, 0))
    weights = _rounded(weights / np.maximum(weights.sum(-1, keepdims=True), 1), dtype)
    grad_weights = product(grad_output, value.swapaxes(-1, -2))
    grad_scores = _rounded(weights * (grad_weights - (weights * grad_weights).sum(-1, keepdims=True)), dtype)
    results = [
        product(weights, value),
        product(grad_scores * scale, key),
        per_key_head(product(grad_scores.swapaxes(-1, -2) * scale, query)),
        per_key_head(product(weights.swapaxes(-1, -2), grad_output)),
        *([_summed_to(grad_scores, mask.shape)] if additive else []),
    ]
    return dict(zip(NAMES, results, strict=False))


class Layer(ms.nn.Cell):
    """Runs in the context's mode, which a bare function does not."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def construct(self, query, key, value, mask):
        return self.attend(query, key, value, mask)


class BothWays(ms.nn.Cell):
    def __init__(self, attend):
        super().__init__()
        self.layer = Layer(attend)
        self.gradients = ms.ops.GradOperation(get_all=True, sens_param=True)

    def construct(self, query, key, value, mask, grad_output):
        return self.layer(query, key, value, mask), self.gradients(self.layer)(query, key, value, mask, grad_output)


def check_exact(query, key, value, mask=None, *, attend=None, is_causal=False, scale=None, enable_gqa=False):
    """Asserts that the output and every gradient are exact, and gives them by name."""

    def anyattn_attend(query, key, value, mask):
        return attention(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)

    inputs = (query, key, value, mask, randn(*query.shape[:-1], value.shape[-1], dtype=query.dtype))
    arrays = [given if given is None else array(given) for given in inputs]
    wanted = plain_results(*arrays, None, is_causal, scale)
    plain = plain_results(*arrays, query.dtype, is_causal, scale)
    for result in wanted.values():  # MindSpore hands freed memory out again, so this poisons the outputs
        array(tensor(np.zeros(result.shape)) + np.nan)
    output, gradients = BothWays(attend or anyattn_attend)(*inputs)

    results = {}
    for name, result, like in zip(wanted, (output, *gradients), (query, *inputs), strict=False):
        assert (result.shape, result.dtype) == (wanted[name].shape, like.dtype), name
        results[name] = array(result)
        error, plain_error = (_largest(values - wanted[name]) for values in (results[name], plain[name]))
        size = _largest(wanted[name])
        allowed = allowed_error(plain_error, size, EPSILON[query.dtype], sums=size, terms=size)
        assert error <= allowed, f"{name} is off by {error:.3g}, and unfused code by {plain_error:.3g}"
    assert results.keys() == wanted.keys()
    for given, before in zip(inputs, arrays, strict=True):
        assert given is None or np.array_equal(array(given), before, equal_nan=True), "an input was written to"
    return results


def _largest(values):
    return np.abs(values).max(initial=0)


@pytest.fixture(params=[ms.PYNATIVE_MODE, ms.GRAPH_MODE], ids=["pynative", "graph"])
def mode(request):
    np.random.seed(zlib.crc32(request.node.nodeid.encode()))
    ms.set_context(mode=request.param)
    yield request.param
    ms.set_context(mode=ms.PYNATIVE_MODE)
