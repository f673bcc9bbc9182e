"""A replay is never stale, whatever changes; and what a graph cannot repeat runs eagerly."""

import contextlib
import itertools
import random
import sys
import threading
import types
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn import _graphs, _native
from anyattn._graphs import device as devices
from anyattn._graphs import model as choices
from twins import Block, Net, check_twins, draw, outcomes, step, steps

GAIN = 1.0


class Doubled(Block):
    def forward(self, x):
        return super().forward(x) * 2


def new_data(parameter):
    parameter.data = torch.randn_like(parameter) / 4


CHANGES = {
    "attribute": lambda block: setattr(block, "scale", 0.5),
    "nested attribute": lambda block: block.options["gain"].__setitem__(0, 0.5),
    "replaced container": lambda block: setattr(block, "options", {"gain": [3.0]}),
    "dropout": lambda block: setattr(block.dropout, "p", 0.5),
    "frozen": lambda block: block.out.requires_grad_(False),
    "submodule": lambda block: setattr(block, "out", nn.Linear(16, 16).to(block.shift.device)),
    "parameter": lambda block: setattr(block.out, "bias", nn.Parameter(torch.randn_like(block.shift))),
    "buffer": lambda block: setattr(block, "shift", torch.randn_like(block.shift)),
    "data": lambda block: new_data(block.out.weight),
    "transposed": lambda block: setattr(block.out.weight, "data", block.out.weight.data.t()),
    "copied": lambda block: block.out.weight.data.copy_(torch.randn_like(block.out.weight) / 4),
    "moved": lambda block: block.half().float(),
    "class": lambda block: setattr(block, "__class__", Doubled),
    "forward": lambda block: setattr(block, "forward", torch.sin),
    "parametrised": lambda block: nn.utils.parametrize.register_parametrization(block.out, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model(device, change):
    def program(model):
        before = steps(model, 2)
        model.zero_grad()
        CHANGES[change](model.blocks[1])
        return before, steps(model, 2)

    check_twins(device, program, replays=3 if change == "copied" else 2)


class Settings:
    __slots__ = ("gain",)


class Holder(nn.Linear):
    """Its output depends on what `read` finds."""

    def __init__(self, read):
        super().__init__(16, 16)
        self.read = read

    def forward(self, x):
        return super().forward(x) * self.read(self)


@pytest.mark.parametrize("place", ["closure", "global", "slot", "class", "array", "namespace", "method", "functional"])
def test_a_change_outside_the_modules(device, place, monkeypatch):
    gain, slots, array, namespace = 1.0, Settings(), numpy.ones(1), types.SimpleNamespace()
    reads = {
        "closure": lambda _: gain,
        "global": lambda _: GAIN,
        "slot": lambda _: slots.gain,
        "class": lambda model: model.gain,
        "array": lambda _: float(array[0]),
        "namespace": lambda _: namespace.gain,
        "method": lambda model: model.get(),
        "functional": lambda _: nn.functional.gain(),
    }

    def program(model):
        nonlocal gain
        results = []
        for value in 2.0, 3.0:
            gain = slots.gain = array[0] = namespace.gain = value
            owner, name, new = {
                "global": (sys.modules[__name__], "GAIN", value),
                "class": (Holder, "gain", value),
                "method": (Holder, "get", lambda _, value=value: value),
                "functional": (nn.functional, "gain", lambda value=value: value),
            }.get(place, (namespace, "gain", value))
            monkeypatch.setattr(owner, name, new, raising=False)
            results += steps(model, 2)
        return results

    check_twins(device, program, Holder(reads[place]), replays=2)


def by_import(_):
    import graph_settings

    return graph_settings.inner.gain


@pytest.mark.parametrize("place", ["ref", "proxy", "module", "import", "tensor", "event", "view", "get", "set", "key"])
def test_a_change_behind_a_reference(device, place, monkeypatch):
    module, inner, network = types.ModuleType("graph_settings"), types.ModuleType("graph_inner"), nn.Identity()
    module.inner, table, event = inner, {}, threading.Event()
    monkeypatch.setitem(sys.modules, "graph_settings", module)
    held, read = {
        "ref": (weakref.ref(network), lambda model: model.held().gain),
        "proxy": (weakref.proxy(network), lambda model: model.held.gain),
        "module": (module, lambda model: model.held.inner.gain),
        "import": (None, by_import),
        "tensor": (None, lambda model: model.bias.gain),
        "event": (event, lambda model: 1 + model.held.is_set()),
        "view": (types.MappingProxyType(table), lambda model: model.held["gain"]),
        "get": (table.get, lambda model: model.held("gain")),
        "set": ({network}, lambda model: next(iter(model.held)).gain),
        "key": ({network: 1}, lambda model: next(iter(model.held)).gain),
    }[place]

    def program(model):
        model.held, results = held, []
        for value in 2.0, 3.0:
            network.gain = inner.gain = table["gain"] = value
            event.set() if value > 2 else event.clear()
            if place == "tensor":
                model.bias.gain = value
            results += steps(model, 2)
        return results

    check_twins(device, program, Holder(read), replays=2)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: random.Random(0), lambda model: model.held.random()),
        (lambda: numpy.random.default_rng(0), lambda model: model.held.random()),
        (itertools.count, lambda model: next(model.held)),
        (lambda: (x for x in range(9)), lambda model: next(model.held)),
    ],
)
def test_an_object_that_cannot_be_looked_into(device, make, read):
    def program(model):
        model.held = make()
        return steps(model)

    check_twins(device, program, Holder(read), replays=0, refusal="cannot be seen")


