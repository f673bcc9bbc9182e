"""The CUDA kernels as far as they can be checked without a GPU: plans, compilation and the disk cache."""

import os
import re
import subprocess
import sys

import pytest
import torch

from anyattn._attention.explain import compile_for, explain_for
from anyattn._measure.cases import GPU_CASES


@pytest.fixture(autouse=True)
def shared_cache(tmp_path_factory, monkeypatch):
    """Many tests need the same small kernels. Parallel workers have their folders side by side."""
    base = tmp_path_factory.getbasetemp()
    monkeypatch.setenv(
        "ANYATTN_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels")
    )


@pytest.fixture
def cache(shared_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def stand_ins(batch, heads, queries, keys, head_size, value_size=None, dtype=torch.bfloat16, grad=True, device="meta"):
    shapes = (queries, head_size), (keys, head_size), (keys, value_size or head_size)
    return [torch.empty(batch, heads, *shape, dtype=dtype, device=device, requires_grad=grad) for shape in shapes]


def key_mask(keys, dtype=torch.bool):
    return torch.empty(1, 1, 1, keys, dtype=dtype, device="meta")


def spilled_bytes(report):
    counts = re.findall(r"(\d+) bytes spill stores", report)
    assert counts, f"the compiler gave no report:\n{report}"
    return sum(map(int, counts))


def assert_not_serialised(report):
    """C75xx are the assembler's warnings of serialised wgmma and of an ignored register limit."""
    assert "anyattn_hopper_forward" in report
    assert "anyattn_hopper_backward" in report
    assert not re.search(r"C75\d\d", report), report


@pytest.mark.parametrize("case", [case for case in GPU_CASES.values() if case.head_size <= 256], ids=lambda c: c.name)
def test_headline_kernels_neither_spill_nor_serialise(case):
    report = compile_for(90, *stand_ins(*case.shape), key_mask(case.keys) if case.hidden else None)
    assert_not_serialised(report)
    assert spilled_bytes(report) == 0, report


@pytest.mark.parametrize(
    ("head_size", "value_size", "dtype", "mask", "causal"),
    [
        (1, 1, torch.float16, None, False),
        (40, 40, torch.float16, None, False),
        (64, 24, torch.bfloat16, torch.float32, True),
        (96, 96, torch.float16, torch.float16, False),
        (100, 128, torch.bfloat16, None, True),
        (128, 128, torch.float16, None, False),
        (192, 128, torch.bfloat16, None, True),
        (200, 200, torch.float16, torch.bool, False),
        (256, 256, torch.bfloat16, None, False),
        (256, 256, torch.float16, None, False),
    ],
)
def test_other_kernels_do_not_serialise(head_size, value_size, dtype, mask, causal):
    tensors = stand_ins(2, 16, 4096, 4096, head_size, value_size, dtype)
    assert_not_serialised(compile_for(90, *tensors, mask and key_mask(4096, mask), is_causal=causal))


@pytest.mark.parametrize(("dtype", "mask"), [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.bool)], ids=str)
def test_dense_masks_with_dropout_do_not_serialise(dtype, mask):
    tensors = stand_ins(2, 16, 4096, 4096, 128, dtype=dtype)
    assert_not_serialised(compile_for(90, *tensors, torch.empty(4096, 4096, dtype=mask, device="meta"), dropout_p=0.1))


SHARED_BYTES = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_head_size_is_fused_and_fits_the_card(architecture, dtype):
    """The kernels assert that they use just the shared memory that the plan names."""
    pairs = [(size, size) for size in range(1, 513)] + [(8, 512), (512, 8), (128, 136), (192, 128)]
    for head_size, value_size in pairs:
        tensors = stand_ins(1, 8, 1024, 1024, head_size, value_size, dtype, device="cpu")  # meta ones are slow to read
        plan = explain_for(architecture, *tensors)
        on_hopper = architecture == 90 and dtype != torch.float32 and max(head_size, value_size) <= 256
        assert plan.backend == ("hopper" if on_hopper else "mma")
        forward, backward = map(int, re.findall(r"(\d+) bytes of shared memory", str(plan)))
        assert max(forward, backward) <= SHARED_BYTES[architecture], plan


