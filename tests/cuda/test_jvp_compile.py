"""The forward-mode kernels as far as they can be checked without a GPU."""

import re

import pytest
import torch

from anyattn import _native
from anyattn._attention.arguments import first_call


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path))


def compile_jvp(architecture, head_size, dtype, **options):
    tensors = [torch.empty(1, 8, 4096, head_size, dtype=dtype, device="meta")] * 3
    return _native.compile_jvp(first_call(*tensors, **options), tensors, architecture)


@pytest.mark.parametrize(
    ("architecture", "head_size", "dtype", "kernel"),
    [
        (90, 128, torch.bfloat16, "hopper"),
        (75, 128, torch.float16, "mma"),
        (120, 72, torch.bfloat16, "mma"),
    ],
)
def test_it_neither_spills_nor_serialises(architecture, head_size, dtype, kernel):
    report = compile_jvp(architecture, head_size, dtype)
    assert f"'anyattn_{kernel}_jvp' for 'sm_{architecture}" in report
    assert " 0 bytes spill stores" in report and not re.search(r"C75\d\d", report), report


@pytest.mark.parametrize(
    ("architecture", "head_size", "reason"), [(90, 264, "over 256"), (75, 128, "fit this card in float32")]
)
def test_it_says_what_it_has_no_kernel_for(architecture, head_size, reason):
    with pytest.raises(NotImplementedError, match=reason):
        compile_jvp(architecture, head_size, torch.float32)
