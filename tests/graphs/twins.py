"""Runs one program on a captured model and on its eager twin, on a simulated device and on a GPU."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from anyattn import _graphs, _stats
from anyattn._graphs import device as devices
from simulation import SimulatedDevice


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(_stats, "notes", Counter())
    monkeypatch.setattr(devices, "RESERVE", 0)  # parallel workers share the card
    if request.param == "cpu":
        simulated, real = SimulatedDevice(torch.device("cpu")), devices.device_of
        monkeypatch.setattr(devices, "device_of", lambda device: simulated if device.type == "cpu" else real(device))
    yield request.param
    if request.param == "cuda":
        card = devices.device_of(torch.device("cuda", 0))
        card.give_up()
        card.ran_out = False


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.dropout = nn.Linear(16, 48), nn.Linear(16, 16), nn.Dropout(0.0)
        self.scale, self.options = 1.0, {"gain": [1.0]}
        self.register_buffer("shift", torch.randn(16))

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 1, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value)[:, 0]
        return x + self.dropout(self.out(mixed)) * self.scale * self.options["gain"][0] + self.shift


class Net(nn.Module):
    reentrant = None  # else its blocks are checkpointed

    def __init__(self):
        super().__init__()
        self.first, self.unused = nn.Linear(16, 16), nn.Linear(1, 1)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, gain=1.0, extras=None):
        x = self.first(x) * gain
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x if extras is None else x + extras["terms"][0] * extras["terms"][1]


def draw(model, tokens=8):
    return torch.randn(2, tokens, 16, device=next(model.parameters()).device)


def step(model, *arguments, tokens=8, **keywords):
    """Gives the output and the gradients themselves, so that a later replay would be seen to overwrite them."""
    model.zero_grad()
    output = model(draw(model, tokens), *arguments, **keywords)
    output.float().square().mean().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= 0.01 * parameter.grad
    return output, gradients


def steps(model, count=3, **keywords):
    return [step(model, **keywords) for _ in range(count)]


def outcomes():
    """Calls by refusal; replays are under ""."""
    found = Counter()
    for (feature, _, refusal), count in _stats.notes.items():
        found[refusal] += count * (feature == "graphs")
    return +found


def check_twins(device, program, model=None, *, replays=None, refusal=None, tolerance=1e-5):
    """The two must give the same results, and leave the generators in the same state."""
    model = (Net() if model is None else model).to(device)
    twin, results = copy.deepcopy(model), []
    with _graphs.capture(model):
        for candidate in model, twin:
            torch.manual_seed(1)
            result = program(candidate), torch.rand(2), torch.rand(2, device=device)
            results.append(tree_map_only(torch.Tensor, torch.Tensor.detach, result))
    found = outcomes()
    refusals = [text for text in found if text]
    assert all(refusal is not None and refusal in text for text in refusals), found
    assert bool(refusals) == (refusal is not None), found
    assert found[""] == replays if replays is not None else found[""] > 0, found
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
