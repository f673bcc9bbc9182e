"""The builders of anyattn.sparse, against their definitions."""

import itertools

import pytest
import torch

import anyattn
from anyattn import sparse
from block_masks import dense_of, spread
from exactness import assert_exact
from rigs import CPU


def check(mask, wanted, inputs=None):
    """The lists by key, which compiled FlexAttention's backward reads, must be those that torch derives."""
    assert torch.equal(*torch.broadcast_tensors(dense_of(mask), wanted))
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    derived = type(mask).from_kv_blocks(*lists, mask.BLOCK_SIZE, mask.mask_mod, mask.seq_lengths)
    for name in "q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices":
        assert torch.equal(getattr(mask, name), getattr(derived, name))
    inputs = inputs or CPU.inputs(1, 2, *mask.seq_lengths, 8)
    output = anyattn.attention(*inputs, mask, enable_gqa=True)
    assert_exact({"output": output}, (*inputs, wanted), enable_gqa=True)


def pooled(query, key):
    query, key = (torch.stack([part.mean(2) for part in x.double().split(16, 2)], 2) for x in (query, key))
    return query @ key.repeat_interleave(2, 1).mT


@pytest.mark.parametrize("k", [1, 3, 99])
def test_top_k(k):
    inputs = CPU.inputs(2, 4, 70, 100, 8, kv_heads=2)
    scores = pooled(*inputs[:2])
    chosen = (scores[..., None, :] > scores[..., None]).sum(-1) < k
    with torch.autocast("cpu"):
        mask = sparse.top_k(*inputs[:2], k, block_size=16)
    check(mask, spread(chosen, (16, 16), (70, 100)), inputs)


@pytest.mark.parametrize("p", [1e-9, 0.6, 1])
def test_top_p(p):
    inputs = CPU.inputs(2, 4, 90, 90, 8, kv_heads=2)
    weights = (pooled(*inputs[:2]) * 9).softmax(-1)
    chosen = (weights[..., None, :] * (weights[..., None, :] > weights[..., None])).sum(-1) < p
    always = sparse.causal_frames(6, 15, past=0, block_size=16)
    mask = sparse.top_p(*inputs[:2], p, block_size=16, always=always, scale=9)
    check(mask, spread(chosen | always.to_dense().bool(), (16, 16), (90, 90)), inputs)


def test_choosing_reads_no_value():
    query = torch.empty(1, 2, 200, 8, device="meta")
    for mask in sparse.top_k(query, query, 2), sparse.top_p(query, query, 0.5):
        assert mask.full_kv_indices.shape == (1, 2, 4, 4)


@pytest.mark.parametrize(
    ("grid", "window", "tile"),
    [((4, 8, 6), (1, 3, 2), (2, 2, 2)), ((5, 7, 9), (3, 1, 3), (2, 3, 2)), ((1, 3, 9), (3, 3, 1), (4, 4, 4))],
)
def test_window_3d(grid, window, tile):
    order, mask = sparse.tile_order(grid, tile), sparse.window_3d(grid, window, tile)
    assert sorted(order.tolist()) == list(range(len(order)))
    tiles = (torch.tensor(list(itertools.product(*map(range, grid)))) // torch.tensor(tile))[order]
    window = torch.tensor(window)
    first = torch.minimum(tiles - window // 2, tiles.amax(0) + 1 - window).clamp(min=0)[:, None]
    check(mask, ((tiles >= first) & (tiles < first + window)).all(-1))
    assert mask.kv_num_blocks.any() == (grid != (4, 8, 6)), "whole tiles make full blocks"


@pytest.mark.parametrize(("tokens", "chunk", "past"), [(32, 1, None), (25, 2, 1), (3, 1, 0)])
def test_causal_frames(tokens, chunk, past):
    chunks = torch.arange(7 * tokens) // tokens // chunk
    age = chunks[:, None] - chunks
    mask = sparse.causal_frames(7, tokens, chunk=chunk, past=past, block_size=16)
    check(mask, (age >= 0) & (age <= (7 if past is None else past)))


def test_bad_arguments_are_named():
    query = torch.zeros(1, 2, 9, 8)
    for message, build in {
        "k is 0.1; it must be an integer": lambda: sparse.top_k(query, query, 0.1),
        "p is 90": lambda: sparse.top_p(query, query, 90),
        "block_size is 0": lambda: sparse.top_k(query, query, 1, block_size=0),
        r"and key \(2, 9, 8\)": lambda: sparse.top_k(query, query[0], 1),
        "always is for": lambda: sparse.top_k(query, query, 1, always=sparse.causal_frames(3, 3)),
        "three sizes": lambda: sparse.window_3d((8, 8), (1, 1, 1)),
        "a size of tile is 0": lambda: sparse.tile_order((8, 8, 8), (0, 1, 1)),
        "past is -1": lambda: sparse.causal_frames(3, 3, past=-1),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            build()
