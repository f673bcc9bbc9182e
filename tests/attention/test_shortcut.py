"""The binding remembers what Python decided for a kind of call. Nothing that the decision rests on may be forgotten."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import anyattn
from exactness import plain_attention


def test_a_call_that_differs_in_one_thing_is_decided_again(seen_options):
    query, key, value = torch.randn(3, 2, 2, 7, 8)
    trained = query.clone().requires_grad_()
    for _ in range(2):
        for options in {}, {"scale": 1}, {"scale": 2.0}, {"is_causal": True}, {"window": (1, 2)}, {"window": (2, 1)}:
            wanted = plain_attention(query.double(), key.double(), value.double(), **options)[0]
            torch.testing.assert_close(anyattn.attention(query, key, value, **options), wanted.float())
        assert anyattn.attention(trained, key, value).requires_grad
        with torch.no_grad():
            assert not anyattn.attention(trained, key, value).requires_grad
        torch.use_deterministic_algorithms(True)
        try:
            anyattn.attention(query, key, value)
        finally:
            torch.use_deterministic_algorithms(False)
        assert [options.deterministic for options in seen_options[-2:]] == [None, True]
        for wrong in {"scale": True}, {"is_causal": 0.0}, {"dropout_p": False}:  # equal to values that were taken
            with pytest.raises(TypeError):
                anyattn.attention(query, key, value, **wrong)


def test_a_scale_in_a_tensor_is_read_each_time():
    inputs, scale = torch.randn(3, 1, 2, 7, 8), torch.tensor(1.0)
    for _ in range(2):
        torch.testing.assert_close(anyattn.attention(*inputs, scale=scale.mul_(2)), sdpa(*inputs, scale=scale.item()))


def test_the_hook_follows_sdpa_kernel_and_the_settings():
    inputs = torch.randn(3, 1, 2, 7, 8)
    with anyattn.enable():
        for _ in range(2):
            sdpa(*inputs)
            with sdpa_kernel(SDPBackend.MATH):
                sdpa(*inputs)
            with anyattn.enable(backend="sliced"):
                sdpa(*inputs)
    assert anyattn.stats() == {("cpu", "exact"): 2, ("torch", "exact"): 2, ("sliced", "exact"): 2}
