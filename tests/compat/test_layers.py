"""What the stand-ins have beside attention, against plain definitions in float64."""

import itertools

import pytest
import torch

from anyattn.compat.flash_attn.layers import rotary
from anyattn.compat.flash_attn.ops.activations import swiglu
from anyattn.compat.flash_attn.ops.triton.rotary import apply_rotary
from anyattn.compat.xformers import ops


def assert_same(result, wanted, *leaves):
    """The values, and the gradients of the leaves."""
    weights = torch.randn_like(result)
    gradients = [torch.autograd.grad((x * weights).sum(), leaves) for x in (result, wanted)]
    torch.testing.assert_close((result, *gradients[0]), (wanted.to(result.dtype), *gradients[1]))


def turned(x, angles, interleaved):
    """Each pair of channels as a complex number, times exp(i * angle). `angles` is (..., tokens, pairs)."""
    pairs, result = angles.shape[-1], x.double().clone()
    real, imaginary = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not interleaved:
        real, imaginary = slice(pairs), slice(pairs, 2 * pairs)
    numbers = (x.double()[..., real] + 1j * x.double()[..., imaginary]) * (1j * angles.double().unsqueeze(-2)).exp()
    result[..., real], result[..., imaginary] = numbers.real, numbers.imag
    return result


@pytest.mark.parametrize(("interleaved", "inplace"), list(itertools.product([False, True], repeat=2)))
def test_rotary(interleaved, inplace):
    x, angles = torch.randn(2, 5, 3, 8, requires_grad=True), torch.randn(12, 3)
    tables, offsets = (angles.cos(), angles.sin()), torch.tensor([4, 1])
    for given in 3, offsets:
        copy = x.clone()
        result = rotary.apply_rotary_emb(copy, *tables, interleaved, inplace, given)
        assert (result is copy) == inplace
        positions = torch.arange(5) + torch.as_tensor(given).view(-1, 1)
        assert_same(result, turned(x, angles[positions], interleaved), x)
    starts = torch.tensor([0, 3, 10], dtype=torch.int32)
    result = apply_rotary(x.flatten(0, 1).clone(), *tables, offsets, starts, 7, interleaved, inplace, conjugate=True)
    assert_same(result, turned(x.flatten(0, 1), -angles[[4, 5, 6, *range(1, 8)]], interleaved), x)
    result = rotary.apply_rotary_emb_torch(x, *(table[:5] for table in tables), interleaved)
    assert_same(result, turned(x, angles[:5], interleaved), x)


def test_rotary_embedding():
    qkv, layer = torch.randn(2, 5, 3, 2, 8, requires_grad=True), rotary.RotaryEmbedding(6, base=100)
    angles = torch.arange(2, 7)[:, None] * 100 ** -(torch.arange(3).double() / 3)
    q, k = (turned(qkv[:, :, n], angles, False) for n in (0, 1))
    wanted = torch.stack((q, k, qkv[:, :, 2]), 2)
    q, kv = layer(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), 2)
    torch.testing.assert_close(torch.cat((q.unsqueeze(2), kv), 2), wanted.float())
    assert_same(layer(qkv.clone(), seqlen_offset=2), wanted, qkv)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swiglu(dtype):
    x, y = (torch.randn(40, dtype=dtype, requires_grad=True) for _ in range(2))
    wide = x.double()
    assert_same(swiglu(x, y), wide * y / (1 + (-wide).exp()), x, y)


@pytest.mark.parametrize("packed", [False, True])
def test_the_swiglu_layer(packed):
    layer, x = ops.SwiGLU(4, 6, 5, _pack_weights=packed), torch.randn(2, 3, 4, requires_grad=True)
    saved = {name: tensor.double() for name, tensor in layer.state_dict().items()}

    def linear(name, x):
        return x.double() @ saved[f"{name}.weight"].T + saved[f"{name}.bias"]

    gate, value = linear("w12", x).split(6, -1) if packed else (linear("w1", x), linear("w2", x))
    assert_same(layer(x), linear("w3", gate * gate.sigmoid() * value), x)


def test_indexing():
    x, source, scaling = (torch.randn(shape, requires_grad=True) for shape in [(4, 2, 3), (2, 2, 3), (3,)])
    index, copy = torch.tensor([3, 1]), x.clone()
    assert ops.scaled_index_add(copy, index, source, scaling, 0.5) is copy
    added = 0.5 * source.double() * scaling
    assert_same(copy, torch.stack((x[0], x[1] + added[1], x[2], x[3] + added[0])), x, source, scaling)
    result = ops.index_select_cat([x[:, 0], source[0]], [index, torch.tensor([1])])
    assert_same(result, torch.cat((x[3, 0], x[1, 0], source[0, 1])), x, source)
