"""Each precision on the queries, keys and values of a pretrained model, with a random gradient of the output."""

import anyattn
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
def test_fp8_samples_but_does_not_train_unless_forced(rig):
    for inputs in layers(rig):
        assert_within(
            {"output": anyattn.attention(*inputs, **rig.options)}, inputs, precision="int8_fp8", kind="spread_4"
        )
        grad_output = rig.randn(*inputs[0].shape)
        results = run_both_ways(*inputs, grad_output, precision="int8_fp8")
        assert_within(results, inputs, grad_output, precision="int8", kind="spread_4")


@on(Rig("cpu", "cpu", CPU_INT8.dtype), HOPPER, MMA)
def test_exact_gradients_are_within_one_percent(rig):
    for inputs in layers(rig):
        grad_output = rig.randn(*inputs[0].shape)
        results, wanted = rig.check(*inputs, grad_output=grad_output), reference_results(inputs, grad_output)
        errors = {name: percent_error(results[name], wanted[name]) for name in ("grad_query", "grad_key")}
        assert all(error < 1 for error in errors.values()), errors
