"""A plain LoRA is added by its matrix product. Any other layer is called as it is."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from anyattn._fusing import install
from anyattn._fusing.lora import projected
from fusable import add_lora, build, double_output, doubled, fused, gradients, peft, predict, subclass

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def make(**options):
    model = nn.Sequential(nn.Linear(24, 40))
    add_lora(model, ["0"], **options)
    return model[0], torch.randn(2, 5, 24, requires_grad=True)


def results(run, layer, x):
    torch.manual_seed(0)
    y = run(layer, x)
    y.float().square().sum().backward()
    grad, x.grad = x.grad, None
    return y.detach(), grad, gradients(layer)


def is_merged_into_the_product(layer, x):
    return projected(layer, x).grad_fn.next_functions[0][0].next_functions[0][0].name() == "AddmmBackward0"


def second_adapter(layer, _):
    model = nn.Sequential(layer)
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model, "second")
    layer.set_adapter(["default", "absent", "second"])


CHANGES = {
    "+nothing": lambda *_: None,
    "+scale": lambda layer, _: layer.scale_layer(0.3),
    "+dropout": lambda layer, _: layer.lora_dropout.update({"default": nn.Dropout(0.5)}),
    "+two adapters": second_adapter,
    "+trained base": lambda layer, _: layer.requires_grad_(),
    "disabled": lambda layer, _: layer.enable_adapters(False),
    "merged": lambda layer, _: layer.merge(),
    "hook": lambda layer, _: layer.register_forward_hook(double_output),
    "base's hook": lambda layer, _: layer.base_layer.register_forward_hook(lambda _, __, y: y.softmax(1)),
    "factor's hook": lambda layer, _: layer.lora_B.default.register_forward_hook(double_output),
    "factor's bias": lambda layer, _: setattr(layer.lora_B.default, "bias", nn.Parameter(torch.ones(40))),
    "factor's class": lambda layer, _: subclass(layer.lora_B.default),
    "subclass": lambda layer, _: subclass(layer),
    "forward": lambda layer, patch: patch.setattr(layer, "forward", doubled(layer.forward)),
    "code": lambda layer, patch: patch.setattr(type(layer), "forward", doubled(type(layer).forward)),
    "trained scale": lambda layer, _: layer.scaling.update(default=torch.ones(40, requires_grad=True)),
    "wider factors": lambda layer, _: (layer.lora_A.double(), layer.lora_B.double()),
}


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("change", CHANGES)
def test_each_state_of_a_layer(change, monkeypatch):
    layer, x = make()
    CHANGES[change](layer, monkeypatch)
    ours, theirs = results(projected, layer, x), results(type(layer).__call__, layer, x)
    tolerance = 1e-4 if change[0] == "+" else 0
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    assert change[0] != "+" or is_merged_into_the_product(layer, x)


class Negating(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        return -result if function is nn.functional.linear else result


def test_dora_and_function_modes_are_left_alone():
    layer, x = make(use_dora=True)
    assert torch.equal(projected(layer, x), layer(x))
    layer, x = make()
    with Negating():
        assert torch.equal(projected(layer, x), layer(x))


@DEVICES
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_float32_factors_under_autocast(device, dropout):
    layer, x = make(lora_dropout=dropout)
    layer.to(device).base_layer.bfloat16()
    x = x.detach().to(device, torch.bfloat16).requires_grad_()
    ours, theirs = (
        results(torch.autocast(device, torch.bfloat16)(run), layer, x) for run in (projected, type(layer).__call__)
    )
    for found, wanted in zip((*ours[:2], *ours[2].values()), (*theirs[:2], *theirs[2].values()), strict=True):
        assert found.dtype == wanted.dtype
        assert (found - wanted).norm() <= 0.01 * wanted.norm()


def test_transforms_over_the_factors():
    layer, x = make()
    model, weights = nn.Sequential(layer), {"0.lora_B.default.weight": torch.randn(3, 40, 4)}
    wanted = torch.vmap(lambda it: torch.func.functional_call(model, it, x))(weights)
    model.forward = lambda x: projected(layer, x)
    torch.testing.assert_close(torch.vmap(lambda it: torch.func.functional_call(model, it, x))(weights), wanted)


def test_a_recomputation_takes_its_forwards_route():
    install()
    layer, x = make()
    wanted = results(type(layer).__call__, layer, x)

    def run(layer, x):
        y = checkpoint(projected, layer, x, use_reentrant=False)
        layer.register_forward_hook(double_output)
        return y

    torch.testing.assert_close(results(run, layer, x), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["flux", "wan", "pixart"])
def test_fused_blocks_use_it(name):
    model, inputs = build(name)
    add_lora(model)
    with fused(model), torch.autograd.profiler.profile() as profile:
        predict(model, inputs)
    layers = sum(isinstance(it, peft.tuners.lora.Linear) for it in model.modules())
    assert [event.name for event in profile.function_events].count("aten::addmm_") == layers
