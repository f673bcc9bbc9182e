"""diffusers' own model classes, small but with their real head sizes, through each way into anyattn."""

import copy
import functools
import itertools
import pickle
import threading

import pytest
import torch
import torch._dynamo.testing
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._attention import api
from anyattn._measure.models.architectures import ARCHITECTURES
from rigs import CPU, HOPPER, HOPPER_FLOAT16, MMA, MMA_FLOAT32, SLICED, Rig, on
from whole_models import CountCalls, Reference, results

diffusers = pytest.importorskip("diffusers")

from diffusers.models import attention_dispatch, attention_processor  # noqa: E402

from anyattn.integrations.diffusers import (  # noqa: E402
    register,
    switch,
)

HEAD_SIZES = {
    "sd15-512": {40, 80, 160}, "sd2": {64}, "sdxl": {64}, "pixart": {72}, "sd3": {64},
    "flux": {128}, "wan": {128}, "qwen-image": {128}, "vae": {512},
}  # fmt: skip


def build(name, rig=CPU):
    if name == "vae":
        model = diffusers.AutoencoderKL(block_out_channels=(512,), layers_per_block=0)
        model, inputs = (
            torch.nn.Module.to(model, rig.device, rig.dtype),
            {"sample": rig.randn(1, 3, *rig.size(gpu=(20, 20), cpu=(6, 7)))},
        )
    else:
        architecture = ARCHITECTURES[name].shrunk()
        model, inputs = architecture.build(rig.device, rig.dtype), architecture.inputs(rig.device, rig.dtype)
    with torch.no_grad():  # fresh weights attend almost evenly, which would hide a wrong scale
        for layer in layers(model):
            layer.to_q.weight *= 4
    return model.eval(), inputs


def layers(model):
    return [module for module in model.modules() if hasattr(module, "to_q")]


def predict(model, inputs):
    with torch.no_grad():
        return model(**inputs)[0]


def precisions(seen_options):
    return [options.precision for options in seen_options]


