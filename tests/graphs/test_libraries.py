"""A UNet of diffusers, with PEFT's adapters, as accelerate prepares it."""

import dataclasses

import pytest
import torch

import anyattn
from anyattn._fusing import fuse_blocks
from anyattn._measure.models.architectures import ARCHITECTURES
from twins import check_twins

diffusers, peft, accelerate = map(pytest.importorskip, ["diffusers", "peft", "accelerate"])


def make_unet():
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), layers_per_block=1,
        cross_attention_dim=16, attention_head_dim=1, norm_num_groups=4,
    )  # fmt: skip
    unet.requires_grad_(False).add_adapter(adapter())
    return unet


def adapter():
    return peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)


def call(unet, **keywords):
    device = unet.device
    inputs = torch.randn(1, 4, 4, 4), torch.randint(1000, (1,)), torch.randn(1, 3, 16)
    return unet(*(tensor.to(device) for tensor in inputs), **keywords).sample


def train(unet, count=2, **keywords):
    results = []
    for _ in range(count):
        unet.zero_grad()
        output = call(unet, **keywords)
        if output.requires_grad:
            output.square().mean().backward()
        results += [output, [parameter.grad for parameter in unet.parameters()]]
    return results


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_adapters_are_toggled_scaled_added_and_merged(device):
    def program(unet):
        results = train(unet) + train(unet, cross_attention_kwargs={"scale": 0.5})
        for change in (
            unet.disable_adapters, unet.enable_adapters, lambda: unet.set_adapters("default", 2.0),
            lambda: unet.add_adapter(adapter(), "second"), unet.fuse_lora, unet.unfuse_lora,
        ):  # fmt: skip
            change()
            results += train(unet)
        return results

    with anyattn.enable():
        check_twins(device, program, make_unet(), tolerance=1e-4)


@pytest.mark.parametrize("name", ["sdxl", "pixart", "sd3", "flux", "wan"])
def test_fused_denoisers_are_replayed(device, name):
    architecture = dataclasses.replace(ARCHITECTURES[name].shrunk(), pixels=32, text_tokens=8, batch=1)

    def program(model):
        inputs, results = architecture.inputs(device, torch.float32), []
        with anyattn.enable(), fuse_blocks(model):
            for _ in range(2):
                model.zero_grad()
                model(**inputs).sample.square().mean().backward()
                results.append([parameter.grad for parameter in model.parameters()])
        return results

    model = architecture.build("cpu", torch.float32).requires_grad_(False)
    model = peft.inject_adapter_in_model(adapter(), model)
    check_twins(device, program, model, replays=1, tolerance=1e-4)


def test_mixed_precision_with_checkpoints(device):
    def program(unet):
        unet.enable_gradient_checkpointing()
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu")
        results = train(accelerator.prepare(unet), 4)
        return results, train(accelerator.unwrap_model(unet, keep_fp32_wrapper=False))

    try:
        with anyattn.enable(), anyattn.keep_attention():
            check_twins(device, program, make_unet(), tolerance=1e-3)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
