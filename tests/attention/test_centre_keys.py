"""`centre_keys` stays exact, and keeps the query's gradient sound where the keys share an offset."""

import itertools

import pytest
import torch

import anyattn
from eight_bits import draw, percent_error
from exactness import packed_mask, reference_results, run_both_ways
from rigs import ALL_CPUS, HOPPER, MMA, SLICED_GPU, T4, Rig, on

CPU_BFLOAT16 = Rig("cpu", "cpu", torch.bfloat16)
pytestmark = on(CPU_BFLOAT16, Rig("sliced", "cpu", torch.bfloat16), HOPPER, MMA)


def assert_sound(results, inputs, grad_output, **options):
    wanted = reference_results(inputs, grad_output, **options)
    assert percent_error(results["grad_query"], wanted["grad_query"]) < 5


@on(*ALL_CPUS, HOPPER, MMA, T4, SLICED_GPU)
@pytest.mark.parametrize("head_size", [64, 128])
def test_keys_that_share_an_offset(rig, head_size):
    sizes = rig.size(gpu=(2, 4, 1024, 1024), cpu=(1, 1, 100, 400))
    *inputs, grad_output = draw(rig, "offset", *sizes, head_size)
    assert_sound(rig.check(*inputs, grad_output=grad_output, centre_keys=True), inputs, grad_output)


@pytest.mark.parametrize("kind", ["normal", "offset"])
def test_the_gradient_of_the_lse(rig, kind):
    *inputs, grad_output = draw(rig, kind, 2, 2, 333, 721, 64)
    rig.check(*inputs, grad_output=grad_output, centre_keys=True, lse_gradient=True)


def test_a_mask_grouped_heads_and_deterministic_mode(rig):
    query, key, value, grad_output = draw(rig, "offset", 2, 4, 333, 721, 64, kv_heads=2)
    keep = rig.keep(2, 1, 1, 721)
    keep[0, ..., :290] = False
    inputs = query, torch.where(keep.mT, key, -5 * key), value, keep
    results = rig.check(*inputs, grad_output=grad_output, centre_keys=True, enable_gqa=True, deterministic=True)
    assert_sound(results, inputs, grad_output, enable_gqa=True)


def test_each_packed_sequence_has_its_own_offset(rig):
    offsets = 0, 150, 150, 420, 700
    parts = [draw(rig, "offset", 1, 2, end - first, end - first, 64) for first, end in itertools.pairwise(offsets)]
    *inputs, grad_output = (torch.cat(tensors, 2) for tensors in zip(*parts, strict=True))
    starts = rig.starts(*offsets)
    results = rig.check_packed(*inputs, starts, starts, grad_output=grad_output, centre_keys=True)
    assert_sound(results, (*inputs, packed_mask(*inputs[:2], starts, starts)), grad_output)


@on(CPU_BFLOAT16, HOPPER)
def test_it_reaches_a_compiled_backward(rig):
    def attend(*inputs):
        return anyattn.attention(*inputs, centre_keys=True, backend=rig.backend)

    torch.compiler.reset()
    *inputs, grad_output = draw(rig, "offset", 2, 2, 333, 721, 64)
    results = run_both_ways(*inputs, grad_output, attend=torch.compile(attend, backend="aot_eager", fullgraph=True))
    assert_sound(results, inputs, grad_output)
    assert anyattn.explain(*inputs, centre_keys=True).backend == rig.backend