def test_states_that_take_turns_keep_their_graphs(device):
    def program(model):
        weight, results = model.first.weight, []
        averaged, own = torch.randn_like(weight), weight.data
        for _ in range(3):
            for data, gain in (own, 1), (averaged, 2):
                weight.data, model.blocks[0].options = data, {"gain": [gain / 2]}
                results.append(step(model))
        return results

    check_twins(device, program, replays=4)


def test_the_model_may_change_before_the_backward(device):
    def program(model):
        steps(model)
        output = model(draw(model))
        model.blocks[0].scale = 0.0
        new_data(model.blocks[1].out.weight)
        junk = torch.full_like(model.blocks[1].out.weight, torch.nan)
        output.sum().backward()
        return [parameter.grad for parameter in model.parameters()], junk.shape

    check_twins(device, program)


@contextlib.contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


CONTEXTS = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "kernels": lambda _: sdpa_kernel(SDPBackend.MATH),
    "tf32": lambda _: tf32(),
    "settings": lambda _: anyattn.enable(),
    "default device": torch.device,
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_each_setting_has_its_own_graphs(device, context):
    def program(model):
        results = []
        for _ in range(2):
            with CONTEXTS[context](device):
                output = model(draw(model))
            results += [output.detach(), step(model)]
        return results

    check_twins(device, program, replays=2)


def test_a_first_call_that_changes_a_setting_counts(device):
    """As torch's first SDPA call on a GPU does."""

    def choose_kernels(_):
        torch.backends.cuda.enable_flash_sdp(False)
        return 2

    def program(model):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return steps(model, 2)

    check_twins(device, program, Holder(choose_kernels), replays=1)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "root", "global"])
def test_hooks_run_in_each_call(device, kind):
    def program(model):
        results, calls = steps(model, 2), []
        register = {"root": model.register_forward_hook, "global": nn.modules.module.register_module_forward_hook}
        with (register.get(kind) or getattr(model.blocks[0], f"register_{kind}_hook"))(lambda *_: calls.append(1)):
            results += steps(model, 3)
        return results, step(model), len(calls)

    check_twins(device, program, replays=2, refusal="hook")


