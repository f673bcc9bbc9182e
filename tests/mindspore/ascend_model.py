"""A model of Ascend's FlashAttentionScore and its gradient, in MindSpore's CPU operators.

It refuses whatever the documentation of `flash_attention_score` rules out. Where that is silent it is unkind: a hidden
key still meets the arithmetic, a row that sees no key gets the mean of the values, and a bias gets no gradient.
"""

import contextlib
import functools
import inspect
import types
from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.ops import auto_generate

from anyattn.mindspore._ascend import fused, planner
from anyattn.mindspore._ascend import primitives as P

calls = []  # the shapes of query, bias and mask in each forward that was run or compiled


@ops.constexpr(reuse_result=False)
def _check(tensors, heads, sparse_mode, is_forward):
    (query, dtype), (key, key_dtype), (value, value_dtype), (bias, bias_dtype), (mask, mask_dtype) = tensors
    batch, query_heads, queries, size = query
    assert dtype in (ms.float16, ms.bfloat16) and dtype == key_dtype == value_dtype
    assert key == value and key[0] == batch and key[3] == size and size % 16 == 0 and size <= 512
    assert 1 <= batch <= 2048 and 1 <= heads == query_heads <= 256 and heads % key[1] == 0 and queries * key[2] > 0
    scores = (queries, key[2])
    assert bias is None or (bias_dtype == dtype and bias in ((batch, heads, *scores), (1, heads, *scores)))
    assert mask is None or mask_dtype in (ms.bool_, ms.uint8)
    shapes = {0: (None, (batch, heads, *scores), (batch, 1, *scores), scores), 2: ((2048, 2048),)}
    assert mask in shapes[sparse_mode]
    if is_forward:
        calls.append((query, bias, mask))
    return True


@ops.constexpr(reuse_result=False)
def _read_triangle(mask, queries, keys):
    assert np.array_equal(mask.asnumpy(), ~np.tri(2048, dtype=bool))
    return ms.Tensor(~np.tri(queries, keys, dtype=bool))


class _Model(ms.nn.Cell):
    """It keeps to primitives and methods, for the reason in the package's `primitives.py`."""

    def __init__(self, real, settings, scales_bias, fault):
        super().__init__()
        real(**settings)
        assert (
            settings["input_layout"] == "BNSD" and settings["keep_prob"] == 1 and type(settings["scale_value"]) is float
        )
        assert min(settings["pre_tokens"], settings["next_tokens"]) >= 512 * 1024
        self.heads, self.sparse_mode, self.fault = settings["head_num"], settings["sparse_mode"], fault
        self.scale = settings["scale_value"] * (1.1 if fault == "scale" else 1)
        self.bias_scale = self.scale if scales_bias else 1.0

    def forward(self, query, key, value, real_shift, drop_mask, padding_mask, attn_mask):
        assert drop_mask is None and padding_mask is None
        scores = self.scores(query, key, value, real_shift, attn_mask, True)
        top = P.maxima(scores, 3)
        weights = P.exp(scores - top)
        total, eight = P.sums(weights, 3), P.zeros((8,), ms.float32)
        output = P.times(self.rounded(weights, query), self.for_each_head(value)) / total
        return top + eight, total + eight, None, P.cast(output, query.dtype)

    def backward(
        self, query, key, value, dy, pse_shift, drop_mask, padding_mask, atten_mask, softmax_max, softmax_sum,
        softmax_in, attention_in,
    ):  # fmt: skip
        assert dy.shape == query.shape and attention_in.shape == query.shape and softmax_max.shape[3] == 8
        scores, dy = self.scores(query, key, value, pse_shift, atten_mask, False), P.cast(dy, ms.float32)
        weights = P.exp(scores - P.maxima(softmax_max, 3)) / P.maxima(softmax_sum, 3)
        row_sums = P.sums(dy * P.cast(attention_in, ms.float32), 3)
        grad_scores = self.rounded(weights * (P.times_transposed(dy, self.for_each_head(value)) - row_sums), query)
        grad_query = P.cast(P.times(grad_scores, self.for_each_head(key)) * self.scale, query.dtype)
        grad_key = P.transposed_times(grad_scores, P.cast(query, ms.float32)) * self.scale
        grad_key = self.by_key_head(grad_key * (0.9 if self.fault == "gradient" else 1.0), key)
        return grad_query, grad_key, self.by_key_head(P.transposed_times(self.rounded(weights, query), dy), key), None

    def scores(self, query, key, value, bias, mask, is_forward):
        tensors = (
            self.describe(query),
            self.describe(key),
            self.describe(value),
            self.describe(bias),
            self.describe(mask),
        )
        assert _check(tensors, self.heads, self.sparse_mode, is_forward)
        scores = P.times_transposed(P.cast(query, ms.float32), self.for_each_head(key)) * self.scale
        if bias is not None:
            scores = scores + P.cast(bias, ms.float32) * self.bias_scale
        if self.sparse_mode == 2:
            mask = _read_triangle(mask, query.shape[2], key.shape[2])
        return scores if mask is None or self.fault == "mask" else scores - P.cast(mask, ms.float32) * 1e35

    def describe(self, tensor):
        return (None, None) if tensor is None else (tensor.shape, tensor.dtype)

    def rounded(self, tensor, like):
        return P.cast(P.cast(tensor, like.dtype), ms.float32)

    def for_each_head(self, tensor):
        batch, kv_heads, keys, size = tensor.shape
        group = P.zeros((self.heads // kv_heads, 1), ms.float32)
        return P.reshape(
            P.reshape(P.cast(tensor, ms.float32), (batch, kv_heads, 1, -1)) + group, (batch, -1, keys, size)
        )

    def by_key_head(self, gradient, key):
        batch, kv_heads, keys, size = key.shape
        return P.cast(
            P.reshape(P.sums(P.reshape(gradient, (batch, kv_heads, -1, keys * size)), 2), key.shape), key.dtype
        )


def make_primitives(scales_bias=False, fault=""):
    """A model's arguments have the names and the order of the real primitive's."""

    def make(real, method, **settings):
        model = getattr(_Model(real, settings, scales_bias, fault), method)
        names = list(inspect.signature(model).parameters)
        assert names == list(inspect.signature(real.__call__).parameters)[1 : len(names) + 1]
        return model

    return types.SimpleNamespace(
        FlashAttentionScore=functools.partial(make, auto_generate.FlashAttentionScore, "forward"),
        FlashAttentionScoreGrad=functools.partial(make, auto_generate.FlashAttentionScoreGrad, "backward"),
    )


@contextlib.contextmanager
def on_ascend(chip="ascend910b", budget=planner.BUDGET, primitives=None):
    """Only anyattn sees Ascend as the target. The self-check takes seconds, so it runs only on given `primitives`."""
    context = types.SimpleNamespace(**vars(ms) | {"get_context": lambda _: "Ascend"})
    with contextlib.ExitStack() as undo:
        for module in "_arguments", "_mindone", "_ascend.planner":
            undo.enter_context(mock.patch(f"anyattn.mindspore.{module}.ms", context))
        undo.enter_context(mock.patch.multiple(planner, chip=lambda: chip, BUDGET=budget))
        undo.enter_context(mock.patch.object(fused, "auto_generate", primitives or make_primitives()))
        if primitives is None:
            undo.enter_context(mock.patch.object(planner, "_fault", functools.cache(lambda *_: "")))
        for forget in planner._layer.cache_clear, planner._fault.cache_clear, calls.clear:
            forget()
            undo.callback(forget)
        yield
