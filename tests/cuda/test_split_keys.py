"""Split-KV: calls with too few queries to fill the card, and query heads that share their tiles."""

import math

import pytest
import torch

import anyattn
from anyattn._attention.explain import explain_for
from exactness import run_both_ways
from rigs import HOPPER, HOPPER_FLOAT16, MMA, MMA_FLOAT32, T4, on


@pytest.fixture(autouse=True)
def _without_decoding(monkeypatch):
    """Any number that is not 0 asks for the back end's own tiles, and one that is not offered for the usual ones."""
    monkeypatch.setenv("ANYATTN_TUNE_FORWARD", "99")


def stand_ins(batch, heads, kv_heads, queries, keys, head_size=128, dtype=torch.bfloat16):
    sizes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    return [torch.empty(batch, *size, head_size, dtype=dtype, device="meta") for size in sizes]


def check(rig, *inputs, planned="keys are split", **options):
    plan = anyattn.explain(*inputs, backend=rig.backend, enable_gqa=True)
    assert planned in str(plan)
    return rig.check(*inputs, enable_gqa=True, **options)


@pytest.mark.parametrize(
    ("shape", "split", "packed"),
    [
        ((1, 28, 4, 1, 4096), True, True),
        ((2, 20, 20, 16, 4096), True, False),
        ((64, 32, 8, 1, 4096), False, True),
        ((1, 28, 4, 1, 300), False, False),
        ((1, 24, 24, 4608, 4608), False, False),
    ],
    ids=str,
)
def test_the_plan(shape, split, packed):
    plan = str(explain_for(90, *stand_ins(*shape), enable_gqa=True))
    assert ("keys are split" in plan, "share their tiles" in plan) == (split, packed)


@on(HOPPER, MMA, MMA_FLOAT32, T4)
def test_few_queries_in_each_layout(rig):
    for batch, heads, kv_heads, queries, keys in (1, 14, 2, 1, 9001), (2, 6, 3, 5, 1030), (1, 2, 2, 300, 1500):
        query, key, value = rig.inputs(batch, heads, queries, keys, kv_heads=kv_heads)
        for layout in query, query.contiguous():
            check(rig, layout, key, value, lse_gradient=True)


@on(HOPPER, in_turn=(MMA, HOPPER_FLOAT16))
@pytest.mark.parametrize(("head_size", "value_size"), [(21, 7), (128, 128), (256, 200)])
def test_head_sizes(rig, head_size, value_size):
    check(rig, *rig.inputs(2, 4, 1, 2100, head_size, value_size=value_size, kv_heads=2))


@on(MMA)
def test_with_head_splits(rig):
    check(rig, *rig.inputs(1, 2, 40, 1100, 512))


@on(HOPPER, MMA)
def test_a_large_batch_only_packs_its_heads(rig):
    check(rig, *rig.inputs(70, 16, 1, 200, kv_heads=4), planned="share their tiles")


@on(HOPPER, MMA)
@pytest.mark.parametrize("hidden", [-math.inf, "lowest"])
def test_splits_and_rows_with_no_visible_key(rig, hidden):
    inputs = rig.inputs(3, 4, 1, 3000, kv_heads=2)
    keep = torch.arange(3000, device=rig.device) < torch.tensor([0, 130, 2900], device=rig.device).view(3, 1, 1, 1)
    bias = torch.finfo(rig.dtype).min if hidden == "lowest" else hidden
    for shown in keep, keep & rig.keep(3, 4, 1, 3000):
        check(rig, *inputs, torch.zeros_like(shown, dtype=rig.dtype).masked_fill(~shown, bias), lse_gradient=True)


@on(HOPPER, MMA)
@pytest.mark.parametrize("feature", ["boolean", "bias", "dropout"])
def test_with_other_features(rig, feature):
    mask = {"boolean": rig.keep(2, 20, 1200), "bias": rig.randn(2, 20, 1200), "dropout": None}[feature]
    check(rig, *rig.inputs(1, 2, 20, 1200), mask, dropout_p=0.2 * (mask is None))


@on(HOPPER, MMA)
def test_gradients_stay_accurate_where_values_share_an_offset(rig):
    """That takes the output's residual, which the combining kernel writes."""
    query, key, value = rig.inputs(1, 8, 3, 2048, kv_heads=2)
    inputs = 3 * query.contiguous(), key, value + 20
    grad_output = rig.randn(1, 8, 3, 64)
    results = run_both_ways(*inputs, grad_output, enable_gqa=True, backend=rig.backend)
    wide = (tensor.double() for tensor in (*inputs, grad_output))
    for name, wanted in run_both_ways(*wide, enable_gqa=True, backend="sliced").items():
        assert (results[name] - wanted).norm() < 0.01 * wanted.norm(), name


@on(HOPPER, MMA)
def test_a_nan_reaches_its_group_only(rig):
    query, key, value = rig.inputs(1, 4, 1, 2048, kv_heads=2)
    key[0, 1, 700] = math.nan
    output = anyattn.attention(query, key, value, enable_gqa=True, backend=rig.backend)
    assert output[0, 2:].isnan().all()
    assert output[0, :2].isfinite().all()


@on(HOPPER, MMA)
def test_packed_heads_that_need_no_splits_write_their_own_output(rig):
    for keys in 42, 700:
        inputs = rig.inputs(70, 12, 1, keys, kv_heads=4)
        mask = rig.keep(70, 1, 1, keys)
        assert "share their tiles" in str(anyattn.explain(*inputs, mask, backend=rig.backend, enable_gqa=True))
        output, lse = anyattn.attention(*inputs, mask, backend=rig.backend, enable_gqa=True, return_lse=True)
        wanted = rig.check(*inputs, mask, enable_gqa=True)  # in training they are combined
        torch.testing.assert_close((output, lse), (wanted["output"], wanted["lse"]))


@on(HOPPER)
def test_splits_that_take_several_waves(rig):
    check(rig, *rig.inputs(3, 16, 1, 13312))


@on(MMA_FLOAT32)
def test_float32_splits_shorter_rows(rig):
    check(rig, *rig.inputs(2, 3, 225, 225, 128), lse_gradient=True)
