"""Fused blocks compute what diffusers' do, at least as accurately and in no more memory."""

import contextlib
import copy
import functools
import sys
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from anyattn._measure.memory import peak_bytes
from anyattn._torch import private
from anyattn.integrations.diffusers import switch
from fusable import (
    MODELS,
    VARIANTS,
    add_lora,
    assert_same,
    build,
    cast,
    diffusers,
    fused,
    gradients,
    loss_of,
    peft,
    predict,
    step,
)
from rigs import HOPPER, HOPPER_FLOAT16, Rig, on

CPU_BFLOAT16 = Rig("cpu", "cpu", torch.bfloat16)


def moved(model, inputs, *where):
    return torch.nn.Module.to(copy.deepcopy(model), *where), cast(inputs, *where)


def assert_as_close(ours, theirs, wanted):
    """One tensor's error is a matter of luck, within the criterion's factor of two. That of all is not."""
    assert ours.keys() == wanted.keys()
    assert ours["output"].dtype == theirs["output"].dtype
    errors = torch.tensor([[(run[name].cpu() - it).norm() for name, it in wanted.items()] for run in (ours, theirs)])
    floor = 1e-5 * max(tensor.norm() for tensor in wanted.values())
    assert [name for name, (our, their) in zip(wanted, errors.T, strict=True) if not our <= 2 * their + floor] == []
    assert ((errors[0] + floor) / (errors[1] + floor)).log().mean().exp() <= 1.05


@on(CPU_BFLOAT16, HOPPER, in_turn=(HOPPER_FLOAT16,))
@pytest.mark.parametrize("name", list(VARIANTS))
def test_every_gradient_is_as_close_to_float32(name, rig):
    model, inputs = build(name)
    for is_lora in False, True:
        if is_lora:
            add_lora(model)
            model.enable_gradient_checkpointing()
        wanted = step(model, inputs)
        if rig.device == "cpu":
            with fused(model):
                assert_same(step(model, inputs), wanted)
        narrow = moved(model, inputs, rig.device, rig.dtype)
        with switch(narrow[0]):
            theirs = step(*narrow)
        with fused(narrow[0]):
            assert_as_close(step(*narrow), theirs, wanted)


@on(CPU_BFLOAT16, HOPPER)
@pytest.mark.parametrize("name", list(MODELS))
def test_autocast(name, rig):
    model, inputs = build(name)
    wanted = step(model, inputs)
    model, inputs = moved(model, inputs, rig.device, torch.float32)
    model.forward = torch.autocast(rig.device, rig.dtype)(model.forward)  # as accelerate does
    with switch(model):
        theirs = step(model, inputs)
    with fused(model):
        assert_as_close(step(model, inputs), theirs, wanted)


@pytest.mark.parametrize("name", ["flux", "flux2", "wan-i2v"])
def test_fused_projections(name):
    model, inputs = build(name)
    model.fuse_qkv_projections()
    wanted = step(model, inputs)
    with fused(model):
        assert_same(step(model, inputs), wanted)


@pytest.mark.parametrize("name", list(MODELS))
def test_dropout_draws_the_same_masks(name):
    model, inputs = build(name)
    add_lora(model, "all-linear", lora_dropout=0.3)
    torch.manual_seed(0)
    wanted = step(model, inputs)
    torch.manual_seed(0)
    with fused(model):
        assert_same(step(model, inputs), wanted)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("kind", ["adapter", "forward", "hook"])
def test_any_randomness_in_the_feed_forwards_keeps_its_order(kind, is_reentrant):
    model, inputs = build("sd3")
    model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=is_reentrant))
    inputs["hidden_states"].requires_grad_()
    if kind == "adapter":
        config = peft.LoHaConfig(r=4, target_modules=["net.2"], rank_dropout=0.3, init_weights=False)
        peft.inject_adapter_in_model(config, model)
    for layer in (it for name, it in model.named_modules() if name.endswith("net.2")):
        if kind == "forward":
            layer.forward = lambda x, run=layer.forward: run(torch.nn.functional.dropout(x))
        elif kind == "hook":
            layer.register_forward_pre_hook(lambda _, x: torch.nn.functional.dropout(*x))
    torch.manual_seed(0)
    wanted = step(model, inputs)
    torch.manual_seed(0)
    with fused(model):
        assert_same(step(model, inputs), wanted)


def test_an_autoencoder():
    model, inputs = diffusers.AutoencoderKL(block_out_channels=(32,)), {"sample": torch.randn(2, 3, 6, 7)}
    model.decoder.mid_block.resnets[0].output_scale_factor = 2
    wanted = step(model, inputs)
    with fused(model):
        assert_same(step(model, inputs), wanted)


def test_tables_whose_values_do_not_repeat():
    model, inputs = build("flux")
    model.pos_embed.register_forward_hook(lambda _, __, tables: [it * torch.linspace(0, 2, 64) for it in tables])
    wanted = step(model, inputs)
    with fused(model):
        assert_same(step(model, inputs), wanted)


def test_float16_is_clipped():
    model, _ = moved(*build("flux"), torch.float16)
    block, x = model.single_transformer_blocks[0], torch.full((2, 4, 128), 6e4, dtype=torch.float16)
    block.proj_out.register_forward_hook(lambda _, __, y: y.sign() * 6e4)
    with fused(model):
        assert all(it.isfinite().all() for it in block(x, x, torch.randn(2, 128, dtype=torch.float16) * 4))


