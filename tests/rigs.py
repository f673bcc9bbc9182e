"""A rig is a back end with a device and a dtype. A test that takes the `rig` fixture runs on each of them."""

from dataclasses import dataclass

import pytest
import torch

from anyattn._explain import cpu_targets
from exactness import check_exact

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
HALVES = (torch.bfloat16, torch.float16)
CPU_TARGETS = tuple(dict.fromkeys(("avx512_bf16", "avx512", "avx2", "scalar", *cpu_targets())))

# The GPU compiles kernels for each dtype, pair of head sizes and kind of mask, which takes seconds. So `hopper` runs
# in bfloat16 unless a test names its dtypes, and most tests keep to head size 64.
hopper_in_both_dtypes = pytest.mark.hopper_dtypes(*HALVES)
not_on_hopper = pytest.mark.hopper_dtypes()


@dataclass(frozen=True)
class Rig:
    backend: str
    device: str
    dtype: torch.dtype
    cpu_target: str | None = None

    def __str__(self):
        place = self.cpu_target or (self.device if self.backend == "sliced" else None)
        return "-".join(filter(None, (self.backend, place, str(self.dtype).removeprefix("torch."))))

    def randn(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def keep(self, *shape, share=0.7):
        """A random boolean mask."""
        return torch.rand(shape, device=self.device) < share

    def inputs(self, batch, heads, queries, keys, head_size=64, *, value_size=None, kv_heads=None):
        """Query, key and value as diffusers passes them: (B, H, L, D) views of (B, L, H, D) memory."""
        kv_heads = heads if kv_heads is None else kv_heads
        value_size = head_size if value_size is None else value_size
        shapes = (queries, heads, head_size), (keys, kv_heads, head_size), (keys, kv_heads, value_size)
        return [self.randn(batch, *shape).transpose(1, 2) for shape in shapes]

    def check(self, *inputs, **options):
        return check_exact(*inputs, backend=self.backend, **options)


def all_rigs(hopper_dtypes):
    rigs = [Rig("sliced", "cpu", dtype) for dtype in DTYPES]
    rigs += [Rig("cpu", "cpu", dtype, target) for target in CPU_TARGETS for dtype in DTYPES]
    rigs += [Rig("hopper", "cuda", dtype) for dtype in hopper_dtypes]
    rigs += [Rig("sliced", "cuda", torch.bfloat16)]
    return [pytest.param(rig, id=str(rig), marks=[pytest.mark.gpu] if rig.device == "cuda" else []) for rig in rigs]
