"""mma gives small calls small tiles, and most tests are small. These have enough heads for the tiles of a full card."""

import re

import pytest
import torch

from anyattn._attention.explain import explain_for
from rigs import LATER_CARDS, MMA, MMA_FLOAT16, T4, on

MANY_HEADS = 8, 12, 333, 721


def queries_in_a_tile(architecture, batch, heads, queries, keys, head_size):
    tensors = [torch.empty(batch, heads, n, head_size, dtype=torch.half, device="meta") for n in (queries, keys, keys)]
    return int(re.search(r"tiles of (\d+) queries", str(explain_for(architecture, *tensors, backend="mma")))[1])


@pytest.mark.parametrize("head_size", [40, 64, 128])
def test_calls_that_leave_the_card_idle_take_smaller_tiles(head_size):
    assert queries_in_a_tile(90, 1, 4, 1024, 1024, head_size) == 64
    assert queries_in_a_tile(90, *MANY_HEADS, head_size) == 128
    assert queries_in_a_tile(86, 1, 8, 1024, 1024, head_size) > 64  # it has 28 multiprocessors


@on(MMA, in_turn=(MMA_FLOAT16, LATER_CARDS[0], T4, LATER_CARDS[1]))
@pytest.mark.parametrize(
    ("head_size", "feature"),
    [
        *((size, "causal") for size in (40, 72, 256)),
        *((size, "key mask") for size in (64, 128, 192)),
        *((size, feature) for size in (128, 256) for feature in ("boolean mask", "bias")),
        (64, "dropout"),
    ],
)
def test_the_tiles_of_a_full_card(rig, head_size, feature):
    options = {
        "causal": {"is_causal": True},
        "key mask": {"attn_mask": rig.keep(8, 1, 1, 721)},
        "boolean mask": {"attn_mask": rig.keep(333, 721)},
        "bias": {"attn_mask": rig.randn(333, 721)},
        "dropout": {"dropout_p": 0.2},
    }[feature]
    rig.check(*rig.inputs(*MANY_HEADS, head_size), **options)


@on(MMA, LATER_CARDS[0])
@pytest.mark.parametrize("feature", ["deterministic", "one key tile", "packed"])
def test_paired_warps(rig, feature):
    """They take two steps of 32 queries at a time, and here there is an odd number of steps."""
    inputs = rig.inputs(1, 3, 333, 50 if feature == "one key tile" else 721, 256)
    if feature == "packed":
        rig.check_packed(*inputs, rig.starts(0, 100, 333), rig.starts(0, 300, 721))
    else:
        rig.check(*inputs, deterministic=feature == "deterministic")
