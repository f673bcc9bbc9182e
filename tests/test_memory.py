"""Memory is linear in length, and masks are never expanded."""

import subprocess
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import anyattn

MEASURE = """
import re, torch, anyattn

def mebibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

def inputs(length):
    return [torch.randn(1, 1, length, 40, requires_grad=True) for _ in range(4)]

def step(query, key, value, grad_output):
    anyattn.attention(query, key, value, backend="cpu").backward(grad_output)

torch.set_num_threads(2)
step(*inputs(64))
tensors = inputs(30_000)
before = mebibytes("VmRSS")
step(*tensors)
print(mebibytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_thirty_thousand_tokens_add_under_80_mebibytes():
    result = subprocess.run([sys.executable, "-c", MEASURE], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    results_alone = 4 * 30_000 * 40 * 4 / 2**20
    assert 0.9 * results_alone < float(result.stdout) < 80


def peak_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max()


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.1, "softcap": 5.0, "is_causal": True}], ids=str)
def test_sliced_holds_a_few_slices_at_a_time(options):
    inputs = [torch.randn(1, 1, 8192, 8, requires_grad=True) for _ in range(3)]
    peak = peak_bytes(lambda: anyattn.attention(*inputs, backend="sliced", **options).sum().backward())
    assert 2**20 < peak < 8192**2, "a byte for each score would be quadratic"


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("batch", [(4,), (2, 2)], ids=str)
def test_broadcast_masks_are_not_written_out(autocast, batch):
    inputs = [torch.randn(*batch, 1, 2048, 8, requires_grad=True) for _ in range(3)]
    mask = torch.randn(batch[0], *[1] * len(batch), 1, 2048).expand(*batch, 1, 2048, 2048)

    def step():
        with torch.autocast("cpu", enabled=autocast):
            anyattn.attention(*inputs, mask, backend="cpu").sum().backward()

    assert 0 < peak_bytes(step) < mask.numel() / 2


def test_a_mask_shared_by_one_of_two_batch_axes_is_not_copied():
    mask = torch.randn(2, 1, 1, 1024, 1024)
    inputs = torch.randn(3, 2, 3, 1, 1024, 8)
    assert 0 < peak_bytes(lambda: anyattn.attention(*inputs, mask, backend="cpu")) < mask.nbytes / 2
