"""Fine-tunes a small video transformer with each of anyattn.sparse's patterns, and with dense attention.

It runs on the CPU, and downloads nothing. The model first learns to denoise moving squares with dense attention.
Copies of it then learn moving rings, all from the same batches and noise.
"""

import argparse
import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

import anyattn
from anyattn import sparse

WIDTH, HEADS, LAYERS, BATCH, BLOCK = 64, 2, 2, 2, 64


class Pattern(NamedTuple):
    order: Tensor  # of the tokens
    choose: Callable[[Tensor, Tensor], BlockMask | None]  # takes a layer's query and key


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float
    before: float  # the loss on held-out clips
    after: float
    blocks: Tensor  # those that the last layer's first head sees


def make_patterns(grid: tuple[int, int, int]) -> dict[str, Pattern]:
    frames, tiles = torch.arange(math.prod(grid)), sparse.tile_order(grid)
    window = sparse.window_3d(grid, (1, 3, 3))
    own_tile = sparse.window_3d(grid, (1, 1, 1))
    causal = sparse.causal_frames(grid[0], grid[1] * grid[2], past=1, block_size=BLOCK)
    eighth = max(1, len(frames) // BLOCK // 8)
    return {
        "dense": Pattern(frames, lambda query, key: None),
        "top_k": Pattern(tiles, lambda query, key: sparse.top_k(query, key, eighth)),
        "top_p": Pattern(tiles, lambda query, key: sparse.top_p(query, key, 0.5, always=own_tile)),
        "window_3d": Pattern(tiles, lambda query, key: window),
        "causal_frames": Pattern(frames, lambda query, key: causal),
    }


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.to_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, tokens: Tensor, pattern: Pattern) -> tuple[Tensor, BlockMask | None]:
        query, key, value = self.to_qkv(tokens).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mask = pattern.choose(query, key)
        tokens = tokens + self.to_out(anyattn.attention(query, key, value, mask).transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens), mask


class VideoTransformer(nn.Module):
    """A token is a pixel of a frame. It predicts the clean clip."""

    def __init__(self, grid: tuple[int, int, int]) -> None:
        super().__init__()
        places = torch.cartesian_prod(*map(torch.arange, grid)).float()
        self.places = nn.Parameter(torch.sin(places @ torch.randn(3, WIDTH) / 2 + 2 * math.pi * torch.rand(WIDTH)))
        self.embed, self.head = nn.Linear(2, WIDTH), nn.Linear(WIDTH, 1)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.last_mask: BlockMask | None = None  # for the plot

    def forward(self, noisy: Tensor, level: Tensor, pattern: Pattern) -> Tensor:
        # Only attention mixes tokens, so they are put in order once, after they know their places.
        tokens = (self.embed(torch.stack((noisy, level.expand_as(noisy)), 2)) + self.places)[:, pattern.order]
        for layer in self.layers:
            tokens, self.last_mask = layer(tokens, pattern)
        clean: Tensor = self.head(tokens)[:, pattern.order.argsort(), 0]
        return clean


def make_batch(grid: tuple[int, int, int], rings: bool, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Clips of one moving shape, the same with noise, and its level."""
    generator = torch.Generator().manual_seed(seed)
    places = torch.cartesian_prod(*(torch.linspace(-1, 1, size) for size in grid))
    centre, speed = torch.rand(2, BATCH, 1, 2, generator=generator) - 0.5
    offsets = places[:, 1:] - centre - speed * places[:, :1] / 2
    inside = (offsets.norm(dim=2) - 0.5).abs() < 0.2 if rings else offsets.abs().amax(2) < 0.5
    clean, level = inside * 2.0 - 1, 0.4 + 0.4 * torch.rand(BATCH, 1, generator=generator)
    return clean, torch.lerp(clean, torch.randn(clean.shape, generator=generator), level), level


def train(model: VideoTransformer, pattern: Pattern, grid: tuple[int, int, int], steps: int, rings: bool) -> Run:
    def loss_on(seed: int) -> Tensor:
        clean, noisy, level = make_batch(grid, rings, seed)
        return nn.functional.mse_loss(model(noisy, level, pattern), clean)

    @torch.no_grad()
    def held_out() -> float:
        return statistics.mean(loss_on(steps + index).item() for index in range(4))

    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    before, losses, seconds = held_out(), [], []
    for step in range(steps):
        start = time.perf_counter()
        loss = loss_on(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    after, mask = held_out(), model.last_mask
    blocks = torch.ones(2 * [-(-math.prod(grid) // BLOCK)]) if mask is None else mask.to_dense()[0, 0].float()
    return Run(losses, statistics.median(seconds), before, after, blocks)


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(12, 6), layout="constrained")
    axes = figure.subplot_mosaic([list(runs), ["loss"] * 3 + ["time"] * (len(runs) - 3)])  # type: ignore[list-item, unused-ignore]
    for index, (name, run) in enumerate(runs.items()):
        axes[name].imshow(run.blocks, cmap="Blues", vmin=0, vmax=1.2)
        axes[name].set(title=name, xlabel="block of keys", ylabel="block of queries" if index == 0 else "")
        axes["loss"].plot(run.losses, label=name)
        axes["time"].barh(name, 1000 * run.step_seconds)
    axes["loss"].set(xlabel="fine-tuning step", ylabel="loss")
    axes["loss"].legend()
    axes["time"].set(xlabel="median step, ms")
    axes["time"].invert_yaxis()
    figure.savefig(path, dpi=90)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> dict[str, Run]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--grid", type=positive, nargs=3, default=(8, 16, 16), help="frames, height and width")
    parser.add_argument("--pretrain-steps", type=positive, default=100, help="on squares")
    parser.add_argument("--steps", type=positive, default=60, help="on rings, for each pattern")
    parser.add_argument("--output", type=Path, default=Path("outputs/sparse.png"), help="the plot")
    options = parser.parse_args(arguments)
    options.output.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    grid = tuple(options.grid)
    patterns, model = make_patterns(grid), VideoTransformer(grid)
    train(model, patterns["dense"], grid, options.pretrain_steps, rings=False)
    runs = {}
    print(f"{'pattern':14}{'blocks kept':>12}{'loss before':>13}{'after':>8}{'step, ms':>10}")
    for name, pattern in patterns.items():
        run = runs[name] = train(copy.deepcopy(model), pattern, grid, options.steps, rings=True)
        print(f"{name:14}{run.blocks.mean():12.0%}{run.before:13.3f}{run.after:8.3f}{1000 * run.step_seconds:10.0f}")
    plot(runs, options.output)
    print(f"The plot is {options.output}")
    return runs


if __name__ == "__main__":
    main()
