"""A `mask_mod` as the steps of an anyattn_mask_program, which a kernel runs on the listed blocks alone."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn import _native
from anyattn._torch.private import has_dispatch_modes, never_compiled, without_dispatch_modes

# These two are in the order of anyattn.h.
Operation = enum.IntEnum(
    "Operation",
    "SAMPLE HEAD QUERY KEY CONSTANT INDEX LOAD CONVERT FLOOR SQRT EXP LOG2 ADD SUBTRACT MULTIPLY DIVIDE MINIMUM "
    "MAXIMUM LESS LESS_EQUAL EQUAL FLOOR_DIVIDE AND OR XOR SHIFT_LEFT SHIFT_RIGHT SELECT",
    start=0,
)
DTYPES = (
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
)  # fmt: skip

# Operation, type, three operands, and a number or a load's flat array.
Step = tuple[int, int, int, int, int, Any]

_FEWEST_REMADE_BYTES = 1 << 24


class Program(NamedTuple):
    steps: list[Step]
    reads_sample: bool
    reads_head: bool


class Recipe(NamedTuple):
    steps: list[Step]
    tiles: int
    size: tuple[int, int]
    lengths: tuple[int, int]

    def make_tiles(self, partial_blocks: Tensor, zeroed: bool = False) -> Tensor | None:
        """None if no kernel takes it. Tiles that are not listed stay unwritten."""
        # Compiled autograd, and a mode such as a selective checkpoint's, would miss what the kernel writes.
        if torch.compiler.is_compiling() or has_dispatch_modes():
            fields = [int(field) for step in self.steps for field in step[:5]]
            numbers = [0 if step[0] == Operation.LOAD else step[5] for step in self.steps]
            arrays = [step[5] for step in self.steps if step[0] == Operation.LOAD]
            tiles: Tensor = torch.ops.anyattn.make_tiles(partial_blocks, fields, numbers, arrays, *self[1:], zeroed)
            return tiles if tiles.ndim else None
        make = partial_blocks.new_zeros if zeroed else partial_blocks.new_empty
        tiles = make(self.tiles, self.size[0], -(-self.size[1] // 32))
        return tiles if _native.make_tiles(self.steps, partial_blocks, tiles, self.size, self.lengths) else None


@never_compiled
def _operator(
    partial_blocks: Tensor, fields: list[int], numbers: list[Any], arrays: list[Tensor], *rest: Any
) -> Tensor:
    """A tensor with no axis stands for None."""
    loads = iter(arrays)
    rows = zip(*(fields[place::5] for place in range(5)), numbers, strict=True)
    steps: list[Any] = [(*row[:5], next(loads)) if row[0] == Operation.LOAD else row for row in rows]
    with without_dispatch_modes():
        tiles = Recipe(steps, *rest[:3]).make_tiles(partial_blocks, rest[3])
    return partial_blocks.new_empty(()) if tiles is None else tiles


def _fake(partial_blocks: Tensor, *arguments: Any) -> Tensor:
    """Only a backward is compiled, whose forward has run the same steps."""
    tiles, size = arguments[3:5]
    return partial_blocks.new_empty(tiles, size[0], -(-size[1] // 32))


_library = torch.library.Library("anyattn", "FRAGMENT")
_library.define(
    "make_tiles(Tensor partial_blocks, int[] fields, Scalar[] numbers, Tensor[] arrays, int tiles, int[] size, "
    "int[] lengths, bool zeroed) -> Tensor"
)
_library.impl("make_tiles", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("anyattn::make_tiles", _fake, lib=_library)


def attach(tiles: Tensor, recipe: Recipe) -> None:
    """The tiles have room for every block. So where copies of the arrays are far smaller, a backward saves those."""
    arrays = {id(step[5]): step[5] for step in recipe.steps if step[0] == Operation.LOAD}
    if tiles.nbytes >= max(_FEWEST_REMADE_BYTES, 8 * sum(array.nbytes for array in arrays.values())):
        copies = {key: array.clone() for key, array in arrays.items()}
        steps = [(*step[:5], copies.get(id(step[5]), step[5])) for step in recipe.steps]
        vars(tiles)["anyattn_recipe"] = recipe._replace(steps=steps)


def recipe_of(tiles: Tensor) -> Recipe | None:
    return getattr(tiles, "anyattn_recipe", None)
