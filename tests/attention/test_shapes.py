"""Head sizes, lengths, heads and ranks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anyattn
from exactness import assert_exact, check_exact, poisoned
from rigs import (
    ALL_CPUS,
    HOPPER,
    HOPPER_FLOAT16,
    LATER_CARDS,
    MMA,
    MMA_FLOAT16,
    MMA_FLOAT32,
    SLICED_GPU,
    T4,
    T4_BFLOAT16,
    USUAL,
    on,
    on_each_backend,
    on_each_card,
    on_each_dtype,
)


@on(*USUAL, T4, in_turn=(HOPPER_FLOAT16, *LATER_CARDS, MMA_FLOAT32))
@pytest.mark.parametrize("head_size", [40, 64, 72, 80, 128, 160, 256])
def test_head_sizes_of_models(rig, head_size):
    rig.check(*rig.inputs(2, 2, 203, 333, head_size))
    rig.check(*rig.inputs(1, 3, 256, 77, head_size), lse_gradient=True)


@on(*USUAL, in_turn=(T4, T4_BFLOAT16, MMA_FLOAT32, *LATER_CARDS))
@pytest.mark.parametrize("head_size", [1, 3, 8, 17, 32, 96, 100, 136, 192, 255])
def test_other_head_sizes(rig, head_size):
    rig.check(*rig.inputs(2, 2, 141, 270, head_size))


@on(*ALL_CPUS, MMA, in_turn=(T4, MMA_FLOAT32, MMA_FLOAT16))
@pytest.mark.parametrize(("head_size", "value_size"), [(257, 257), (384, 384), (511, 1), (40, 512)])
def test_wide_heads(rig, head_size, value_size):
    rig.check(*rig.inputs(1, 1, 130, 150, head_size, value_size=value_size))


@on(*ALL_CPUS, MMA, MMA_FLOAT16, MMA_FLOAT32, T4)
def test_the_head_of_an_autoencoder(rig):
    length = rig.size(gpu=4096, cpu=150)
    rig.check(*rig.inputs(1, 1, length, length, 512))


@pytest.mark.parametrize(("head_size", "value_size"), [(64, 128), (192, 40), (24, 7)])
def test_value_size_unlike_head_size(rig, head_size, value_size):
    rig.check(*rig.inputs(2, 2, 150, 270, head_size, value_size=value_size))


@on_each_card
def test_lengths_around_tile_edges(rig):
    lengths = [1, 2, 9, 15, 17, 63, 64, 65, 127, 128, 129, 161, 193, 257]
    for queries, keys in [(1, 1), *zip(lengths, lengths[5:] + lengths[:5], strict=True)]:
        rig.check(*rig.inputs(1, 2, queries, keys))


@on(*USUAL, T4)
@pytest.mark.parametrize("head_size", [40, 128])
def test_tile_edges_at_other_head_sizes(rig, head_size):
    for queries, keys in (1, 1), (12, 12), (9, 129), (63, 65), (65, 127), (129, 63), (193, 161), (128, 257):
        rig.check(*rig.inputs(1, 2, queries, keys, head_size))


@pytest.mark.parametrize(("queries", "keys"), [(1001, 503), (3000, 77), (30, 4100)])
def test_many_tiles(rig, queries, keys):
    rig.check(*rig.inputs(1, 1, queries, keys, 40))


@on(HOPPER, MMA, in_turn=(HOPPER_FLOAT16, T4))
@pytest.mark.parametrize("head_size", [40, 64, 72, 80, 128, 160, 256])
def test_more_tiles_than_the_gpu_has_multiprocessors(rig, head_size):
    rig.check(*rig.inputs(3, 7, 2100, 1043, head_size))


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (4, 1), (3, 3)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_grouped_heads(rig, heads, kv_heads, is_causal):
    rig.check(*rig.inputs(2, heads, 140, 170, kv_heads=kv_heads), enable_gqa=True, is_causal=is_causal)


def test_key_and_value_with_different_numbers_of_heads(rig):
    rig.check(rig.randn(2, 6, 20, 64), rig.randn(2, 2, 30, 64), rig.randn(2, 3, 30, 64), enable_gqa=True)


@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (1, 65537)])
def test_batch_or_heads_past_16_bits(rig, batch, heads):
    rig.check(*rig.inputs(batch, heads, 2, 3, rig.size(gpu=64, cpu=3)))


@on_each_backend
@settings(max_examples=50)
@given(data=st.data())
def test_any_rank_and_broadcast(rig, data):
    leading = data.draw(st.lists(st.integers(1, 3), max_size=4))

    def part_of(shape):
        kept = shape[data.draw(st.integers(0, len(shape))) :] if data.draw(st.booleans()) else shape
        return [size if data.draw(st.integers(0, 2)) else 1 for size in kept]

    query, key, value = (rig.randn(*part_of(leading), length, 64) for length in (5, 7, 7))
    scores = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    mask = rig.keep(*part_of([*scores, 5, 7])) if data.draw(st.booleans()) else None
    rig.check(query, key, value, mask, lse_gradient=True)


@on(*ALL_CPUS, SLICED_GPU)
@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "head_size", "value_size"])
def test_empty_axes(rig, empty):
    sizes = {"batch": 2, "heads": 2, "queries": 3, "keys": 4, "head_size": 8, "value_size": 5, empty: 0}
    check_exact(*rig.inputs(**sizes), backend=None if rig.device == "cuda" else rig.backend, lse_gradient=True)


@on_each_dtype
def test_without_lse_or_gradients(rig):
    inputs = rig.inputs(2, 2, 150, 200)
    with poisoned():
        output = anyattn.attention(*inputs, backend=rig.backend, deterministic=False)
        again, lse = anyattn.attention(*inputs, backend=rig.backend, deterministic=False, return_lse=True)
    assert_exact({"output": output}, inputs)
    assert_exact({"output": again, "lse": lse}, inputs)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(("heads", "queries", "keys"), [(1, 700, 900), (1, 1500, 20), (5, 90, 300)])
def test_any_number_of_threads(threads, heads, queries, keys):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_exact(*(torch.randn(1, heads, length, 40) for length in (queries, keys, keys)), backend="cpu")
    finally:
        torch.set_num_threads(before)
