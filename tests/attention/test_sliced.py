"""What is particular to `sliced`: its slices."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anyattn
from anyattn._attention import sliced as _sliced
from exactness import assert_exact, check_exact


@settings(max_examples=80)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 20), st.integers(1, 20)),
    scores=st.integers(1, 1500),
    mask_axes=st.tuples(*[st.booleans()] * 4),
    window=st.none() | st.tuples(st.integers(-1, 5), st.integers(-1, 5)),
    is_causal=st.booleans(),
    dropout_p=st.sampled_from([0, 0.3]),
)
def test_any_slicing(sizes, scores, mask_axes, window, is_causal, dropout_p):
    batch, kv_heads, group, queries, keys = sizes
    full = (batch, kv_heads * group, queries, keys)
    mask = torch.randn([size if kept else 1 for size, kept in zip(full, mask_axes, strict=True)]).requires_grad_()
    inputs = torch.randn(*full[:3], 5), torch.randn(batch, kv_heads, keys, 5), torch.randn(batch, kv_heads, keys, 3)
    options = {"window": window, "is_causal": is_causal, "softcap": 3.0, "dropout_p": dropout_p, "enable_gqa": True}
    with mock.patch.object(_sliced, "CPU_SCORES", scores):
        check_exact(*inputs, mask, backend="sliced", lse_gradient=True, **options)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_nan_in_a_hidden_key_reaches_no_gradient(softcap):
    query, key, value, grad_output = torch.randn(4, 1, 2, 20, 8)
    keep = torch.rand(1, 20) < 0.7
    leaves = [tensor.requires_grad_() for tensor in (query, key.masked_fill(~keep.mT, math.nan), value)]
    anyattn.attention(*leaves, keep, softcap=softcap, backend="sliced").backward(grad_output)
    results = dict(zip(("grad_query", "grad_key", "grad_value"), (leaf.grad for leaf in leaves), strict=True))
    assert_exact(results, (query, key, value, keep), grad_output, softcap=softcap)


def test_device_with_no_fused_back_end():
    inputs = [torch.empty(2, 3, 10, 8, device="meta", requires_grad=True) for _ in range(3)]
    anyattn.attention(*inputs).sum().backward()
    assert anyattn.stats() == {("sliced", "exact"): 1}
    assert all(tensor.grad.is_meta and tensor.grad.shape == tensor.shape for tensor in inputs)
