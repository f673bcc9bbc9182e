"""What the row-wise operators record, and how they meet checkpoints, autocast, transforms and compilers."""

import functools
import re
import weakref

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from row_cases import BF16, CASES, F16, PLAIN, as_tuple, check, leaves

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
TABLE = torch.linspace(-1, 1, 30, dtype=torch.float64).reshape(5, 1, 6)
SMALL = {
    "parts": (
        lambda a, b, v, w: anyattn.norm_rope(
            [a, b], [v, w], TABLE[..., :2], TABLE[..., 4:], norm="token", pairs="halves"
        ),
        [(1, 3, 2, 6), (1, 2, 2, 6), (12,), (6,)],
    ),
    "full-tables": (lambda x: anyattn.norm_rope(x, None, TABLE, TABLE.flip(2)), [(2, 5, 2, 6)]),
    "joined": (
        lambda x, g, y, a, b, w, c: anyattn.add_modulate(x, g, y, a, b, weight=w, bias=c),
        [(2, 3, 4), (2, 1, 4), (2, 3, 4), (2, 3, 4), (4,), (4,), (4,)],
    ),
    "through": (lambda x, a: anyattn.add_modulate(x, None, None, a, None, norm="rms"), [(2, 3, 4), (2, 1, 4)]),
    "one-tensor-twice": (lambda x: anyattn.add_modulate(x, None, x, None, None), [(3, 4)]),
    "frozen-gate": (lambda x, y: anyattn.gated_add(x, TABLE[0], y), [(2, 2, 3, 6)] * 2),
    "geglu": (lambda x, b: anyattn.activate(x, "gelu", gate="second", behind=b), [(2, 6), (2, 2)]),
    "groups": (
        lambda x, o, w, b: anyattn.group_norm(x, 2, w, b, offset=o, activation="silu"),
        [(2, 4, 3), (2, 4), (4,), (4,)],
    ),
    "tanh": (lambda x: anyattn.activate(x, "gelu_tanh"), [(2, 6)]),
}


@pytest.mark.parametrize("name", SMALL)
def test_every_derivative_matches_differences(name):
    function, shapes = SMALL[name]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert gradcheck(function, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, tensors, fast_mode=True)


