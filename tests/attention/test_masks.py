"""Masks, causal attention, windows and the softcap."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anyattn
from exactness import assert_exact, check_exact
from layouts import layouts, strided_copy
from rigs import CPU, HOPPER, MMA, MMA_FLOAT32, OTHER_DTYPES, T4, USUAL, on, on_each_dtype

KINDS = ["boolean", "additive", "float32"]


def as_kind(rig, keep, kind, hidden=-math.inf):
    if kind == "boolean":
        return keep
    dtype = rig.dtype if kind == "additive" else torch.float32
    return torch.zeros(keep.shape, device=rig.device, dtype=dtype).masked_fill(~keep, hidden)


def prefixes(rig, keys, *lengths):
    return (torch.arange(keys) < torch.tensor(lengths).view(-1, 1, 1, 1)).to(rig.device)


@on_each_dtype
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (70, 400), (400, 70), (1, 130), (130, 1)])
def test_causal_is_top_left(rig, queries, keys):
    results = rig.check(*rig.inputs(1, 2, queries, keys), is_causal=True)
    assert not results["grad_key"][:, :, queries:].any()
    assert not results["grad_value"][:, :, queries:].any()


@pytest.mark.parametrize("head_size", [40, 128])
def test_causal_over_many_tiles(rig, head_size):
    rig.check(*rig.inputs(1, 1, 650, 650, head_size), is_causal=True)


@on_each_dtype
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


@on_each_dtype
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


@pytest.mark.parametrize("kind", KINDS)
def test_rows_with_no_visible_key_give_zeros(rig, kind):
    keep = prefixes(rig, 8, 4)
    results = rig.check(*rig.inputs(1, 1, 8, 8), as_kind(rig, keep & keep.mT, kind), lse_gradient=True)
    assert (results.pop("lse")[..., 4:] == -math.inf).all()
    assert not any(result[:, :, 4:].any() for result in results.values())


@on_each_dtype
@pytest.mark.parametrize("kind", ["additive", "float32"])
def test_most_negative_finite_mask_is_not_an_empty_row(rig, kind):
    lowest = torch.finfo(rig.dtype if kind == "additive" else torch.float32).min
    query, key, value = rig.inputs(3, 1, 90, 441)
    mask = as_kind(rig, ~prefixes(rig, 441, 128, 441, 0), kind, lowest)
    results = rig.check(query, key, value, mask, lse_gradient=True)
    if lowest < -1e30:  # float16's lowest is too small to absorb the scores
        mean = value[1].float().mean(1, keepdim=True).expand(1, 90, 64)
        torch.testing.assert_close(results["output"][1].float(), mean, rtol=torch.finfo(rig.dtype).eps, atol=1e-6)


def test_one_row_of_the_most_negative_finite_mask(rig):
    keep = ~prefixes(rig, 441, 128).expand(1, 1, 200, 441)
    keep[..., 77, :] = False
    mask = as_kind(rig, keep, "additive", torch.finfo(rig.dtype).min)
    rig.check(*rig.inputs(1, 1, 200, 441), mask, lse_gradient=True)


# From this length on, the GPU skips the keys whose bias no score can make up for.
LONG = 2048
on_skipping_rigs = on(CPU, HOPPER, MMA, *OTHER_DTYPES, T4)


@on_skipping_rigs
@pytest.mark.parametrize("hidden", [-10, -10000, "lowest"])
def test_long_keys_hidden_by_a_finite_bias(rig, hidden):
    """The second sample has that bias on every key, so none of them is negligible."""
    query, key, value = rig.inputs(2, 1, rig.size(gpu=LONG, cpu=200), LONG + 50)
    value[0, :, 60:1500] = 100
    keep = prefixes(rig, LONG + 50, 60, 0) | ~prefixes(rig, LONG + 50, 1500, LONG + 50)
    mask = as_kind(rig, keep, "additive", torch.finfo(rig.dtype).min if hidden == "lowest" else hidden)
    results = rig.check(query, key, value, mask, lse_gradient=True)
    assert results["grad_value"][0, :, 60:1500].any() == (hidden == -10)
    assert results["grad_value"][1].any(2).all()


@on_skipping_rigs
@pytest.mark.parametrize(("visible", "hidden", "sign"), [(0, 20000, 1), (-6000, 6000, 1), (-6000, 6000, -1)])
def test_a_huge_score_outweighs_minus_ten_thousand(rig, visible, hidden, sign):
    """The last query of the last head has the scores `visible` with all keys but one, which the mask seems to hide."""
    query, key, value = rig.inputs(1, 2, rig.size(gpu=LONG + 1, cpu=200), LONG)
    query[..., 0] = key[..., 0] = 0
    query[0, 1, -1, 0], key[0, 1, :, 0], key[0, 1, 1000, 0] = 16 * sign, visible / 2, hidden / 2
    mask = as_kind(rig, prefixes(rig, LONG, 300), "additive", -10000)
    results = rig.check(query, key, value, mask, scale=sign / 8)
    torch.testing.assert_close(results["output"][0, 1, -1], value[0, 1, 1000])


@on_each_dtype
def test_mask_of_minus_ten_thousand(rig):
    mask = as_kind(rig, prefixes(rig, 77, 9, 77).expand(2, 3, 1, 77), "additive", -10000)
    rig.check(*rig.inputs(2, 3, 200, 77), mask)


def test_mask_of_zeros_and_ones_is_a_bias(rig):
    keep = rig.keep(1, 1, 1, 80)
    for mask in keep.to(rig.dtype), (keep & keep.mT).to(rig.dtype), keep & keep.mT:
        rig.check(*rig.inputs(1, 2, 80, 80), mask)


@on(*USUAL, MMA_FLOAT32, T4)
@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_blocks_of_hidden_and_of_visible_tiles(rig, kind):
    blocks = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1]], dtype=torch.bool, device=rig.device)
    keep = torch.stack((blocks, blocks.T)).repeat_interleave(150, 1).repeat_interleave(260, 2)
    rig.check(*rig.inputs(1, 2, 450, 780), as_kind(rig, keep, kind))


@pytest.mark.parametrize("window", [(0, 0), (100, -1), (-1, 40), (17, 130)], ids=str)
def test_window(rig, window):
    rig.check(*rig.inputs(1, 2, 450, 330), window=window, lse_gradient=True)


@on(*USUAL, MMA_FLOAT32)
@pytest.mark.parametrize("softcap", [0.5, 30.0])
def test_softcap(rig, softcap):
    query, key, value = rig.inputs(1, 2, 150, 270)
    rig.check(4 * query, key, value, softcap=softcap, lse_gradient=True)


@pytest.mark.parametrize(
    "shape", [(2, 4, 70, 150), (70, 150), (4, 70, 150), (2, 1, 70, 1), (2, 1, 1, 150), (150,), (4, 1, 1)], ids=str
)
@pytest.mark.parametrize("expand", [False, True])
def test_gradient_of_a_mask(rig, shape, expand):
    mask = rig.randn(*shape).masked_fill(rig.keep(*shape, share=0.2), -math.inf)
    mask = (mask.expand(2, 4, 70, 150) if expand else mask).requires_grad_()
    rig.check(*rig.inputs(2, 4, 70, 150, kv_heads=2), mask, enable_gqa=True, lse_gradient=True)


def test_gradient_of_a_float32_mask_is_zero_outside_the_band(rig):
    mask = torch.randn(300, 300, device=rig.device, requires_grad=True)
    assert not rig.check(*rig.inputs(1, 2, 300, 300), mask, is_causal=True)["grad_attn_mask"].triu(1).any()


@pytest.mark.parametrize("kind", ["additive", "float32"])
@pytest.mark.parametrize("keys", [43, 77, 700])
def test_expanded_bias_on_three_axes(rig, kind, keys):
    bias = 3 * torch.randn(4, 1, keys, device=rig.device).to(rig.dtype if kind == "additive" else torch.float32)
    rig.check(rig.randn(4, 90, 64), rig.randn(4, keys, 64), rig.randn(4, keys, 64), bias.expand(4, 90, keys))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("form", ["keys", "causal", "dense"])
def test_nan_in_a_key_hidden_by_a_boolean_mask(rig, poison, form):
    query, key, value = rig.inputs(1, 2, 150, 150)
    keep = rig.keep(1, 1, 1, 150)
    leaves = [tensor.requires_grad_() for tensor in (query, key.masked_fill(~keep.mT, poison), value)]
    keep = keep & rig.keep(150, 150) if form == "dense" else keep
    output = anyattn.attention(*leaves, keep, is_causal=form == "causal", backend=rig.backend)
    assert_exact({"output": output.detach()}, (query, key, value, keep), is_causal=form == "causal")


@given(data=st.data(), kind=st.sampled_from(KINDS))
def test_masks_in_any_broadcast_form_and_layout(rig, data, kind):
    full = (2, 3, data.draw(st.integers(1, 100)), data.draw(st.integers(1, 200)))
    shape = [size if data.draw(st.booleans()) else 1 for size in full]
    mask = as_kind(rig, rig.keep(*shape), kind)
    mask = strided_copy(mask if kind == "boolean" else mask + torch.randn_like(mask), *data.draw(layouts))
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
