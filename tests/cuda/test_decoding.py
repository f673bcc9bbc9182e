"""The forward kernel for very few queries."""

import math

import pytest
import torch

import anyattn
from anyattn._attention.explain import compile_for, explain_for
from exactness import assert_exact, poisoned, run_both_ways
from rigs import HOPPER, HOPPER_FLOAT16, MMA, T4, mma, on
from test_split_keys import stand_ins


def check(rig, *inputs, **options):
    """The forward alone, as a sampler calls it."""
    options["enable_gqa"] = True
    assert "decoding" in str(anyattn.explain(*inputs, backend=rig.backend, **options))
    with poisoned():
        output, lse = anyattn.attention(*inputs, backend=rig.backend, return_lse=True, **options)
    assert_exact({"output": output, "lse": lse}, inputs, **options)


@pytest.mark.parametrize(
    ("shape", "decodes", "splits"),
    [
        ((1, 32, 8, 1, 32768), True, True),
        ((64, 32, 8, 1, 4096), True, False),
        ((1, 28, 4, 1, 100), True, False),
        ((1, 8, 2, 4, 32768), True, True),
        ((1, 8, 8, 128, 32768), False, True),
    ],
    ids=str,
)
def test_the_plan(shape, decodes, splits):
    plan = str(explain_for(90, *stand_ins(*shape), enable_gqa=True))
    assert ("decoding" in plan, "keys are split" in plan) == (decodes, splits)


@pytest.mark.parametrize(("architecture", "head_size"), [(75, 128), (86, 40), (90, 256)])
def test_it_compiles_with_every_option(architecture, head_size):
    tensors, mask = stand_ins(1, 4, 2, 2, 9000, head_size, torch.float16), torch.empty(4, 2, 9000, device="meta")
    report = compile_for(architecture, *tensors, mask, enable_gqa=True, softcap=5.0, window=(3, 8000))
    assert f"'anyattn_decoding' for 'sm_{architecture}" in report


@on(HOPPER, T4, mma(torch.bfloat16, 86))
def test_groups_and_lengths(rig):
    for batch, heads, kv_heads, queries, keys in (
        (2, 3, 3, 1, 1), (3, 14, 2, 1, 17), (1, 14, 2, 1, 9001), (300, 4, 2, 1, 100), (2, 6, 3, 3, 530),
        (2, 6, 2, 5, 4030), (600, 1, 1, 13, 21), (1, 2, 1, 1, 70000),
        (150, 1, 1, 1, 3000),
    ):  # fmt: skip
        query, key, value = rig.inputs(batch, heads, queries, keys, kv_heads=kv_heads)
        check(rig, query, key, value)
        check(rig, query.contiguous(), key.contiguous(), value)


@on(in_turn=(HOPPER, HOPPER_FLOAT16))
@pytest.mark.parametrize(("head_size", "value_size"), [(21, 7), (72, 72), (128, 128), (160, 40), (256, 200)])
def test_head_sizes(rig, head_size, value_size):
    for heads, queries, keys in (4, 1, 70), (12, 2, 5100):
        check(rig, *rig.inputs(2, heads, queries, keys, head_size, value_size=value_size, kv_heads=2))


@on(HOPPER, T4)
@pytest.mark.parametrize("kind", ["boolean", "bias", "float32"])
def test_masks_of_each_broadcast(rig, kind):
    for keys in 45, 5000:
        inputs = rig.inputs(2, 6, 2, keys, kv_heads=2)
        for shape in (2, 1, 1, keys), (1, 6, 1, keys), (2, 6, 2, 2 * keys), (2, 6, 2, 1):
            keep, bias = rig.keep(*shape, share=0.4), rig.randn(*shape)
            bias = bias.masked_fill(~keep, -math.inf)
            mask = {"boolean": keep, "bias": bias, "float32": bias.float()}[kind]
            check(rig, *inputs, mask[..., :: 1 + (shape[3] > keys)])


@on(HOPPER)
def test_a_large_group_whose_heads_have_their_own_masks(rig):
    check(rig, *rig.inputs(2, 71, 1, 300, kv_heads=1), rig.keep(1, 71, 1, 300))


@on(HOPPER)
@pytest.mark.parametrize("keys", [50, 4000])
def test_the_backward_takes_its_results(rig, keys):
    inputs = rig.inputs(2, 6, 2, keys, kv_heads=2)
    assert "decoding" in str(anyattn.explain(*inputs, enable_gqa=True))
    rig.check(*inputs, enable_gqa=True, lse_gradient=True)


@on(HOPPER)
@pytest.mark.parametrize("options", [{"is_causal": True}, {"window": (1, 200)}, {"softcap": 2.0}], ids=str)
def test_bands_and_the_softcap(rig, options):
    check(rig, *rig.inputs(2, 4, 4, 300, kv_heads=2), **options)


@on(HOPPER, MMA)
def test_keys_that_no_row_sees_may_hold_anything(rig):
    query, key, value = rig.inputs(2, 4, 1, 5000, kv_heads=2)
    keep = rig.keep(2, 1, 1, 5000)
    wanted = anyattn.attention(query, key, value, keep, enable_gqa=True, backend=rig.backend)
    key, value = (tensor.masked_fill(~keep.mT, math.nan) for tensor in (key, value))
    assert torch.equal(anyattn.attention(query, key, value, keep, enable_gqa=True, backend=rig.backend), wanted)


@on(HOPPER)
@pytest.mark.parametrize("keys", [200, 9000])
def test_gradients_stay_accurate_where_values_share_an_offset(rig, keys):
    """That takes the output's residual."""
    query, key, value = rig.inputs(1, 8, 2, keys, kv_heads=2)
    inputs, grad_output = (3 * query, key, value + 20), rig.randn(1, 8, 2, 64)
    results = run_both_ways(*inputs, grad_output, enable_gqa=True, backend=rig.backend)
    wide = (tensor.double() for tensor in (*inputs, grad_output))
    for name, wanted in run_both_ways(*wide, enable_gqa=True, backend="sliced").items():
        assert (results[name] - wanted).norm() < 0.01 * wanted.norm(), name
    assert torch.equal(anyattn.attention(*inputs, enable_gqa=True, backend=rig.backend), results["output"])
