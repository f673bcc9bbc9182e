"""The shapes that the benchmark runs, and their inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from anyattn._measure.masks import DENSE_MASKS

Attention = Callable[..., Tensor]
"""A function with the signature of torch's scaled_dot_product_attention."""

Call = Callable[[], tuple[Tensor, ...]]
"""Gives (output,), or (output, grad_query, grad_key, grad_value)."""


@dataclass(frozen=True)
class Case:
    """One attention call of a model."""

    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    head_size: int
    hidden: tuple[int, int] | None = None
    """The keys from the first index up to the second are padding, hidden by a boolean (B, 1, 1, S) mask."""
    causal: bool = False
    offsets: bool = False
    """A head's keys share a large vector, and so do its values. That magnifies rounding errors in the gradients."""
    group: int = 1
    """Query heads for each key head."""
    dense_mask: str | None = None
    """One of DENSE_MASKS, in place of `hidden`."""
    dropout: float = 0.0
    dtype: str | None = None
    """What `bench` runs it in, unless it is told another."""
    trains: bool = True
    """Whether `bench` times its backward too."""

    def __post_init__(self) -> None:
        if self.dense_mask is not None and (self.dense_mask not in DENSE_MASKS or self.hidden):
            raise ValueError(f"dense_mask must be one of {', '.join(DENSE_MASKS)}, and cannot be used with hidden")
        if self.group < 1 or self.heads % self.group:
            raise ValueError(f"a group of {self.group} does not divide {self.heads} heads")

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of SDPA that only some cases pass."""
        return {name: x for name, x in {"enable_gqa": self.group > 1, "dropout_p": self.dropout}.items() if x}

    @property
    def features(self) -> str:
        parts = (
            self.hidden and f"keys {self.hidden[0]}-{self.hidden[1] - 1} hidden",
            self.dense_mask and f"{self.dense_mask} mask",
            self.causal and "causal",
            self.group > 1 and f"groups of {self.group}",
            self.dropout and f"dropout {self.dropout}",
            self.dtype,
        )
        return ", ".join(part for part in parts if isinstance(part, str))

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        return self.batch, self.heads, self.queries, self.keys, self.head_size

    def least_bytes(self, dtype: torch.dtype, candidates: int) -> int:
        """What measuring takes: the inputs, every candidate's results, and up to two heads' in float64."""
        head, heads = 2 * (self.queries + self.keys) * self.head_size, self.batch * self.heads
        return head * (heads * dtype.itemsize * (2 + candidates) + min(heads, 2) * 32)

    def flops(self, backward: bool) -> int:
        """Two products in the forward and five in the backward, over what `hidden` and `causal` leave visible."""
        rows = self.queries
        hidden_from, hidden_to = self.hidden or (0, 0)
        scores = sum(
            max(rows - key, 0) if self.causal else rows
            for key in range(self.keys)
            if not hidden_from <= key < hidden_to
        )
        return 2 * (7 if backward else 2) * self.batch * self.heads * scores * self.head_size


def _by_name(*cases: Case) -> dict[str, Case]:
    return {case.name: case for case in cases}


GPU_CASES = _by_name(
    Case("sd15-self-40", 4, 8, 4096, 4096, 40),
    Case("sd15-self-80", 4, 8, 1024, 1024, 80),
    Case("sd15-self-160", 4, 8, 256, 256, 160),
    Case("sd15-cross-40", 4, 8, 4096, 77, 40),
    Case("sdxl-self-4k", 2, 10, 4096, 4096, 64),
    Case("sdxl-self-1k", 2, 20, 1024, 1024, 64),
    Case("sdxl-cross", 2, 20, 1024, 77, 64),
    Case("pixart-self", 2, 16, 4096, 4096, 72),
    Case("pixart-cross-mask", 2, 16, 4096, 120, 72, hidden=(30, 120)),
    Case("flux", 1, 24, 4608, 4608, 128),
    Case("flux-mask", 2, 24, 4608, 4608, 128, hidden=(60, 512)),
    Case("wan-480p", 1, 12, 32760, 32760, 128),
    Case("vae-512", 1, 1, 16384, 16384, 512),
)

# The other kinds of call that a process makes.
OTHER_CASES = _by_name(
    Case("t5-bias", 2, 64, 512, 512, 64, dense_mask="bias"),
    Case("dense-bias-2k", 2, 16, 2048, 2048, 64, dense_mask="bias"),
    Case("window-49", 2048, 6, 49, 49, 32, dense_mask="bias"),
    Case("regional-flux", 1, 24, 4608, 4608, 128, dense_mask="regions"),
    Case("regional-sdxl-cross", 2, 10, 4096, 231, 64, dense_mask="random", dtype="float16"),
    Case("outer-pad-flux", 2, 24, 4608, 4608, 128, dense_mask="padding"),
    Case("decode-4k", 1, 28, 1, 4096, 128, group=7, trains=False),
    Case("decode-32k", 1, 32, 1, 32768, 128, group=4, trains=False),
    Case("vae-512-float32", 1, 1, 16384, 16384, 512, dtype="float32", trains=False),
    Case("sdxl-dropout", 2, 10, 4096, 4096, 64, dropout=0.1),
    Case("gemma-256", 2, 8, 1024, 1024, 256, causal=True, group=2),
    Case("temporal-25", 4608, 5, 25, 25, 64, dtype="float16"),
    Case("window-256", 256, 12, 256, 256, 64),
    Case("temporal-16", 4096, 8, 16, 16, 40),
    Case("ip-adapter", 2, 10, 4096, 4, 64, dtype="float16"),
    Case("resampler", 2, 20, 16, 4096, 64),
    Case("causal-gqa", 2, 32, 4096, 4096, 128, causal=True, group=4),
    Case("video-chunk", 1, 12, 1560, 32760, 128, trains=False),
    Case("wan-vae", 21, 1, 6240, 6240, 384, trains=False),
)


def _shrunk(case: Case) -> Case:
    heads, queries, keys = case.group * min(case.heads, 2), min(case.queries, 384), min(case.keys, 384)
    return replace(case, batch=min(case.batch, 2), heads=heads, queries=queries, keys=keys)


SMALL_OTHER_CASES = _by_name(*map(_shrunk, OTHER_CASES.values()))

# The same head sizes and masks with fewer heads and tokens, so that two cores run them all in a minute or two.
CPU_CASES = _by_name(
    Case("sd15-self-40", 1, 2, 2048, 2048, 40),
    Case("sd15-self-80", 1, 2, 1024, 1024, 80),
    Case("sd15-self-160", 1, 8, 256, 256, 160),
    Case("sd15-cross-40", 1, 8, 4096, 77, 40),
    Case("sdxl-self-1k", 1, 2, 1024, 1024, 64),
    Case("sdxl-cross", 1, 10, 1024, 77, 64),
    Case("pixart-self", 1, 2, 1024, 1024, 72),
    Case("pixart-cross-mask", 1, 8, 1024, 120, 72, hidden=(30, 120)),
    Case("flux", 1, 2, 768, 768, 128),
    Case("flux-mask", 1, 2, 768, 768, 128, hidden=(60, 256)),
    Case("vae-512", 1, 1, 512, 512, 512),
)

# So small that the host's work is nearly all there is.
HOST_CASES = {"cuda": Case("host", 1, 8, 128, 128, 64), "cpu": Case("host", 1, 1, 8, 8, 64)}


@dataclass(frozen=True)
class Inputs:
    """Tensors with axes (B, H, L, D)."""

    query: Tensor
    key: Tensor
    value: Tensor
    grad_output: Tensor
    mask: Tensor | None = None
    causal: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    """As a Case has them."""


def make_inputs(case: Case, dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> Inputs:
    """Random normal inputs, laid out (B, L, H, D) and passed as transposed views, as diffusers does."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(tokens: int, group: int = 1, offset: float = 0) -> Tensor:
        shape = (case.batch, tokens, case.heads // group, case.head_size)
        tensor = torch.randn(shape, generator=generator, dtype=dtype, device=device).transpose(1, 2)
        return tensor.add_(draw(1, group), alpha=offset) if offset and case.offsets else tensor

    mask = None
    if case.hidden is not None:
        mask = torch.ones(case.batch, 1, 1, case.keys, dtype=torch.bool, device=device)
        mask[..., slice(*case.hidden)] = False
    if case.dense_mask is not None:
        mask = DENSE_MASKS[case.dense_mask](case.shape[:4], dtype, generator)
    query, key, value = draw(case.queries), draw(case.keys, case.group, 10), draw(case.keys, case.group, 3)
    return Inputs(query, key, value, draw(case.queries), mask, case.causal, case.options)


def make_call(attention: Attention, inputs: Inputs, backward: bool) -> Call:
    """The work that is checked and timed: a forward that needs no gradients, or a forward and its backward."""

    def call() -> tuple[Tensor, ...]:
        # Fresh leaves: autograd ties a leaf to the stream of its first use, and that would break a graph capture.
        leaves = [tensor.detach().requires_grad_(backward) for tensor in (inputs.query, inputs.key, inputs.value)]
        output = attention(*leaves, attn_mask=inputs.mask, is_causal=inputs.causal, **inputs.options)
        gradients = torch.autograd.grad(output, leaves, inputs.grad_output) if backward else ()
        return (output.detach(), *gradients)

    return call


def make_bare_call(attention: Attention, inputs: Inputs, backward: bool) -> Call:
    """Like `make_call`, for inputs without a mask, but adds no host work of its own. It cannot be captured."""
    leaves = [tensor.detach().requires_grad_(backward) for tensor in (inputs.query, inputs.key, inputs.value)]

    def call() -> tuple[Tensor, ...]:
        output = attention(*leaves)
        return (output, *torch.autograd.grad(output, leaves, inputs.grad_output)) if backward else (output,)

    return call
