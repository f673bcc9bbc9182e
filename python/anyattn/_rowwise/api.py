"""The public functions, and the choice between their paths."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from anyattn._native import rowwise_forward
from anyattn._rowwise import operator, passes  # noqa: F401  # it registers the operators
from anyattn._rowwise.arguments import checked, rope_tensors, with_three_axes
from anyattn._rowwise.call import Options, Tensors
from anyattn._rowwise.function import differentiable, recorded
from anyattn._torch.private import is_jit_tracing

_PerPart = Tensor | Sequence[Tensor | None] | None
_GATED_ADD = Options("gated_add")


def norm_rope(
    x: Tensor | Sequence[Tensor],
    weight: _PerPart = None,
    cos: _PerPart = None,
    sin: _PerPart = None,
    *,
    eps: float = 1e-6,
    norm: str | None = "head",
    pairs: str = "adjacent",
    weight_offset: float = 0.0,
) -> Tensor:
    """The RMS norm of queries or keys, times a weight, and then the rotary embedding.

    Args:
        x: (batch, tokens, heads, channels). Several parts are joined along their tokens. Then `weight`, `cos` and `sin`
            may each be a sequence too; a table that is given once covers the tokens of all parts.
        weight: (channels,), (heads * channels,) or (heads, channels).
        cos, sin: They broadcast to (batch, tokens, heads, R / 2), and the first R channels rotate. A table as wide as
            the head has a value for each channel. A complex table is given as `cos` alone.
        norm: Over each "head", over all heads of a "token", or None.
        pairs: Channel 2i turns with 2i + 1 ("adjacent"), or channel i with i + R / 2 ("halves").
        weight_offset: Added to the weight, in float32.
    """
    options = Options("norm_rope", norm, eps, None, pairs, weight_offset)
    output: Tensor = _run(options, rope_tensors(x, weight, cos, sin))[0]
    return output


def modulate(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    *,
    norm: str | None = "layer",
    eps: float = 1e-6,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """(norm(x) * weight + bias) * (1 + scale) + shift. The other tensors broadcast to x's shape, or are None.

    Args:
        norm: "layer", "rms" or None, over the last axis.
        dtype: The result's. It defaults to x's.
    """
    output: Tensor = _run(Options("modulate", norm, eps, dtype), (x, None, None, weight, bias, scale, shift))[0]
    return output


def gated_add(x: Tensor, gate: Tensor | None, y: Tensor) -> Tensor:
    """x + gate * y, in x's dtype. y has x's shape, and the gate broadcasts to it."""
    total: Tensor = _run(_GATED_ADD, (x, y, gate, None, None, None, None))[0]
    return total


def add_modulate(
    x: Tensor,
    gate: Tensor | None,
    y: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    *,
    norm: str | None = "layer",
    eps: float = 1e-6,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`gated_add(x, gate, y)` and `modulate` of that, in one pass each way.

    Without y, the first result is a view of x. Use it in x's place, and the backward also adds x's two gradients.
    """
    total, output = _run(Options("add_modulate", norm, eps, dtype), (x, y, gate, weight, bias, scale, shift))
    return total, output


def activate(x: Tensor, activation: str, *, gate: str | None = None, behind: Tensor | None = None) -> Tensor:
    """A feed-forward layer's "gelu", "gelu_tanh" or "silu".

    Args:
        gate: The "first" or the "second" half of the channels is activated, and multiplies the other.
        behind: The result is `torch.cat((behind, activated), -1)`.
    """
    output: Tensor = _run(Options("activate", activation=activation, gate=gate), (x, behind))[0]
    return output


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    offset: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """activation(torch.nn.functional.group_norm(x + offset, groups, weight, bias, eps)), as a UNet's blocks have it.

    Args:
        x: (batch, channels, ...).
        offset: (batch, channels).
        activation: "gelu", "gelu_tanh", "silu" or None.
    """
    options = Options("group_norm", eps=eps, activation=activation, groups=groups)
    output: Tensor = _run(options, (x, offset, weight, bias))[0]
    return output


def _run(options: Options, tensors: Tensors) -> Tensors:
    if not is_compiling() and (results := rowwise_forward(options, tensors)):
        return recorded(options, results, tensors)
    options, tensors = checked(options, tensors)
    if any(tensor is not None and type(tensor) not in (Tensor, Parameter) for tensor in tensors):
        return passes.define_forward(options, tensors)
    if not is_compiling() and is_jit_tracing():
        return passes.define_forward(options, tensors)
    run = passes.forward_operator if is_compiling() else differentiable
    if options.operation == "group_norm":
        x = tensors[0]
        return [run(options, (x.reshape(*x.shape[:2], math.prod(x.shape[2:])), *tensors[1:]))[0].reshape(x.shape)]
    if options.operation == "norm_rope" or tensors[0].dim() <= 3:
        return run(options, tensors)
    return [
        result.reshape(*tensors[0].shape[:-1], result.shape[2]) for result in run(options, with_three_axes(tensors))
    ]
