"""The errors of the 8-bit precisions, and values that are hard on quantising."""

import math

import pytest
import torch

import anyattn
from anyattn._measure.cases import Inputs
from anyattn._measure.check import Checker
from eight_bits import LIMITS, RESULTS, assert_within, draw, percent_error
from exactness import poisoned, reference_results, run_both_ways
from rigs import CPU_INT8, QUANTISED, QUANTISED_GPUS, QUANTISED_ON_SM90, on

pytestmark = on(*QUANTISED)


def run(rig, *tensors, **options):
    with poisoned():
        return run_both_ways(*tensors, **rig.options, **{"deterministic": False, **options})


def assert_finite(results):
    assert not [name for name, result in results.items() if not result.isfinite().all()]


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("kind", LIMITS)
def test_limits(rig, kind, head_size):
    if kind == "tiny_gradient" and rig.dtype == torch.float16:
        pytest.skip("float16 cannot hold these gradients")
    *inputs, grad_output = draw(rig, kind, *rig.size(gpu=(2, 4, 1024), cpu=(1, 2, 256)), 1024, head_size)
    rig.check(*inputs, grad_output=grad_output, kind=kind)
    assert anyattn.stats() == {(rig.backend, rig.precision): 1}


def test_the_products_really_are_in_8_bits(rig):
    """bfloat16 alone is 0.25% off."""
    *inputs, grad_output = draw(rig, "normal", 1, 2, 256, 1024, 128)
    results, wanted = run(rig, *inputs, grad_output), reference_results(inputs, grad_output)
    assert min(percent_error(results[name], wanted[name]) for name in RESULTS) > 0.6
    assert (percent_error(results["output"], wanted["output"]) > 2) == (rig.precision == "int8_fp8")


@on(*(rig for rig in QUANTISED if rig.precision == "int8"))
@pytest.mark.parametrize("kind", ["normal", "spread_4"])
def test_errors_average_out(rig, kind):
    """Rounding noise washes out in training, and a bias would not."""
    draws = 32
    tensors = draw(rig, kind, 1, 1, *rig.size(gpu=(1024, 1024), cpu=(64, 256)), 128)
    jittered = [x + 0.02 * x.std() * rig.randn(draws, *x.shape[1:]) for x in tensors]
    results, wanted = run(rig, *jittered), reference_results(jittered[:3], jittered[3])
    for name in RESULTS:
        errors = results[name] - wanted[name]
        squared_bias = (errors.mean(0).square() - errors.var(0) / draws).mean()
        assert squared_bias < 0.007**2 * wanted[name].square().mean(), name


@pytest.mark.parametrize("flat", ["one_channel", "query", "key", "value", "grad_output"])
def test_zeros_and_constants(rig, flat):
    tensors = dict(zip(["query", "key", "value", "grad_output"], rig.randn(4, 1, 2, 256, 128), strict=True))
    tensors["value"][..., 5] = 0
    if flat == "key":
        tensors["key"] = tensors["key"][:, :, :1].repeat(1, 1, 256, 1)
    elif flat in tensors:
        tensors[flat].zero_()
    assert not rig.check(**tensors, floor=1e-7)["output"][..., 5].any()


def with_large_offset(key):
    key[..., [1, 50, 127]] += torch.tensor([500, -480, 510], device=key.device, dtype=key.dtype)
    return key


@pytest.mark.parametrize("tokens", [12, 2048])
def test_a_large_shared_offset_costs_no_accuracy(rig, tokens):
    """`check` also sees that the keys are not written to, and that the lse is that of the keys as given."""
    sizes = rig.size(gpu=(476, 20, 12), cpu=(9, 20, 12)) if tokens == 12 else rig.size(gpu=(1, 4, 2048), cpu=(1, 2, 99))
    query, key, value = rig.inputs(*sizes, tokens, 128)
    rig.check(query, with_large_offset(key), value)


@on(*QUANTISED_ON_SM90)
def test_a_large_shared_offset_at_the_size_of_a_video(rig):
    query, key, value, grad_output = rig.randn(4, 1, 48, 8771, 128)
    results = run(rig, query, with_large_offset(key), value, grad_output)
    verdict = Checker(Inputs(query, key, value, grad_output))([results[name] for name in RESULTS], rig.precision)
    assert verdict.ok, verdict


