"""What training loops do with a model's outputs and gradients."""

import collections
import copy
import dataclasses
import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import anyattn
from anyattn import _graphs
from twins import Net, check_twins, draw, outcomes, step, steps


def gradients(model):
    return [None if x.grad is None else x.grad.clone() for x in model.parameters()]


def test_the_second_call_of_each_shape_is_replayed(device):
    check_twins(device, lambda model: [step(model, tokens=tokens) for tokens in (8, 24, 16) * 3], replays=6)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_checkpoints_and_dropout(device, reentrant, dropout):
    model = Net()
    model.reentrant = reentrant
    for block in model.blocks:
        block.dropout.p = dropout

    def program(model):
        results = steps(model)
        output = model(draw(model))
        noise = torch.randn_like(output)  # the generator moves between the passes
        (output * noise).mean().backward()
        return results, gradients(model)

    with anyattn.enable():
        if device == "cpu" and dropout and reentrant is not None:  # the simulation does not rewind the generator
            check_twins(device, program, model, replays=0, refusal="other results")
        else:
            check_twins(device, program, model, replays=3)


def test_autocast_sees_new_weights(device):
    def program(model):
        results = []
        for _ in range(4):
            with torch.autocast(device, torch.bfloat16):
                model.first(draw(model))  # it fills autocast's cache
                output = model(draw(model))
            output.float().square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            with torch.no_grad(), torch.autocast(device, torch.bfloat16):
                model.first(draw(model))
                results += [output, model(draw(model))]
        return results, steps(model)

    check_twins(device, program, replays=8)


def test_accumulation_hooks_and_a_scaler(device):
    def program(model):
        seen, optimiser = [], torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(device)
        model.first.weight.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        model.first.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        for index in range(6):
            scaler.scale(model(draw(model)).square().mean()).backward()
            if index % 2:
                scaler.step(optimiser)
                scaler.update()
                optimiser.zero_grad(set_to_none=index == 1)
        return [x / 65536 for x in sorted(seen, key=torch.numel)], list(model.parameters())

    check_twins(device, program, replays=5)


def test_arguments_get_gradients(device):
    def program(model):
        encoder = nn.Linear(16, 16).to(device)
        model.requires_grad_(False)
        for _ in range(3):
            model(encoder(draw(model))).square().mean().backward()
        x = draw(model).requires_grad_()
        return gradients(encoder), torch.autograd.grad(model(x).sum(), x)

    check_twins(device, program, replays=3)


@pytest.mark.parametrize("count", [2, 7])
def test_forwards_before_their_backwards(device, count):
    def program(model):
        results = []
        for _ in range(2):
            outputs = [model(draw(model)) for _ in range(count)]
            with torch.no_grad():
                results.append(model(draw(model)))
            for output in outputs:
                output.square().mean().backward()
            results += [outputs, gradients(model)]
        return results

    check_twins(device, program, refusal="already wait" if count > 4 else None)


def test_a_dropped_forward_frees_its_pool(device):
    check_twins(device, lambda model: ([model(draw(model)).detach() for _ in range(8)], step(model)), replays=8)


def test_retained_graphs(device):
    model = Net()
    model.blocks[0].dropout.p = 0.2

    def program(model):
        steps(model)
        x = draw(model)
        output = model(x)
        first = torch.autograd.grad(output.sum(), model.first.weight, retain_graph=True)
        with torch.no_grad():
            model.first.bias.add_(1)  # no backward reads it
        other = model(draw(model))
        output.square().mean().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            output.sum().backward()
        return first, other, gradients(model)

    check_twins(device, program, model, replays=4)


def test_a_gradient_penalty(device):
    model = Net()
    model.blocks[0].dropout.p = 0.2

    def program(model):
        seen = []
        model.first.weight.register_hook(seen.append)
        for is_penalised in False, False, True, True:
            x = draw(model).requires_grad_()
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                loss = model(x).square().mean()
            if is_penalised:
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()
        return seen, gradients(model)

    check_twins(device, program, model, replays=2, refusal="differentiated")


def test_batched_gradients(device):
    def program(model):
        steps(model)
        output = model(draw(model))
        return torch.autograd.grad(
            output, model.weight, torch.randn(3, *output.shape, device=device), is_grads_batched=True
        )

    check_twins(device, program, nn.Linear(16, 4))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    pair: Pair
    count: int


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x):
        return {"record": Record(Pair(self.first(x), self.second(x)), 3), "index": x.argmax(-1), "nothing": None}


