"""A rig is a back end with a device, a dtype and a precision. A test that takes the `rig` fixture runs on several.

The GPU compiles kernels for each architecture, dtype, pair of head sizes and set of features, which takes seconds. So
most tests keep to head size 64 and the usual rigs, and the marks below share out the others.
"""

import functools
from dataclasses import dataclass, replace

import pytest
import torch

import anyattn
from anyattn._attention.explain import cpu_targets
from eight_bits import assert_within
from exactness import check_exact, check_packed

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
CPU_TARGETS = tuple(dict.fromkeys(("avx512_bf16", "avx512", "avx2", "scalar", *cpu_targets())))


@dataclass(frozen=True)
class Rig:
    backend: str
    device: str
    dtype: torch.dtype
    cpu_target: str | None = None
    architecture: int | None = None  # the card to emulate
    precision: str | None = None  # of 8 bits

    def __str__(self):
        place = self.device if self.backend in ("sliced", "vendor") else self.architecture and f"sm{self.architecture}"
        dtype = str(self.dtype).removeprefix("torch.")
        return "-".join(filter(None, (self.backend, self.cpu_target, place, dtype, self.precision)))

    @property
    def options(self):
        return {"backend": self.backend, "precision": self.precision}

    def size(self, *, gpu, cpu):
        """For inputs whose float64 reference a CPU cannot afford at full size."""
        return gpu if self.device == "cuda" else cpu

    def randn(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def keep(self, *shape, share=0.7):
        """A random boolean mask."""
        return torch.rand(shape, device=self.device) < share

    def starts(self, *offsets):
        return torch.tensor(offsets, dtype=torch.int32, device=self.device)

    def inputs(self, batch, heads, queries, keys, head_size=64, *, value_size=None, kv_heads=None):
        """Query, key and value as diffusers passes them: (B, H, L, D) views of (B, L, H, D) memory."""
        kv_heads = heads if kv_heads is None else kv_heads
        value_size = head_size if value_size is None else value_size
        if self.backend == "hopper" and max(head_size, value_size) > 256:
            pytest.skip("hopper takes head sizes up to 256")
        shapes = (queries, heads, head_size), (keys, kv_heads, head_size), (keys, kv_heads, value_size)
        return [self.randn(batch, *shape).transpose(1, 2) for shape in shapes]

    def check(self, *inputs, **options):
        return check_exact(*inputs, **self._judged(**options))

    def check_packed(self, *inputs, **options):
        return check_packed(*inputs, **self._judged(**options))

    def _judged(self, kind="normal", floor=0, **options):
        """In 8 bits, results are held to the limits for inputs of that `kind`."""
        if self.precision is None:
            return {"backend": self.backend, **options}
        judge = functools.partial(assert_within, precision=self.precision, kind=kind, floor=floor)
        return {**self.options, "judge": judge, **options}


def cpu_has_int8():
    try:
        anyattn.explain(*torch.empty(3, 1, 1, 8, 8), precision="int8", backend="cpu")
    except NotImplementedError:
        return False
    return True


needs_vnni = pytest.mark.skipif(not cpu_has_int8(), reason="this processor has no VNNI")


def mma(dtype, architecture=None):
    return Rig("mma", "cuda", dtype, architecture=architecture)


CPU, SLICED = Rig("cpu", "cpu", torch.float32), Rig("sliced", "cpu", torch.float32)
ALL_CPUS = (
    *(Rig("sliced", "cpu", dtype) for dtype in DTYPES),
    *(Rig("cpu", "cpu", dtype, target) for target in CPU_TARGETS for dtype in DTYPES),
)

HOPPER, HOPPER_FLOAT16 = Rig("hopper", "cuda", torch.bfloat16), Rig("hopper", "cuda", torch.float16)
MMA, MMA_FLOAT16, MMA_FLOAT32 = mma(torch.bfloat16), mma(torch.float16), mma(torch.float32)
SLICED_GPU = Rig("sliced", "cuda", torch.bfloat16)
# sm_75 has instructions of its own for each dtype. The later cards have those of sm_90, with less shared memory.
T4, T4_BFLOAT16, T4_FLOAT32 = mma(torch.float16, 75), mma(torch.bfloat16, 75), mma(torch.float32, 75)
LATER_CARDS = mma(torch.float16, 80), mma(torch.bfloat16, 86), mma(torch.float32, 89), mma(torch.bfloat16, 120)
OTHER_DTYPES = HOPPER_FLOAT16, MMA_FLOAT16, MMA_FLOAT32
OTHER_GPUS = *OTHER_DTYPES, T4, T4_BFLOAT16, T4_FLOAT32, *LATER_CARDS
FUSED_GPUS = HOPPER, MMA, *OTHER_GPUS

CPU_INT8 = Rig("cpu", "cpu", torch.bfloat16, precision="int8")
QUANTISED_CPUS = CPU_INT8, replace(CPU_INT8, dtype=torch.float16, cpu_target="avx2")
QUANTISED_ON_SM90 = HOPPER_INT8, HOPPER_FP8, MMA_INT8, MMA_FP8 = tuple(
    replace(rig, precision=precision) for rig in (HOPPER, MMA) for precision in ("int8", "int8_fp8")
)
T4_BFLOAT16_INT8 = replace(T4_BFLOAT16, precision="int8")
QUANTISED_CARDS = (
    *(replace(rig, precision="int8") for rig in (T4, mma(torch.bfloat16, 86))),
    *(replace(rig, precision="int8_fp8") for rig in (mma(torch.bfloat16, 89), mma(torch.float16, 120))),
)
QUANTISED_GPUS = *QUANTISED_ON_SM90, *QUANTISED_CARDS
QUANTISED = *QUANTISED_CPUS, *QUANTISED_GPUS

USUAL = *ALL_CPUS, HOPPER, MMA, SLICED_GPU
EACH_BACKEND = CPU, SLICED, HOPPER, MMA, SLICED_GPU


def on(*rigs, in_turn=()):
    """Runs a test on all of `rigs`, and each case of its one `parametrize` on the next of `in_turn`."""
    return pytest.mark.rigs(*rigs, in_turn=in_turn)


on_each_backend = on(*EACH_BACKEND)  # for what happens outside the kernels
on_each_dtype = on(*USUAL, *OTHER_DTYPES, T4)
on_each_card = on(*USUAL, *OTHER_GPUS)
