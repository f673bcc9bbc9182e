"""`attention_varlen`."""

import math

import pytest
import torch

import anyattn
from exactness import poisoned, run_both_ways
from rigs import MMA_FLOAT32, T4, USUAL, on, on_each_backend


@on(*USUAL, MMA_FLOAT32, T4)
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (70, 9)}], ids=["open", "causal", "window"])
def test_sequences_see_only_their_own_keys(rig, options):
    starts = rig.starts(0, 1, 130, 137, 256, 420), rig.starts(0, 77, 78, 300, 384, 500)
    rig.check_packed(*rig.inputs(1, 2, 420, 500, kv_heads=1), *starts, lse_gradient=True, **options)


def test_many_short_sequences(rig):
    lengths = torch.randint(5, (2, 120), device=rig.device)
    starts = torch.nn.functional.pad(lengths.cumsum(1), (1, 0))
    rig.check_packed(*rig.inputs(1, 2, *starts[:, -1].tolist()), *starts)


@pytest.mark.parametrize("first", [0, 140])
def test_tokens_of_no_sequence_get_zeros(rig, first):
    starts = rig.starts(first, 144, 432, 944)
    results = rig.check_packed(*rig.inputs(1, rig.size(gpu=16, cpu=1), 946, 946), starts, starts)
    outside = [*range(first), 944, 945]
    assert (results.pop("lse")[:, :, outside] == -math.inf).all()
    assert not any(result[:, :, outside].any() for result in results.values())


def test_empty_sequences(rig):
    shrink = rig.size(gpu=1, cpu=16)
    query_starts, key_starts = rig.starts(0, 0, 1208, 2048, 2048), rig.starts(0, 2538, 4280, 5120, 8192)
    inputs = rig.inputs(1, 4, 2048 // shrink, 8192 // shrink, 256, kv_heads=1)
    results = rig.check_packed(*inputs, query_starts // shrink, key_starts // shrink)
    for gradient in results["grad_key"], results["grad_value"]:
        assert not gradient[:, :, : 2538 // shrink].any()
        assert not gradient[:, :, 5120 // shrink :].any()


def test_tiny_sequences_with_longest_lengths_as_tensors(rig):
    longest = {"max_seqlen_q": torch.tensor(1), "max_seqlen_k": torch.tensor(5)}
    starts = rig.starts(0, 1, 1, 2), rig.starts(0, 3, 3, 8)
    rig.check_packed(*rig.inputs(1, 9, 2, 8, kv_heads=3), *starts, is_causal=True, scale=1, **longest)


@pytest.mark.parametrize("starts", [(0,), (0, 0), (70, 70, 70)], ids=str)
def test_no_tokens_in_any_sequence(rig, starts):
    results = rig.check_packed(*rig.inputs(1, 2, 70, 70), rig.starts(*starts), rig.starts(*starts))
    assert not results["output"].any()


@on_each_backend
def test_offsets_may_be_strided_int64(rig):
    starts = rig.starts(0, 0, 30, 50, 70, 150).long().view(3, 2)
    rig.check_packed(*rig.inputs(1, 2, 70, 150), *starts.unbind(1))


@on_each_backend
@pytest.mark.parametrize("offsets", [[0, 7, 4, 10], [0, 4, 4, 20], [-3, 4, 4, 10], [0, 4, 4, 2**32 + 4]], ids=str)
def test_bad_offsets_raise_on_a_cpu_and_give_nan_elsewhere(rig, offsets):
    tokens = rig.randn(10, 2, 64).requires_grad_()
    good, bad = rig.starts(0, 4, 7, 10), torch.tensor(offsets, device=rig.device)
    for name, starts in {"cu_seqlens_q": (bad, good), "cu_seqlens_k": (good, bad)}.items():
        with pytest.raises(ValueError, match=name) if rig.device == "cpu" else poisoned():
            output = anyattn.attention_varlen(tokens, tokens, tokens, *starts, backend=rig.backend)
            assert output.isnan().all() and torch.autograd.grad(output.sum(), tokens)[0].isnan().all()


@on_each_backend
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_one_sequence_spoils_no_other(rig, poison):
    starts, clean = rig.starts(0, 20, 50), rig.randn(4, 60, 2, 64)

    def attend(query, key, value, _):
        return anyattn.attention_varlen(query, key, value, starts, starts, backend=rig.backend, deterministic=True)

    wanted = run_both_ways(*clean, attend=attend)
    for index in range(4):
        spoilt = clean.clone()
        spoilt[index, [30, 55]] = poison
        for name, result in run_both_ways(*spoilt, attend=attend).items():
            assert torch.equal(result[:20], wanted[name][:20]) and not result[50:].any(), (index, name)


TOKENS, STARTS = torch.zeros(6, 2, 8), torch.tensor([0, 2, 6])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": TOKENS[None]}, ValueError, r"query has shape \(1, 6, 2, 8\); packed"),
        ({"value": TOKENS[:5]}, ValueError, "same number of tokens, but have 6 and 5"),
        ({"cu_seqlens_q": [0, 2, 6]}, TypeError, "cu_seqlens_q is a list"),
        ({"cu_seqlens_k": STARTS.float()}, ValueError, "cu_seqlens_k is torch.float32; cast"),
        ({"cu_seqlens_k": STARTS[None]}, ValueError, r"cu_seqlens_k has shape \(1, 3\)"),
        ({"cu_seqlens_q": STARTS[:0]}, ValueError, r"cu_seqlens_q has shape \(0,\)"),
        ({"cu_seqlens_k": STARTS[:2]}, ValueError, "cu_seqlens_q has 3 entries and cu_seqlens_k 2"),
        ({"cu_seqlens_q": STARTS.to("meta")}, ValueError, "cu_seqlens_q is on meta but query is on cpu"),
        ({"attn_mask": None}, TypeError, "unexpected keyword argument 'attn_mask'"),
    ],
)
def test_bad_argument(change, error, message):
    arguments = {"query": TOKENS, "key": TOKENS, "value": TOKENS, "cu_seqlens_q": STARTS, "cu_seqlens_k": STARTS}
    with pytest.raises(error, match=message):
        anyattn.attention_varlen(**arguments | change)
