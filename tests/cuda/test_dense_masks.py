"""The forms in which the GPU reads a dense mask: bit tiles, biases in shared memory, and the caller's own elements."""

import math

import pytest
import torch

from exactness import run_both_ways
from rigs import HOPPER, HOPPER_FLOAT16, MMA, MMA_FLOAT32, T4, T4_BFLOAT16, mma, on

KINDS = ["boolean", "bias"]


def random_mask(rig, kind, *shape):
    keep = rig.keep(*shape)
    bias = (2 * torch.randn(shape, device=rig.device)).masked_fill(~keep, -math.inf)
    return {"boolean": keep, "bias": bias.to(rig.dtype), "float32": bias}[kind]


def with_blocks(mask):
    """Gives it hidden tiles, tiles that it leaves alone, and rows that see nothing for a long time or at all."""
    hidden, shown = (False, True) if mask.dtype == torch.bool else (-math.inf, 0)
    mask[..., :400, 250:660] = shown
    mask[..., 380:, :520] = mask[..., 70:75, :] = hidden
    return mask


@on(HOPPER, MMA)
@pytest.mark.parametrize("kind", [*KINDS, "float32"])
def test_any_alignment_and_broadcast(rig, kind):
    inputs = rig.inputs(2, 3, 200, 592)
    wide = random_mask(rig, kind, 2, 3, 200, 624)
    for mask in wide[..., :592], wide[..., 3:595], wide[:1, :, :, 16:608], wide[:, :1, :, 8:600], wide[0, 0, :, :592]:
        rig.check(*inputs, mask)
    rig.check(*inputs, random_mask(rig, kind, 3, 592, 200).mT)
    rig.check(*rig.inputs(2, 3, 131, 231), random_mask(rig, kind, 2, 1, 131, 231))


@on(HOPPER, in_turn=(MMA, HOPPER_FLOAT16, T4, mma(torch.bfloat16, 86), MMA_FLOAT32, T4_BFLOAT16, MMA))
@pytest.mark.parametrize(
    ("kind", "head_size"),
    [*((kind, size) for size in (128, 40, 80, 160, 256) for kind in KINDS), ("float32", 128), ("float32", 192)],
)
def test_hidden_plain_and_partial_tiles(rig, kind, head_size):
    mask = with_blocks(random_mask(rig, kind, 1030, 1100))
    rig.check(*rig.inputs(1, 14, 1030, 1100, head_size), mask, lse_gradient=True)


@on(HOPPER, MMA)
@pytest.mark.parametrize("kind", KINDS)
def test_under_a_band_in_deterministic_mode(rig, kind):
    mask = with_blocks(random_mask(rig, kind, 1030, 1100))
    rig.check(*rig.inputs(1, 8, 1030, 1100), mask, window=(500, 300), deterministic=True)


@on(HOPPER, MMA)
@pytest.mark.parametrize("kind", KINDS)
def test_short_windows(rig, kind):
    rig.check(*rig.inputs(100, 6, 49, 49, 32), random_mask(rig, kind, 6, 49, 49))


@on(HOPPER, MMA)
def test_a_large_bias_that_the_batch_shares(rig):
    """The forward then takes the heads in another order."""
    rig.check(*rig.inputs(3, 25, 400, 520), random_mask(rig, "bias", 1, 25, 400, 520))


@on(HOPPER, MMA)
@pytest.mark.parametrize("kind", KINDS)
def test_masks_that_a_copy_would_outgrow(rig, kind):
    inputs = rig.inputs(1, 2, 200, 600)
    rig.check(*inputs, random_mask(rig, kind, 799).as_strided((200, 600), (1, 1)))
    rig.check(*inputs, random_mask(rig, kind, 200, 1))


@on(HOPPER, MMA)
def test_biases_that_rise_fall_and_jump(rig):
    """A later tile may outweigh the reference that the first one set."""
    inputs = rig.inputs(1, 2, 200, 592)
    distance = torch.arange(592, device=rig.device) - 3 * torch.arange(200, device=rig.device)[:, None]
    for bias in -0.5 * distance.abs(), 200.0 * (distance == 150), -3000.0 * (distance < 0):
        rig.check(*inputs, bias.to(rig.dtype))


@on(HOPPER, MMA)
@pytest.mark.parametrize("kind", KINDS)
def test_any_sign_of_the_scale(rig, kind):
    for scale in -0.1, 0.0:
        rig.check(*rig.inputs(1, 2, 200, 592), random_mask(rig, kind, 200, 592), scale=scale)


@on(HOPPER, MMA)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_key_that_a_bias_hides_from_some_queries_leaves_them_alone(rig, poison):
    query, key, value = rig.inputs(1, 2, 200, 592)
    grad_output, bias = rig.randn(1, 2, 200, 64), rig.randn(200, 592)
    bias[:150, 300] = -math.inf
    wanted = rig.check(query, key, value, bias, grad_output=grad_output)
    key[:, :, 300] = poison
    results = run_both_ways(query, key, value, grad_output, bias, **rig.options)
    for name in "output", "grad_query":
        torch.testing.assert_close(results[name][:, :, :150], wanted[name][:, :, :150], rtol=0.02, atol=4e-3)
        assert results[name][:, :, 150:].isnan().any(-1).all()