@devices
@pytest.mark.parametrize("name", ["krea", "everything", "swiglu"])
def test_transforms_match_the_plain_function(name, device):
    case = CASES[name]
    arguments = case.make(device)
    x = arguments.pop("x")
    samples, tangent = torch.randn(2, *x.shape, device=device), torch.randn_like(x)

    def transformed(operator):
        def function(x):
            return operator(x, **arguments)

        (first,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        output = function(x)
        seeds = torch.stack((output, output.square())).detach()
        return (
            torch.func.vmap(torch.func.grad(lambda x: function(x).sin().sum()))(samples),
            torch.func.jvp(function, (x.detach(),), (tangent,)),
            torch.autograd.grad(first, x, tangent),
            torch.autograd.grad(output, x, seeds, is_grads_batched=True),
        )

    torch.testing.assert_close(transformed(case.function), transformed(PLAIN[case.operation]), rtol=1e-3, atol=1e-3)


def saved_by(function, arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        return as_tuple(function(**arguments)), {tensor.data_ptr() for tensor in saved}


@devices
@pytest.mark.parametrize(
    ("name", "kept"),
    [("flux-lora", "x weight cos sin"), ("flux-block-lora", "sum gate scale"), ("first-norm", "x scale shift"),
     ("last-add", ""), ("trained-gate", "y gate"), ("gelu-behind", "x")],
)  # fmt: skip
def test_only_what_the_backward_reads_is_saved(name, kept, device):
    arguments = CASES[name].make(device)
    results, saved = saved_by(CASES[name].function, arguments)
    assert saved == {(arguments | {"sum": results[0]})[name].data_ptr() for name in kept.split()}


@devices
def test_a_checkpoint_does_not_recompute_the_product_before_a_last_add(device):
    x, gate, weight = (torch.randn(shape, device=device) for shape in ((2, 5, 8), (2, 1, 8), (8, 8)))

    def block(x, add):
        return add(x, gate, x.tanh() @ weight)

    output = checkpoint(block, x.requires_grad_(), anyattn.gated_add, use_reentrant=False)
    with FlopCounterMode(display=False) as counter:
        gradient = torch.autograd.grad(output.sum(), x)
    assert counter.get_total_flops() == 2 * 10 * 8 * 8
    torch.testing.assert_close(gradient, torch.autograd.grad(block(x, PLAIN["gated_add"]).sum(), x))


@devices
def test_the_residual_takes_the_incoming_gradient_itself(device):
    arguments = CASES["last-add"].make(device)
    incoming = torch.randn_like(arguments["x"])
    assert torch.autograd.grad(anyattn.gated_add(**arguments), arguments["x"], incoming)[0].is_set_to(incoming)


def test_the_gate_is_freed_by_the_last_backward():
    arguments = CASES["last-add"].make("cpu")
    loss, gate = anyattn.gated_add(**arguments).sum(), weakref.ref(arguments.pop("gate"))
    loss.backward(retain_graph=True)
    first = arguments["y"].grad.clone()
    loss.backward()
    assert gate() is None
    assert torch.equal(arguments["y"].grad, 2 * first)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_gate_that_changed_before_the_backward_is_an_error():
    arguments = CASES["last-add"].make("cpu")
    output = anyattn.gated_add(**arguments)
    arguments["gate"].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("name", ["flux-block", "first-norm"])
def test_a_sum_of_frozen_tensors_needs_no_gradient(name):
    arguments = CASES[name].make("cpu")
    arguments = {key: given if key == "scale" or given is None else given.detach() for key, given in arguments.items()}
    assert [result.requires_grad for result in anyattn.add_modulate(**arguments)] == [False, True]
    check("add_modulate", arguments)


@devices
@pytest.mark.parametrize(("dtype", "other"), [(BF16, F16), (F16, BF16)])
@pytest.mark.parametrize("name", ["qwen", "autocast", "gelu-behind", "resnet-lora"])
def test_autocast_changes_nothing(name, dtype, other, device):
    case = CASES[name]
    arguments = case.make(device, dtype if name == "gelu-behind" else None)

    def run():
        results = as_tuple(case.function(**arguments))
        return *results, *torch.autograd.grad(results, leaves(arguments), [result.detach() for result in results])

    with torch.autocast(device, other):
        found = run()
    torch.testing.assert_close(found, run(), rtol=0, atol=0)


@devices
@pytest.mark.parametrize(
    "name", ["flux", "qwen", "flux-block-lora", "first-norm", "last-add", "five-axes", "gelu-behind", "resnet"]
)
def test_they_compile_as_one_graph(name, device):
    torch.compiler.reset()
    CASES[name].check(device, function=torch.compile(CASES[name].function, backend="aot_eager", fullgraph=True))


def test_a_compiled_block_takes_other_lengths_without_compiling_again():
    def block(operators, x, gate, weight, table):
        x, hidden = operators["add_modulate"](x, gate, x.sin(), gate, gate)
        return x + operators["norm_rope"](hidden.unflatten(2, (2, 8)), weight, table, table).flatten(2)

    torch.compiler.reset()
    ours = {"add_modulate": anyattn.add_modulate, "norm_rope": anyattn.norm_rope}
    compiled = torch.compile(lambda *tensors: block(ours, *tensors), backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in (5, "default"), (7, "fail_on_recompile"):
        tensors = [torch.randn(3, length, 16, requires_grad=True) for length in (tokens, 1)]
        tensors.append(torch.nn.Parameter(torch.randn(8)))
        table = torch.randn(tokens, 1, 4)
        with torch.compiler.set_stance(stance):
            outputs = compiled(*tensors, table), block(PLAIN, *tensors, table)
        found, expected = ((output, *torch.autograd.grad(output.sin().sum(), tensors)) for output in outputs)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_inductor_runs_the_kernels():
    torch.compiler.reset()
    CASES["flux-block"].check("cuda", function=torch.compile(anyattn.add_modulate, fullgraph=True))


@devices
def test_a_dispatch_mode_may_see_the_forward_alone(device):
    def watched(**arguments):
        with FlopCounterMode(display=False):
            return checkpoint(functools.partial(anyattn.add_modulate, **arguments), use_reentrant=False)

    CASES["first-norm"].check(device, function=watched)


def test_a_subclass_sees_torch_operations():
    class Tagged(torch.Tensor):
        pass

    x, gate = torch.randn(2, 3, 4), torch.randn(4)
    output = anyattn.gated_add(x.as_subclass(Tagged), gate, x)
    assert type(output) is Tagged
    assert torch.equal(output, x + gate * x)


X, HEADS = torch.ones(2, 3, 8), torch.ones(2, 3, 4, 8)
MISTAKES = {
    "scale is (2, 8), which does not broadcast": lambda x, h: anyattn.modulate(x, x[:, 0], None),
    "shift is (1, 2, 3, 8), which does not broadcast": lambda x, h: anyattn.modulate(x, None, x[None]),
    "norm is 'head'": lambda x, h: anyattn.modulate(x, x, x, norm="head"),
    "eps is -1.0": lambda x, h: anyattn.modulate(x, x, x, eps=-1.0),
    "eps is nan": lambda x, h: anyattn.modulate(x, x, x, eps=torch.nan),
    "dtype is torch.int32": lambda x, h: anyattn.modulate(x, x, x, dtype=torch.int32),
    "scale must be a tensor, not float": lambda x, h: anyattn.modulate(x, 0.5, x),
    "x must be a tensor, not NoneType": lambda x, h: anyattn.modulate(None, x, x),
    "x is torch.int64": lambda x, h: anyattn.modulate(x.long(), x, x),
    "gate is on meta": lambda x, h: anyattn.gated_add(x, x.to("meta"), x),
    "y is (2, 1, 8), but x is (2, 3, 8)": lambda x, h: anyattn.gated_add(x, x, x[:, :1]),
    "y must be a tensor": lambda x, h: anyattn.add_modulate(x, x, None, x, x),
    "it must be (batch, tokens, heads, channels)": lambda x, h: anyattn.norm_rope(x),
    "weight is (1, 8)": lambda x, h: anyattn.norm_rope(h, x[0, :1]),
    "give both cos and sin": lambda x, h: anyattn.norm_rope(h, None, h[..., :4]),
    "cos has 6 pairs": lambda x, h: anyattn.norm_rope(h, None, h[..., :6], h[..., :6]),
    "cos is (3, 4), which does not broadcast": lambda x, h: anyattn.norm_rope(h, None, x[0, :, :4], x[0, :, :4]),
    "pairs is 'interleaved'": lambda x, h: anyattn.norm_rope(h, pairs="interleaved"),
    "the parts of x may differ only in their tokens": lambda x, h: anyattn.norm_rope([h, h[:1]]),
    "x has 2 parts, but weight has 1": lambda x, h: anyattn.norm_rope([h, h], [None]),
    "cos has 3 tokens, but the parts of x have 6": lambda x, h: anyattn.norm_rope([h, h], None, h, h),
    "groups is 2; it must divide x's 3 channels": lambda x, h: anyattn.group_norm(x, 2),
    "offset is (1, 3); it must be (2, 3)": lambda x, h: anyattn.group_norm(x, 3, offset=x[:1, :, 0]),
    "activation is 'relu'": lambda x, h: anyattn.activate(x, "relu"),
    "a gate needs two halves": lambda x, h: anyattn.activate(x[..., 1:], "silu", gate="first"),
    "they may differ only in their channels": lambda x, h: anyattn.activate(x, "silu", behind=x[:1]),
}


@devices
@pytest.mark.parametrize("message", MISTAKES)
def test_an_error_names_its_cause(message, device):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        MISTAKES[message](X.to(device), HEADS.to(device))


@devices
def test_a_freed_storage_is_an_error(device):
    x, weight = torch.ones(2, 3, 8, device=device), torch.ones(8, device=device)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or resized"):
        anyattn.modulate(x, None, None, weight=weight)
