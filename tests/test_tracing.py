"""torch.compile, tracers and tensor subclasses, which reach the kernels through torch.library operators."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import anyattn
from anyattn._native import MASK_GRADIENT, NEEDS_BACKWARD
from exactness import assert_exact
from rigs import Rig

CPU = Rig("cpu", "cpu", torch.float32)
GRADIENTS = ("grad_query", "grad_key", "grad_value")


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def check(attend, inputs, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    results = attend(*leaves, *inputs[3:])
    results = results if isinstance(results, tuple) else (results,)
    incoming = [torch.randn_like(result) for result in results]
    gradients = dict(zip(GRADIENTS, torch.autograd.grad(results, leaves, incoming), strict=True))
    assert_exact(dict(zip(("output", "lse"), results, strict=False)) | gradients, inputs, *incoming, **options)


@pytest.mark.parametrize(
    "setup",
    [
        CPU,
        Rig("sliced", "cpu", torch.float32),
        pytest.param(Rig("hopper", "cuda", torch.bfloat16), marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compile_with_dynamic_lengths(setup, compiler):
    @torch.compile(backend=compiler, fullgraph=True, dynamic=True)
    def attend(*inputs):
        return anyattn.attention(*inputs, is_causal=True, return_lse=True, backend=setup.backend)

    for queries, keys in (33, 333), (50, 41):
        check(attend, [*setup.inputs(2, 3, queries, keys), setup.randn(2, 1, 1, keys)], is_causal=True)
    assert anyattn.stats() == {(setup.backend, "exact"): 2}


def test_compile_with_other_ranks_and_options():
    options = {"scale": 0.3, "window": (4, 2), "softcap": 5.0, "enable_gqa": True}
    attend = torch.compile(lambda *inputs: anyattn.attention(*inputs, **options), backend="aot_eager", fullgraph=True)
    check(attend, [CPU.randn(4, 9, 8), CPU.randn(2, 11, 8), CPU.randn(2, 11, 5), CPU.keep(9, 11)], **options)
    check(attend, [*CPU.randn(3, 2, 3, 2, 9, 8), CPU.keep(2, 1, 1, 9, 9)], **options)


def test_compile_with_dropout_and_autocast():
    def attend(*inputs):
        with torch.autocast("cpu"):
            return anyattn.attention(*inputs, dropout_p=0.3)

    def step(function):
        torch.manual_seed(0)
        output = function(*inputs)
        return output, torch.autograd.grad(output.sum(), inputs)

    inputs = [tensor.requires_grad_() for tensor in (*CPU.inputs(1, 2, 9, 11), CPU.randn(9, 11))]
    torch.testing.assert_close(step(torch.compile(attend, backend="aot_eager", fullgraph=True)), step(attend))


def test_compile_follows_enable_and_disable():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def attend(*inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs)

    with anyattn.enable():
        check(attend, CPU.inputs(1, 2, 9, 11))
    attend(*(tensor.requires_grad_() for tensor in CPU.inputs(1, 2, 9, 11)))
    assert anyattn.stats() == {("cpu", "exact"): 1}


@pytest.mark.parametrize("mask_gradient", [False, True])
def test_opcheck(mask_gradient):
    assert anyattn.attention  # its first use registers the operators
    inputs = [tensor.requires_grad_() for tensor in CPU.inputs(2, 2, 9, 11, 8, value_size=5)]
    mask = CPU.randn(2, 1, 11, 9).mT.requires_grad_(mask_gradient)
    flags = NEEDS_BACKWARD | (MASK_GRADIENT if mask_gradient else 0)
    results = torch.library.opcheck(
        torch.ops.anyattn.forward, (None, *inputs, mask, None, None, flags, 0, 0, 0.0, 0.0, 0.0, -1, -1)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", ["make_fx", "export", "jit"])
def test_a_trace_works_on_new_inputs(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")

    class Attend(torch.nn.Module):
        def forward(self, query, key, value):
            return anyattn.attention(query, key, value)

    examples = tuple(CPU.inputs(1, 2, 9, 11))
    traced = {
        "make_fx": lambda: make_fx(Attend())(*examples),
        "export": lambda: torch.export.export(Attend(), examples).module(),
        "jit": lambda: torch.jit.trace(Attend(), examples),
    }[tracer]()
    check(traced, CPU.inputs(1, 2, 9, 11))


def test_selective_checkpointing_can_keep_the_result():
    def policy(context, operator, *args, **kwargs):
        is_ours = operator == torch.ops.anyattn.forward.default
        return CheckpointPolicy.MUST_SAVE if is_ours else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    attend = functools.partial(checkpoint, anyattn.attention, use_reentrant=False, context_fn=contexts)
    check(attend, CPU.inputs(1, 2, 9, 11))
    assert anyattn.stats() == {("cpu", "exact"): 1}


def test_subclasses_and_parameters():
    class Tagged(torch.Tensor):
        pass

    query, key, value = CPU.inputs(1, 2, 9, 11)
    parameter = torch.nn.Parameter(key)
    output = anyattn.attention(query.as_subclass(Tagged), parameter, value)
    output.sum().backward()
    assert type(output) is Tagged
    results = {"output": output.as_subclass(torch.Tensor), "grad_key": parameter.grad.as_subclass(torch.Tensor)}
    assert_exact(results, (query, key, value), torch.ones(output.shape))
