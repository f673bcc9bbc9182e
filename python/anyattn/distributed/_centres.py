"""Takes an offset that they share out of a ring's keys and values.

Each block's output and dQ are rounded to 16 bits. The offsets' terms in them cancel only between blocks, so that
rounding would be what is left.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn._attention import PADDING_BIAS


def find_centres(group: dist.ProcessGroup, key: Tensor, value: Tensor, mask: Tensor | None = None) -> list[Tensor]:
    """One vector for each head of key and of value, the same on all ranks. Subtracting it rounds no visible token."""
    hidden = None
    if mask is not None:
        hidden = (~mask if mask.dtype == torch.bool else mask <= PADDING_BIAS).unflatten(1, (key.shape[1], -1)).all(2)
    bounds = torch.cat([_bounds(key, hidden), _bounds(value, hidden)], -1).float()
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    high, low = bounds[0], -bounds[1]
    near, far = torch.maximum(low, -high).clamp(min=0), bounds.amax(0)  # magnitudes; near is 0 if the signs are mixed
    # x - centre is exact if the centre has x's sign, is at most twice x, and is a multiple of x's last place.
    place = far / far.frexp().mantissa * (torch.finfo(key.dtype).eps / 2)
    centre = (torch.minimum(near / 2 + far / 2, 2 * near) / place).floor() * place * high.sign()
    return list(centre.nan_to_num(0, 0, 0).to(key.dtype).split([key.shape[3], value.shape[3]], -1))


def _bounds(tokens: Tensor, hidden: Tensor | None) -> Tensor:
    """Each channel's largest element, and its smallest negated."""
    if tokens.shape[2] == 0:
        return tokens.new_full((2, *tokens.shape[:2], 1, tokens.shape[3]), -math.inf)
    sides = (side if hidden is None else side.masked_fill(hidden, -math.inf) for side in (tokens, -tokens))
    return torch.stack([side.amax(2, keepdim=True) for side in sides])
