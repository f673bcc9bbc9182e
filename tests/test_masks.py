"""Masks, causal attention, windows and the softcap."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anyattn
from exactness import assert_exact, check_exact
from rigs import hopper_in_both_dtypes, not_on_hopper

KINDS = ["boolean", "additive", "float32"]


def as_kind(rig, keep, kind, hidden=-math.inf):
    if kind == "boolean":
        return keep
    dtype = rig.dtype if kind == "additive" else torch.float32
    return torch.zeros(keep.shape, device=rig.device, dtype=dtype).masked_fill(~keep, hidden)


def prefixes(rig, keys, *lengths):
    return (torch.arange(keys) < torch.tensor(lengths).view(-1, 1, 1, 1)).to(rig.device)


@hopper_in_both_dtypes
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (70, 400), (400, 70), (1, 130), (130, 1)])
def test_causal_is_top_left(rig, queries, keys):
    results = rig.check(*rig.inputs(1, 2, queries, keys), is_causal=True)
    assert not results["grad_key"][:, :, queries:].any()
    assert not results["grad_value"][:, :, queries:].any()


@pytest.mark.parametrize("head_size", [40, 128, 256])
def test_causal_over_many_tiles(rig, head_size):
    rig.check(*rig.inputs(1, 1, 650, 650, head_size), is_causal=True)


@hopper_in_both_dtypes
@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_key_padding_hides_keys_from_every_query(rig, kind):
    rig.check(*rig.inputs(2, 2, 260, 120), as_kind(rig, prefixes(rig, 120, 7, 93), kind))


@pytest.mark.parametrize("head_size", [72, 128])
def test_masks_at_the_head_sizes_of_masked_models(rig, head_size):
    keep = prefixes(rig, 700, 60, 30) | ~prefixes(rig, 700, 512, 699)
    rig.check(*rig.inputs(2, 1, 140, 700, head_size), keep)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hole", [(5, 16), (0, 3), (0, 390), (100, 420), (0, 499)], ids=str)
def test_hidden_keys_have_no_effect(rig, kind, hole):
    query, key, value = rig.inputs(2, 2, 70, 500)
    keep = torch.ones(2, 1, 1, 500, dtype=torch.bool, device=rig.device)
    keep[0, ..., slice(*hole)] = False
    key[0, :, slice(*hole)] *= 50
    value[0, :, slice(*hole)] = 100
    results = rig.check(query, key, value, as_kind(rig, keep, kind))
    assert not results["grad_key"][0, :, slice(*hole)].any()
    assert not results["grad_value"][0, :, slice(*hole)].any()


@hopper_in_both_dtypes
@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_sample_with_no_visible_key_gives_zeros(rig, kind):
    mask = as_kind(rig, prefixes(rig, 150, 0, 150), kind)
    results = rig.check(*rig.inputs(2, 2, 70, 150), mask, lse_gradient=True)
    assert (results.pop("lse")[0] == -math.inf).all()
    assert not any(result[0].any() for result in results.values())


@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_mask_and_causal_both_apply(rig, kind):
    mask = as_kind(rig, ~prefixes(rig, 300, 5, 170), kind)
    results = rig.check(*rig.inputs(2, 2, 300, 300), mask, is_causal=True)
    assert not results["output"][1, :, :170].any()
    assert not results["grad_query"][1, :, :170].any()


@not_on_hopper
@pytest.mark.parametrize("kind", KINDS)
def test_rows_with_no_visible_key_give_zeros(rig, kind):
    keep = prefixes(rig, 8, 4)
    results = rig.check(*rig.inputs(1, 1, 8, 8, 8), as_kind(rig, keep & keep.mT, kind), lse_gradient=True)
    assert (results.pop("lse")[..., 4:] == -math.inf).all()
    assert not any(result[:, :, 4:].any() for result in results.values())


@pytest.mark.parametrize("kind", ["additive", "float32"])
def test_most_negative_finite_mask_is_not_an_empty_row(rig, kind):
    lowest = torch.finfo(rig.dtype if kind == "additive" else torch.float32).min
    query, key, value = rig.inputs(3, 1, 90, 441)
    mask = as_kind(rig, ~prefixes(rig, 441, 128, 441, 0), kind, lowest)
    results = rig.check(query, key, value, mask, lse_gradient=True)
    if lowest < -1e30:  # float16's lowest is too small to absorb the scores
        mean = value[1].float().mean(1, keepdim=True).expand(1, 90, 64)
        torch.testing.assert_close(results["output"][1].float(), mean, rtol=torch.finfo(rig.dtype).eps, atol=1e-6)


@hopper_in_both_dtypes
def test_mask_of_minus_ten_thousand(rig):
    mask = as_kind(rig, prefixes(rig, 77, 9, 77).expand(2, 3, 1, 77), "additive", -10000)
    rig.check(*rig.inputs(2, 3, 200, 77), mask)


def test_mask_of_zeros_and_ones_is_a_bias(rig):
    rig.check(*rig.inputs(1, 2, 80, 80), rig.keep(1, 1, 1, 80).to(rig.dtype))


@pytest.mark.parametrize("kind", ["additive", "float32"])
@pytest.mark.parametrize("keys", [43, 77, 700])
def test_expanded_bias_on_three_axes(rig, kind, keys):
    bias = 3 * torch.randn(4, 1, keys, device=rig.device).to(rig.dtype if kind == "additive" else torch.float32)
    rig.check(rig.randn(4, 90, 64), rig.randn(4, keys, 64), rig.randn(4, keys, 64), bias.expand(4, 90, keys))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("is_causal", [False, True])
def test_nan_in_a_key_hidden_by_a_boolean_mask(rig, poison, is_causal):
    query, key, value = rig.inputs(1, 2, 150, 150)
    keep = rig.keep(1, 1, 1, 150)
    spoilt = key.masked_fill(~keep.mT, poison)
    leaves = [tensor.requires_grad_() for tensor in (query, spoilt, value)]
    output = anyattn.attention(*leaves, keep, is_causal=is_causal, backend=rig.backend)
    assert_exact({"output": output.detach()}, (query, key, value, keep), is_causal=is_causal)


@given(data=st.data(), kind=st.sampled_from(KINDS))
def test_masks_in_any_broadcast_form_and_layout(rig, data, kind):
    full = (2, 3, data.draw(st.integers(1, 100)), data.draw(st.integers(1, 200)))
    shape = [size if data.draw(st.booleans()) else 1 for size in full]
    if rig.backend == "hopper":
        shape[2] = 1
    order, step = data.draw(st.permutations(range(4))), data.draw(st.integers(1, 2))
    keep = rig.keep(*(step * shape[axis] + 1 for axis in order))
    memory = as_kind(rig, keep, kind)
    if kind != "boolean":
        memory += torch.randn_like(memory)
    mask = memory.permute([order.index(axis) for axis in range(4)])[1::step, 1::step, 1::step, 1::step]
    rig.check(*rig.inputs(*full), mask.expand(full) if data.draw(st.booleans()) else mask)


@pytest.mark.parametrize("backend", ["sliced", None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@given(
    lengths=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    window=st.none() | st.tuples(st.integers(-1, 70), st.integers(-1, 70)),
    softcap=st.sampled_from([None, 0.5, 30.0]),
    is_causal=st.booleans(),
    mask_shape=st.sampled_from([None, (1, 1), (0, 1), (1, 0), (2, 1, 1, 0), (4, 0, 0), (2, 4, 0, 0)]),
)
def test_window_softcap_and_mask_gradient(backend, dtype, lengths, window, softcap, is_causal, mask_shape):
    query, key, value = (torch.randn(2, *shape, 24, dtype=dtype) for shape in [(4, lengths[0]), *[(2, lengths[1])] * 2])
    mask = None
    if mask_shape is not None:  # 0 stands for the full length
        sizes = [size or length for size, length in zip(mask_shape[-2:], lengths, strict=True)]
        mask = torch.randn(*mask_shape[:-2], *sizes, dtype=dtype, requires_grad=True)
    options = {"window": window, "softcap": softcap, "is_causal": is_causal, "enable_gqa": True}
    check_exact(query, key, value, mask, backend=backend, lse_gradient=True, **options)
