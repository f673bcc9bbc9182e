"""What is particular to `sliced`: its slices."""

import itertools
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anyattn
from anyattn._attention import sliced as _sliced
from exactness import assert_exact, check_exact, check_packed


@settings(max_examples=80)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 20), st.integers(1, 20)),
    scores=st.integers(1, 1500),
    mask_axes=st.tuples(*[st.booleans()] * 4),
    window=st.none() | st.tuples(st.integers(-1, 5), st.integers(-1, 5)),
    is_causal=st.booleans(),
    dropout_p=st.sampled_from([0, 0.3]),
)
def test_any_slicing(sizes, scores, mask_axes, window, is_causal, dropout_p):
    batch, kv_heads, group, queries, keys = sizes
    full = (batch, kv_heads * group, queries, keys)
    mask = torch.randn([size if kept else 1 for size, kept in zip(full, mask_axes, strict=True)]).requires_grad_()
    inputs = torch.randn(*full[:3], 5), torch.randn(batch, kv_heads, keys, 5), torch.randn(batch, kv_heads, keys, 3)
    options = {"window": window, "is_causal": is_causal, "softcap": 3.0, "dropout_p": dropout_p, "enable_gqa": True}
    with mock.patch.object(_sliced, "CPU_SCORES", scores):
        check_exact(*inputs, mask, backend="sliced", lse_gradient=True, **options)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_nan_in_a_hidden_key_reaches_no_gradient(softcap):
    query, key, value, grad_output = torch.randn(4, 1, 2, 20, 8)
    keep = torch.rand(1, 20) < 0.7
    leaves = [tensor.requires_grad_() for tensor in (query, key.masked_fill(~keep.mT, math.nan), value)]
    anyattn.attention(*leaves, keep, softcap=softcap, backend="sliced").backward(grad_output)
    results = dict(zip(("grad_query", "grad_key", "grad_value"), (leaf.grad for leaf in leaves), strict=True))
    assert_exact(results, (query, key, value, keep), grad_output, softcap=softcap)


@pytest.fixture(params=[True, False], ids=["offsets_read", "offsets_unread"])
def readable(request, monkeypatch):
    """Off the CPU, and while tracing, the offsets cannot be read."""
    monkeypatch.setattr(_sliced, "is_eager", lambda _: request.param)
    monkeypatch.setattr(_sliced, "CPU_SCORES", 300)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (3, 2), "dropout_p": 0.3, "softcap": 3.0}])
def test_packed_sequences(readable, options):
    starts = torch.tensor([2, 2, 20, 21, 30, 50]), torch.tensor([1, 6, 15, 40, 40, 58])
    inputs = torch.randn(1, 4, 55, 8), *torch.randn(2, 1, 2, 60, 8)
    check_packed(*inputs, *starts, backend="sliced", lse_gradient=True, **options)


@pytest.mark.parametrize("poison", [math.nan, math.inf, 3e38])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_one_packed_sequence_spoils_no_other(readable, poison, softcap):
    starts = torch.tensor([0, 20, 50])

    def attend(*inputs):
        return anyattn.attention_varlen(*inputs, starts, starts, softcap=softcap, return_lse=True, backend="sliced")

    def results(tensors):
        (output, lse), pull = torch.func.vjp(attend, *tensors[:3])
        _, (tangent, of_lse) = torch.func.jvp(attend, tensors[:3], tensors[3:6])
        return output, lse.T, tangent, of_lse.T, *pull((tensors[6], tensors[7][..., 0].T))

    clean = torch.randn(8, 60, 2, 8)
    wanted = results(clean.unbind())
    for index, token in itertools.product(range(8), (30, 55)):
        spoilt = clean.clone()
        spoilt[index, token] = poison
        found = results(spoilt.unbind())
        others = torch.arange(60) < 20 if token == 30 else torch.arange(60) >= 0
        others[50:] = True
        assert all(torch.equal(a[others], b[others]) for a, b in zip(found, wanted, strict=True)), (index, token)
        assert token == 55 or math.isfinite(poison) or not all(result[20:50].isfinite().all() for result in found)


def test_work_follows_the_lengths_of_packed_sequences():
    tokens, starts = torch.randn(640, 1, 8, requires_grad=True), torch.arange(0, 641, 10)
    with mock.patch.object(_sliced, "_weights", wraps=_sliced._weights) as spy:
        anyattn.attention_varlen(tokens, tokens, tokens, starts, starts, backend="sliced").sum().backward()
    sizes = [[x[2].stop - x[2].start for x in call.args[1][:2]] for call in spy.call_args_list]
    assert sum(map(math.prod, sizes)) == 2 * 64 * 10 * 10


@pytest.mark.parametrize("offsets", [[0, 7, 4, 10], [0, 4, 4, 20], [-3, 4, 4, 10], [0, 4, 4, 2**32 + 4]], ids=str)
def test_bad_offsets_that_cannot_be_read_give_nan(offsets):
    tokens, good, bad = torch.randn(10, 2, 8, requires_grad=True), torch.tensor([0, 4, 7, 10]), torch.tensor(offsets)
    for starts in (good, bad), (bad, good):
        output = torch.func.functionalize(anyattn.attention_varlen)(tokens, tokens, tokens, *starts)
        assert output.isnan().all() and torch.autograd.grad(output.sum(), tokens)[0].isnan().all()


def test_device_with_no_fused_back_end():
    inputs = [torch.empty(2, 3, 10, 8, device="meta", requires_grad=True) for _ in range(3)]
    anyattn.attention(*inputs).sum().backward()
    assert anyattn.stats() == {("sliced", "exact"): 1}
    assert all(tensor.grad.is_meta and tensor.grad.shape == tensor.shape for tensor in inputs)
