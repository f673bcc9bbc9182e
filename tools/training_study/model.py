"""A diffusion transformer with one token for each pixel. Only attention lets a pixel see another."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

HEAD_SIZE = 128
_TIME_FEATURES = 32

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.query_and_key = nn.Linear(width, 2 * width)
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width, bias=False))

    def forward(self, tokens: Tensor, rotation: Tensor, attention: Attention) -> Tensor:
        normal = self.norm(tokens).to(rotation.dtype)
        pairs = self.query_and_key(normal).unflatten(2, (-1, 2, HEAD_SIZE // 2))
        rotated = torch.addcmul(pairs * rotation[0], pairs.flip(3), rotation[1])
        query, key = rotated.flatten(3).transpose(1, 2).chunk(2, 1)
        value = self.value(normal).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2)
        tokens = tokens + self.output(attention(query, key, value).transpose(1, 2).flatten(2))
        result: Tensor = tokens + self.mlp(self.norm(tokens))
        return result


class Transformer(nn.Module):
    """Predicts noise minus picture from their mix, in bfloat16 with float32 weights."""

    rotation: Tensor

    def __init__(self, side: int, heads: int, depth: int) -> None:
        super().__init__()
        width = heads * HEAD_SIZE
        self.time = nn.Sequential(nn.Linear(_TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, 2 * width))
        self.embed = nn.Linear(3, width)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(depth))
        self.unembed = nn.Linear(width, 3)
        nn.init.zeros_(self.unembed.weight)
        self.register_buffer("rotation", _rotary_positions(side).bfloat16())

    def forward(self, mixed: Tensor, times: Tensor, attention: Attention) -> Tensor:
        angles = times[:, None] * torch.logspace(0, 1.5, _TIME_FEATURES // 2, device=times.device)
        # A CUDA graph must cast the weights anew in each replay.
        with torch.autocast(mixed.device.type, torch.bfloat16, cache_enabled=False):
            shift, gain = self.time(torch.cat((angles.sin(), angles.cos()), 1))[:, None].float().chunk(2, 2)
            tokens = self.embed(mixed.flatten(1, 2)) + shift
            for block in self.blocks:
                tokens = block(tokens, self.rotation, attention)
            prediction: Tensor = self.unembed(tokens * (1 + gain))
        return prediction.float().view_as(mixed)


def _rotary_positions(side: int) -> Tensor:
    """(2, tokens, 1, 2, HEAD_SIZE / 2): the factors of a channel and of its partner."""
    frequencies = math.pi / 2 * torch.logspace(0, -1, HEAD_SIZE // 4, base=side)
    positions = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    angles = (positions[:, :, None] * frequencies).flatten(1)[:, None]
    cos, sin = angles.cos(), angles.sin()
    return torch.stack((torch.stack((cos, cos), 2), torch.stack((-sin, sin), 2)))