class Negating(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        return -result if function is nn.functional.linear else result


def test_a_function_mode_sees_every_call(device):
    def program(model):
        before = steps(model)
        with Negating():
            return before, steps(model)

    check_twins(device, program, replays=2, refusal="a mode")


def test_a_call_inside_a_checkpoint(device):
    def program(model):
        for _ in range(3):
            checkpoint(model, draw(model), use_reentrant=False).sum().backward()
        return model.first.weight.grad

    check_twins(device, program, replays=0, refusal="i")


class Effects(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.linear, self.norm, self.effect = nn.Linear(16, 16), nn.BatchNorm1d(8), effect
        self.calls, self.hidden = 0, (self.linear.bias,)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.effect(self, x, self.linear(x))


def counting(model, _, y):
    model.calls += 1
    return y * model.calls


def caching(model, _, y):
    model.last, before = y.detach(), getattr(model, "last", 0)
    return y + before


EFFECTS = {
    "item": (lambda _, x, y: y * x.sum().item(), "on the host"),
    "branch": (lambda _, x, y: y if x.sum() > 0 else -y, "on the host"),
    "mask": (lambda _, x, y: y[x > 0], "on the host"),
    "counter": (counting, "from call to call"),
    "cache": (caching, "from call to call"),
    "buffer": (lambda model, x, y: y + model.total.add_(1), "writes"),
    "argument": (lambda _, x, y: y.detach() + x.detach()[0].data.mul_(1) + y, "writes"),
    "statistics": (
        lambda model, _, y: nn.functional.batch_norm(y, *list(model.norm.buffers())[:2], training=True),
        "writes",
    ),
    "python random": (lambda _, x, y: y * random.random(), "on the host"),
    "numpy random": (lambda _, x, y: y * numpy.random.rand(), "on the host"),
    "hidden parameter": (lambda model, _, y: y + model.hidden[0], "reaches a parameter"),
    "foreign tensor": (lambda _, x, y: y + torch.foreign, "neither an argument"),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_what_a_graph_cannot_repeat(device, effect, monkeypatch):
    function, refusal = EFFECTS[effect]
    monkeypatch.setattr(torch, "foreign", torch.ones(16, device=device), raising=False)

    def program(model):
        random.seed(0)
        numpy.random.seed(0)
        return steps(model, 7), model.state_dict()

    check_twins(device, program, Effects(function), replays=0, refusal=refusal)


class Popping(nn.Linear):
    def forward(self, x, terms):
        return super().forward(x) + terms.pop()


def test_a_list_that_the_model_empties(device):
    def program(model):
        terms = [[draw(model)] for _ in range(3)]
        return [step(model, each) for each in terms], list(map(len, terms))

    check_twins(device, program, Popping(16, 16), replays=0, refusal="changes a list")


def test_an_object_as_an_argument(device):
    def program(model):
        return [step(model, extras=types.MappingProxyType({"terms": [gain, 1]})) for gain in range(3)]

    check_twins(device, program, replays=0, refusal="mappingproxy")


def test_the_models_own_error_is_raised(device):
    model = Net().to(device)
    with _graphs.capture(model):
        for _ in range(3):
            with pytest.raises(RuntimeError, match="shapes"):
                model(torch.ones(3, 5, device=device))


def test_a_model_on_the_cpu_runs_eagerly(monkeypatch):
    monkeypatch.setattr("anyattn._stats.notes", type(outcomes())())
    check_twins("cpu", steps, replays=0, refusal="NVIDIA GPU")


def test_the_number_of_graphs_is_bounded(device, monkeypatch):
    monkeypatch.setattr(choices, "MOST_GRAPHS", 2)
    monkeypatch.setattr(choices, "_IDLE_CALLS", 5)
    lengths = 8, 8, 9, 9, 10, 10, 9, 9, 10, 8
    check_twins(device, lambda model: [step(model, tokens=x) for x in lengths], replays=5, refusal="2 other kinds")


def test_a_model_that_changes_every_few_calls_is_soon_left_alone(device):
    def program(model):
        results = []
        for index in range(12):
            model.scale = index / 10
            with torch.no_grad():
                results += [model(draw(model)) for _ in range(2)]
        return results

    check_twins(device, program, Block(), replays=7, refusal="from call to call")


def test_pools_are_given_up_when_memory_is_short(device, monkeypatch):
    model = Net().to(device)
    card = devices.device_of(model.first.weight.device)
    with _graphs.capture(model):
        steps(model)
        pool = weakref.ref(card.pools[0])
        monkeypatch.setattr(card, "has_room", lambda more=0: False)
        steps(model)
        assert pool() is None
    assert outcomes() == {"": 3, "too little memory is free to set some aside": 2}


@pytest.mark.parametrize(("host", "eager", "replayed", "replays"), [(10, 10, 5, 3), (10, 10, 10, 0), (2, 10, 5, 0)])
def test_graphs_only_where_the_host_is_the_limit(device, monkeypatch, host, eager, replayed, replays):
    model = Net().to(device)
    clock = iter([0, eager] * 3 + [0, replayed])
    monkeypatch.setattr(devices.device_of(model.first.weight.device), "clock", lambda: next(clock))
    monkeypatch.setattr(choices, "time", types.SimpleNamespace(perf_counter=lambda: host))
    with _graphs.capture(model, only_if_host_bound=True):
        steps(model, 6)
    assert outcomes() == {"" if replays else "the GPU is the limit, not the host": 3}


def test_the_comparison_of_snapshots():
    tensor, same = torch.ones(1), _native.is_unchanged
    assert same({"a": [float("0.5"), (tensor, {1})], "b": 1}, {"a": [0.5, (tensor, {1})], "b": NotImplemented})
    for live, copy in [
        (1, 1.0),
        (True, 1),
        (tensor.clone(), tensor),
        ([], ()),
        ({"a": 1}, {"b": 1}),
        ([1], []),
        (None, {}),
    ]:
        assert not same(live, copy)
