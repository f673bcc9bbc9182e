"""Times the row-wise kernels at Flux's and Wan's sizes, beside a copy of one of their tensors."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import anyattn
from anyattn._measure.timing import GraphTimer, median_seconds

# A timed call goes through this many bytes of each input, so that the cache holds none of them.
_ROTATED_BYTES = 100 << 20
_MOST_ERROR = 0.01  # in L2, beside float64


@dataclass(frozen=True)
class Size:
    name: str
    tokens: int
    heads: int
    norm: str
    operand_dtype: torch.dtype  # of scales, shifts and gates


SIZES = Size("flux", 4608, 24, "head", torch.bfloat16), Size("wan", 32760, 12, "token", torch.float32)
# How many tensors of x's size each moves: forward, backward, and backward with the small operands' gradients.
MOVED = {
    "norm_rope": (2, 3, 3),
    "modulate": (2, 3, 3),
    "gated_add": (3, 2, 3),
    "add_modulate": (4, 5, 6),
    "activate": (2, 3),
}
PASSES = "forward", "backward", "backward, all gradients"


@dataclass(frozen=True)
class Row:
    size: str
    operator: str
    step: str
    seconds: float
    bytes_per_second: float
    share_of_copy: float
    is_right: bool


def inputs(operator: str, size: Size, device: torch.device) -> tuple[Callable[..., Any], list[Tensor], list[Tensor]]:
    """The function, its tensors of x's size, and its small ones."""
    width = size.heads * 128

    def draw(count: int, *shape: int, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
        return [torch.randn(shape, dtype=dtype, device=device) for _ in range(count)]

    if operator == "norm_rope":
        cos, sin = draw(2, size.tokens, 1, 128, dtype=torch.float32)
        x, weight = draw(1, 1, size.tokens, size.heads, 128), draw(1, 128 if size.norm == "head" else width)
        if size.norm == "token":
            cos, sin = cos[..., ::2], sin[..., 1::2]
        return lambda x, weight: anyattn.norm_rope(x, weight, cos, sin, norm=size.norm), x, weight
    operators: dict[str, tuple[Callable[..., Any], int, int]] = {
        "modulate": (anyattn.modulate, 1, 2),
        "gated_add": (lambda x, y, gate: anyattn.gated_add(x, gate, y), 2, 1),
        "add_modulate": (lambda x, y, gate, scale, shift: anyattn.add_modulate(x, gate, y, scale, shift), 2, 3),
        "activate": (lambda x: anyattn.activate(x, "gelu_tanh"), 1, 0),
    }
    function, large, small = operators[operator]
    return function, draw(large, 1, size.tokens, width), draw(small, 1, 1, width, dtype=size.operand_dtype)


def measure(operator: str, size: Size, device: torch.device, rounds: int) -> Iterator[Row]:
    """A backward's time is that of both passes, less the forward's."""
    unit = size.tokens * size.heads * 128 * 2
    sets = [inputs(operator, size, device) for _ in range(_ROTATED_BYTES // unit + 1)]
    results = 2 if operator == "add_modulate" else 1
    grads = [torch.randn_like(sets[0][1][0]) for _ in range(len(sets) * results)]

    def run(step: int, count: int = len(sets), cast: Callable[[Tensor], Tensor] = Tensor.detach) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        leaves = []
        for function, large, small in sets[:count]:
            tensors = [cast(t).requires_grad_(step > 0) for t in large] + [
                cast(t).requires_grad_(step > 1) for t in small
            ]
            found = function(*tensors)
            outputs += found if results > 1 else [found]
            leaves += [tensor for tensor in tensors[operator == "gated_add" :] if tensor.requires_grad]
        return torch.autograd.grad(outputs, leaves, grads[: len(outputs)]) if step else tuple(outputs)

    names = PASSES[: len(MOVED[operator])]
    timers = {name: GraphTimer(functools.partial(run, step)) for step, name in enumerate(names)}
    copy = GraphTimer(lambda: tuple(large[0].clone() for _, large, _ in sets))
    seconds = {name: total / len(sets) for name, total in median_seconds({**timers, "copy": copy}, rounds).items()}
    tables = size.tokens * 128 * 2 * 4 if operator == "norm_rope" else 0
    for step, name in enumerate(names):
        pairs = zip(timers[name].results, run(step, 1, Tensor.double), strict=False)
        is_right = all((found - truth).norm() <= _MOST_ERROR * truth.norm() for found, truth in pairs)
        own = seconds[name] - (seconds["forward"] if step else 0)
        rate = (MOVED[operator][step] * unit + tables) / own
        yield Row(size.name, operator, name, own, rate, rate * seconds["copy"] / (2 * unit), is_right)
