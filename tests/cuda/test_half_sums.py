"""The 8-bit forward of GeForce cards, which sums each tile of P V in float16."""

import math

import pytest
import torch

import anyattn
from anyattn._attention.explain import explain_for
from eight_bits import assert_within
from exactness import poisoned
from rigs import QUANTISED_CARDS, T4_BFLOAT16_INT8, on

on_geforce = on(T4_BFLOAT16_INT8, *QUANTISED_CARDS[1:])
in_turn_on_geforce = on(in_turn=(*QUANTISED_CARDS[1:], T4_BFLOAT16_INT8))
HALF_SUMS = "P V is summed in float16"


def plan(architecture, dtype=torch.float16, mask=None, precision="int8"):
    tensors = torch.empty(3, 1, 8, 4096, 128, dtype=dtype, device="meta")
    return str(explain_for(architecture, *tensors, mask, backend="mma", precision=precision))


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
def test_the_cards_that_gain_take_them(architecture):
    """The typical sm_75 card is a T4, which gains only as it has no products of bfloat16."""
    assert (HALF_SUMS in plan(architecture)) == (architecture in (86, 89, 120))
    assert (HALF_SUMS in plan(architecture, torch.bfloat16)) == (architecture not in (80, 90))
    assert HALF_SUMS not in plan(architecture, precision="exact")
    assert HALF_SUMS not in plan(architecture, mask=torch.empty(4096, 4096, dtype=torch.bool, device="meta"))


@pytest.mark.parametrize(("architecture", "kinds"), [(75, 2), (80, 1), (89, 2)])
def test_tune_is_offered_both_kinds_of_sums(architecture, kinds, monkeypatch):
    found = set()
    for number in range(1, 20):
        monkeypatch.setenv("ANYATTN_TUNE_FORWARD", str(number))
        found.add(HALF_SUMS in plan(architecture))
    assert len(found) == kinds


@on_geforce
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_weights_times_the_furthest_values_do_not_overflow(rig, sign):
    """A whole tile has them. Its scores rise from head to head, past where the reference has to follow."""
    query, key, value = rig.inputs(1, 64, 64, 4096, 128)
    query, key = torch.zeros_like(query), torch.zeros_like(key)
    query[..., 0] = 1
    key[:, :, 512:576, 0] = math.sqrt(128) * torch.linspace(2.3, 2.9, 64, device=rig.device)[:, None]
    value[:, :, 512:576] = sign * 3e4
    with poisoned():
        output = anyattn.attention(query, key, value, **rig.options)
    assert_within({"output": output}, (query, key, value), precision=rig.precision)


@on_geforce
@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_channels_of_any_size_keep_their_digits(rig, size):
    query, key, value = rig.inputs(1, 2, 256, 1024, 128)
    value[..., 64:] *= size
    with poisoned():
        output = anyattn.attention(query, key, value, **rig.options)
    for part in slice(0, 64), slice(64, 128):
        assert_within({"output": output[..., part]}, (query, key, value[..., part]), precision=rig.precision)


@in_turn_on_geforce
@pytest.mark.parametrize(("head_size", "value_size"), [(40, 40), (72, 72), (64, 7), (17, 200), (256, 256)])
def test_head_sizes(rig, head_size, value_size):
    rig.check(*rig.inputs(2, 2, 333, 721, head_size, value_size=value_size))


@on(*QUANTISED_CARDS[1:3])
def test_packed_sequences_of_unlike_sizes(rig):
    query, key, value = rig.inputs(1, 4, 450, 721, 128, kv_heads=2)
    value[:, :, 230:500] *= 1000
    query_starts, key_starts = rig.starts(0, 150, 300, 450), rig.starts(0, 230, 500, 721)
    output = rig.check_packed(query, key, value, query_starts, key_starts, is_causal=False)["output"]
    first = query[:, :, :150], key[:, :, :230], value[:, :, :230]
    assert_within({"output": output[:, :, :150]}, first, precision=rig.precision, enable_gqa=True)


@on(*QUANTISED_CARDS[1:3])
def test_the_keys_that_a_band_hides_leave_the_scales_alone(rig):
    query, key, value = rig.inputs(2, 4, 333, 721, 128, kv_heads=2)
    value[:, :, 333:] = 6e4
    rig.check(query, key, value, enable_gqa=True, is_causal=True)
