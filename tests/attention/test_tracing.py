"""torch.compile, tracers and tensor subclasses, which reach the kernels through torch.library operators."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import anyattn
from anyattn._attention.call import Options
from exactness import assert_exact, packed_mask
from philox import next_dropout_factors
from rigs import CPU, HOPPER, HOPPER_FLOAT16, MMA, SLICED, on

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


@on(CPU, SLICED, HOPPER, MMA)
def test_compile_with_dynamic_lengths(rig):
    check_dynamic_lengths(rig, "aot_eager")


@on(CPU, HOPPER)
def test_inductor(rig):
    check_dynamic_lengths(rig, "inductor")


def check_dynamic_lengths(rig, compiler):
    @torch.compile(backend=compiler, fullgraph=True, dynamic=True)
    def attend(*inputs):
        return anyattn.attention(*inputs, is_causal=True, return_lse=True, backend=rig.backend)

    for queries, keys, stance in (33, 333, "default"), (50, 41, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            check(attend, [*rig.inputs(2, 3, queries, keys), rig.randn(2, 1, 1, keys)], is_causal=True)
    assert anyattn.stats() == {(rig.backend, "exact"): 2}


@on(CPU, HOPPER, HOPPER_FLOAT16, MMA)
@pytest.mark.parametrize("head_size", [17, 32, 64, 96, 128])
def test_compiled_equals_eager(rig, head_size):
    def attend(*inputs):
        return anyattn.attention(*inputs, backend=rig.backend)

    inputs, compiled = rig.inputs(2, 2, 141, 270, head_size), torch.compile(attend, backend="aot_eager", fullgraph=True)
    check(compiled, inputs)
    assert torch.equal(compiled(*inputs), attend(*inputs))


@on(CPU, HOPPER, MMA)
def test_compile_with_dropout(rig):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def attend(*inputs):
        return anyattn.attention(*inputs, dropout_p=0.3, backend=rig.backend)

    for _ in range(2):
        inputs = rig.inputs(1, 2, 70, 150)
        check(attend, inputs, dropout_factors=next_dropout_factors((1, 2, 70, 150), 0.3, rig.device))


@on(CPU, HOPPER)
def test_compile_packed_sequences_and_merge(rig):
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def attend(query, key, value, starts):
        tokens = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
        output, lse = anyattn.attention_varlen(*tokens, starts, starts, return_lse=True, backend=rig.backend)
        return anyattn.merge([output.transpose(0, 1)[None]], [lse[None]])

    for starts in rig.starts(0, 30, 150), rig.starts(0, 7, 90, 91, 200):
        inputs = rig.inputs(1, 2, int(starts[-1]), int(starts[-1]))
        mask = packed_mask(*inputs[:2], starts, starts)
        check(lambda query, key, value, _, starts=starts: attend(query, key, value, starts), [*inputs, mask])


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


@on(CPU, HOPPER, MMA)
@pytest.mark.parametrize("feature", ["mask", "mask_gradient", "packed_dropout"])
def test_opcheck(rig, feature):
    """The calls are deterministic, as it compares the results of two with a tolerance meant for equal ones."""
    assert anyattn.attention  # its first use registers the operators
    inputs = [tensor.requires_grad_() for tensor in rig.inputs(1, 2, 9, 131)]
    seed, mask, starts, dropout_p = None, rig.randn(1, 1, 1, 131), (None, None), 0.0
    if feature == "mask_gradient":
        mask = rig.randn(1, 2, 131, 9).mT.requires_grad_()
    if feature == "packed_dropout":
        seed, mask, dropout_p = torch.tensor([5], device=rig.device), None, 0.2
        starts = rig.starts(0, 4, 9), rig.starts(0, 100, 131)
    arguments = (*inputs, mask, *starts, seed, *Options(dropout_p, deterministic=True, backend=rig.backend))
    assert set(torch.library.opcheck(torch.ops.anyattn.forward, arguments).values()) == {"SUCCESS"}


def test_opcheck_with_unlike_odd_head_sizes():
    assert anyattn.attention
    inputs = [tensor.requires_grad_() for tensor in CPU.inputs(2, 2, 9, 11, 7, value_size=5)]
    arguments = (*inputs, None, None, None, None, *Options(return_lse=True))
    assert set(torch.library.opcheck(torch.ops.anyattn.forward, arguments).values()) == {"SUCCESS"}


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


@on(CPU, HOPPER)
def test_compiled_autograd_takes_an_eager_forward_in_one_graph(rig):
    from torch._dynamo import compiled_autograd

    inputs = rig.inputs(1, 2, 30, 40)
    leaves, grad_output = [tensor.detach().requires_grad_() for tensor in inputs], rig.randn(1, 2, 30, 64)
    output = anyattn.attention(*leaves, backend=rig.backend)
    with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        output.backward(grad_output)
    gradients = {name: leaf.grad for name, leaf in zip(GRADIENTS, leaves, strict=True)}
    assert_exact({"output": output.detach(), **gradients}, inputs, grad_output)
