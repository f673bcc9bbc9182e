"""torch.compile, tracers and tensor subclasses, which reach the kernels through torch.library operators."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from anyattn._attention.call import Options
from exactness import assert_exact, packed_mask, plain_attention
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("heads", [(4, 1, 1), (1, 4, 4), (4, 1, 4)], ids=str)
def test_traced_calls_with_broadcast_heads(dtype, heads):
    inputs = [torch.randn(2, count, 9, 8).to(dtype) for count in heads]
    check(torch.compile(anyattn.attention, backend="aot_eager", fullgraph=True), inputs)
    with FlopCounterMode(display=False):
        check(anyattn.attention, inputs)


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
    arguments = (
        *inputs,
        mask,
        *starts,
        seed,
        None,
        None,
        None,
        *Options(dropout_p, deterministic=True, backend=rig.backend),
    )
    assert set(torch.library.opcheck(torch.ops.anyattn.forward, arguments).values()) == {"SUCCESS"}


def test_opcheck_with_unlike_odd_head_sizes():
    assert anyattn.attention
    inputs = [tensor.requires_grad_() for tensor in CPU.inputs(2, 2, 9, 11, 7, value_size=5)]
    arguments = (*inputs, *[None] * 7, *Options(return_lse=True))
    assert set(torch.library.opcheck(torch.ops.anyattn.forward, arguments).values()) == {"SUCCESS"}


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


class Attend(torch.nn.Module):
    def __init__(self, attend=None):
        super().__init__()
        self.attend = attend or anyattn.attention

    def forward(self, *inputs):
        return self.attend(*inputs)


def export(module, examples):
    return torch.export.export(module, examples)


TRACERS = {
    "make_fx": lambda module, examples: make_fx(module)(*examples),
    "export": lambda module, examples: export(module, examples).module(),
    "decomposed": lambda module, examples: export(module, examples).run_decompositions({}).module(),
    **({"jit": torch.jit.trace} if hasattr(torch.jit, "trace") else {}),
}
each_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")


@each_tracer
def test_a_trace_works_on_new_inputs(trace):
    check(trace(Attend(), tuple(CPU.inputs(1, 2, 9, 11))), CPU.inputs(1, 2, 9, 11))


@each_tracer
@pytest.mark.parametrize("leading", [(1, 2), (2, 3, 2)])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_trace_keeps_nothing_of_its_examples_strides(trace, leading, autocast):
    def attend(*inputs):
        with torch.autocast("cpu", enabled=autocast):
            return anyattn.attention(*inputs)

    inputs = [torch.randn(*leading, length, 8) for length in (9, 11, 11)]
    dense = torch.randn(*leading, 9, 11)
    traced = trace(Attend(attend), (*inputs, torch.randn(11).expand_as(dense)))
    assert torch.equal(traced(*inputs, dense), attend(*inputs, dense))


@pytest.mark.skipif("jit" not in TRACERS, reason="this torch has no torch.jit.trace")
def test_a_script_trace_takes_other_sizes_ranks_and_broadcasts():
    traced = torch.jit.trace(Attend(), (*CPU.inputs(2, 2, 9, 11), CPU.keep(2, 2, 9, 11)))
    check(traced, [CPU.randn(3, 4, 5, 8), CPU.randn(1, 1, 7, 8), CPU.randn(3, 1, 7, 6), CPU.keep(5, 7)])
    check(traced, [*CPU.randn(3, 2, 9, 8), CPU.randn(9, 9)])


def test_an_exported_graph_follows_autocast():
    inputs = CPU.inputs(1, 2, 9, 11)
    graph = export(Attend(), tuple(inputs)).module()
    with torch.autocast("cpu"):
        assert torch.equal(graph(*inputs), anyattn.attention(*inputs))


@each_tracer
def test_a_trace_has_every_derivative(trace):
    def plain(query, key, value, mask):
        return (query @ key.mT / 3 + mask).softmax(-1) @ value

    inputs, tangents = (tuple(CPU.randn(4, 1, 2, 9, 9)) for _ in range(2))
    traced = trace(Attend(), inputs)
    for transform in (
        lambda attend: torch.func.jvp(attend, inputs, tangents),
        lambda attend: torch.func.grad(lambda *tensors: attend(*tensors).square().sum(), (0, 1, 2, 3))(*inputs),
        lambda attend: torch.vmap(attend)(*map(torch.stack, zip(inputs, tangents, strict=True))),
    ):
        torch.testing.assert_close(transform(traced), transform(plain))
    with forward_ad.dual_level():
        duals = list(map(forward_ad.make_dual, inputs, tangents))
        torch.testing.assert_close(*(forward_ad.unpack_dual(attend(*duals)).tangent for attend in (traced, plain)))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_dual_tensors_made_in_a_compiled_function(compiler):
    def tangent(attend, query, *others):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(attend(forward_ad.make_dual(query, query.cos()), *others)).tangent

    inputs = CPU.inputs(1, 1, 9, 11)
    wanted = tangent(lambda *tensors: plain_attention(*tensors)[0], *inputs)
    with anyattn.enable():
        for attend in anyattn.attention, torch.nn.functional.scaled_dot_product_attention:
            result = torch.compile(tangent, backend=compiler, fullgraph=True)(attend, *inputs)
            torch.testing.assert_close(result, wanted)


@pytest.mark.parametrize("leading", [(2, 3), (6,)])
def test_flops_are_counted(leading):
    inputs = [torch.randn(*leading, length, 8, requires_grad=True) for length in (9, 11, 11)]
    for attend in anyattn.attention, torch.nn.functional.scaled_dot_product_attention:
        with anyattn.enable(), FlopCounterMode(display=False) as counter:
            output = attend(*inputs)
            assert counter.get_total_flops() == 4 * 6 * 9 * 11 * 8
            output.sum().backward()
            assert counter.get_total_flops() == 14 * 6 * 9 * 11 * 8
    assert anyattn.stats() == {("cpu", "exact"): 2}
