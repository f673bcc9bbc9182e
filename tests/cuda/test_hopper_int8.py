"""The steps and the schedule of Hopper's 8-bit forward."""

import math
from dataclasses import replace

import pytest
import torch

import anyattn
from eight_bits import assert_within
from exactness import poisoned
from rigs import HOPPER_FP8, HOPPER_INT8, on

pytestmark = on(HOPPER_INT8, HOPPER_FP8, replace(HOPPER_INT8, dtype=torch.float16))


def check(rig, *inputs, kind="normal", **options):
    with poisoned():
        output, lse = anyattn.attention(*inputs, return_lse=True, **rig.options, **options)
    assert_within({"output": output, "lse": lse}, inputs, precision=rig.precision, kind=kind, **options)


@pytest.mark.parametrize("rise", [2, 4, 12, 25])
def test_a_reference_that_rises_after_a_flush(rig, rise):
    """The rises lie on both sides of what FP8, float16 and bfloat16 weights have room for."""
    query, key, value = rig.inputs(1, 2, 200, 2900, 128)
    query[..., 0], key[..., 0] = 0, 0
    query[:, :, ::3, 0], key[:, :, 2300:, 0] = math.sqrt(rise * math.sqrt(128)), math.sqrt(rise * math.sqrt(128))
    check(rig, query, key, value, kind="spread_4")


@pytest.mark.parametrize("tokens", [(4300, 2100), (3000, 130), (2200, 64)])
def test_blocks_that_take_several_work_tiles(rig, tokens):
    """Their last waves are shared out among two and three blocks, or not at all."""
    check(rig, *rig.inputs(1, 14, *tokens, 128))