@pytest.mark.parametrize(
    ("head_size", "dtype"),
    [(40, torch.float16), (72, torch.bfloat16), (128, torch.float16), (512, torch.float16), (160, torch.float32)],
)
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 120])
def test_mma_compiles_for_the_real_card(architecture, head_size, dtype):
    report = compile_for(architecture, *stand_ins(1, 8, 1024, 1024, head_size, dtype=dtype))
    assert re.search(f"'anyattn_mma(_wide)?_forward' for 'sm_{architecture}'", report)
    assert f"'anyattn_mma_backward' for 'sm_{architecture}'" in report
    assert spilled_bytes(report) <= 256, report  # a few words, never a tile


@pytest.mark.parametrize(("architecture", "backend"), [(75, "mma"), (86, "mma"), (90, "hopper")])
@pytest.mark.parametrize("features", ["dense", "keys", "scores", "centred", "four key tiles"])
def test_every_option_compiles(architecture, backend, features):
    tensors = stand_ins(2, 4, 2048, 400 if features == "four key tiles" else 2048, 64, dtype=torch.float16)
    options = {
        "dense": {"attn_mask": torch.empty(2048, 2048, dtype=torch.bool, device="meta"), "deterministic": True},
        "keys": {"attn_mask": key_mask(2048, torch.float32).requires_grad_()},
        "scores": {"dropout_p": 0.1, "softcap": 30.0, "window": (100, 20)},
        "centred": {"centre_keys": True, "is_causal": True},
        "four key tiles": {"centre_keys": True, "deterministic": True},
    }[features]
    report = compile_for(architecture, *tensors, backend=backend, **options)
    assert f"anyattn_{backend}_backward" in report
    assert not re.search(r"C75\d\d", report), report


@pytest.mark.parametrize("architecture", SHARED_BYTES)
@pytest.mark.parametrize("precision", ["int8", "int8_fp8"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_8_bit_head_size_fits_the_card(architecture, precision, dtype):
    for head_size, value_size in [(size, size) for size in range(8, 257, 8)] + [(1, 256), (256, 1)]:
        tensors = stand_ins(1, 8, 1024, 1024, head_size, value_size, dtype, device="cpu")
        plan = explain_for(architecture, *tensors, backend="mma", precision=precision)
        assert plan.precision == (precision if architecture >= 89 else "int8")
        forward, backward = map(int, re.findall(r"(\d+) bytes of shared memory", str(plan)))
        assert max(forward, backward) <= SHARED_BYTES[architecture], plan


@pytest.mark.parametrize(
    ("architecture", "backend", "head_size"),
    [(75, "mma", 128), (86, "mma", 64), (89, "mma", 128), (120, "mma", 72), (90, "hopper", 128), (90, "hopper", 256)],
)
def test_8_bit_kernels_compile_for_the_real_card(architecture, backend, head_size):
    tensors = stand_ins(1, 8, 1024, 1024, head_size, dtype=torch.float16)
    report = compile_for(architecture, *tensors, backend=backend, precision="int8_fp8")
    assert f"'anyattn_quantise_inputs' for 'sm_{architecture}" in report
    assert ("anyattn_requantise_values" in report) == (architecture >= 86)
    assert not re.search(r"C75\d\d", report), report
    assert spilled_bytes(report) <= 256, report


def test_lengths_and_batch_sizes_share_kernels(cache):
    compile_for(90, *stand_ins(1, 24, 4608, 4608, 128))
    before = sorted(cache.iterdir())
    compile_for(90, *stand_ins(3, 16, 3952, 4032, 128))
    assert sorted(cache.iterdir()) == before


def test_the_plan_cuts_few_key_tiles_to_fill_the_card():
    plan = explain_for(90, *stand_ins(4, 8, 4096, 77, 40))
    assert plan.backend == "hopper"
    assert "32 of 32 work tiles are split into 4 parts" in str(plan)


SMALL = (1, 1, 64, 64, 8)


def test_a_cached_kernel_is_not_compiled_again(cache):
    report = compile_for(90, *stand_ins(*SMALL, grad=False))
    stamps = {path: path.stat().st_ino for path in cache.iterdir()}
    assert stamps
    assert compile_for(90, *stand_ins(*SMALL, grad=False)) == report
    assert {path: path.stat().st_ino for path in cache.iterdir()} == stamps


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-9] + b"\xa5" + data[-8:]],
    ids=["truncated", "empty", "changed"],
)
def test_a_damaged_entry_is_replaced(cache, damage):
    compile_for(90, *stand_ins(*SMALL, grad=False))
    sizes = {path: path.stat().st_size for path in cache.iterdir()}
    damaged = {path: damage(path.read_bytes()) for path in sizes}
    for path, data in damaged.items():
        path.write_bytes(data)
    assert spilled_bytes(compile_for(90, *stand_ins(*SMALL, grad=False))) == 0
    for path, data in damaged.items():
        assert path.read_bytes() != data
        assert path.stat().st_size == pytest.approx(sizes[path], abs=16)  # the report holds the compile time