def test_an_unused_output_gives_no_gradient(device):
    def program(model):
        results = []
        for _ in range(3):
            model.zero_grad()
            output = model(draw(model))
            assert (output["record"].count, output["nothing"]) == (3, None)
            output["record"].pair.first.mul_(2).sum().backward()
            results += [output["index"], gradients(model)]
        return results

    check_twins(device, program, Heads(), replays=1, refusal="only some")


def test_sampling_between_steps(device):
    def program(model):
        results = []
        for mode in torch.inference_mode, torch.no_grad, torch.inference_mode:
            with mode():
                results += [model.eval()(draw(model)).clone() for _ in range(2)]
            results += steps(model.train(), 2)
        return results

    model = Net()
    model.blocks[0].dropout.p = 0.2
    check_twins(device, program, model, replays=9)


def test_arguments_of_every_kind(device):
    def program(model):
        results = []
        for gain in 1.0, 2.0, 2, 1.0, 2.0, 2:
            results.append(step(model, gain))
        for _ in range(3):
            x, wide = draw(model), torch.randn(16, 8, 4, device=device).permute(2, 1, 0)[::2]
            for terms in [x, x], [x, x + 1], (wide, 3), [x[:1, :1].expand_as(x), x[0, 0, 0]]:
                results.append(step(model, extras={"terms": terms}))
        return results

    check_twins(device, program, replays=11)


def test_a_change_in_place_before_the_backward_raises(device):
    model = Net().to(device)
    with _graphs.capture(model):
        steps(model)
        output = model(draw(model))
        with torch.no_grad():
            model.blocks[1].out.weight.add_(1)
        with pytest.raises(RuntimeError, match="inplace operation"):
            output.sum().backward()


def test_an_argument_may_be_overwritten_before_the_backward(device):
    def program(model):
        steps(model)
        for _ in range(3):
            x = draw(model)
            output = model(x)
            x.zero_()
            output.square().sum().backward()
        return gradients(model)

    check_twins(device, program, nn.Sequential(nn.Tanh(), nn.Linear(16, 16)))


@pytest.mark.parametrize("reentrant", [None, False])
def test_replayed_attention_is_counted(device, reentrant):
    model = Net()
    model.reentrant = reentrant

    def program(model):
        anyattn.stats(reset=True)
        steps(model)
        return sum(anyattn.stats().values())

    with anyattn.enable():
        check_twins(device, program, model, replays=2)


def test_other_threads(device):
    def program(model):
        inputs, results = [draw(model) for _ in range(12)], {}

        def sample(first):
            with torch.no_grad():
                for index in range(first, 12, 3):
                    results[index] = model(inputs[index])

        threads = [threading.Thread(target=sample, args=(first,)) for first in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [results[index] for index in range(12)]

    check_twins(device, program, replays=11)


def test_distributed_data_parallel(device):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        check_twins(
            device, lambda model: [
                [x.clone() for x in step(wrapped)[1] if x is not None]
                for wrapped in [nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)] * 4
            ], replays=3,
        )  # fmt: skip
    finally:
        torch.distributed.destroy_process_group()


def test_one_captured_model_inside_another(device):
    model = Net().to(device)
    with _graphs.capture(model.blocks[0]):
        check_twins(device, steps, model, replays=2)


def test_copies_run_on_their_own_weights(device):
    model = Net().to(device)
    with _graphs.capture(model):
        steps(model)
        x = draw(model)
        for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model._replicate_for_data_parallel():
            other.first, other.blocks = nn.Identity(), nn.ModuleList()
            assert torch.equal(other(x), x)


def test_closing_and_deleting_let_go(device):
    model = Net().to(device)
    before = set(vars(model))
    with _graphs.capture(model):
        with _graphs.capture(model):
            steps(model)
        step(model)
    step(model)
    assert (outcomes(), set(vars(model))) == ({"": 3}, before)
    with _graphs.capture(model):
        steps(model)
        reference = weakref.ref(model.first.weight)
        gc.collect()
        gc.disable()
        try:
            del model
            assert reference() is None
        finally:
            gc.enable()
