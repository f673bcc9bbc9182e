"""`merge`: joins attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anyattn._attention.arguments import check_tensor


def merge(outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Gives the output and the log-sum-exp over all keys, from those over each part of them. It is differentiable.

    Args:
        outputs: One tensor (..., Dv) for each part, or those stacked along a new first axis.
        lses: Likewise, each shaped (...). It is -inf where a part has no visible key.
    """
    outputs, lses = list(outputs), list(lses)
    _check(outputs, lses)
    stacked = torch.stack(lses)
    stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    # Softmax and logsumexp would give NaN, in values or in gradients, for a row that is empty in every part.
    peak = stacked.detach().amax(0)
    empty = peak == -math.inf
    exponentials = (stacked - peak.masked_fill(empty, 0)).exp()
    total = exponentials.sum(0).masked_fill(empty, 1)
    weights = (exponentials / total).unsqueeze(-1).unbind()
    output = outputs[0] * weights[0]
    for part, weight in zip(outputs[1:], weights[1:], strict=True):
        output = torch.addcmul(output, part, weight)
    return output.to(outputs[0].dtype), peak + total.log()


def _check(outputs: list[Tensor], lses: list[Tensor]) -> None:
    if len(outputs) != len(lses) or not outputs:
        raise ValueError(f"merge got {len(outputs)} outputs and {len(lses)} lses; it needs one or more pairs")
    first = outputs[0]
    for index, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        check_tensor(f"outputs[{index}]", output)
        check_tensor(f"lses[{index}]", lse)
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
