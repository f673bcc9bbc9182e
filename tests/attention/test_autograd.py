"""Autograd, autocast, checkpointing and torch.func."""

import contextlib
import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointError, checkpoint

import anyattn
from exactness import assert_exact, plain_attention
from rigs import on_each_backend

GRADIENTS = ("grad_query", "grad_key", "grad_value")


def leaves(*shape, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(3)]


@on_each_backend
@pytest.mark.parametrize("which", range(3), ids=GRADIENTS)
def test_gradient_of_one_input(rig, which):
    inputs = rig.inputs(1, 2, 70, 90)
    output = anyattn.attention(
        *inputs[:which], inputs[which].requires_grad_(), *inputs[which + 1 :], backend=rig.backend
    )
    output.sum().backward()
    assert_exact({GRADIENTS[which]: inputs[which].grad}, inputs, torch.ones_like(output))


def test_loss_on_lse_alone(rig):
    inputs = [tensor.requires_grad_() for tensor in rig.inputs(2, 2, 70, 90)]
    output, lse = anyattn.attention(*inputs, return_lse=True, backend=rig.backend)
    gradients = dict(zip(GRADIENTS, torch.autograd.grad(lse.sum(), inputs), strict=True))
    assert_exact(gradients, inputs, torch.zeros_like(output), torch.ones_like(lse))


@on_each_backend
def test_backward_twice_through_one_graph(rig):
    inputs = [tensor.requires_grad_() for tensor in rig.inputs(1, 2, 70, 90)]
    output = anyattn.attention(*inputs, backend=rig.backend)
    for grad_output in rig.randn(2, *output.shape):
        gradients = torch.autograd.grad(output, inputs, grad_output, retain_graph=True)
        assert_exact(dict(zip(GRADIENTS, gradients, strict=True)), inputs, grad_output)


@on_each_backend
def test_projections_before_it_get_their_gradients(rig):
    tokens, weights = rig.randn(1, 2, 256, 64), (rig.randn(3, 64, 64) / 8).requires_grad_()
    inputs = [tokens @ weight for weight in weights]
    (tokens + anyattn.attention(*inputs, backend=rig.backend)).backward(tokens)
    exact = weights.detach().double().requires_grad_()
    plain_attention(*(tokens.double() @ weight for weight in exact))[0].backward(tokens.double())
    errors = (weights.grad - exact.grad).norm(dim=(1, 2)) / exact.grad.norm(dim=(1, 2))
    assert (errors < 16 * torch.finfo(rig.dtype).eps).all(), errors


@on_each_backend
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(rig, use_reentrant):
    inputs = [tensor.requires_grad_() for tensor in rig.inputs(1, 2, 150, 150)]
    grad_output = rig.randn(1, 2, 150, 64)
    output = checkpoint(functools.partial(anyattn.attention, backend=rig.backend), *inputs, use_reentrant=use_reentrant)
    output.backward(grad_output)
    assert_exact({name: leaf.grad for name, leaf in zip(GRADIENTS, inputs, strict=True)}, inputs, grad_output)


@pytest.mark.parametrize("backend", ["cpu", "sliced"])
def test_recomputation_through_torch_is_an_error_not_a_wrong_gradient(backend):
    turns = [functools.partial(anyattn.attention, backend=backend), torch.nn.functional.scaled_dot_product_attention]
    output = checkpoint(lambda *inputs: turns.pop(0)(*inputs), *leaves(1, 2, 9, 8), use_reentrant=False)
    with pytest.raises(CheckpointError):
        output.sum().backward()


def test_writing_to_a_saved_tensor_is_noticed():
    output = anyattn.attention(*leaves(1, 2, 9, 8))
    output += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@on_each_backend
def test_inference_mode(rig):
    with torch.inference_mode():
        inputs = rig.inputs(1, 2, 70, 90)
        output = anyattn.attention(*inputs, backend=rig.backend)
    assert_exact({"output": output.clone()}, [tensor.clone() for tensor in inputs])


