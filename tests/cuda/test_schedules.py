"""How the GPU back ends share out work. Small calls give each block so little that these paths would not run."""

import pytest
import torch

import anyattn
from rigs import HOPPER, HOPPER_INT8, MMA, MMA_FLOAT32, MMA_INT8, T4, on


def multiprocessors():
    return torch.cuda.get_device_properties().multi_processor_count


def feature_options(rig, feature, queries, keys):
    keep = rig.keep(1, 1, queries if feature == "dense_mask" else 1, keys)
    keep[..., 100:400] = False
    return {
        "plain": {},
        "causal": {"is_causal": True},
        "key_mask": {"attn_mask": keep},
        "dense_mask": {"attn_mask": keep},
    }[feature]


@on(HOPPER, HOPPER_INT8)
@pytest.mark.parametrize("feature", ["plain", "causal", "key_mask", "dense_mask"])
def test_whole_waves_and_a_last_one_whose_work_tiles_are_split(rig, feature):
    for heads in multiprocessors(), multiprocessors() + 5, multiprocessors() + 25:
        rig.check(*rig.inputs(1, heads, 370, 700), **feature_options(rig, feature, 370, 700))


@on(MMA, MMA_FLOAT32, T4)
@pytest.mark.parametrize("feature", ["plain", "causal", "key_mask", "dense_mask"])
def test_more_groups_than_their_memory_has_places(rig, feature):
    rig.check(*rig.inputs(2, 24, 330, 700, 256), **feature_options(rig, feature, 330, 700))


@on(MMA, T4)
@pytest.mark.parametrize("size", [1, 2])
def test_the_smaller_groups_of_a_small_card(rig, size, monkeypatch):
    monkeypatch.setenv("ANYATTN_TUNE_BACKWARD", f"max_group_blocks={size}")
    rig.check(*rig.inputs(1, 3, 330, 270, 512), rig.randn(1, 1, 330, 270).requires_grad_())


@on(MMA, MMA_INT8)
def test_a_last_round_of_any_length(rig):
    for queries in range(1, 600, 64):
        rig.check(*rig.inputs(1, 2, queries, 600, 256 if rig.precision else 512), deterministic=True)


@on(MMA, MMA_FLOAT32)
def test_a_green_context_with_fewer_multiprocessors_than_a_group_has_blocks(rig):
    cuda = pytest.importorskip("cuda.bindings.driver")

    def checked(status, *results):
        assert status == cuda.CUresult.CUDA_SUCCESS
        return results[0]

    inputs = rig.inputs(1, 2, 330, 270, 512)
    device = checked(*cuda.cuDeviceGet(torch.cuda.current_device()))
    whole = checked(*cuda.cuDeviceGetDevResource(device, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    ignore_clusters = non_blocking = default_stream = 1
    (part,) = checked(*cuda.cuDevSmResourceSplitByCount(1, whole, ignore_clusters, 2))
    assert part.sm.smCount == 2
    context = checked(
        *cuda.cuGreenCtxCreate(checked(*cuda.cuDevResourceGenerateDesc([part], 1)), device, default_stream)
    )
    stream = checked(*cuda.cuGreenCtxStreamCreate(context, non_blocking, 0))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        rig.check(*inputs)


@on(HOPPER)
@pytest.mark.parametrize(
    ("tokens", "head_size", "feature"), [(25, 64, "plain"), (16, 40, "key_mask"), (49, 128, "bias")]
)
def test_many_short_sequences(rig, tokens, head_size, feature):
    mask = {"plain": None, "key_mask": rig.keep(300, 1, 1, tokens), "bias": rig.randn(3, tokens, tokens)}[feature]
    rig.check(*rig.inputs(300, 3, tokens, tokens, head_size), mask)


@on(HOPPER, MMA)
@pytest.mark.parametrize(("heads", "key_heads"), [(29, 29), (44, 11)])
def test_causal_heads_take_turns_in_groups_of_two_sizes(rig, heads, key_heads):
    rig.check(*rig.inputs(1, heads, 2500, 2500, kv_heads=key_heads), is_causal=True, enable_gqa=True)


@on(MMA)
@pytest.mark.parametrize("feature", ["bias", "dropout", "deterministic", "packed"])
def test_paired_warps_with_an_odd_number_of_steps(rig, feature):
    inputs = rig.inputs(1, 4, 350, 450, 200, value_size=136, kv_heads=2)
    if feature == "packed":
        rig.check_packed(*inputs, rig.starts(0, 90, 350), rig.starts(0, 200, 450))
        return
    options = {
        "bias": {"attn_mask": rig.randn(1, 4, 350, 450).requires_grad_()},
        "dropout": {"dropout_p": 0.2},
        "deterministic": {"deterministic": True, "is_causal": True},
    }
    rig.check(*inputs, enable_gqa=True, **options[feature])


@on(HOPPER)
@pytest.mark.parametrize("feature", ["plain", "key_mask", "dense_mask"])
def test_four_warpgroups_for_many_windows(rig, feature):
    inputs, options = rig.inputs(66, 8, 250, 500), feature_options(rig, feature, 250, 500)
    assert "tiles of 256 queries x 64 keys" in str(anyattn.explain(*inputs, **options))
    rig.check(*inputs, **options)


@on(HOPPER)
@pytest.mark.parametrize("head_size", [40, 64, 72, 80, 192, 256])
def test_one_warpgroup_for_few_queries(rig, head_size):
    inputs = rig.inputs(20, 10, 50, 700, head_size)
    assert "tiles of 64 queries" in str(anyattn.explain(*inputs))
    rig.check(*inputs)
