"""Scales, and values that are hard on floating point."""

import math

import pytest
import torch

import anyattn
from exactness import assert_exact, check_exact, plain_attention, poisoned
from rigs import HOPPER_FLOAT16, MMA_FLOAT16, USUAL, on, on_each_card


@pytest.mark.parametrize("scale", [0.0, -0.2, 1.0, 1e-3])
@pytest.mark.parametrize("hiding", [None, "causal", "mask"])
def test_scale(rig, scale, hiding):
    mask = rig.keep(1, 1, 1, 203) if hiding == "mask" else None
    rig.check(*rig.inputs(1, 2, 150, 203), mask, scale=scale, is_causal=hiding == "causal")


@pytest.mark.parametrize("length", [64, 192, 333])
@pytest.mark.parametrize("hiding", [None, "causal", "mask", "triangle"])
def test_very_negative_scores(rig, length, hiding):
    query, key, value = rig.inputs(1, 1, length, length)
    query, key = 0.1 * query, 0.1 * key
    query[..., 0], key[..., 0] = 1, -960
    mask = rig.keep(1, 1, 1, length, share=1) if hiding == "mask" else None
    if hiding == "triangle":
        mask = rig.keep(length, length, share=1).tril()
    rig.check(query, key, value, mask, is_causal=hiding == "causal")


@on_each_card
def test_scores_past_the_range_of_float16(rig):
    query, key, value = rig.inputs(1, 2, 256, 256)
    rig.check(query + 100, key + 100, value)


@on(*USUAL, HOPPER_FLOAT16, MMA_FLOAT16)
@pytest.mark.parametrize("head_size", [40, 64, 128])
@pytest.mark.parametrize("span", [-300, 15, 60, 300])
def test_scores_that_rise_or_fall_along_the_keys(rig, head_size, span):
    query, key, value = rig.inputs(1, 1, 130, 900, head_size)
    query[..., 0] = 8 * rig.keep(130)
    key[..., 0] = torch.linspace(0, span * math.sqrt(head_size) / 8, 900)
    rig.check(query, key, value)


@on_each_card
@pytest.mark.parametrize("position", [0, 400, 699])
@pytest.mark.parametrize("height", [8, 200])
def test_one_key_far_above_the_rest(rig, position, height):
    query, key, value = rig.inputs(1, 1, 70, 700)
    query[..., 0], key[..., 0] = 8, 0
    key[:, :, position, 0] = height
    rig.check(query, key, value)


def test_keys_with_a_large_shared_offset(rig):
    query, key, value = rig.inputs(1, 2, 130, 400, 128)
    key[..., :3] += 500
    rig.check(query, key, value)


@pytest.mark.parametrize("zero", ["query", "key", "value", "grad_output"])
def test_all_zero_tensor(rig, zero):
    tensors = dict(zip(["query", "key", "value", "grad_output"], rig.randn(4, 1, 2, 130, 64), strict=True))
    tensors[zero].zero_()
    tensors["value"][..., 5] = 0
    assert not rig.check(**tensors)["output"][..., 5].any()


@on_each_card
def test_error_does_not_grow_with_the_number_of_keys(rig):
    query, key, value = rig.inputs(1, 1, 8, rig.size(gpu=200_000, cpu=20_000))
    rig.check(0.05 * query, key, 1 + 0.1 * value)


@on_each_card
def test_large_values_and_small_gradients(rig):
    query, key, value = rig.inputs(1, 2, 130, 200)
    size = 1e3 if rig.dtype == torch.float16 else 1e5
    rig.check(query, key, size * value, grad_output=rig.randn(1, 2, 130, 64) / size)


@pytest.mark.parametrize("spoilt", range(3), ids=["query", "key", "value"])
def test_nan_reaches_just_the_results_that_depend_on_it(rig, spoilt):
    inputs = rig.inputs(2, 2, 70, 150)
    inputs[spoilt][1, 0, 33, 5] = math.nan
    output = anyattn.attention(*inputs, backend=rig.backend)
    assert torch.equal(output.isnan(), plain_attention(*(tensor.double() for tensor in inputs))[0].isnan())


def test_nan_from_an_earlier_call_is_not_left_behind(rig):
    spoilt = [torch.full_like(tensor, math.nan).requires_grad_() for tensor in rig.inputs(2, 3, 300, 300, 128)]
    anyattn.attention(*spoilt, backend=rig.backend).backward(spoilt[0].detach())
    rig.check(*rig.inputs(2, 3, 12, 9, 128))


def test_float64_is_not_narrowed():
    check_exact(*torch.randn(3, 2, 2, 50, 16, dtype=torch.float64), scale=0.1, backend=None, lse_gradient=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["output", "lse", "grad_query", "grad_key", "grad_value"])
def test_the_criterion_rejects_a_lost_key_and_a_nan(dtype, name):
    query, key, value, grad_output = torch.randn(4, 1, 2, 200, 64).to(dtype)
    all_but_one = torch.arange(200) != 199
    wrong = check_exact(query, key, value, all_but_one, grad_output=grad_output, backend="sliced")[name]
    for result in wrong, torch.full_like(wrong, math.nan):
        with pytest.raises(AssertionError, match=f"{name} is off"):
            assert_exact({name: result}, (query, key, value), grad_output)


def test_poison_reaches_every_kind_of_allocation():
    like = torch.zeros(2, 3, 4, 5)
    with poisoned():
        assert torch.empty_like(like).isnan().all()
        assert torch.empty_permuted(like.shape, (0, 2, 1, 3)).isnan().all()
        assert like.new_empty(64, dtype=torch.uint8).view(torch.float32).isnan().all()