def test_autocast_casts_mixed_inputs_and_the_mask(rig):
    dtype = torch.bfloat16 if rig.dtype == torch.float32 else rig.dtype
    query, key, value = rig.randn(4, 100, 64).float(), rig.randn(4, 77, 64), rig.randn(4, 77, 64)
    inputs = [tensor.requires_grad_() for tensor in (query, key, value)]
    mask, grad_output = torch.randn(4, 1, 77, device=rig.device), rig.randn(4, 100, 64).to(dtype)
    with torch.autocast(rig.device, dtype):
        output = anyattn.attention(*inputs, mask, backend=rig.backend)
        gradients = torch.autograd.grad(output, inputs, grad_output)
    assert [gradient.dtype for gradient in gradients] == [tensor.dtype for tensor in inputs]
    results = {name: gradient.to(dtype) for name, gradient in zip(GRADIENTS, gradients, strict=True)}
    assert_exact({"output": output.detach(), **results}, [tensor.to(dtype) for tensor in (*inputs, mask)], grad_output)


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu"):
        assert anyattn.attention(*leaves(1, 2, 9, 8, dtype=torch.float64)).dtype == torch.float64


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "softcap": 2.0}, {"dropout_p": 0.3}], ids=str)
def test_first_second_and_forward_derivatives_against_differences(options):
    def attend(*inputs):
        torch.manual_seed(0)
        return anyattn.attention(*inputs, **options)

    inputs = [*leaves(1, 2, 4, 3, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64, requires_grad=True)]
    assert torch.autograd.gradcheck(attend, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)


