"""`merge`: joins attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anyattn._attention.arguments import check_tensor
from anyattn._attention.layout import check_storage
from anyattn._attention.lse import BiasedLse, add_to_lse, public_lse, residual_of
from anyattn._torch.private import is_eager

_NEGLIGIBLE = 100.0  # a part whose lse is this far below another's has no weight


def merge(outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Gives the output and the log-sum-exp over all keys, from those over each part of them. It is differentiable.

    Args:
        outputs: One tensor (..., Dv) for each part, or those stacked along a new first axis.
        lses: Likewise, each shaped (...). It is -inf where a part has no visible key.
    """
    outputs, lses = list(outputs), list(lses.unbind() if isinstance(lses, Tensor) else lses)
    _check(outputs, lses)
    values, residuals = torch.stack(lses), torch.stack([residual_of(lse) for lse in lses])
    # A lost residual spoils the weights only where another part comes close enough to count.
    counts = values > values.amax(0) - _NEGLIGIBLE
    counts = counts | (values == values.amax(0))
    lost = (residuals.isnan() & counts).any(0)
    unknown = lost & (counts.sum(0) > 1)
    if unknown.is_cpu and is_eager(unknown) and unknown.any():
        raise ValueError(
            f"lses near {values.amax(0)[unknown][0].item():.3g} are too large for float32 to weigh the parts by, and "
            "have lost what anyattn keeps beside them. Pass them as attention gave them, or mask with -inf or False"
        )
    output, lse = merge_parts(outputs, values, residuals.nan_to_num(0.0).masked_fill(unknown, math.nan))
    lse = torch.stack((lse[..., 0], lse[..., 1].masked_fill(lost, math.nan)), -1)
    return output.to(outputs[0].dtype), public_lse(lse, biased=any(type(part) is BiasedLse for part in lses))


def merge_parts(outputs: Sequence[Tensor], values: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the lses and their residuals stacked. Gives the output in float32 or wider, and the lse beside its own."""
    dtype = torch.promote_types(values.dtype, torch.float32)
    values = values.to(torch.promote_types(dtype, outputs[0].dtype))
    # Softmax and logsumexp would give NaN, in values or in gradients, for a row that is empty in every part.
    peak = values.detach().amax(0)
    empty = peak == -math.inf
    logits = (values - peak + residuals).masked_fill(empty, 0)
    weights = logits.softmax(0).masked_fill(empty, 0).unsqueeze(-1).unbind()
    output = outputs[0] * weights[0]
    for part, weight in zip(outputs[1:], weights[1:], strict=True):
        output = torch.addcmul(output, part, weight)
    return output, add_to_lse(peak, logits.logsumexp(0), dtype)


def _check(outputs: list[Tensor], lses: list[Tensor]) -> None:
    if len(outputs) != len(lses) or not outputs:
        raise ValueError(f"merge got {len(outputs)} outputs and {len(lses)} lses; it needs one or more pairs")
    first = outputs[0]
    for index, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        for name, tensor in (f"outputs[{index}]", output), (f"lses[{index}]", lse):
            check_tensor(name, tensor)
            check_storage(name, tensor)
        if output.shape != first.shape or output.dtype != first.dtype:
            raise ValueError(
                f"outputs[{index}] is {output.dtype} {tuple(output.shape)} but outputs[0] is {first.dtype} "
                f"{tuple(first.shape)}; all parts must have one dtype and shape"
            )
        if lse.shape != output.shape[:-1]:
            raise ValueError(
                f"lses[{index}] has shape {tuple(lse.shape)} but must have shape {tuple(output.shape[:-1])}, that of "
                "its output without the last axis. Transpose an lse from attention_varlen"
            )