@on(CPU, HOPPER, MMA, in_turn=(Rig("cpu", "cpu", torch.bfloat16), HOPPER_FLOAT16, SLICED, MMA_FLOAT32))
@pytest.mark.parametrize("name", list(HEAD_SIZES))
def test_outputs_and_gradients_are_pytorchs(name, rig):
    if name == "vae" and rig.backend == "hopper":
        pytest.skip("hopper takes head sizes up to 256")
    model, inputs = build(name, rig)
    assert {layer.to_q.out_features // layer.heads for layer in layers(model)} == HEAD_SIZES[name]
    reference = Reference(model, inputs, rig.dtype)
    with anyattn.enable(backend=rig.backend):
        reference.check(model, inputs, rig.backend)
    with switch(model, backend=rig.backend):
        reference.check(model, inputs, rig.backend)


@pytest.mark.parametrize("name", ["pixart", "qwen-image"])
def test_the_padding_mask_arrives(name):
    model, inputs = build(name)
    with switch(model):
        before = predict(model, inputs)
        inputs["encoder_hidden_states"][:, 40:] = torch.randn(32)
        torch.testing.assert_close(predict(model, inputs), before)
        inputs["encoder_hidden_states"][:, 20:] = torch.randn(32)
        assert not torch.allclose(predict(model, inputs), before, atol=1e-4)


def test_the_comparison_notices_a_lost_query_gradient(monkeypatch):
    model, inputs = build("pixart")
    reference = Reference(model, inputs, torch.float32)
    run = api.run

    def losing(call, **options):
        return run(call._replace(query=0.9 * call.query + 0.1 * call.query.detach()), **options)

    monkeypatch.setattr(api, "run", losing)
    with switch(model), pytest.raises(AssertionError, match="is off by"):
        reference.check(model, inputs, "cpu")


def test_the_named_back_ends(seen_options):
    register()
    register()
    model, inputs = build("flux")
    wanted = predict(model, inputs)
    with diffusers.attention_backend("anyattn"):
        torch.testing.assert_close(predict(model, inputs), wanted)
    with diffusers.attention_backend("native"):  # some versions of set_attention_backend also set the default
        for name in ("anyattn_int8", "anyattn_int8_fp8"):
            model.set_attention_backend(name)
            predict(model, inputs)
    assert precisions(seen_options) == ["exact"] * 2 + ["int8"] * 2 + ["int8_fp8"] * 2


@pytest.mark.parametrize(
    "options",
    [{"attn_mask": torch.arange(9) < torch.tensor([[4], [7]])}, {"is_causal": True}, {"scale": 0.7}, {"dropout_p": 1}],
    ids=lambda options: next(iter(options)),
)
def test_the_dispatcher_passes_every_option(options):
    register()
    tensors = torch.randn(2, 2, 4, 16), torch.randn(2, 9, 2, 16), torch.randn(2, 9, 2, 16)
    ours, theirs = (
        attention_dispatch.dispatch_attention_fn(*tensors, **options, enable_gqa=True, backend=backend)
        for backend in ("anyattn", "native")
    )
    torch.testing.assert_close(ours, theirs)
    assert anyattn.stats().total() == 1


def test_the_dispatcher_gets_the_lse():
    register()
    query = torch.randn(2, 5, 3, 16)
    dispatch, tensors = attention_dispatch.dispatch_attention_fn, (query, query, query)
    _, lse = dispatch(*tensors, attention_kwargs={"return_lse": True}, backend="anyattn")
    torch.testing.assert_close(lse, (torch.einsum("blhd,bshd->blhs", query, query) / 4).logsumexp(-1))


@pytest.mark.parametrize("name", ["pixart", "flux"])
def test_switch_reaches_one_model_in_any_thread_and_is_undone(name):
    model, inputs = build(name)
    other, before = copy.deepcopy(model), model.attn_processors
    with switch(model), switch(model, "int8"):
        predict(other, inputs)
        assert not anyattn.stats()
        thread = threading.Thread(target=predict, args=(copy.deepcopy(model), inputs))
        thread.start()
        thread.join()
    assert model.attn_processors == before
    predict(model, inputs)
    assert anyattn.stats().total() == len(before)


@pytest.mark.parametrize("name", ["sd3", "wan"])
def test_precision_by_module_holds_with_a_shared_processor_and_under_enable(name, seen_options):
    model, inputs = build(name)
    model.set_attn_processor(layers(model)[0].processor)
    switch(model, {"*blocks": "int8", "*blocks.1": "exact"})
    with anyattn.enable("int8_fp8"):
        predict(model, inputs)
    half = len(layers(model)) // 2
    assert precisions(seen_options) == ["int8"] * half + ["exact"] * half


@on(Rig("cpu", "cpu", torch.bfloat16), HOPPER)
@pytest.mark.parametrize("name", ["pixart", "flux"])
def test_switch_holds_under_checkpointing_and_compile(name, rig):
    model, inputs = build(name, rig)
    reference = Reference(model, inputs, rig.dtype)
    model.enable_gradient_checkpointing()
    switch(model)
    torch.compiler.reset()
    anyattn.stats(reset=True)
    for layer in layers(model):
        layer.compile(backend="aot_eager", fullgraph=True)
    reference.check_values(results(model, inputs))
    assert anyattn.stats() == {(rig.backend, "exact"): 2 * reference.calls}


def test_switch_reaches_a_layer_with_no_processor():
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock

    block, video = WanAttentionBlock(384), torch.randn(1, 384, 2, 5, 6)
    wanted = block(video)
    with switch(block):
        torch.testing.assert_close(block(video), wanted)
    assert type(block) is WanAttentionBlock
    assert anyattn.stats() == {("cpu", "exact"): 1}


def test_switch_reaches_a_processor_with_weights():
    layer = attention_processor.Attention(32, 16, heads=2)
    layer.set_processor(attention_processor.IPAdapterAttnProcessor2_0(128, 16))
    arguments = torch.randn(1, 9, 32), (torch.randn(1, 7, 16), [torch.randn(1, 4, 16)])
    wanted, weights = layer(*arguments), dict(layer.named_parameters())
    switch(layer)
    torch.testing.assert_close(layer(*arguments), wanted)
    assert anyattn.stats() == {("cpu", "exact"): 2}
    assert all(weights.pop(name) is weight for name, weight in layer.named_parameters())
    assert not weights


def test_switch_takes_a_pipeline_with_its_text_encoder_and_vae(tmp_path, seen_options):
    pytest.importorskip("transformers")
    from pipelines import tiny_pipeline

    pipeline = tiny_pipeline(tmp_path, xl=True)

    def draw():
        with CountCalls() as counter:
            options = {"num_inference_steps": 2, "output_type": "pt", "generator": torch.Generator().manual_seed(0)}
            return pipeline("a cat", **options).images, counter.count

    wanted, calls = draw()
    with switch(pipeline, {"unet": "int8"}):
        pictures, left = draw()
    torch.testing.assert_close(pictures, wanted, atol=1e-4, rtol=0)
    assert (anyattn.stats().total(), left, draw()[1]) == (calls, calls, calls)
    assert [name for name, _ in itertools.groupby(precisions(seen_options))] == ["exact", "int8", "exact"]


def test_bad_requests_name_the_cause_and_change_nothing():
    model, inputs = build("pixart")
    with pytest.raises(ValueError, match="precision is 'int4'"):
        switch(model, {"transformer_blocks.1": "int4"})
    with pytest.raises(ValueError, match="'unet', which is no module"):
        switch(model, {"unet": "int8"})
    with pytest.raises(ValueError, match="backend is 'gpu'"):
        switch(model, backend="gpu")
    with pytest.raises(TypeError, match="not a str"):
        switch("unet")
    predict(model, inputs)
    assert not anyattn.stats()
    layers(model)[0].set_attention_slice(1)
    with pytest.warns(UserWarning, match=r"1 layer\(s\) use SlicedAttnProcessor"):
        switch(model)


def small_unet():
    model = diffusers.UNet2DConditionModel(
        8, block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=16, attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    return model.eval(), {
        "sample": torch.randn(1, 4, 8, 8),
        "timestep": 3,
        "encoder_hidden_states": torch.randn(1, 5, 16),
    }


@pytest.mark.parametrize("switch_first", [False, True])
@pytest.mark.parametrize("way", ["enable", "switch", "named"])
def test_perturbed_attention_guidance_still_works(way, switch_first):
    def perturb(model):
        for layer in layers(model):
            layer.is_cross_attention = False  # the hook asks, and Flux's layers do not say
        options = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
        diffusers.apply_layer_skip(model, diffusers.LayerSkipConfig([0], "transformer_blocks", **options))

    def name(model):
        register()
        for layer in layers(model):
            layer.processor._attention_backend = attention_dispatch.AttentionBackendName("anyattn")

    model, inputs = build("flux")
    plain, other = predict(model, inputs), copy.deepcopy(model)
    perturb(other)
    wanted = predict(other, inputs)
    steps = [perturb, {"enable": lambda _: anyattn.enable(), "switch": switch, "named": name}[way]]
    for step in steps[:: -1 if switch_first else 1]:
        step(model)
    torch.testing.assert_close(predict(model, inputs), wanted)
    assert not torch.allclose(wanted, plain, atol=1e-3)
    assert anyattn.stats().total() == len(layers(model)) - 1


def test_processors_stay_the_callers():
    layer = attention_processor.Attention(32, 16, heads=2)
    processor = attention_processor.IPAdapterAttnProcessor2_0(128, 16)
    layer.set_processor(processor)
    arguments, before = (torch.randn(1, 9, 32), (torch.randn(1, 7, 16), [torch.randn(1, 4, 16)])), set(vars(layer))
    with switch(layer):
        processor.scale = [0.3]
        output = layer(*arguments)
        assert pickle.loads(pickle.dumps(layer))(*arguments).equal(output)
    assert (layer.processor, type(processor)) == (processor, attention_processor.IPAdapterAttnProcessor2_0)
    torch.testing.assert_close(output, layer(*arguments))
    assert set(vars(layer)) == before


@pytest.mark.parametrize("change", ["fuse_qkv_projections", "set_default_attn_processor", "unslice"])
def test_switch_holds_whatever_the_processors_become(change):
    model, inputs = small_unet()
    wanted = predict(model, inputs)
    with switch(model):
        if change == "unslice":
            model.set_attention_slice(1)
        getattr(model, change, lambda: None)()
        if change != "fuse_qkv_projections":
            model.set_attn_processor(attention_processor.AttnProcessor2_0())
        torch.testing.assert_close(predict(model, inputs), wanted)
        torch.testing.assert_close(model.forward(**inputs)[0], wanted)
        torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 1, 4, 8))
    assert anyattn.stats() == {("cpu", "exact"): 2 * len(layers(model))}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_recomputes_with_a_switch_that_has_been_closed(use_reentrant):
    model, inputs = build("flux")
    model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=use_reentrant))
    with switch(model):
        output = model(**inputs)[0]
    output.sum().backward()
    predict(model, inputs)
    assert anyattn.stats() == {("cpu", "exact"): 2 * len(layers(model))}


