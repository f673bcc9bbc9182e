"""The 8-bit precisions with each option of `attention`, and with the rest of torch.

Each set of options is a kernel to compile, so the emulated cards meet only a few.
"""

import functools
import itertools
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn
from eight_bits import RESULTS, assert_within, percent_error
from exactness import poisoned, run_both_ways
from layouts import strided_copy
from rigs import (
    CPU_INT8,
    HOPPER_FP8,
    HOPPER_INT8,
    MMA_FP8,
    MMA_INT8,
    QUANTISED_CARDS,
    QUANTISED_CPUS,
    QUANTISED_ON_SM90,
    T4_BFLOAT16_INT8,
    on,
)
from test_merge import attend_in_parts

pytestmark = on(*QUANTISED_CPUS, *QUANTISED_ON_SM90)
SHAPE = (2, 2, 333, 721, 128)


def shifted(rig, key, size=10):
    """Adds a vector of its own to the keys of each sample and head."""
    return key + size * rig.randn(*key.shape[:2], 1, key.shape[3])


def same_bits(rig, tensors, other_tensors, mask=None, **options):
    with poisoned():
        first, second = (
            run_both_ways(*given, mask, **rig.options, deterministic=True, **options)
            for given in (tensors, other_tensors)
        )
    assert not [name for name in first if not torch.equal(first[name], second[name])]
    return first


@on(*QUANTISED_CPUS, *QUANTISED_ON_SM90, *QUANTISED_CARDS)
@pytest.mark.parametrize("spoiler", ["finite", "nan"])
def test_hidden_keys_change_nothing(rig, spoiler):
    query, key, value = rig.inputs(2, 4, 80, 80, 16)
    keep = rig.keep(2, 1, 1, 80, share=1)
    keep[0, ..., 5:16] = keep[1, ..., :3] = False
    grad_output = torch.randn_like(query)
    spoilt_key = torch.where(keep.mT, key, 300 * key + 500 if spoiler == "finite" else math.nan)
    spoilt_value = torch.where(keep.mT, value, 300 * value + 500)
    results = same_bits(rig, (query, key, value, grad_output), (query, spoilt_key, spoilt_value, grad_output), keep)
    assert_within(results, (query, key, value, keep), grad_output, precision=rig.precision)
    assert not any(results[name].masked_fill(keep.mT, 0).any() for name in ("grad_key", "grad_value"))


@pytest.mark.parametrize("hiding", [False, -math.inf, -10000])
def test_a_key_mask_with_hidden_tiles_and_an_empty_sample(rig, hiding):
    query, key, value = rig.inputs(3, *SHAPE[1:])
    keep = rig.keep(3, 1, 1, 721)
    keep[0, ..., :290] = keep[1, ..., 130:] = False
    keep[2] &= hiding == -10000  # which leaves no row empty
    key = torch.where(keep.mT, shifted(rig, key), key)
    mask = keep if hiding is False else torch.where(keep, 0, hiding).to(rig.dtype)
    results = rig.check(query, key, value, mask)
    assert hiding == -10000 or not any(results[name][2].any() for name in RESULTS)


@on(*QUANTISED_CPUS, HOPPER_INT8, MMA_INT8)
@pytest.mark.parametrize("form", ["boolean", "bias"])
def test_a_dense_mask_with_empty_rows(rig, form):
    query, key, value = rig.inputs(*SHAPE)
    keep = rig.keep(2, 1, 333, 721)
    keep[0, :, 100:, 128:400] = keep[1, :, 150] = False
    mask = keep if form == "boolean" else rig.randn(2, 1, 333, 721).masked_fill(~keep, -math.inf).requires_grad_()
    results = rig.check(query, shifted(rig, key), value, mask)
    assert not results["output"][1, :, 150].any()
    assert not results["grad_query"][1, :, 150].any()


@on(*QUANTISED_CPUS, *QUANTISED_ON_SM90, QUANTISED_CARDS[0])
@pytest.mark.parametrize("band", [{"is_causal": True}, {"window": (200, 30)}], ids=["causal", "window"])
def test_grouped_heads_in_a_band(rig, band):
    """The keys that no query reaches must stay out of the centres and scales."""
    query, key, value = rig.inputs(2, 4, 333, 721, 128, kv_heads=2)
    key = shifted(rig, key)
    key[:, :, 363:], value[:, :, 363:] = 1000, 1000
    rig.check(query, key, value, enable_gqa=True, **band)


