"""`anyattn doctor`. The driver's answers are scripted, so that machines in any state can be tested on this one."""

import os
import subprocess
import sys

import pytest
import torch

import anyattn
from anyattn import _native
from anyattn._attention.explain import compile_for
from anyattn._measure.doctor import checks, survey, warm
from anyattn._measure.doctor.families import LAYERS, checked_case
from anyattn.cli import main
from anyattn.cli.doctor import command
from rigs import needs_vnni

QUICK = ["doctor", "--dtypes", "bf16", "--seed", "0"]
CARD = "CUDA 12.4\ncuda:0: sm_86, 28 multiprocessors, 99 KiB of shared memory"
NO_DRIVER = "error: cannot load the CUDA driver (libcuda.so.1). Install an NVIDIA driver of version 525 or newer"
NO_NVRTC = "error: cannot load NVRTC (libnvrtc.so.12). Install it"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Scripts a machine on which torch sees no GPU."""

    def script(driver, nvrtc="12.4", cache="/cache", bus=("0x8086", "0x030000")):
        monkeypatch.setattr(_native, "cuda_status", lambda: f"driver: {driver}\nnvrtc: {nvrtc}\ncache: {cache}\n")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(command, "LAYERS", LAYERS[:1])
        monkeypatch.setattr(survey, "_PCI_DEVICES", tmp_path / "bus")
        for name in ("CUDA_VISIBLE_DEVICES", "ANYATTN_NVRTC"):
            monkeypatch.delenv(name, raising=False)
        slot = tmp_path / "bus" / "0000:01:00.0"
        slot.mkdir(parents=True)
        for name, text in zip(("vendor", "class"), bus, strict=True):
            (slot / name).write_text(text + "\n")

    return script


def test_a_healthy_cpu_passes_at_every_head_size(cache, capsys):
    assert main(["doctor", "--device", "cpu", "--seed", "0"]) == 0
    report = capsys.readouterr().out
    assert report.count("ok cpu") == anyattn.stats().total()
    assert anyattn.stats()["cpu", "exact"] == 3 * len(LAYERS)
    assert {layer.case.head_size for layer in LAYERS} == {40, 64, 72, 80, 128, 160, 512}
    for fact in (torch.__version__, anyattn.__version__, "scalar", "driver", "nvrtc", str(cache)):
        assert fact in report


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_shrunken_cases_keep_visible_keys_on_both_sides_of_a_hole(device):
    (flux,) = (checked_case(layer.case, device) for layer in LAYERS if layer.case.name == "flux-mask")
    assert 0 < flux.hidden[0] < flux.hidden[1] < flux.keys


def halve_gradient(tensor):
    return tensor * 0.5 + tensor.detach() * 0.5


@pytest.mark.parametrize(
    ("spoil", "where", "count"),
    [
        (lambda q, k, v, mask: (q, k, v * 1.05 if q.shape[3] == 512 else v, mask), "VAE self 512", 1),
        (lambda q, k, v, mask: (q, halve_gradient(k) if q.shape[3] == 40 else k, v, mask), "in cpu: grad_key", 2),
        (lambda q, k, v, mask: (q, k, v, None), "PixArt cross, masked 72", 2),
    ],
    ids=["output", "backward alone", "mask"],
)
def test_a_wrong_result_is_reported(spoil, where, count, monkeypatch, capsys):
    monkeypatch.setattr(checks, "EIGHT_BITS", ())
    attention = anyattn.attention
    monkeypatch.setattr(anyattn, "attention", lambda q, k, v, attn_mask, **_: attention(*spoil(q, k, v, attn_mask)))
    assert main([*QUICK, "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert report.count("wrong cpu") == count
    assert where in report
    assert "do not train" in report
    assert "Every result is right" not in report


def test_gradients_that_only_shared_offsets_spoil_are_reported(monkeypatch, capsys):
    """Torch's fused kernel is exact on normal inputs."""
    monkeypatch.setattr(checks, "EIGHT_BITS", ())
    monkeypatch.setattr(anyattn, "attention", torch.nn.functional.scaled_dot_product_attention)
    monkeypatch.setattr(command, "LAYERS", [it for it in LAYERS if it.case.name in ("sdxl-self-1k", "offsets")])
    assert main([*QUICK, "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "Any shared offsets 64 bfloat16, in -: grad_query" in report
    assert "SDXL self" not in report


@needs_vnni
@pytest.mark.parametrize(("factor", "status"), [(1, 0), (1.05, 1)])
def test_8_bits_are_checked_in_the_layers_that_would_use_them(factor, status, monkeypatch, capsys):
    attention = anyattn.attention

    def spoilt(*tensors, **options):
        return attention(*tensors, **options) * (factor if "precision" in options else 1)

    monkeypatch.setattr(anyattn, "attention", spoilt)
    monkeypatch.setattr(command, "LAYERS", [layer for layer in LAYERS if layer.case.name in ("wan-480p", "sdxl-cross")])
    assert main(["doctor", "--dtypes", "fp16", "--seed", "0", "--device", "cpu"]) == status
    assert anyattn.stats() == {("cpu", "exact"): 2, ("cpu", "int8"): 1}
    assert ("Wan self 128 int8, in cpu" in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize(("architecture", "backends"), [(86, ["mma", None]), (90, ["hopper", "hopper"])])
def test_flux_is_checked_in_every_precision_that_the_card_has(architecture, backends):
    (flux,) = (layer for layer in LAYERS if layer.case.name == "flux")
    jobs = checks.quantised_jobs(flux, ["float32", "float16"], torch.device("cpu"), architecture)
    assert [job and job.backend for job in jobs.values()] == backends


def test_an_error_is_reported_once_with_its_remedy(monkeypatch, capsys):
    monkeypatch.setenv("ANYATTN_CPU_TARGET", "avx3")
    assert main([*QUICK, "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("unset it, or set it to one of") == 1


@pytest.mark.parametrize(("narrowest", "status", "message"), [(512, 0, "right but slow"), (1, 1, "no fused kernels")])
def test_unfused_calls_are_named(narrowest, status, message, monkeypatch, capsys):
    monkeypatch.setattr(checks, "EIGHT_BITS", ())
    attention = anyattn.attention

    def partly_sliced(query, *arguments, **options):
        return attention(query, *arguments, **options, backend="sliced" if query.shape[3] >= narrowest else None)

    monkeypatch.setattr(anyattn, "attention", partly_sliced)
    assert main([*QUICK, "--device", "cpu"]) == status
    report = capsys.readouterr().out
    assert "ok sliced" in report
    assert message in report


@pytest.mark.parametrize("driver", [NO_DRIVER, "error: the CUDA driver failed to start: no device (100)"])
def test_a_machine_without_a_gpu_needs_nothing_of_cuda(driver, machine, capsys):
    machine(driver, NO_NVRTC, "error: cannot write")
    assert main(QUICK) == 0
    assert "Error" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"driver": CARD}, "a build of torch for CUDA 12.4 or older"),
        ({"driver": CARD, "nvrtc": NO_NVRTC}, "Error: cannot load NVRTC"),
        ({"driver": CARD, "cache": "error: cannot write to /cache"}, "Warning: cannot write to /cache"),
        ({"driver": "error: the CUDA driver failed to start: mismatch (803)"}, "restart the machine"),
        ({"driver": NO_DRIVER, "bus": ("0x10de", "0x030200")}, "has an NVIDIA card, but cannot load the CUDA driver"),
    ],
)
def test_a_gpu_that_cannot_be_used_fails(state, message, machine, capsys):
    machine(**state)
    assert main(QUICK) == 1
    assert message in capsys.readouterr().out
    assert main([*QUICK, "--device", "cpu"]) == 0


def test_a_card_that_is_hidden_on_purpose_is_no_fault(machine, monkeypatch):
    machine(NO_DRIVER, bus=("0x10de", "0x030200"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(QUICK) == 0


def test_a_missing_nvrtc_says_what_to_install():
    environment = {**os.environ, "ANYATTN_NVRTC": "/nowhere/libnvrtc.so"}
    program = [sys.executable, "-m", "anyattn.cli", *QUICK]
    result = subprocess.run(program, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "Error: cannot load NVRTC (/nowhere/libnvrtc.so" in result.stdout
    assert "pip install nvidia-cuda-nvrtc" in result.stdout
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("architecture", "dtype", "backend"), [(90, "bfloat16", "hopper"), (75, "float16", "mma")])
def test_warming_compiles_what_a_training_step_needs(architecture, dtype, backend, cache, monkeypatch):
    monkeypatch.setattr(warm, "LAYERS", [layer for layer in LAYERS if layer.case.name == "pixart-cross-mask"])
    monkeypatch.setattr(warm, "OTHER_LEVELS", ())
    warm.warm(torch.device("cpu"), [dtype], architecture)
    warmed = set(cache.iterdir())
    like = {"dtype": getattr(torch, dtype), "device": "meta"}
    inputs = [torch.empty(4, n, 16, 72, **like, requires_grad=True).transpose(1, 2) for n in (4096, 120, 120)]
    assert f"{backend}_backward" in compile_for(architecture, *inputs, torch.empty(4, 16, 1, 120, **like))
    assert set(cache.iterdir()) == warmed


@pytest.mark.gpu
def test_a_healthy_gpu_passes_and_its_cache_is_warm(cache, capsys, monkeypatch):
    layers = [layer for layer in LAYERS if layer.case.name in ("flux", "pixart-cross-mask", "vae-512")]
    for module in command, warm:
        monkeypatch.setattr(module, "LAYERS", layers)
    monkeypatch.setattr(warm, "OTHER_LEVELS", ())
    assert main([*QUICK, "--device", "cuda"]) == 0
    report = capsys.readouterr().out
    assert (anyattn.stats()["hopper", "exact"], anyattn.stats()["mma", "exact"]) == (2, 1)
    assert min(anyattn.stats()["hopper", precision] for precision in checks.EIGHT_BITS) > 0
    assert report.count("ok hopper") + report.count("ok mma") == anyattn.stats().total()
    assert torch.cuda.get_device_name(0) in report
    warmed = set(cache.iterdir())
    query = torch.empty(1, 24, 4608, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    assert "backward" in compile_for(0, query, query, query)
    assert set(cache.iterdir()) == warmed
