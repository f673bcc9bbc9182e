"""Memory is linear in length, and masks are never expanded."""

import contextlib
import functools
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from anyattn._measure.memory import peak_bytes
from exactness import assert_exact, run_both_ways
from rigs import CPU, HOPPER, MMA, on

HOST = torch.device("cpu")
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


@on(CPU, HOPPER, MMA)
@pytest.mark.parametrize("feature", ["plain", "deterministic", "key bias", "causal with dropout"])
def test_ten_times_the_length_takes_ten_times_the_memory(rig, feature):
    options = {"backend": rig.backend, "deterministic": feature == "deterministic"}
    if feature == "causal with dropout":
        options |= {"is_causal": True, "dropout_p": 0.1}
    usual, heads = rig.size(gpu=(4096, 4), cpu=(512, 1))
    peaks = []
    for length in usual, 10 * usual:
        tensors = rig.randn(4, 1, heads, length, 64)
        mask = rig.randn(1, 1, 1, length) if feature in ("key bias", "causal with dropout") else None
        step = functools.partial(run_both_ways, *tensors, mask, **options)
        peaks.append(peak_bytes(step, torch.device(rig.device)))
    assert tensors.nbytes <= peaks[1] < min(13 * peaks[0], 2.5 * tensors.nbytes)
    if feature != "causal with dropout":  # float64 can afford the last few queries
        results, rows = step(), (..., slice(-50, None), slice(None))
        last = {name: results[name][rows] for name in ("output", "grad_query")}
        assert_exact(last, (tensors[0][rows], tensors[1], tensors[2], mask), tensors[3][rows])


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.1, "softcap": 5.0, "is_causal": True}], ids=str)
def test_sliced_holds_a_few_slices_at_a_time(options):
    inputs = [torch.randn(1, 1, 8192, 8, requires_grad=True) for _ in range(3)]
    peak = peak_bytes(lambda: anyattn.attention(*inputs, backend="sliced", **options).sum().backward(), HOST)
    assert 2**20 < peak < 8192**2, "a byte for each score would be quadratic"


@pytest.mark.parametrize("mode", ["eager", "autocast", "compiled", "watched"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=str)
@pytest.mark.parametrize("batch", [(4,), (2, 2)], ids=str)
def test_broadcast_masks_are_not_written_out(mode, batch, dtype):
    inputs = [torch.randn(*batch, 1, 2048, 8, requires_grad=True) for _ in range(3)]
    mask = torch.randn(batch[0], *[1] * len(batch), 1, 2048).to(dtype).expand(*batch, 1, 2048, 2048)
    attend = torch.compile(anyattn.attention, backend="aot_eager") if mode == "compiled" else anyattn.attention

    def step():
        watcher = FlopCounterMode(display=False) if mode == "watched" else contextlib.nullcontext()
        with torch.autocast("cpu", enabled=mode == "autocast"), watcher:
            attend(*inputs, mask, backend="cpu").sum().backward()

    assert 0 < peak_bytes(step, HOST) < mask.numel() / 2


def test_a_mask_shared_by_one_of_two_batch_axes_is_not_copied():
    mask = torch.randn(2, 1, 1, 1024, 1024)
    inputs = torch.randn(3, 2, 3, 1, 1024, 8)
    assert 0 < peak_bytes(lambda: anyattn.attention(*inputs, mask, backend="cpu"), HOST) < mask.nbytes / 2


def gradient_with_a_graph(query, *others):
    return torch.autograd.grad(anyattn.attention(query, *others).sum(), query, create_graph=True)


FIRST_DERIVATIVES = {
    "grad": torch.func.grad(lambda *inputs: anyattn.attention(*inputs).sum()),
    "create_graph": gradient_with_a_graph,
    "jvp": lambda *inputs: torch.func.jvp(anyattn.attention, inputs, inputs)[0].sum().backward(),
    "vmap": lambda *inputs: torch.vmap(anyattn.attention)(*inputs).sum().backward(),
}


@pytest.mark.parametrize("derivative", FIRST_DERIVATIVES.values(), ids=FIRST_DERIVATIVES)
def test_every_first_derivative_is_linear(derivative):
    inputs = [torch.randn(1, 1, 8192, 8, requires_grad=True) for _ in range(3)]
    assert 0 < peak_bytes(lambda: derivative(*inputs), HOST) < 8192**2, "a byte for each score would be quadratic"
    assert anyattn.stats() == {("cpu", "exact"): 1}
