"""Inputs that turn the 8-bit forwards away from their quick step, which takes the scores as integers."""

import math

import pytest
import torch

import anyattn
from rigs import QUANTISED_CARDS, QUANTISED_ON_SM90, on

pytestmark = on(*QUANTISED_ON_SM90, *QUANTISED_CARDS[:2])


@pytest.mark.parametrize("scale", [-0.09, 0])
def test_a_scale_that_is_not_positive(rig, scale):
    rig.check(*rig.inputs(1, 2, 256, 1024, 128), scale=scale, floor=1e-7)


def test_runs_of_keys_that_share_no_scale(rig):
    query, key, value = rig.inputs(1, 2, 256, 1024, 128)
    key[:, :, 70::200] /= 50
    rig.check(query, key, value)


def test_a_late_key_far_above_the_rest(rig):
    """Its weight against the earlier reference is beyond float32."""
    query, key, value = rig.inputs(1, 2, 256, 1024, 128)
    query[..., 0], key[..., 0] = 30, 0
    key[:, :, 900, 0] = 50
    output = anyattn.attention(query, key, value, **rig.options)
    torch.testing.assert_close(output, value[:, :, 900:901].expand_as(output), rtol=0.07, atol=0.03)


def test_a_query_with_a_nan_spoils_only_its_own_row(rig):
    query, key, value = rig.inputs(1, 1, 256, 1024, 128)
    query[0, 0, 3, 5] = math.nan
    spoilt = anyattn.attention(query, key, value, **rig.options).isnan()
    assert spoilt[0, 0, 3].all()
    assert spoilt.sum() == 128