@on(CPU_INT8, *QUANTISED_GPUS)
@pytest.mark.parametrize("keys", [20_000, 200_000])
def test_error_does_not_grow_with_the_number_of_keys(rig, keys):
    """The first half of the queries see flat scores, and the others one key 8 nats above the rest."""
    queries = rig.size(gpu=128, cpu=8)
    query, key, value = rig.inputs(1, 1, queries, keys, 128)
    query, value = 0.1 * query, 1 + 0.1 * value
    query[..., 0], key[..., 0] = 0, 0
    query[:, :, queries // 2 :, 0], key[:, :, keys // 3, 0] = 4, 2 * math.sqrt(128)
    value[..., 7] = 3
    results = run(rig, query, key, value, torch.randn_like(query))
    assert_finite(results)
    output, wanted = results["output"], reference_results((query, key, value))["output"]
    for half, true_half in zip(output.chunk(2, 2), wanted.chunk(2, 2), strict=True):
        assert percent_error(half, true_half) < 0.5
    assert (output[..., 7].double() - 3).abs().max() <= 3 * torch.finfo(rig.dtype).eps


@on(CPU_INT8, *(rig for rig in QUANTISED_GPUS if (rig.dtype, rig.precision) == (torch.bfloat16, "int8")))
def test_gradients_of_long_flat_rows(rig):
    """They are so small that an error in the keys' centre would outweigh them."""
    query, key, value = rig.inputs(1, 1, *rig.size(gpu=(128, 200_000), cpu=(16, 20_000)), 128)
    rig.check(0.1 * query, key, value)


@on(*QUANTISED_GPUS)
@pytest.mark.parametrize("size", [0.001, 3, 30, 1000])
def test_outlier_keys_cost_the_others_no_accuracy(rig, size):
    """They must set neither a shared scale nor the centre. A window hides them from the queries that are judged."""
    query, key, value = rig.inputs(1, 8, 1024, 1024, 128)
    key += 10
    key[:, :, 32:48] *= size
    with poisoned():
        output = anyattn.attention(query, key, value, window=(8, 8), **rig.options)
    wanted = reference_results((query, key, value), window=(8, 8))["output"]
    for rows in slice(0, 24), slice(56, None):
        assert percent_error(output[:, :, rows], wanted[:, :, rows]) < getattr(LIMITS["normal"], rig.precision)[0]


@pytest.mark.parametrize("size", [100, 2000])
def test_an_outlier_value_does_not_saturate(rig, size):
    """Each query looks at one key, whose value a sample is unlikely to meet. Channel 9 is 0 for all others."""
    query, key, value = rig.inputs(1, 2, 16, 8192, 128)
    keys = torch.randperm(8192, device=rig.device)[:16]
    query = 3 * key[:, :, keys]
    value[..., 9] = 0
    value[:, :, keys, 9] = 1
    value[:, :, keys, 3] = size * torch.tensor([1, -1] * 8, device=rig.device, dtype=rig.dtype)
    with poisoned():
        output = anyattn.attention(query, key, value, **rig.options)
    wanted = reference_results((query, key, value))["output"]
    assert ((output - wanted)[..., [3, 9]].abs() <= 0.13 * wanted[..., [3, 9]].abs()).all()
    assert percent_error(output[..., 10:], wanted[..., 10:]) < getattr(LIMITS["spread_8"], rig.precision)[0]


def test_huge_values(rig):
    """They lie past the range of float16 unless that is the dtype."""
    query, key, value, grad_output = rig.randn(4, 1, 2, 256, 128)
    size = 1e3 if rig.dtype == torch.float16 else 1e5
    rig.check(query, key, size * value, grad_output=grad_output / 64)
    inputs = query, key, size * (1 + 0.1 * value)
    results = run(rig, *inputs, grad_output / 64)
    assert_finite(results)
    assert_within({"output": results["output"]}, inputs, precision=rig.precision, kind="offset")


@pytest.mark.parametrize("extreme", ["tiny", "huge_scores", "huge_token", "huge_offset", "very_negative"])
def test_finite_inputs_give_finite_results(rig, extreme):
    query, key, value, grad_output = tensors = rig.randn(4, 1, 2, 256, 128)
    narrow = rig.dtype == torch.float16
    if extreme == "tiny":
        tensors *= 1e-6 if narrow else 1e-30
    if extreme == "huge_scores":
        tensors[:2] *= 100 if narrow else 1e4
    if extreme == "huge_token":
        query[:, :, 3] *= 1000
        key[:, :, 200] *= 1000
    if extreme == "huge_offset":
        tensors[:2] += 100 if narrow else 1e4
    if extreme == "very_negative":
        query[..., 0], key[..., 0] = 10, -9600
    results = run(rig, query, key, value, grad_output)
    assert_finite(results)
    assert results["output"].abs().max() <= 1.15 * value.abs().max()  # FP8 rounds a weight and a value by 6% each


@pytest.mark.parametrize("span", [-12, 12])
def test_scores_that_rise_or_fall_along_the_keys(rig, span):
    """A lazy maximum must not let FP8 weights saturate."""
    query, key, value = rig.inputs(1, 2, 256, 1024, 128)
    query[..., 0], key[..., 0] = 8, torch.linspace(0, span * math.sqrt(128) / 8, 1024, device=rig.device)
    rig.check(query, key, value, kind="spread_4")


@on(CPU_INT8)
@pytest.mark.parametrize("name", ["lse", *RESULTS])
def test_the_criterion_rejects_a_small_bias_and_a_nan(rig, name):
    *inputs, grad_output = draw(rig, "normal", 1, 1, 64, 64, 64)
    result = rig.check(*inputs, grad_output=grad_output)[name]
    for wrong in 1.025 * result, torch.full_like(result, math.nan):
        with pytest.raises(AssertionError, match=f"{name} is off"):
            assert_within({name: wrong}, inputs, grad_output, precision="int8")
