"""The ComfyUI node, called as ComfyUI calls an attention override."""

import copy

import pytest
import torch

import anyattn
from anyattn.integrations.comfyui import NODE_CLASS_MAPPINGS, attention_override
from exactness import assert_exact, run_both_ways
from rigs import CPU, HOPPER, on

WRAPPER = {"transformer_options": {}, "_inside_attn_wrapper": True}


class Model:
    def __init__(self):
        self.model_options = {"transformer_options": {"patches": {}}}

    def clone(self):
        return copy.deepcopy(self)


def test_the_node_patches_a_clone():
    node, model = NODE_CLASS_MAPPINGS["AnyAttn"](), Model()
    assert set(node.INPUT_TYPES()["required"]["precision"][0]) == {"exact", "int8", "int8_fp8"}
    (clone,) = getattr(node, node.FUNCTION)(model=model, precision="exact")
    assert model.model_options == Model().model_options
    options = clone.clone().model_options["transformer_options"]
    assert "patches" in options
    inputs = CPU.inputs(2, 2, 9, 11)
    output = options["optimized_attention_override"](None, *inputs, 2, None, None, True, True, **WRAPPER)
    assert_exact({"output": output}, inputs)
    with pytest.raises(ValueError, match="precision is 'fp4'"):
        node.patch(model, "fp4")


@on(CPU, HOPPER)
@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("mask_shape", [(), (70, 90), (2, 70, 90), (2, 2, 1, 90)])
def test_layouts_and_masks(rig, skip_reshape, mask_shape):
    """Batch and heads are both 2, so a mask with three axes would also broadcast the wrong way."""

    def attend(*inputs):
        tensors = [x if skip_reshape else x.transpose(1, 2).flatten(2) for x in inputs[:3]]
        output = attention_override()(None, *tensors, heads=2, mask=mask, skip_reshape=skip_reshape, **WRAPPER)
        assert output.shape == (2, 70, 128)
        return output.unflatten(2, (2, 64)).transpose(1, 2)

    inputs, grad_output = rig.inputs(2, 2, 70, 90), rig.randn(2, 2, 70, 64)
    mask = rig.keep(*mask_shape) if mask_shape else None
    results = run_both_ways(*inputs, grad_output, attend=attend)
    assert anyattn.stats() == {(rig.backend, "exact"): 1}
    assert_exact(results, (*inputs, mask[:, None] if len(mask_shape) == 3 else mask), grad_output)


def test_scale_grouped_heads_and_a_mask_of_another_dtype():
    inputs, mask = CPU.inputs(2, 4, 9, 11, kv_heads=2), torch.randn(9, 11).half()
    flat = (tensor.transpose(1, 2).flatten(2) for tensor in inputs)
    output = attention_override()(None, *flat, 4, mask, skip_output_reshape=True, scale=0.3, enable_gqa=True)
    assert_exact({"output": output}, (*inputs, mask.float()), scale=0.3, enable_gqa=True)


@pytest.mark.parametrize(
    ("options", "precision"),
    [({}, "int8"), ({"low_precision_attention": False}, "exact"), ({"attn_precision": torch.float32}, "exact")],
)
def test_a_layer_may_refuse_8_bits(options, precision, seen_options):
    attention_override("int8")(None, *torch.randn(3, 1, 9, 16), 2, **options)
    assert seen_options[0].precision == precision


def test_an_unknown_keyword_goes_back_to_comfyui():
    result = attention_override()(lambda *arguments, **options: (arguments, options), 1, 2, 3, sinks=4, **WRAPPER)
    assert result == ((1, 2, 3), {"sinks": 4, **WRAPPER})
    assert anyattn.stats() == {("comfyui", "exact"): 1}


def patched(model, precision="exact"):
    return NODE_CLASS_MAPPINGS["AnyAttn"]().patch(model, precision)[0]


def sample(model, inputs):
    """One attention call inside the wrappers of a sampler's run."""
    options = model.clone().model_options["transformer_options"]
    (wrapper,) = options["wrappers"]["outer_sample"]["anyattn"]
    return wrapper(options["optimized_attention_override"], None, *inputs, 2, None, None, True, True, **WRAPPER)


def overridden(override):
    model = Model()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return model


def test_an_earlier_override_still_runs(capsys):
    model = overridden(lambda attend, q, *rest, **options: attend(2 * q, *rest, **options))
    q, k, v = CPU.inputs(2, 2, 9, 11)
    assert_exact({"output": sample(patched(patched(model, "int8")), (q, k, v))}, (2 * q, k, v))
    assert anyattn.stats() == {("cpu", "exact"): 1}
    assert capsys.readouterr().err == ""


def test_the_node_says_once_that_nothing_arrived(capsys):
    model = patched(overridden(lambda *arguments, **options: "its own"))
    assert [sample(model, CPU.inputs(1, 2, 3, 3)) for _ in range(2)] == ["its own"] * 2
    assert capsys.readouterr().err.count("none of its attention calls reached the anyattn node") == 1
