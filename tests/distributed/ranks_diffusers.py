"""What each rank runs to check diffusers' context parallelism, and the manual's samples, against one process."""

import copy
import dataclasses
import functools

import torch
import torch.distributed as dist
from diffusers import (  # noqa: F401 (imported before the ranks fork)
    ContextParallelConfig,
    FluxTransformer2DModel,
    QwenImageTransformer2DModel,
    WanTransformer3DModel,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import anyattn
from anyattn import _stats
from anyattn._measure.models.architectures import ARCHITECTURES
from anyattn.integrations.diffusers import register, switch
from manual import run_samples
from ranks import run_checks
from whole_models import Reference, results

CASES = {
    2: {
        "wan in a ring": ("wan", 8, {"ring_degree": 2}),
        "qwen-image, whose text is padded, in Ulysses": ("qwen-image", 40, {"ulysses_degree": 2}),
        "flux with uneven shards in a ring": ("flux", 7, {"ring_degree": 2, "ring_anything": True}),
        "flux, switched last, in a ring": ("flux", 8, {"ring_degree": 2}, False),
        "qwen-image, switched last, in Ulysses": ("qwen-image", 40, {"ulysses_degree": 2}, False),
        "flux, fused, in Ulysses": ("flux", 8, {"ulysses_degree": 2}, True, True),
        "wan, fused, in a ring": ("wan", 8, {"ring_degree": 2}, False, True),
    },
    4: {
        "wan in both": ("wan", 8, {"ring_degree": 2, "ulysses_degree": 2}),
        "qwen-image, whose text is padded, in a ring": ("qwen-image", 44, {"ring_degree": 4}),
        "flux with uneven shards and two heads in Ulysses": (
            "flux",
            7,
            {"ulysses_degree": 4, "ulysses_anything": True},
        ),
    },
}


def build(name, text_tokens):
    architecture = dataclasses.replace(ARCHITECTURES[name].shrunk(), pixels=64, text_tokens=text_tokens)
    model, inputs = architecture.build("cpu", torch.float32), architecture.inputs("cpu", torch.float32)
    with torch.no_grad():  # fresh weights attend almost evenly, which would hide lost keys
        for name, weight in model.named_parameters():
            weight *= 3 if name.endswith("norm_q.weight") else 1
    return model, inputs


def pretend_an_accelerator():
    """diffusers divides by their number, even for a model on the CPU."""
    torch.accelerator.device_count = lambda: 1


def check_model(name, text_tokens, config, switch_first=True, fuse=False):
    model, inputs = build(name, text_tokens)
    inputs["return_dict"] = False  # diffusers' hooks take only tuples
    reference = Reference(model, inputs, torch.float32)
    if name == "wan":
        register()
        model.set_attention_backend("anyattn")
        model.enable_gradient_checkpointing()
    elif switch_first:
        switch(model, fuse=fuse)
    model.enable_parallelism(config=ContextParallelConfig(**config))
    if not switch_first:
        switch(model, fuse=fuse)
    anyattn.stats(reset=True)
    _stats.notes.clear()
    ours = results(model, inputs)
    for part, gradient in ours.items():
        if part != "output":
            dist.all_reduce(gradient)
    assert anyattn.stats().total() >= reference.calls
    assert fuse == any(not refusal for *_, refusal in _stats.notes)
    reference.check_values(ours)


def check_fused_data_parallelism():
    """FSDP2 gives what it shards a class and hooks of its own, so such a block runs unfused."""
    model, inputs = build("flux", 8)
    inputs["return_dict"] = False
    reference, sharded = Reference(model, inputs, torch.float32), copy.deepcopy(model)
    with switch(model, fuse=True):
        found = results(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), inputs)
    reference.check_values({name.removeprefix("module."): tensor for name, tensor in found.items()})
    if hasattr(torch.cpu.Stream, "record_event"):  # torch 2.6's FSDP2 does not run on a CPU
        _stats.notes.clear()
        with switch(sharded, fuse=True):
            for module in sharded.transformer_blocks[0], sharded:
                fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
            sharded.enable_gradient_checkpointing()
            sharded(**inputs)[0].square().sum().backward()
        assert [not refusal for *_, refusal in _stats.notes] == [False, True]
        model.zero_grad()
        model(**inputs)[0].square().sum().backward()
        ours = torch.cat([weight.grad.full_tensor().flatten() for weight in sharded.parameters()])
        wanted = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        assert (ours - wanted).norm() < 1e-5 * wanted.norm()


def check_undoing_the_switch():
    """diffusers' own attention takes over, and must go on seeing the keys of all ranks."""
    model, inputs = build("flux", 8)
    with torch.no_grad():
        wanted = model(**inputs)[0]
        with switch(model):
            model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2))
        torch.testing.assert_close(model(**inputs, return_dict=False)[0], wanted)


def models():
    dist.init_process_group("cpu:gloo")  # else diffusers shares its lengths through a GPU
    pretend_an_accelerator()
    checks = {title: functools.partial(check_model, *case) for title, case in CASES[dist.get_world_size()].items()}
    if dist.get_world_size() == 2:
        checks |= {"undoing": check_undoing_the_switch, "fused, with DDP and FSDP2": check_fused_data_parallelism}
    return run_checks(checks)


def check_manual():
    pretend_an_accelerator()
    transformer, inputs = build("wan", 8)
    reference, target = copy.deepcopy(transformer), torch.randn_like(inputs["hidden_states"])
    torch.nn.functional.mse_loss(reference(**inputs).sample, target).backward()
    names = run_samples("docs/distributed.md", {"transformer": transformer, "inputs": inputs, "target": target})
    assert names["output"].shape == names["query"].shape
    ours, wanted = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (transformer, reference))
    assert (ours - wanted).norm() < 1e-5 * wanted.norm()


def manual():
    return run_checks({"manual": check_manual})