@pytest.mark.parametrize("is_causal", [False, True])
def test_each_packed_sequence_has_its_own_offset(rig, is_causal):
    query, key, value = rig.inputs(1, 4, 450, 721, 128, kv_heads=2)
    query_starts, key_starts = (0, 0, 150, 160, 300, 447), (0, 9, 230, 230, 500, 700)
    for first, end in itertools.pairwise((*key_starts, 721)):
        key[:, :, first:end] = shifted(rig, key[:, :, first:end])
    results = rig.check_packed(
        query, key, value, rig.starts(*query_starts), rig.starts(*key_starts), is_causal=is_causal
    )
    assert not any(
        results[name][:, :, rows].any() for name in RESULTS[:2] for rows in (slice(150, 160), slice(447, 450))
    )
    assert not any(results[name][:, :, rows].any() for name in RESULTS[2:] for rows in (slice(0, 9), slice(700, 721)))


@pytest.mark.parametrize("offset", [0, 10])
@pytest.mark.parametrize("loss", ["both", "lse_alone"])
def test_the_gradient_of_the_lse(rig, loss, offset):
    query, key, value = rig.inputs(*SHAPE)
    grad_output = torch.randn_like(query) * (0.1 if loss == "both" else 0)
    rig.check(query, shifted(rig, key, offset), value, grad_output=grad_output, lse_gradient=True)


def test_parts_of_the_keys_merge_into_the_whole(rig):
    """Each part has a centre of its own, which its lse must make up for."""
    query, key, value = rig.inputs(2, 2, 333, 2 * 721, 128)
    key = torch.cat([shifted(rig, part, 0.5) for part in key.chunk(2, 2)], 2)
    rig.check(query, key, value, attend=attend_in_parts(721, 721), lse_gradient=True)


def test_deterministic_mode_repeats_its_bits(rig):
    inputs = rig.inputs(*rig.size(gpu=(2, 8, 2048, 2048), cpu=(1, 1, 300, 600)), 128)
    tensors = *inputs, torch.randn_like(inputs[0])
    for _ in range(rig.size(gpu=15, cpu=3)):
        results = same_bits(rig, tensors, tensors)
    last = {name: result[-1:] for name, result in results.items()}
    assert_within(last, [tensor[-1:] for tensor in inputs], tensors[3][-1:], precision=rig.precision)


@on(*QUANTISED_CPUS, in_turn=(HOPPER_INT8, MMA_FP8, HOPPER_FP8, MMA_INT8, T4_BFLOAT16_INT8))
@pytest.mark.parametrize(
    ("head_size", "value_size"),
    [(40, 40), (72, 72), (255, 256), (17, 200), (256, 256), (161, 7)],
)
def test_head_sizes(rig, head_size, value_size):
    query, key, value = rig.inputs(*SHAPE[:4], head_size, value_size=value_size)
    rig.check(query, shifted(rig, key), value)


@pytest.mark.parametrize(
    "layout",
    [((0, 1, 2, 3), (1, 1, 2, 1), 8, 8), ((2, 0, 1, 3), (1, 1, 1, 1), 1, 1), ((0, 3, 1, 2), (2, 1, 1, 2), 0, 4)],
    ids=["gaps", "unaligned", "channels_outside"],
)
def test_strided_views_give_the_same_bits(rig, layout):
    inputs = rig.inputs(*SHAPE)
    tensors = *inputs, torch.randn_like(inputs[0])
    results = same_bits(rig, [strided_copy(tensor, *layout) for tensor in tensors], tensors)
    assert_within(results, inputs, tensors[3], precision=rig.precision)


def test_keys_and_values_expanded_over_the_batch(rig):
    query, key, value = rig.inputs(*SHAPE)
    rig.check(query, shifted(rig, key[:1]).expand_as(key), value[:1].expand_as(value))


def test_inference_gives_the_output_of_training(rig):
    query, key, value = rig.inputs(*SHAPE)
    inputs = query, shifted(rig, key), value
    trained = rig.check(*inputs)["output"]
    with torch.inference_mode(), poisoned():
        assert torch.equal(anyattn.attention(*inputs, **rig.options), trained)


@on(CPU_INT8, HOPPER_INT8, HOPPER_FP8, MMA_INT8)
@pytest.mark.parametrize("wrapper", ["checkpoint", "reentrant_checkpoint", "compile"])
def test_wrappers_keep_the_precision(rig, wrapper):
    def attend(*inputs):
        return anyattn.attention(*inputs, **rig.options, deterministic=True)

    def step(function):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        output.backward(grad_output)
        return output.detach(), *(leaf.grad for leaf in leaves)

    inputs = rig.inputs(*SHAPE)
    grad_output = torch.randn_like(inputs[0])
    if wrapper == "compile":
        torch.compiler.reset()
        wrapped = torch.compile(attend, backend="aot_eager", fullgraph=True)
    else:
        wrapped = functools.partial(checkpoint, attend, use_reentrant=wrapper == "reentrant_checkpoint")
    assert [percent_error(*pair) for pair in zip(step(wrapped), step(attend), strict=True)] == [0] * 4
    assert anyattn.stats() == {(rig.backend, rig.precision): 2 if wrapper == "compile" else 3}