def test_second_derivative_of_a_fused_call():
    def penalty_gradients(attend):
        first = torch.autograd.grad(attend(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    inputs = leaves(1, 2, 9, 8)
    wanted = penalty_gradients(lambda *tensors: plain_attention(*(tensor.double() for tensor in tensors))[0])
    torch.testing.assert_close(penalty_gradients(anyattn.attention), wanted, rtol=1e-4, atol=1e-4)
    assert anyattn.stats() == {("cpu", "exact"): 1}
    with pytest.raises(NotImplementedError, match="a second derivative"):
        penalty_gradients(functools.partial(anyattn.attention, backend="cpu"))


def test_forward_mode_keeps_the_tangent():
    inputs, tangents = torch.randn(2, 3, 1, 2, 9, 8)
    wanted = torch.func.jvp(plain_attention, tuple(inputs), tuple(tangents))
    attend = functools.partial(anyattn.attention, return_lse=True)
    torch.testing.assert_close(torch.func.jvp(attend, tuple(inputs), tuple(tangents)), wanted)
    with forward_ad.dual_level():
        duals = list(map(forward_ad.make_dual, inputs, tangents))
        torch.testing.assert_close(forward_ad.unpack_dual(anyattn.attention(*duals)).tangent, wanted[1][0])
        with pytest.raises(NotImplementedError, match="forward-mode"):
            anyattn.attention(*duals, backend="cpu")


def tangents_of(backward, directions):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(result).tangent for result in backward(forward_ad.make_dual(*directions))]


def batched(result, inputs, directions):
    return torch.autograd.grad(result, inputs, directions, retain_graph=True, is_grads_batched=True)


def through(transform):
    def run(result, inputs, directions):
        return transform(lambda one: torch.autograd.grad(result, inputs, one, retain_graph=True), directions)

    return run


# Each transforms only the backward of a result that is already made, along two directions.
BACKWARD_TRANSFORMS = {
    "is_grads_batched": batched,
    "vmap": through(lambda backward, directions: torch.func.vmap(backward)(directions)),
    "jvp": through(lambda backward, directions: torch.func.jvp(backward, (directions[0],), (directions[1],))[1]),
    "dual": through(tangents_of),
    "functionalize": through(lambda backward, directions: torch.func.functionalize(backward)(directions[0])),
}
each_route = pytest.mark.parametrize("route", ["plain", "mask", "lse", "traced"])
each_backward_transform = pytest.mark.parametrize("transform", BACKWARD_TRANSFORMS.values(), ids=BACKWARD_TRANSFORMS)


def attend_by(route):
    """Gives a fused result, the same from float64, and the leaves that both depend on."""
    inputs = leaves(2, 2, 9, 8) + ([] if route == "plain" else [torch.randn(2, 1, 9, 9, requires_grad=True)])
    with torch.device("cpu") if route == "traced" else contextlib.nullcontext():  # as any function mode
        result = anyattn.attention(*inputs, return_lse=True)[1] if route == "lse" else anyattn.attention(*inputs)
    assert anyattn.stats() == {("cpu", "exact"): 1}
    exact = plain_attention(*(tensor.double() for tensor in inputs))[route == "lse"].float()
    return result, exact, inputs[:2] + inputs[3:] if route == "lse" else inputs


@each_route
@each_backward_transform
@pytest.mark.parametrize("scores_in_a_slice", [30, 1000])
def test_backward_keeps_a_gradients_batch_axis_and_tangent(monkeypatch, route, transform, scores_in_a_slice):
    monkeypatch.setattr("anyattn._attention.sliced.CPU_SCORES", scores_in_a_slice)
    result, exact, inputs = attend_by(route)
    directions = torch.randn(2, *result.shape)
    torch.testing.assert_close(transform(result, inputs, directions), transform(exact, inputs, directions))


@each_route
def test_a_trace_of_the_backward_alone_replays_it(route):
    result, exact, inputs = attend_by(route)
    traced, replayed = torch.randn(2, *result.shape)
    graph = make_fx(lambda gradient: torch.autograd.grad(result, inputs, gradient))(traced)
    torch.testing.assert_close(tuple(graph(replayed)), torch.autograd.grad(exact, inputs, replayed))


@each_route
def test_a_gradient_of_zeros_that_has_no_memory(route):
    result, _, inputs = attend_by(route)
    for gradient, leaf in zip(torch.autograd.grad(result.sgn().sum(), inputs), inputs, strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


@each_backward_transform
def test_a_forced_back_end_runs_a_transformed_backward_or_refuses(transform, monkeypatch):
    monkeypatch.delattr("anyattn._attention.sliced.backward")
    inputs, directions = leaves(1, 2, 9, 8), torch.randn(2, 1, 2, 9, 8)
    output = anyattn.attention(*inputs, backend="cpu")
    if transform in (BACKWARD_TRANSFORMS["is_grads_batched"], BACKWARD_TRANSFORMS["vmap"]):
        wanted = transform(plain_attention(*inputs)[0], inputs, directions)
        torch.testing.assert_close(transform(output, inputs, directions), wanted)
    else:
        with pytest.raises(NotImplementedError, match='"cpu" cannot run'):
            transform(output, inputs, directions)


def test_a_plain_backward_stays_fused_while_other_tensors_have_tangents():
    inputs, grad_output = leaves(1, 2, 9, 8), torch.randn(1, 2, 9, 8)
    output = anyattn.attention(*inputs, backend="cpu")
    with forward_ad.dual_level():
        gradients = torch.autograd.grad(output, inputs, grad_output)
    assert_exact(dict(zip(GRADIENTS, gradients, strict=True)), inputs, grad_output)


@pytest.mark.parametrize("mapped", range(4))
def test_vmap_of_grad(mapped):
    def loss(attend, *inputs):
        return attend(*inputs).square().sum()

    inputs = [*torch.randn(3, 5, 1, 2, 8, 8), torch.rand(5, 1, 1, 8, 8) < 0.7]
    axes = tuple(0 if index == mapped else None for index in range(4))
    given = [tensor if index == mapped else tensor[0] for index, tensor in enumerate(inputs)]
    gradients = torch.func.vmap(torch.func.grad(functools.partial(loss, anyattn.attention)), axes)(*given)
    for sample, gradient in enumerate(gradients):
        tensors = [tensor[sample if index == mapped else 0] for index, tensor in enumerate(inputs)]
        plain = functools.partial(loss, lambda *arguments: plain_attention(*arguments)[0])
        torch.testing.assert_close(gradient, torch.func.grad(plain)(*tensors))
