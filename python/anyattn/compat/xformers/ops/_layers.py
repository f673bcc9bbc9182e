"""What programs import from `xformers.ops` beside its attention, in torch's operations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class SwiGLU(nn.Module):
    """w3(silu(w1 x) * w2 x). The parameters have xformers' names, so that its saved weights load."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        hidden = hidden_features or in_features
        self.in_features, self.hidden_features, self.out_features = in_features, hidden, out_features or in_features
        self.w12 = nn.Linear(in_features, 2 * hidden, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1, self.w2 = nn.Linear(in_features, hidden, bias), nn.Linear(in_features, hidden, bias)
        self.w3 = nn.Linear(hidden, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, -1)
        output: Tensor = self.w3(nn.functional.silu(gate) * value)
        return output


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Adds alpha * scaling * source to the rows `index` of `input`, in place."""
    return input.index_add_(0, index, (source if scaling is None else source * scaling).to(input.dtype), alpha=alpha)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of every source, flattened and joined."""
    return torch.cat([source.index_select(0, index).flatten() for source, index in zip(sources, indices, strict=True)])
