"""Dropout. `check_exact` knows which weights must be dropped, so every back end is held to the same ones."""

import functools
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn
from exactness import assert_exact, run_both_ways
from philox import next_dropout_factors, philox
from rigs import CPU, HOPPER, HOPPER_FLOAT16, MMA, MMA_FLOAT32, T4, USUAL, on, on_each_backend


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ([0] * 4, [0] * 2, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]),
    ],
)
def test_the_reference_gives_the_known_answers_of_philox(counter, key, words):
    assert list(philox(counter, key)) == words


def kept_weights(rig, batch, heads, queries, keys, dropout_p, backend):
    """Equal weights and identity values make the output show which weights were kept."""
    query, key, _ = map(torch.zeros_like, rig.inputs(batch, heads, queries, keys))
    values = torch.eye(keys, dtype=rig.dtype, device=rig.device).split(64, 1)
    seed, outputs = int(torch.randint(2**31, ())), []
    for value in values:
        torch.manual_seed(seed)
        outputs.append(anyattn.attention(query, key, value, dropout_p=dropout_p, backend=backend))
    return torch.cat(outputs, 3) != 0


@on(*USUAL, MMA_FLOAT32, T4)
def test_drops_the_weights_that_sliced_drops(rig):
    def kept(backend):
        torch.manual_seed(1)
        return kept_weights(rig, 2, 3, 150, 192, 0.3, backend)

    ours = kept(rig.backend)
    assert torch.equal(ours, kept("sliced"))
    assert ours.float().mean().item() == pytest.approx(0.7, abs=0.01)


@on(*USUAL, MMA_FLOAT32, T4)
@pytest.mark.parametrize(("queries", "keys", "dropout_p"), [(203, 333, 0.1), (9, 270, 0.5), (300, 23, 0.9)])
def test_forward_and_backward_drop_the_same_weights(rig, queries, keys, dropout_p):
    inputs = rig.inputs(2, 4, queries, keys, kv_heads=2)
    rig.check(*inputs, dropout_p=dropout_p, enable_gqa=True, lse_gradient=True)


@on(HOPPER, in_turn=(HOPPER_FLOAT16, MMA))
@pytest.mark.parametrize("head_size", [40, 80, 96, 128, 160])
def test_each_kind_of_tile(rig, head_size):
    rig.check(*rig.inputs(1, 2, 330, 530, head_size), dropout_p=0.2)


@pytest.mark.parametrize("boolean", [True, False])
def test_with_a_dense_mask(rig, boolean):
    mask = rig.keep(2, 150, 400) if boolean else rig.randn(2, 150, 400)
    rig.check(*rig.inputs(1, 2, 150, 400), mask, dropout_p=0.25)


def test_with_a_mask_and_causal(rig):
    rig.check(*rig.inputs(2, 2, 150, 170), rig.keep(2, 1, 1, 170), dropout_p=0.25, is_causal=True)


@on_each_backend
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_drops_the_same_weights_again(rig, use_reentrant):
    attend = functools.partial(anyattn.attention, dropout_p=0.25, backend=rig.backend)
    inputs, grad_output = [tensor.requires_grad_() for tensor in rig.inputs(2, 2, 70, 150)], rig.randn(2, 2, 70, 64)
    factors = next_dropout_factors((2, 2, 70, 150), 0.25, rig.device)
    output = checkpoint(attend, *inputs, use_reentrant=use_reentrant)
    rig.randn(5)  # the generator moves on
    output.backward(grad_output)
    results = {f"grad_{name}": leaf.grad for name, leaf in zip(("query", "key", "value"), inputs, strict=True)}
    assert_exact({"output": output.detach(), **results}, inputs, grad_output, dropout_factors=factors)


@on_each_backend
def test_follows_torchs_generator(rig):
    attend = functools.partial(anyattn.attention, *rig.inputs(1, 2, 30, 150), dropout_p=0.5, backend=rig.backend)
    torch.manual_seed(3)
    first, second = attend(), attend()
    assert not torch.equal(first, second)
    torch.manual_seed(3)
    assert torch.equal(attend(), first)
    assert torch.equal(attend(), second)


@on_each_backend
def test_dropping_everything_gives_zeros(rig):
    inputs, grad_output = rig.inputs(1, 2, 30, 150), rig.randn(1, 2, 30, 64)
    results = run_both_ways(*inputs, grad_output, dropout_p=1, backend=rig.backend)
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("dropout_p", [0.01, 0.1, 0.5, 0.9])
def test_looks_independent(dropout_p):
    kept = kept_weights(CPU, 2, 2, 512, 512, dropout_p, None).double()
    noise = (kept - (1 - dropout_p)) / math.sqrt(dropout_p * (1 - dropout_p))
    rows = noise * noise.roll(1, 2)
    neighbours = [noise * noise.roll(step, axis) for step, axis in [(1, 0), (1, 1), (1, 2), (1, 3), (8, 2), (8, 3)]]
    for standardised in noise, *neighbours, rows * rows.roll(1, 3):
        assert standardised.mean().abs() < 6 / math.sqrt(noise.numel())
    for axis in 2, 3:
        assert noise.sum(axis).var() / 512 == pytest.approx(1, abs=0.15)