def test_the_cache_keeps_what_was_used_last_and_every_file_that_is_not_its_own(cache):
    compile_for(90, *stand_ins(*SMALL, grad=False))
    used = set(cache.iterdir())
    old = [cache / f"{age:016x}.kernel" for age in (1, 2, 3)] + [cache / f"{4:016x}.kernel.12.345"]
    foreign = [cache / name for name in ("weights.kernel", f"{5:016x}.kernel.bak", f"{6:016x}")]
    for age, path in enumerate((*old, *foreign, *used), 1):
        if path not in used:
            path.touch()
            os.truncate(path, 100 << 20)
        os.utime(path, (1e9 - age, 1e9 - age))
    compile_for(90, *stand_ins(*SMALL, grad=False))
    compile_for(90, *stand_ins(*SMALL, grad=False), is_causal=True)
    assert {path for path in (*old, *foreign, *used) if path.exists()} == {*old[:2], *foreign, *used}


def test_a_cache_that_cannot_be_written_is_no_error(cache):
    cache.write_text("a file where the folder should be")
    assert spilled_bytes(compile_for(90, *stand_ins(*SMALL, grad=False))) == 0
    assert cache.read_text() == "a file where the folder should be"


def test_the_debug_folder_gets_each_kernel_with_line_information(tmp_path, monkeypatch):
    compile_for(90, *stand_ins(*SMALL, grad=False))  # an entry without them must not be taken
    monkeypatch.setenv("ANYATTN_DEBUG_DIR", str(tmp_path))
    compile_for(90, *stand_ins(*SMALL, grad=False))
    (source,) = tmp_path.glob("anyattn_hopper_forward-*.cu")
    assert "static constexpr int head_size = 8;" in source.read_text()
    assert all((tmp_path / name).exists() for name in re.findall(r'#include "(.*)"', source.read_text()))
    assert b".debug_line" in source.with_suffix(".cubin").read_bytes()


def test_a_missing_nvrtc_says_what_to_install():
    script = (
        "import torch; from anyattn._attention.explain import compile_for;"
        "compile_for(90, *[torch.empty(1, 1, 8, 8, dtype=torch.half)] * 3)"
    )
    environment = {**os.environ, "ANYATTN_NVRTC": "/nowhere/libnvrtc.so"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    message = result.stderr.splitlines()[-1]
    assert message.startswith("RuntimeError: cannot load NVRTC (/nowhere/libnvrtc.so")
    assert "pip install nvidia-cuda-nvrtc" in message
    assert "ANYATTN_NVRTC" in message
