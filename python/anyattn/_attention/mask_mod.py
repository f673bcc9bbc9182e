"""Runs a BlockMask's `mask_mod` into bit tiles, which include/anyattn/anyattn.h defines."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from anyattn._torch.private import is_eager

MaskMod = Callable[..., Tensor]

# Scores for which `mask_mod` runs at once.
_CPU_SCORES = 1 << 20
_ACCELERATOR_SCORES = 1 << 25


class ScalarIndices(TorchFunctionMode):
    """`mask_mod` indexes tensors with scalar ones, which torch would read as numbers. Under vmap they have many."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            tensor, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if indices and all(isinstance(index, (Tensor, int)) for index in indices):
                given = [x if isinstance(x, Tensor) else torch.full((), x, device=tensor.device) for x in indices]
                # Traced, vmap's rule fails on indices with no axis.
                found = torch.ops.aten.index.Tensor(tensor, [x if x.ndim else x.unsqueeze(0) for x in given])
                return found if any(x.ndim for x in given) else found.squeeze(0)
        return func(*args, **(kwargs or {}))


def spread(mask_mod: MaskMod, batch: int, heads: int, device: torch.device) -> tuple[int, int]:
    """Runs it once, for the samples and the heads that it tells apart: all, or 1."""
    numbers = torch.arange(max(batch, heads), device=device)
    of_sample = torch.vmap(mask_mod, (None, 0, None, None))
    with ScalarIndices():  # vmap expands its result along an argument that the function does not use
        found = torch.vmap(of_sample, (0, None, None, None))(numbers[:batch], numbers[:heads], numbers[0], numbers[0])
    return batch if found.stride(0) else 1, heads if found.stride(1) else 1


def every_place(sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    axes = [torch.arange(size, device=device) for size in sizes]
    return [place.flatten() for place in torch.meshgrid(*axes, indexing="ij")]


def evaluate(mask_mod: MaskMod, places: Sequence[Tensor], size: tuple[int, int], lengths: tuple[int, int]) -> Tensor:
    """`places` are each tile's sample, head, row and column.

    `mask_mod` sees no position outside the tensors, as it may index others with them.
    """
    width, device = -(-size[1] // 32) * 32, places[0].device
    in_tile = torch.vmap(torch.vmap(mask_mod, (None, None, None, 0)), (None, None, 0, None))

    def tiles_at(sample: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        queries = (row[:, None] * size[0] + torch.arange(size[0], device=device)).clamp(0, lengths[0] - 1)
        keys = (column[:, None] * size[1] + torch.arange(width, device=device)).clamp(0, lengths[1] - 1)
        with ScalarIndices():
            visible = torch.vmap(in_tile)(sample, head, queries, keys)
        return _pack(visible.bool())

    if is_compiling():  # the compiler fuses it all, and stores only the bits
        return tiles_at(*places)
    step = max(1, (_CPU_SCORES if device.type == "cpu" else _ACCELERATOR_SCORES) // (size[0] * width))
    return torch.cat([tiles_at(*part) for part in zip(*(place.split(step) for place in places), strict=True)])


def _pack(visible: Tensor) -> Tensor:
    if not ((visible.is_cpu or visible.is_cuda) and is_eager(visible)):
        bits = (1 << torch.arange(32, device=visible.device)).int()
        return torch.sum(visible.unflatten(2, (-1, 32)) * bits, 3, dtype=torch.int32)
    # Ten times as fast: the product gathers the lowest bits of eight bytes in its highest byte.
    return ((visible.contiguous().view(torch.int64) * 0x0102040810204080) >> 56).to(torch.int8).view(torch.int32)
