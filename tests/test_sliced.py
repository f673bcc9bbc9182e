"""What is particular to `sliced`: its slices, and dropout."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn import _sliced
from exactness import assert_exact, check_exact


def kept_scores(shape, dropout_p, seed):
    """Equal weights and identity values make the output show which scores were kept."""
    *leading, queries, keys = shape
    torch.manual_seed(seed)
    inputs = torch.zeros(*leading, queries, 1), torch.zeros(*leading, keys, 1), torch.eye(keys)
    return anyattn.attention(*inputs, dropout_p=dropout_p) != 0


@settings(max_examples=80)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 14), st.integers(1, 14)),
    scores=st.integers(1, 1500),
    mask_axes=st.tuples(*[st.booleans()] * 4),
    window=st.none() | st.tuples(st.integers(-1, 5), st.integers(-1, 5)),
    is_causal=st.booleans(),
)
def test_any_slicing(sizes, scores, mask_axes, window, is_causal):
    batch, kv_heads, group, queries, keys = sizes
    full = (batch, kv_heads * group, queries, keys)
    mask = torch.randn([size if kept else 1 for size, kept in zip(full, mask_axes, strict=True)]).requires_grad_()
    inputs = torch.randn(*full[:3], 5), torch.randn(batch, kv_heads, keys, 5), torch.randn(batch, kv_heads, keys, 3)
    options = {"window": window, "is_causal": is_causal, "softcap": 3.0, "enable_gqa": True}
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_dropout_is_the_same_forward_backward_and_recomputed(dtype, use_reentrant, monkeypatch):
    def attend(*tensors):
        return anyattn.attention(*tensors, dropout_p=0.25, is_causal=True, enable_gqa=True)

    inputs = [torch.randn(2, heads, 40, 16).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    grad_output = torch.randn_like(inputs[0])
    factors = kept_scores((2, 4, 40, 40), 0.25, seed=5) / 0.75
    monkeypatch.setattr(_sliced, "CPU_SCORES", 500)
    torch.manual_seed(5)
    output = attend(*inputs) if use_reentrant is None else checkpoint(attend, *inputs, use_reentrant=use_reentrant)
    output.backward(grad_output)
    results = dict(zip(("grad_query", "grad_key", "grad_value"), (leaf.grad for leaf in inputs), strict=True))
    options = {"dropout_factors": factors, "is_causal": True, "enable_gqa": True}
    assert_exact({"output": output.detach(), **results}, inputs, grad_output, **options)


@pytest.mark.parametrize("dropout_p", [0.01, 0.1, 0.5, 0.9])
def test_dropout_looks_independent(dropout_p):
    kept = kept_scores((2, 2, 500, 500), dropout_p, seed=1).double()
    noise = (kept - (1 - dropout_p)) / math.sqrt(dropout_p * (1 - dropout_p))
    rows = noise * noise.roll(1, 2)
    for standardised in noise, *(noise * noise.roll(1, axis) for axis in range(4)), rows * rows.roll(1, 3):
        assert standardised.mean().abs() < 6 / math.sqrt(noise.numel())
    for axis in 2, 3:
        assert noise.sum(axis).var() / 500 == pytest.approx(1, abs=0.15)


def test_dropout_follows_torchs_generator():
    inputs = torch.randn(3, 1, 2, 30, 8)
    torch.manual_seed(3)
    first, second = (anyattn.attention(*inputs, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(3)
    assert torch.equal(anyattn.attention(*inputs, dropout_p=0.5), first)
    assert not torch.equal(first, second)


def test_dropout_of_everything_gives_zeros():
    assert not anyattn.attention(*torch.randn(3, 1, 2, 30, 8), dropout_p=1).any()


def test_device_with_no_fused_back_end():
    inputs = [torch.empty(2, 3, 10, 8, device="meta", requires_grad=True) for _ in range(3)]
    anyattn.attention(*inputs).sum().backward()
    assert anyattn.stats() == {("sliced", "exact"): 1}
    assert all(tensor.grad.is_meta and tensor.grad.shape == tensor.shape for tensor in inputs)
