"""Attention and training on several ranks. The checks themselves are in the modules that the ranks run."""

import sys

import pytest
import torch
import torch.distributed as dist

if not dist.is_available() or sys.platform == "win32":
    pytest.skip("needs torch.distributed and fork", allow_module_level=True)

from anyattn.distributed import attention
from anyattn.distributed._ulysses import key_head_copies
from ranks import assert_passed, launch


def test_two_and_four_ranks_and_the_loss_of_one(tmp_path):
    deaths = ("death_in_a_ring_forward", 2), ("death_in_a_ring_backward", 4), ("death_in_ulysses", 4)
    jobs = ("attention_and_training", 2), ("attention_and_training", 4), *deaths
    two, four, *losses = launch(tmp_path, "ranks_attention", *jobs)
    assert_passed(two)
    assert_passed(four)
    for *errors, dead in losses:
        assert dead is None
        assert all(error and "timed out" not in error.lower() for error in errors), errors


def test_diffusers_context_parallelism_and_the_manual(tmp_path):
    pytest.importorskip("diffusers", minversion="0.43")
    for results in launch(tmp_path, "ranks_diffusers", ("models", 2), ("models", 4), ("manual", 4)):
        assert_passed(results)


@pytest.mark.gpu
def test_two_ranks_on_one_gpu(tmp_path):
    assert_passed(*launch(tmp_path, "ranks_attention", ("on_one_gpu", 2), gpu=True))


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        ({}, ValueError, "neither.*init_process_group"),
        ({"ring": 2}, TypeError, "ring is 2; it must be a process group"),
    ],
)
def test_a_group_is_needed(groups, error, message):
    with pytest.raises(error, match=message):
        attention(*torch.randn(3, 1, 2, 4, 8), **groups)


@pytest.mark.parametrize(
    ("heads", "key_heads", "ranks", "copies"),
    [(12, 12, 8, 1), (32, 8, 4, 1), (32, 2, 8, 4), (3, 1, 2, 3), (0, 0, 2, 1)],
)
def test_key_heads_are_copied_only_to_spread_the_work(heads, key_heads, ranks, copies):
    assert key_head_copies(heads, key_heads, ranks) == copies
