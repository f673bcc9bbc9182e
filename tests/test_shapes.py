"""Head sizes, lengths, heads and ranks."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anyattn
from exactness import assert_exact, check_exact, poisoned
from rigs import hopper_in_both_dtypes, not_on_hopper


@hopper_in_both_dtypes
@pytest.mark.parametrize("head_size", [40, 64, 72, 80, 128, 160, 256])
def test_head_sizes_of_models(rig, head_size):
    rig.check(*rig.inputs(2, 2, 203, 333, head_size))
    rig.check(*rig.inputs(1, 3, 256, 77, head_size), lse_gradient=True)


@pytest.mark.parametrize("head_size", [1, 3, 8, 17, 32, 96, 100, 136, 192, 255])
def test_other_head_sizes(rig, head_size):
    rig.check(*rig.inputs(2, 2, 141, 270, head_size))


@not_on_hopper
@pytest.mark.parametrize("head_size", [384, 512])
def test_head_sizes_of_autoencoders(rig, head_size):
    rig.check(*rig.inputs(1, 1, 130, 150, head_size))


@pytest.mark.parametrize(("head_size", "value_size"), [(64, 128), (192, 40), (24, 7)])
def test_value_size_unlike_head_size(rig, head_size, value_size):
    rig.check(*rig.inputs(2, 2, 150, 270, head_size, value_size=value_size))


@hopper_in_both_dtypes
@pytest.mark.parametrize("head_size", [40, 128])
def test_lengths_around_tile_edges(rig, head_size):
    lengths = [1, 2, 9, 15, 17, 63, 64, 65, 127, 128, 129, 161, 193, 257]
    for queries, keys in [(1, 1), *zip(lengths, lengths[5:] + lengths[:5], strict=True)]:
        rig.check(*rig.inputs(1, 2, queries, keys, head_size))


@pytest.mark.parametrize(("queries", "keys"), [(1001, 503), (3000, 77), (30, 4100)])
def test_many_tiles(rig, queries, keys):
    rig.check(*rig.inputs(1, 1, queries, keys, 40))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_size", [40, 64, 72, 80, 128, 160, 256])
def test_more_tiles_than_the_gpu_has_multiprocessors(dtype, head_size):
    inputs = [torch.randn(3, length, 7, head_size, device="cuda").to(dtype) for length in (2100, 1043, 1043)]
    check_exact(*(tensor.transpose(1, 2) for tensor in inputs), backend="hopper")


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (4, 1), (3, 3)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_grouped_heads(rig, heads, kv_heads, is_causal):
    rig.check(*rig.inputs(2, heads, 140, 170, kv_heads=kv_heads), enable_gqa=True, is_causal=is_causal)


def test_key_and_value_with_different_numbers_of_heads(rig):
    rig.check(rig.randn(2, 6, 20, 64), rig.randn(2, 2, 30, 64), rig.randn(2, 3, 30, 64), enable_gqa=True)


@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (1, 65537)])
def test_batch_or_heads_past_16_bits(rig, batch, heads):
    rig.check(*rig.inputs(batch, heads, 2, 3, 3))


@given(data=st.data())
def test_any_rank_and_broadcast(rig, data):
    leading = data.draw(st.lists(st.integers(1, 3), max_size=4))

    def part_of(shape):
        kept = shape[data.draw(st.integers(0, len(shape))) :] if data.draw(st.booleans()) else shape
        return [size if data.draw(st.integers(0, 2)) else 1 for size in kept]

    query, key, value = (rig.randn(*part_of(leading), length, 64) for length in (5, 7, 7))
    scores = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    mask = rig.keep(*part_of([*scores, 1 if rig.backend == "hopper" else 5, 7])) if data.draw(st.booleans()) else None
    rig.check(query, key, value, mask, lse_gradient=True)


@not_on_hopper
@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "head_size", "value_size"])
def test_empty_axes(rig, empty):
    sizes = {"batch": 2, "heads": 2, "queries": 3, "keys": 4, "head_size": 8, "value_size": 5, empty: 0}
    rig.check(*rig.inputs(**sizes), lse_gradient=True)


@hopper_in_both_dtypes
def test_without_lse_or_gradients(rig):
    inputs = rig.inputs(2, 2, 150, 200)
    with poisoned():
        output = anyattn.attention(*inputs, backend=rig.backend, deterministic=False)
        again, lse = anyattn.attention(*inputs, backend=rig.backend, deterministic=False, return_lse=True)
    assert_exact({"output": output}, inputs)
    assert_exact({"output": again, "lse": lse}, inputs)


@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 200), st.integers(1, 300)),
    group=st.integers(1, 3),
    head_sizes=st.tuples(st.integers(1, 256), st.integers(1, 256)),
    is_causal=st.booleans(),
    mask_kind=st.sampled_from([None, "boolean", "additive"]),
    lse_gradient=st.booleans(),
)
def test_random_problems(rig, sizes, group, head_sizes, is_causal, mask_kind, lse_gradient):
    batch, kv_heads, queries, keys = sizes
    head_size, value_size = (64, 64) if rig.backend == "hopper" else head_sizes
    inputs = rig.inputs(batch, kv_heads * group, queries, keys, head_size, value_size=value_size, kv_heads=kv_heads)
    mask = rig.keep(batch, 1, 1, keys) if mask_kind else None
    if mask_kind == "additive":
        mask = rig.randn(*mask.shape).masked_fill(~mask, -math.inf)
    rig.check(*inputs, mask, is_causal=is_causal, enable_gqa=True, lse_gradient=lse_gradient)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(("heads", "queries", "keys"), [(1, 700, 900), (1, 1500, 20), (5, 90, 300)])
def test_any_number_of_threads(threads, heads, queries, keys):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_exact(*(torch.randn(1, heads, length, 40) for length in (queries, keys, keys)), backend="cpu")
    finally:
        torch.set_num_threads(before)
