"""When a GPU reuses a `mask_mod`'s bit tiles. The CPU stands in for it."""

import copy
import gc
import types

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import anyattn
from anyattn import sparse
from anyattn._attention import blocks, first_call, kept_tiles
from block_masks import dense_of, make_mask
from exactness import assert_exact
from rigs import CPU


@pytest.fixture(autouse=True)
def device(monkeypatch):
    state = types.SimpleNamespace(stream=0, capturing=False)
    monkeypatch.setattr(blocks, "_can_read", lambda _: False)
    monkeypatch.setattr(blocks, "_keeps_tiles", lambda _: True)
    monkeypatch.setattr(blocks, "_FEWEST_KEPT_SCORES", 0)
    monkeypatch.setattr(kept_tiles, "_stream_state", lambda _: (state.stream, state.capturing))
    return state


def partial_mask(mask_mod):
    return make_mask(torch.rand(1, 2, 3, 3) < 0.7, None, (32, 32), (70, 70), mask_mod)


def tiles_of(mask):
    """Checks a call, and gives the tiles of the next."""
    inputs = CPU.inputs(1, 2, 70, 70, 8)
    for backend in "cpu", "sliced":
        assert_exact({"output": anyattn.attention(*inputs, mask, backend=backend)}, (*inputs, dense_of(mask, 1, 2)))
    return first_call(*inputs, mask).tiles


def test_new_lists_share_the_tiles_until_a_number_changes(device):
    settings = {"reach": 9}

    def mask_mod(sample, head, query, key):
        return (query - key).abs() <= settings["reach"]

    tiles = tiles_of(partial_mask(mask_mod))
    assert len(tiles) == 9 and tiles_of(partial_mask(mask_mod)) is tiles
    settings["reach"] = 20
    assert (later := tiles_of(partial_mask(mask_mod))) is not tiles
    device.stream = 1
    assert tiles_of(partial_mask(mask_mod)) is not later


def test_a_captured_tensor_may_change_or_be_replaced():
    held = [torch.arange(70) // 9]
    mask = partial_mask(lambda sample, head, query, key: held[0][query] + head >= held[0][key])
    for change in (
        lambda: held[0][:30].neg_(),
        lambda: held[0].data.neg_(),
        lambda: setattr(held[0], "data", held[0].flip(0)),
        lambda: held.insert(0, held[0] % 2),
    ):
        tiles = tiles_of(mask)
        assert tiles_of(mask) is tiles
        change()
        assert tiles_of(mask) is not tiles
    assert tiles_of(mask) is not tiles_of(copy.copy(mask))


def test_graphs_and_inference_mode_keep_only_what_cannot_change(device):
    limit = torch.tensor(40)
    captures = create_block_mask(lambda b, h, query, key: key < limit, None, None, 70, 70, "cpu", 32)
    with torch.inference_mode():
        frames, limit = sparse.causal_frames(7, 10, block_size=32), limit.clone()
        assert tiles_of(captures) is not tiles_of(captures)
        assert tiles_of(frames) is tiles_of(frames)
    limit, tiles = limit.clone(), tiles_of(frames)
    assert not tiles.is_inference()
    tiles_of(captures)
    device.stream, device.capturing = 1, True
    assert tiles_of(captures) is not tiles_of(captures)
    assert tiles_of(frames) is tiles


def test_tiles_go_with_their_mask_mod():
    gc.collect()
    before, mask = len(kept_tiles._kept), partial_mask(lambda sample, head, query, key: query >= key)
    tiles_of(mask)
    assert len(kept_tiles._kept) == before + 1
    del mask
    gc.collect()
    assert len(kept_tiles._kept) == before


def test_narrow_lists_get_a_tile_for_each_entry(monkeypatch):
    monkeypatch.setattr(blocks, "_KEEPING_GAIN", 1)
    mask = partial_mask(lambda sample, head, query, key: query >= key)
    mask.kv_indices, mask.kv_num_blocks = mask.kv_indices[..., :1], mask.kv_num_blocks.clamp(max=1)
    assert len(tiles_of(mask)) == 6
