"""`flash_attn.ops.activations`."""

import torch
from torch import Tensor


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """silu(x) * y, rounded once."""
    gate = torch.nn.functional.silu(x.to(torch.promote_types(x.dtype, torch.float32)))
    return (gate * y).to(torch.result_type(x, y))
