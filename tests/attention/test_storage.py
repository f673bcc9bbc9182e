"""What callers do to their tensors' memory: freeing it, and refilling a mask before the backward."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import anyattn
from exactness import assert_exact, packed_mask
from rigs import CPU, HOPPER, MMA, SLICED, on

GRADIENTS = ("grad_query", "grad_key", "grad_value")


def offset_copy(tensor):
    """After its storage is freed, its address is not null."""
    return torch.stack((tensor, tensor))[1]


def free(tensor, kept=0):
    tensor.untyped_storage().resize_(int(tensor.untyped_storage().nbytes() * kept))


@on(CPU, SLICED, HOPPER)
@pytest.mark.parametrize("way", ["plain", "training", "autocast", "three_axes", "enable"])
@pytest.mark.parametrize("which", range(4), ids=["query", "key", "value", "attn_mask"])
@pytest.mark.parametrize("kept", [0, 0.9])
def test_storage_that_is_too_small_is_an_error(rig, way, which, kept):
    tensors = [*rig.inputs(1, 2, 30, 40), rig.keep(1, 2, 30, 40)]
    tensors = [x[0] if way == "three_axes" else x.float() if way == "autocast" else x for x in tensors]
    tensors = list(map(offset_copy, tensors))
    tensors[0].requires_grad_(way in ("training", "enable"))
    free(tensors[which], kept)
    with pytest.raises(RuntimeError) as raised, torch.autocast(rig.device, enabled=way == "autocast"):  # noqa: SIM117
        with anyattn.enable(backend=rig.backend):
            (functional.scaled_dot_product_attention if way == "enable" else anyattn.attention)(*tensors)
    raised.match("bytes of storage but has .* freed or resized")


@on(CPU, SLICED, HOPPER)
@pytest.mark.parametrize("which", range(5), ids=["query", "key", "value", "output", "grad_output"])
def test_storage_freed_before_the_backward_is_an_error(rig, which):
    inputs = [offset_copy(tensor).requires_grad_() for tensor in rig.inputs(1, 2, 30, 40)]
    output = anyattn.attention(*inputs, backend=rig.backend)
    grad_output = offset_copy(torch.ones_like(output))
    free([*inputs, output, grad_output][which], 0.9)
    with pytest.raises(RuntimeError, match="freed or resized"):
        torch.autograd.grad(output, inputs, grad_output)


def test_freed_storage_is_an_error_in_further_derivatives_and_in_merge():
    query, key, value, tangent = (offset_copy(tensor) for tensor in torch.randn(4, 1, 2, 9, 8))
    output, lse = anyattn.attention(query.requires_grad_(), key, value, return_lse=True)
    (gradient,) = torch.autograd.grad(output.square().sum(), query, create_graph=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(offset_copy(value), tangent)
        free(tangent)
        with pytest.raises(RuntimeError, match="freed or resized"):
            anyattn.attention(query, key, dual)
    free(key)
    for use in gradient.sum().backward, lambda: anyattn.merge([output, key], [lse, lse]):
        with pytest.raises(RuntimeError, match="freed or resized"):
            use()


def test_freed_offsets_are_an_error():
    tokens = torch.randn(10, 2, 8, requires_grad=True)
    for dtype in torch.int32, torch.int64:
        starts = offset_copy(torch.tensor([0, 4, 10], dtype=dtype))
        free(starts)
        with pytest.raises(RuntimeError, match="cu_seqlens_q needs"):
            anyattn.attention_varlen(tokens, tokens, tokens, starts, starts)


@on(CPU, SLICED, HOPPER, MMA)
@pytest.mark.parametrize("saved_on_cpu", [False, True])
@pytest.mark.parametrize("kind", ["key_mask", "dense_mask", "inference_mask", "inference_bias", "offsets"])
def test_what_hides_keys_may_change_before_the_backward(rig, kind, saved_on_cpu):
    inputs, grad_output = [x.requires_grad_() for x in rig.inputs(1, 2, 70, 70)], rig.randn(1, 2, 70, 64)
    with torch.inference_mode(kind.startswith("inference")):
        given = rig.keep(70 if kind == "dense_mask" else 1, 70)
        given = rig.randn(1, 70) if kind == "inference_bias" else rig.starts(0, 30, 70) if kind == "offsets" else given
    mask = packed_mask(*inputs[:2], given, given) if kind == "offsets" else given.clone()
    with torch.autograd.graph.save_on_cpu() if saved_on_cpu else contextlib.nullcontext():
        if kind == "offsets":
            packed = (tensor[0].transpose(0, 1) for tensor in inputs)
            output = anyattn.attention_varlen(*packed, given, given, backend=rig.backend).transpose(0, 1)[None]
        else:
            output = anyattn.attention(*inputs, given.expand(1, 2, 70, 70), backend=rig.backend)
    with torch.inference_mode(given.is_inference()):
        given.zero_()
    gradients = torch.autograd.grad(output, inputs, grad_output)
    assert_exact(dict(zip(GRADIENTS, gradients, strict=True)), (*inputs, mask), grad_output)


@pytest.mark.parametrize("starts", [[0, 7, 4, 10], [0, 4, 20], [-3, 4, 10], [0, 2**32 + 4], [-(2**32), 4]], ids=str)
@pytest.mark.parametrize("backend", ["cpu", "sliced"])
def test_bad_offsets_on_a_cpu_are_named(starts, backend):
    tokens, good = torch.randn(10, 2, 8), torch.linspace(0, 10, len(starts)).long()
    for name, offsets in {"q": (torch.tensor(starts), good), "k": (good, torch.tensor(starts))}.items():
        with pytest.raises(ValueError, match=f"cu_seqlens_{name}"):
            anyattn.attention_varlen(tokens, tokens, tokens, *offsets, backend=backend)


def test_a_tensor_that_escaped_from_a_transform():
    inputs, kept = CPU.inputs(1, 2, 9, 11), []
    torch.func.grad(lambda key: kept.append(key * 1) or key.sum())(inputs[1])
    assert_exact({"output": anyattn.attention(inputs[0], kept[0], inputs[2])}, inputs)