def test_the_streams_may_be_written_to_between_blocks():
    model, inputs = build("flux")

    def run(block, *arguments):
        text, image = block(*arguments)
        return text, arguments[0].add_(image.mul_(2)) if block in model.single_transformer_blocks else image

    model.enable_gradient_checkpointing(run)
    wanted = step(model, inputs)
    with fused(model):
        assert_same(step(model, inputs), wanted)


def test_a_single_blocks_inputs_may_be_written_to_before_the_backward():
    block = build("flux")[0].single_transformer_blocks[0]
    x, embedding = torch.randn(2, 9, 128, requires_grad=True), torch.randn(2, 128)

    def gradient():
        text, image = (x * 1).tensor_split([3], 1)
        outputs = block(image, text, embedding)
        image.zero_()
        return torch.autograd.grad(torch.cat(outputs, 1).square().sum(), x)

    wanted = gradient()
    with fused(block):
        torch.testing.assert_close(gradient(), wanted, rtol=1e-4, atol=1e-4)


@on(HOPPER)
@pytest.mark.parametrize("name", list(VARIANTS))
def test_no_more_memory(name, rig):
    """On a GPU alone, as elsewhere the operators are torch's, with their float32 copies."""
    model, inputs = moved(*build(name), rig.device, rig.dtype)
    add_lora(model)
    for run in lambda: step(model, inputs), torch.no_grad()(lambda: predict(model, inputs)):
        with switch(model):
            run()
            theirs = peak_bytes(run, torch.device(rig.device))
        with fused(model):
            assert peak_bytes(run, torch.device(rig.device)) <= theirs


@pytest.mark.parametrize("name", list(VARIANTS))
def test_fewer_bytes_are_saved_for_the_backward(name):
    model, inputs = moved(*build(name), torch.bfloat16)
    add_lora(model)
    weights = {it.untyped_storage().data_ptr() for it in model.parameters()}

    def saved_bytes():
        saved = {}
        hooks = lambda it: saved.update({it.untyped_storage().data_ptr(): it.untyped_storage()}), lambda _: None
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            predict(model, inputs)
        return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)

    with switch(model):
        theirs = saved_bytes()
    with fused(model):
        assert saved_bytes() <= (0.9 if name in ("flux", "wan") else 1) * theirs


@pytest.mark.skipif(private.saved_tensor_hooks is None, reason="torch cannot say which hooks are active")
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_rotated_queries_and_keys_are_made_again(name, monkeypatch):
    model, inputs = build(name)
    home, seen = sys.modules[type(model).__module__], []
    dispatch = home.dispatch_attention_fn

    def watch(query, key, value, **options):
        seen.append([weakref.ref(it.untyped_storage()) for it in (query, key, value)])
        return dispatch(query, key, value, **options)

    monkeypatch.setattr(home, "dispatch_attention_fn", watch)
    with fused(model):
        loss = loss_of(predict(model, inputs))
        assert {tuple(it() is None for it in three) for three in seen} == {(True, True, False)}
        loss.backward(retain_graph=True)
        first = gradients(model)
        with torch.autograd.graph.disable_saved_tensors_hooks("so all is saved"):
            wanted = step(model, inputs)
    loss.backward()
    del wanted["output"]
    torch.testing.assert_close([first, gradients(model)], [wanted] * 2, rtol=0, atol=0)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize("case", ["written before", "written after", "watched backward", "second derivative"])
def test_what_remaking_must_not_change(case, monkeypatch):
    model, inputs = build("flux")
    home = sys.modules[type(model).__module__]
    dispatch = home.dispatch_attention_fn

    def writing(query, key, value, **options):
        output = dispatch(query, key.mul_(2), value, **options)
        return output.mul_(2) if case == "written after" else output

    def run():
        loss = loss_of(predict(model, inputs))
        if case == "second derivative":
            loss = torch.autograd.grad(loss, model.x_embedder.weight, create_graph=True)[0].square().sum()
        with Watching() if case == "watched backward" else contextlib.nullcontext():
            loss.backward()
        return gradients(model)

    if "written" in case:
        monkeypatch.setattr(home, "dispatch_attention_fn", writing)
    elif case == "watched backward":
        model.enable_gradient_checkpointing()
    if case == "written after":
        with fused(model), pytest.raises(RuntimeError, match="inplace"):
            run()
        return
    with switch(model):
        wanted = run()
    with fused(model):
        assert_same(run(), wanted)


@pytest.mark.parametrize("name", ["flux", "wan", "qwen-image"])
def test_a_recomputation_skips_the_last_matrix_product(name):
    model, inputs = build(name)
    add_lora(model)
    model.enable_gradient_checkpointing()
    last = {"flux": "transformer_blocks.0.ff", "wan": "blocks.1.ffn", "qwen-image": "transformer_blocks.0.img_mlp"}
    finished = []
    model.get_submodule(last[name]).register_forward_hook(lambda *_: finished.append(True))
    with fused(model):
        step(model, inputs)
    assert len(finished) == 1
