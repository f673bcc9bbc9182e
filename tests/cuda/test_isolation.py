"""On a GPU, what a mask or packing hides shares tiles with what it shows, and 0 times NaN is NaN."""

import math
from dataclasses import replace

import pytest
import torch

import anyattn
from exactness import poisoned, run_both_ways
from rigs import HOPPER, HOPPER_FLOAT16, HOPPER_INT8, MMA, MMA_FLOAT32, QUANTISED_ON_SM90, T4, T4_BFLOAT16, on

PACKED = on(HOPPER, MMA, HOPPER_FLOAT16, MMA_FLOAT32, T4, T4_BFLOAT16, *QUANTISED_ON_SM90)


def run_packed(rig, tensors, query_starts, key_starts, **options):
    """`tensors` are query, key, value and the output's gradient, as (tokens, heads, head size)."""

    def attend(query, key, value, _):
        starts = rig.starts(*query_starts), rig.starts(*key_starts)
        return anyattn.attention_varlen(query, key, value, *starts, enable_gqa=True, **rig.options, **options)

    with poisoned():
        return run_both_ways(*tensors, attend=attend)


def assert_isolated(rig, starts, tokens, head_size, **options):
    clean = [rig.randn(tokens, heads, head_size) + 2 for heads in (4, 2, 2, 4)]
    wanted = run_packed(rig, clean, starts, starts, deterministic=True, **options)
    second, unused = list(range(*starts[1:3])), [*range(starts[0]), *range(starts[-1], tokens)]
    for poison in math.nan, math.inf, -math.inf, torch.finfo(rig.dtype).max:
        for spoilt in (0,), (1,), (2,), (3,), (0, 1, 2, 3):
            for rows in second, second[:1], unused:
                tensors = [tensor.clone() for tensor in clean]
                for index in spoilt:
                    tensors[index][rows] = poison
                results = run_packed(rig, tensors, starts, starts, deterministic=True, **options)
                others = [row for row in range(tokens) if rows is unused or row not in second]
                for name, result in results.items():
                    assert torch.equal(result[others], wanted[name][others]), (poison, spoilt, rows[0], name)
                if rows is not unused and math.isnan(poison):  # and it is not swept away in its own sequence
                    reached = {"output", "grad_query", "grad_key", "grad_value"}
                    reached -= {(2,): {"grad_value"}, (3,): {"output"}}.get(spoilt, set())
                    assert all(results[name][second].isnan().any() for name in reached), (spoilt, rows[0])


@PACKED
@pytest.mark.parametrize(("starts", "tokens"), [((0, 20, 50), 60), ((3, 300, 650, 700), 900)], ids=["short", "long"])
def test_a_nan_stays_in_its_sequence(rig, starts, tokens):
    assert_isolated(rig, starts, tokens, 64)


@on(HOPPER, MMA)
@pytest.mark.parametrize(
    ("head_size", "options"), [(128, {"is_causal": True}), (160, {}), (256, {}), (36, {"softcap": 20.0})]
)
def test_a_nan_stays_in_its_sequence_in_other_kernels(rig, head_size, options):
    assert_isolated(rig, (0, 150, 290, 300), 330, head_size, **options)


@PACKED
@pytest.mark.parametrize("deterministic", [False, True])
def test_bad_offsets_give_nan(rig, deterministic):
    good, most = [0, 100, 200, 600], 2**31 - 1
    bad = [[0, 200, 100, 600], [600, 200, 100, 0], [-1, 100, 200, 600], [0, 100, 200, 601], [0, most, -most - 1, most]]
    for kv_heads in 1, 2:
        tensors = [rig.randn(600, heads, 64) for heads in (2, kv_heads, kv_heads, 2)]
        for index, offsets in enumerate(bad):
            for starts in (offsets, good), (good, offsets), (offsets, bad[index - 1]):
                results = run_packed(rig, tensors, *starts, deterministic=deterministic)
                assert all(result.isnan().all() for result in results.values()), starts


@on(HOPPER, MMA, MMA_FLOAT32, T4, replace(MMA, precision="int8"))
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("head_size", [64, 256])
def test_a_key_that_a_dense_mask_hides_from_some_queries_leaves_their_gradient_alone(rig, poison, head_size):
    query, key, value = rig.inputs(1, 2, 200, 300, head_size)
    grad_output, keep = rig.randn(1, 2, 200, head_size), rig.keep(200, 300)
    keep[:, 140] = False
    keep[50:90, 140] = True
    blind = ~keep[:, 140]
    wanted = rig.check(query, key, value, keep, grad_output=grad_output, deterministic=True)
    key[:, :, 140] = poison
    results = run_both_ways(query, key, value, grad_output, keep, deterministic=True, **rig.options)
    for name in "output", "grad_query":
        torch.testing.assert_close(results[name][:, :, blind], wanted[name][:, :, blind], rtol=0.02, atol=2e-3)
        assert results[name][:, :, ~blind].isnan().any(-1).all()


@on(HOPPER, in_turn=(HOPPER_INT8, HOPPER_FLOAT16))
@pytest.mark.parametrize(("head_size", "value_size"), [(8, 24), (40, 40), (72, 88), (136, 200)])
def test_what_an_earlier_kernel_left_in_shared_memory(rig, head_size, value_size):
    """Rows are loaded only as far as they reach, and products take 16 columns at a time."""
    nans = torch.full((1, 80, 512, 128), math.nan, dtype=rig.dtype, device=rig.device)

    def leave_nans(*_):
        anyattn.attention(nans, nans, nans, backend=rig.backend)

    def attend(*inputs, **options):
        leave_nans()
        output, lse = anyattn.attention(*inputs, **options)
        output.register_hook(leave_nans)
        return output, lse

    rig.check(*rig.inputs(2, 4, 500, 900, head_size, value_size=value_size), attend=attend)
