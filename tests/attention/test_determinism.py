"""Deterministic mode gives the same bits in every run."""

import pytest
import torch

import anyattn
from exactness import assert_exact, poisoned, run_both_ways
from rigs import CPU, EACH_BACKEND, HOPPER, MMA, OTHER_GPUS, Rig, on, on_each_backend

RUNS = 30


@pytest.fixture(autouse=True)
def _racing_threads(rig):
    before = torch.get_num_threads()
    torch.set_num_threads(3 if rig.backend == "cpu" else before)
    yield
    torch.set_num_threads(before)


def repeat(rig, inputs, mask=None, **options):
    """Gives the results, which every run must agree on, and the output's gradient."""
    grad_output = rig.randn(*inputs[0].shape[:-1], inputs[2].shape[-1])

    def run():
        torch.manual_seed(0)
        with poisoned():
            return run_both_ways(*inputs, grad_output, mask, backend=rig.backend, deterministic=True, **options)

    first = run()
    for _ in range(RUNS - 1):
        for name, result in run().items():
            assert torch.equal(result, first[name]), f"{name} differs between runs"
    return first, grad_output


def check_repeatable(rig, inputs, mask=None, **options):
    """Only the last sample's results are checked against float64, which would take gigabytes for all."""
    results, grad_output = repeat(rig, inputs, mask, **options)
    last = {name: result[-1:] for name, result in results.items()}
    assert_exact(last, [t if t is None else t[-1:] for t in (*inputs, mask)], grad_output[-1:], **options)


@on(*EACH_BACKEND, Rig("cpu", "cpu", torch.bfloat16), *OTHER_GPUS)
def test_self_attention(rig):
    check_repeatable(rig, rig.inputs(*rig.size(gpu=(2, 8, 2048, 2048), cpu=(1, 1, 300, 600))))


@on(HOPPER, MMA)
@pytest.mark.parametrize("head_size", [128, 256])
def test_heads_in_groups_of_unequal_size(rig, head_size):
    check_repeatable(rig, rig.inputs(7, 11, 4000, 600, head_size))


@on_each_backend
def test_few_keys(rig):
    check_repeatable(rig, rig.inputs(1, 2, rig.size(gpu=4096, cpu=700), 50))


@on(HOPPER, MMA, *OTHER_GPUS)
@pytest.mark.parametrize("keys", [120, 190, 256, 330, 512])
def test_up_to_four_key_tiles_add_in_any_order(rig, keys):
    check_repeatable(rig, rig.inputs(2, 9, 700, keys))


@on(HOPPER, MMA)
@pytest.mark.parametrize(("head_size", "keys"), [(64, 500), (160, 256)])
def test_four_key_tiles_with_options(rig, head_size, keys):
    keep = rig.keep(2, 1, 1, keys)
    keep[1, ..., 64:256] = False
    inputs = rig.inputs(2, 8, 1000, keys, head_size, kv_heads=2)
    check_repeatable(rig, inputs, keep, enable_gqa=True, window=(600, 20))
    results, grad_output = repeat(rig, inputs, keep, enable_gqa=True, centre_keys=True)
    assert_exact(results, (*inputs, keep), grad_output, enable_gqa=True)


@on_each_backend
def test_grouped_heads_under_a_window(rig):
    length = rig.size(gpu=1500, cpu=300)
    inputs = rig.inputs(1, 4, length, length, kv_heads=rig.size(gpu=2, cpu=1))
    check_repeatable(rig, inputs, enable_gqa=True, window=(length // 3, 20))


@on_each_backend
def test_key_mask_with_hidden_tiles(rig):
    keep = rig.keep(1, 1, 1, 1100)
    keep[..., :130] = keep[..., 300:700] = False
    inputs = rig.inputs(1, rig.size(gpu=24, cpu=1), rig.size(gpu=1200, cpu=300), 1100)
    check_repeatable(rig, inputs, keep)
    if rig.device == "cuda":
        check_repeatable(rig, inputs, keep, is_causal=True)


@on_each_backend
def test_gradient_of_a_full_mask_with_hidden_tiles(rig):
    heads = rig.size(gpu=24, cpu=1)
    mask = rig.randn(1, heads, 300, 600)
    mask[..., :200, 128:400] = -torch.inf
    check_repeatable(rig, rig.inputs(1, heads, 300, 600), mask.requires_grad_())


@on(CPU, HOPPER, MMA)
def test_gradient_of_a_broadcast_mask_in_whichever_back_end_can(rig):
    inputs, mask = rig.inputs(2, 2, 100, 150), rig.randn(1, 1, 1, 150).requires_grad_()
    results, grad_output = repeat(Rig(None, rig.device, rig.dtype), inputs, mask)
    assert_exact(results, (*inputs, mask), grad_output)


@on(CPU, HOPPER, MMA)
def test_packed_sequences_with_dropout(rig):
    def attend(query, key, value, _, **options):
        return anyattn.attention_varlen(query, key, value, starts, starts, **options)

    starts = rig.starts(0, 10, 10, 390, 600)
    results, _ = repeat(rig, list(rig.randn(3, 600, rig.size(gpu=24, cpu=1), 64)), attend=attend, dropout_p=0.1)
    assert all(result.any() for result in results.values())


@on(CPU, HOPPER, MMA)
def test_torchs_switch_turns_it_on(rig):
    inputs = rig.inputs(*rig.size(gpu=(2, 8, 2048, 2048), cpu=(1, 1, 300, 600)))
    wanted, grad_output = repeat(rig, inputs)
    with poisoned():  # which is that switch
        results = run_both_ways(*inputs, grad_output, backend=rig.backend)
    assert all(torch.equal(results[name], wanted[name]) for name in wanted)
