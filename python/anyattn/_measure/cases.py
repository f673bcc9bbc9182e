"""The shapes that the benchmark runs, and their inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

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

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        return self.batch, self.heads, self.queries, self.keys, self.head_size

    def least_bytes(self, dtype: torch.dtype, candidates: int) -> int:
        """What measuring takes: the inputs, every candidate's results, and up to two heads' in float64."""
        head, heads = 2 * (self.queries + self.keys) * self.head_size, self.batch * self.heads
        return head * (heads * dtype.itemsize * (2 + candidates) + min(heads, 2) * 32)

    def flops(self, backward: bool) -> int:
        """Counts the visible scores only: two matrix products in the forward, and five more in the backward."""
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


def make_inputs(case: Case, dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> Inputs:
    """Random normal inputs, laid out (B, L, H, D) and passed as transposed views, as diffusers does."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(tokens: int, offset: float = 0) -> Tensor:
        shape = (case.batch, tokens, case.heads, case.head_size)
        tensor = torch.randn(shape, generator=generator, dtype=dtype, device=device).transpose(1, 2)
        return tensor.add_(draw(1), alpha=offset) if offset and case.offsets else tensor

    mask = None
    if case.hidden is not None:
        mask = torch.ones(case.batch, 1, 1, case.keys, dtype=torch.bool, device=device)
        mask[..., slice(*case.hidden)] = False
    return Inputs(draw(case.queries), draw(case.keys, 10), draw(case.keys, 3), draw(case.queries), mask, case.causal)


def make_call(attention: Attention, inputs: Inputs, backward: bool) -> Call:
    """The work that is checked and timed: a forward that needs no gradients, or a forward and its backward."""

    def call() -> tuple[Tensor, ...]:
        # Fresh leaves: autograd ties a leaf to the stream of its first use, and that would break a graph capture.
        leaves = [tensor.detach().requires_grad_(backward) for tensor in (inputs.query, inputs.key, inputs.value)]
        output = attention(*leaves, attn_mask=inputs.mask, is_causal=inputs.causal)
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
