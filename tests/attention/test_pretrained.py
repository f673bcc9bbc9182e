"""Each precision on the queries, keys and values of a pretrained model, with a random gradient of the output."""

import pytest

from eight_bits import assert_within, percent_error
from exactness import reference_results, run_both_ways
from pretrained import activations
from rigs import CPU_INT8, HOPPER, MMA, QUANTISED_GPUS, Rig, on


def layers(rig):
    return [layer.to(rig.device, rig.dtype).unbind() for layer in activations()]


@on(CPU_INT8, *(rig for rig in QUANTISED_GPUS if rig.precision == "int8"))
def test_int8_keeps_the_limits_for_peaked_scores(rig):
    """The scores of these layers have standard deviations from 1.7 to 4.4."""
    for inputs in layers(rig):
        rig.check(*inputs, kind="spread_4")


@on(*(rig for rig in QUANTISED_GPUS if rig.precision == "int8_fp8"))
def test_fp8_suits_sampling(rig):
    """The output's error reaches the gradients of queries and keys, which miss those limits in the first layers."""
    for inputs in layers(rig):
        grad_output = rig.randn(*inputs[0].shape)
        results, wanted = run_both_ways(*inputs, grad_output, **rig.options), reference_results(inputs, grad_output)
        errors = {name: percent_error(results.pop(name), wanted[name]) for name in ("grad_query", "grad_key")}
        assert_within(results, inputs, grad_output, precision=rig.precision, kind="spread_4")
        assert all(error < 25 for error in errors.values()), errors


@on(Rig("cpu", "cpu", CPU_INT8.dtype), HOPPER, MMA)
@pytest.mark.parametrize("centre_keys", [False, True])
def test_exact_mode(rig, centre_keys):
    for inputs in layers(rig):
        rig.check(*inputs, centre_keys=centre_keys)
