"""Strides, offsets and alignment of inputs, and the layout of results."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anyattn import _native
from anyattn._torch import libraries as _libraries
from exactness import check_exact
from layouts import strided_copy
from rigs import CPU_TARGETS, HOPPER, MMA, T4, Rig, on, on_each_backend


@given(
    expanded=st.lists(st.sets(st.integers(0, 1)), min_size=4, max_size=4),
    which=st.integers(0, 3),
    more=st.sets(st.integers(2, 3)),
)
def test_expanded_inputs_and_gradients(rig, expanded, which, more):
    """Only one tensor repeats along tokens or channels: with several, whole gradients are zero, and prove nothing."""

    def expand(tensor, axes):
        return tensor[tuple(slice(0, 1 if axis in axes else None) for axis in range(4))].expand(tensor.shape)

    expanded[which] |= more
    *inputs, grad_output = map(expand, [*rig.inputs(2, 3, 37, 75), rig.randn(2, 3, 37, 64)], expanded)
    rig.check(*inputs, grad_output=grad_output)


@pytest.mark.parametrize("head_size", [40, 72])
def test_slices_of_one_fused_projection(rig, head_size):
    rig.check(*rig.randn(2, 150, 3, 4, head_size).permute(2, 0, 3, 1, 4).unbind())


def test_overlapping_rows(rig):
    windows = rig.randn(1, 2, 150 + 63).unfold(2, 64, 1)
    rig.check(windows, windows, windows)


@on(*(Rig("cpu", "cpu", torch.bfloat16, target) for target in CPU_TARGETS), HOPPER, MMA, T4)
@pytest.mark.parametrize("tokens", [130, 258])
def test_offsets_past_32_bits(rig, tokens):
    memory = torch.empty(tokens, 2**24, dtype=rig.dtype, device=rig.device)
    views = memory[:, : 4 * 128].copy_(rig.randn(tokens, 4 * 128))[None, None].chunk(4, dim=3)
    rig.check(*views[:3], grad_output=views[3])


@on_each_backend
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2), (3, 2, 1, 0)], ids=str)
@pytest.mark.parametrize(("value_size", "padding"), [(64, 0), (64, 3), (128, 0)])
def test_results_are_dense_in_their_inputs_order(rig, order, value_size, padding):
    inputs = rig.inputs(2, 3, 10, 130, value_size=value_size)
    results = rig.check(*(strided_copy(tensor, order, (1, 1, 1, 1), padding, 0) for tensor in inputs))
    assert results.pop("lse").is_contiguous()
    for result in results.values():
        assert result.permute(*(axis for axis in order if axis != 3), 3).is_contiguous()


@on_each_backend
def test_results_of_broadcast_inputs_are_dense(rig):
    results = rig.check(*(tensor.expand(2, 3, -1, -1) for tensor in rig.inputs(1, 3, 10, 20)))
    del results["lse"]
    assert all(result.transpose(1, 2).is_contiguous() for result in results.values())


def test_lazily_negated_views():
    query, key, value, grad_output = (torch.randn(1, 2, 9, 8, dtype=torch.complex64).conj().imag for _ in range(4))
    assert query.is_neg()
    check_exact(query, key, value, grad_output=grad_output, backend="cpu")


@pytest.fixture
def _old_torch():
    """Before 2.10, torch has neither the DLPack C functions nor torch_parallel_for."""
    _native.bind_torch(0, None, _libraries.private, _libraries.locate_nvrtc)
    yield
    _libraries.bind_torch()


@on_each_backend
@pytest.mark.usefixtures("_old_torch")
def test_without_the_c_interfaces_of_newer_torch(rig):
    query, key, value = rig.inputs(2, 3, 70, 90)
    rig.check(query[:, :, 3:], key, value, rig.keep(2, 1, 1, 90))
