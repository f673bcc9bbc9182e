"""What each rank runs to check DDP and FSDP2 training against float64 training in one process."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import anyattn
import anyattn.distributed
from exactness import plain_attention


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.mix = nn.LayerNorm(32), nn.Linear(32, 96, bias=False), nn.Linear(32, 32)
        nn.init.normal_(self.project.weight, std=0.3)

    def forward(self, tokens, keep, attend):
        query, key, value = self.project(self.norm(tokens)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return tokens + self.mix(attend(query, key, value, keep[:, None, None]).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, tokens, keep, attend):
        tokens = checkpoint(self.layers[0], tokens, keep, attend, use_reentrant=False)
        return self.layers[1](tokens, keep, attend)


def train(model, batches, attend):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for tokens, target, keep in batches:
        optimiser.zero_grad()
        nn.functional.mse_loss(model(tokens, keep, attend), target).backward()
        optimiser.step()


def with_fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.layers, model:
        fully_shard(module, mesh=mesh)
    return model


def check_training(wrap, method):
    """With a `method`, pairs of ranks split the tokens. The samples are split between the ranks or the pairs."""
    model, pair = Model(), 1 if method is None else 2
    before, reference = copy.deepcopy(model), copy.deepcopy(model).double()
    batches = [(*torch.randn(2, 4, 24, 32), torch.arange(24) < torch.randint(3, 25, (4, 1))) for _ in range(3)]
    wide = [(tokens.double(), target.double(), keep) for tokens, target, keep in batches]
    train(reference, wide, lambda *inputs: plain_attention(*inputs)[0])

    mesh = init_device_mesh("cpu", (dist.get_world_size() // pair, pair), mesh_dim_names=("samples", "tokens"))
    row, column = mesh.get_coordinate()
    own = [[tensor.chunk(mesh.size(0))[row].chunk(pair, 1)[column] for tensor in batch] for batch in batches]
    anyattn.stats(reset=True)
    if method is None:
        with anyattn.enable():
            train(wrap(model), own, nn.functional.scaled_dot_product_attention)
    else:
        train(wrap(model), own, functools.partial(anyattn.distributed.attention, **{method: mesh.get_group("tokens")}))
    trained = [getattr(weight, "full_tensor", weight.detach)() for weight in model.parameters()]
    assert set(anyattn.stats()) == {("cpu", "exact")}
    for ours, (name, wanted), start in zip(trained, reference.named_parameters(), before.parameters(), strict=True):
        assert (ours - wanted).norm() < 1e-4 * (wanted - start).norm(), name


TRAINING_CHECKS = {
    f"{name}, {method}": functools.partial(check_training, wrap, method)
    for name, wrap in {"DDP": nn.parallel.DistributedDataParallel, "FSDP2": with_fsdp}.items()
    for method in (None, "ring", "ulysses")
    if name == "DDP" or hasattr(torch.cpu.Stream, "record_event")  # torch 2.6's FSDP2 does not run on a CPU
}
