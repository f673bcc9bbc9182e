"""Masks that hide with a finite bias and differ from query to query. Tiles are skipped only if no result changes."""

import pytest
import torch

import anyattn
from rigs import CPU, HOPPER, MMA, on

LONG = 1100  # enough for the GPU to look for such tiles
HEADS = 8  # and enough to repay that


@on(HOPPER, MMA)
@pytest.mark.parametrize("hidden", [-10, -10000, "lowest"])
@pytest.mark.parametrize("window", [None, (40, 40)], ids=["open", "window"])
def test_rows_with_only_low_entries_keep_them(rig, hidden, window):
    """Those are the rows from 700 to 710 and, under the window, the first sample's from 340 on."""
    query, key, value = rig.inputs(2, HEADS, LONG, LONG)
    keep = torch.ones(2, 1, LONG, LONG, dtype=torch.bool, device=rig.device).tril()
    keep[0, :, :, 300:] = keep[:, :, 700:710] = False
    bias = torch.finfo(rig.dtype).min if hidden == "lowest" else hidden
    mask = torch.zeros_like(keep, dtype=rig.dtype).masked_fill(~keep, bias)
    rig.check(query, key, value, mask, window=window)


@on(CPU, HOPPER, MMA)
def test_a_huge_score_outweighs_a_low_entry(rig):
    query, key, value = rig.inputs(1, rig.size(gpu=HEADS, cpu=1), LONG, LONG)
    query[..., 0] = key[..., 0] = 0
    query[0, 0, 5, 0], key[0, 0, 1000, 0] = 16, 10000
    mask = torch.full((LONG, LONG), -10000, dtype=rig.dtype, device=rig.device).triu(1)
    results = rig.check(query, key, value, mask)
    torch.testing.assert_close(results["output"][0, 0, 5], value[0, 0, 1000])


@on(HOPPER, MMA)
def test_tiles_of_low_entries_are_never_read(rig):
    query, key, value = rig.inputs(1, HEADS, LONG, LONG)
    mask = torch.randn(LONG, LONG, device=rig.device).to(rig.dtype)
    mask[:, 200:] = -10000
    clean = rig.check(query, key, value, mask)["output"]
    value[:, :, 600:] = torch.nan
    assert torch.equal(anyattn.attention(query, key, value, mask, backend=rig.backend), clean)
