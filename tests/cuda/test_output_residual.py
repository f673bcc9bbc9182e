"""The GPU's own parts of accurate gradients: the sum of the rounded weights, and each way of centring the keys."""

import math

import pytest
import torch

import anyattn
from eight_bits import percent_error
from exactness import reference_results, run_both_ways
from rigs import HOPPER, HOPPER_FLOAT16, MMA, MMA_FLOAT16, T4, on

HEAD_SIZES = [8, 20, 40, 64, 72, 80, 96, 128, 160, 192, 256, 512]


def assert_accurate(rig, *tensors, **options):
    inputs = [tensor.to(rig.dtype) for tensor in tensors]
    grad_output = rig.randn(*inputs[0].shape)
    results = run_both_ways(*inputs, grad_output, backend=rig.backend, **options)
    wanted = reference_results(inputs, grad_output)
    errors = [percent_error(results[name], wanted[name]) for name in ("grad_query", "grad_key")]
    assert max(errors) < 1, errors
    assert torch.equal(results["output"], anyattn.attention(*inputs, backend=rig.backend)), "sampling differs"


@on(HOPPER, MMA, in_turn=(HOPPER_FLOAT16, MMA_FLOAT16, T4))
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_peaked_rows_with_offsets(rig, head_size):
    for keys in 60, 1100:
        query, key, value = (tensor.float() for tensor in rig.inputs(2, 3, 333, keys, head_size))
        key += 10 * torch.randn_like(key[:, :, :1])
        value += (10 if head_size > 8 else 3) * torch.randn_like(value[:, :, :1])
        assert_accurate(rig, 3 * query, key, value)


@on(HOPPER, MMA, HOPPER_FLOAT16, T4)
@pytest.mark.parametrize("sink", [0, 700, 1023])
@pytest.mark.parametrize("head_size", [64, 72, 128])
def test_a_sink_in_any_tile(rig, sink, head_size):
    """After the first tile its weight is no power of two, and is rounded."""
    query, key, value = rig.inputs(1, 4, 1024, 1024, head_size)
    query[..., 0], key[..., 0], key[:, :, sink] = math.sqrt(head_size) / 4, 0, 0
    key[:, :, sink, 0] = 48
    assert_accurate(rig, query, key, value, deterministic=sink == 700)


@on(HOPPER, MMA)
def test_the_noise_of_a_sampled_centre_stays_out_of_long_flat_rows(rig):
    query, key, value = rig.inputs(1, 8, 64, 16384)
    assert_accurate(rig, 0.1 * query, key + 10 * torch.randn_like(key[:, :, :1]), value + 3)