@pytest.mark.parametrize("whole", [False, True], ids=["repeated_blocks", "whole"])
def test_compiled_code_follows_each_switch(whole, seen_options):
    model, inputs = build("wan")
    wanted, other = predict(model, inputs), copy.deepcopy(model)
    torch.compiler.reset()
    with switch(model):
        pass
    graphs = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    for each in model, other:
        (each.compile if whole else each.compile_repeated_blocks)(backend=graphs, fullgraph=True)
    counts = []
    for _ in range(2):
        seen_options.clear()
        with switch(model, {"blocks.1": "int8"}):
            predict(other, inputs)
            torch.testing.assert_close(predict(model, inputs), wanted, atol=0.02, rtol=0)
        predict(model, inputs)
        assert precisions(seen_options) == ["exact", "exact", "int8", "int8"]
        counts.append(graphs.frame_count)
    assert counts[0] == counts[1], "switching again must not compile again"


@pytest.mark.skipif(not hasattr(torch.compiler, "nested_compile_region"), reason="this torch has no nested regions")
def test_a_nested_region_is_reused_only_under_the_same_settings(seen_options):
    class Layer(torch.nn.Module):
        @torch.compiler.nested_compile_region
        def forward(self, tokens):
            return torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)

    model = torch.nn.Sequential(Layer(), Layer(), Layer())
    with switch(model, {"1": "int8"}):
        torch.compile(model, backend="aot_eager", fullgraph=True)(torch.randn(1, 2, 9, 8))
    assert precisions(seen_options) == ["exact", "int8", "exact"]


def test_switch_says_when_nothing_arrived(capsys):
    model, inputs = small_unet()
    with switch(model):
        predict(model, inputs)
    assert not capsys.readouterr().err
    model.set_attn_processor(attention_processor.AttnProcessor())
    with switch(model):
        predict(model, inputs)
    assert "no attention call arrived from the switched UNet2DConditionModel" in capsys.readouterr().err
