"""Crops of the photographs that scikit-image ships, and the noise that rectified flow mixes into them."""

from typing import NamedTuple

import torch
from lora_demo.pictures import COLOUR_PHOTOGRAPHS, shipped
from torch import Tensor


class Batch(NamedTuple):
    pictures: Tensor
    """(N, side, side, 3), from -1 to 1."""
    noise: Tensor
    times: Tensor
    """(N,), the share of noise."""


class Photographs:
    """The right quarter of each photograph is held out: no training crop touches it."""

    def __init__(self, side: int, device: torch.device) -> None:
        self.side, self.device = side, device
        pixels = shipped(COLOUR_PHOTOGRAPHS, 5 * side).pixels.permute(0, 2, 3, 1).to(device) / 127.5 - 1
        self.training_part, self.held_out_part = pixels.tensor_split([5 * side * 3 // 4], dim=2)

    def training_batch(self, count: int) -> Batch:
        """Follows torch's own generator, and never waits for the device."""
        return self._draw(self.training_part, count, None)

    def held_out(self, count: int) -> Batch:
        """The same in every call."""
        return self._draw(self.held_out_part, count, torch.Generator(self.device).manual_seed(12345))

    def _draw(self, part: Tensor, count: int, generator: torch.Generator | None) -> Batch:
        def below(end: int) -> Tensor:
            return torch.randint(end, (count, 1, 1), generator=generator, device=self.device)

        photographs, height, width, _ = part.shape
        steps = torch.arange(self.side, device=self.device)
        rows, columns = below(height - self.side + 1) + steps[:, None], below(width - self.side + 1) + steps
        pictures = part[below(photographs), rows, columns]
        noise = torch.randn(pictures.shape, generator=generator, device=self.device)
        # One time from each of `count` equal ranges makes the loss less noisy.
        shifts = torch.rand(count, generator=generator, device=self.device)
        return Batch(pictures, noise, (torch.arange(count, device=self.device) + shifts) / count)
