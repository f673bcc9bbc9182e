"""What the simulation cannot show: streams, pools, copies from the host and broken captures."""

import gc
from collections import Counter

import pytest
import torch
from torch import nn

import anyattn
from anyattn import _graphs, _stats
from anyattn._graphs import device as devices
from twins import Net, check_twins, draw, outcomes, step, steps

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]


class Applying(nn.Linear):
    def __init__(self, function, width=16):
        super().__init__(16, width)
        self.function, self.table = function, torch.ones(16)

    def forward(self, x):
        return self.function(self, super().forward(x))


@pytest.mark.parametrize(
    ("function", "refusal"),
    [
        (lambda _, y: y * torch.tensor([2.0], device="cuda"), "moves a tensor"),
        (lambda model, y: y * model.table.cuda(), "moves a tensor"),
        (lambda model, y: y * model.table[0], "offloaded"),
        (lambda _, y: y * sum(y[0, 0].tolist()), "moves a tensor"),
        (lambda _, y: y[:, [0, 2]], "moves a tensor"),
        (lambda _, y: y * torch.rand(()), "random numbers on the host"),
    ],
)
def test_work_on_the_host(device, function, refusal):
    check_twins(device, steps, Applying(function), replays=0, refusal=refusal)


def test_a_table_on_the_cpu_changes(device):
    def program(model):
        before = steps(model, 2)
        model.table.add_(1)
        return before, steps(model, 2)

    check_twins(device, program, Applying(lambda model, y: y * model.table.tolist()[0]), replays=2)


def test_an_argument_on_the_cpu(device):
    check_twins(device, lambda model: [step(model, torch.tensor(x + 1.0)) for x in range(3)], replays=0, refusal="GPU")


@pytest.mark.parametrize("wait", [torch.cuda.synchronize, lambda: torch.cuda.current_stream().synchronize()])
def test_a_broken_capture_leaves_all_usable(device, wait):
    gc.collect()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    model = Applying(lambda _, y: nn.functional.dropout(y.repeat(1, 1 << 18, 1).mean(1) * (wait() or 2)))
    check_twins(device, steps, model, replays=0, refusal="its capture failed")
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved + (200 << 20)
    _stats.notes = Counter()
    check_twins(device, steps, replays=2)


def test_streams_take_turns(device):
    def program(model):
        streams, results = [torch.cuda.Stream() for _ in range(2)], []
        inputs = [draw(model, 2048) for _ in range(8)]
        torch.cuda.synchronize()
        for index, x in enumerate(inputs):
            with torch.cuda.stream(streams[index % 2]), torch.no_grad():
                results.append(model(x))
        torch.cuda.synchronize()
        return results

    check_twins(device, program, replays=7)


def test_inside_the_programs_own_graph(device):
    def program(model):
        x, graph = draw(model), torch.cuda.CUDAGraph()
        with torch.no_grad():
            model(x), model(x)
            with torch.cuda.graph(graph):
                output = model(x)
        x.normal_()
        graph.replay()
        return output.clone()

    check_twins(device, program, replays=1, refusal="of its own")


def test_attention_dropout_in_deterministic_mode(device):
    model = Applying(lambda _, y: anyattn.attention(*[y[:, None].bfloat16()] * 3, dropout_p=0.3), 64)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        check_twins(device, steps, model, replays=2)
    finally:
        torch.use_deterministic_algorithms(False)


def test_shapes_share_one_pool(device):
    model = Applying(lambda _, y: y.sin().cos().mean(-1), 4096).cuda()
    card = devices.device_of(model.weight.device)
    with _graphs.capture(model):
        steps(model, tokens=2048)
        (pool,) = card.pools.values()
        first = pool.size
        for tokens in range(2000, 1700, -20):
            steps(model, 2, tokens=tokens)
    assert outcomes() == {"": 17}
    assert 128 << 20 < first <= pool.size < 1.25 * first


def test_running_out_of_memory_frees_the_pools(device):
    def program(model):
        before = steps(model)
        output = model(draw(model))
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 40, device=device)
        torch.cuda.empty_cache()
        output.sum().backward()
        return before, model.first.weight.grad.clone(), steps(model)

    check_twins(device, program, Net(), replays=3, refusal="run out of memory")


def test_no_pool_under_a_tight_limit(device, monkeypatch):
    monkeypatch.setattr(devices, "RESERVE", 8 << 30)
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (1 << 30)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        model = Applying(lambda _, y: y.sin().cos().mean(-1), 4096)
        check_twins(device, lambda model: steps(model, tokens=4096), model, replays=0, refusal="too little memory")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
