"""The residual streams of fused blocks: norms, modulation and gates."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyattn._fusing.decisions import decided, is_in_checkpoint
from anyattn._fusing.recipe import SWIGLU, Part
from anyattn._rowwise.api import activate, add_modulate, gated_add
from anyattn._torch.private import dual_level, is_eager

_LINEAR = Part("nn.Linear")
_LAYERS = {"0": Part("GELU", proj=_LINEAR), "1": Part("nn.Dropout", p=0), "2": _LINEAR, "3": None}
_PLAIN = (
    _LINEAR,
    Part("FeedForward", net=Part("nn.ModuleList", **_LAYERS)),
    Part("Flux2FeedForward", linear_in=_LINEAR, act_fn=SWIGLU, linear_out=_LINEAR),
)


def modulated(
    x: Tensor,
    norm: Any,
    shift: Tensor | None = None,
    scale: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    y: Tensor | None = None,
    widens: bool = True,
) -> tuple[Tensor, Tensor]:
    """x + gate * y, and its modulated layer norm. Unless it `widens` as torch's arithmetic does, x keeps its dtype."""
    x = widened(x, scale, gate, y) if widens else x
    x = x if x.stride(-1) == 1 else x.contiguous()  # a convolution's result, which each pass would read slowly
    return add_modulate(x, gate, y, scale, shift, eps=norm.eps, weight=norm.weight, bias=norm.bias)


def added(x: Tensor, gate: Tensor | None, y: Tensor) -> Tensor:
    return gated_add(widened(x, gate, y), gate, y)


def widened(x: Tensor, *others: Tensor | None) -> Tensor:
    for other in others:
        if other is not None and other.dtype != x.dtype:
            x = x.to(torch.promote_types(x.dtype, other.dtype))
    return x


def activated_behind(attended: Tensor, hidden: Tensor, activation: str, gate: str | None = None) -> Tensor:
    hidden = widened(hidden, attended)
    return activate(hidden, activation, gate=gate, behind=attended.to(hidden.dtype))


def clipped(x: Tensor) -> Tensor:
    limit = torch.finfo(torch.float16).max
    return x.clamp(-limit, limit) if x.dtype == torch.float16 else x


def vectors(ada_norm: Any, embedding: Tensor, count: int) -> tuple[Tensor, ...]:
    """An adaptive norm's shifts, scales and gates, each (batch, 1, channels)."""
    joined: Tensor = ada_norm.linear(ada_norm.silu(embedding))
    return joined.unsqueeze(1).chunk(count, -1)


class Stream(NamedTuple):
    """The image's or the text's half of a block."""

    x: Tensor
    norm1: nn.Module
    norm2: nn.Module
    feed_forward: nn.Module
    modulation: Iterator[Tensor]  # shift, scale and gate, twice. Those for each token are made as they are needed.
    feed: Callable[[Any, Tensor], Tensor] = lambda feed_forward, x: feed_forward(x)

    def start(self) -> tuple[Tensor, Tensor]:
        return modulated(self.x, self.norm1, next(self.modulation), next(self.modulation))

    def add(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        gate = next(self.modulation)
        return modulated(x, self.norm2, next(self.modulation), next(self.modulation), gate=gate, y=y)

    def finish(self, x: Tensor, normed: Tensor) -> Tensor:
        y = self.feed(self.feed_forward, normed)
        return added(x, next(self.modulation), y)


def ada_stream(x: Tensor, embedding: Tensor, ada_norm: Any, norm2: nn.Module, feed_forward: nn.Module) -> Stream:
    return Stream(x, ada_norm.norm, norm2, feed_forward, iter(vectors(ada_norm, embedding, 6)))


def two_streams(
    image: Stream, text: Stream, attend: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    (x, x_normed), (c, c_normed) = image.start(), text.start()
    x_normed, c_normed = attend(x_normed, c_normed)
    x, x_normed = image.add(x, x_normed)  # which frees attention's result
    c, c_normed = text.add(c, c_normed)
    return finish_both(image, (x, x_normed), text, (c, c_normed))


def finish_both(
    image: Stream, x: tuple[Tensor, Tensor], text: Stream, c: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """A recomputation skips the last matrix product, so the image's comes last, if the order cannot matter."""
    if may_move(text.feed_forward):
        finished = text.finish(*c)
        return image.finish(*x), finished
    return image.finish(*x), text.finish(*c)


def may_move(module: nn.Module) -> bool:
    """Past other modules, for the backward's sake. Any code but this may draw random numbers, in their order."""
    return decided(module, lambda it: torch.is_grad_enabled() and any(not plain.refusal(it, "it") for plain in _PLAIN))


def joined(first: Tensor, second: Tensor) -> Tensor:
    """Along the tokens, with no copy if they come from `parted`.

    The backward needs the result. Only a checkpoint forbids the caller to write to a block's inputs until then.
    """
    if (torch.is_grad_enabled() and not is_in_checkpoint()) or not _are_neighbours(first, second):
        return torch.cat([first, second], 1)
    result: Tensor = _Join.apply(first, second)
    return result


def parted(x: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The first tokens and the rest. Their gradients are joined without a copy if they come from `joined`."""
    if not (x.requires_grad and is_eager(x) and dual_level() < 0):
        return x[:, :length], x[:, length:]
    parts: tuple[Tensor, Tensor] = _Part.apply(x, length)
    return parts


def _are_neighbours(first: Tensor, second: Tensor) -> bool:
    return bool(
        is_eager(first)
        and is_eager(second)
        and dual_level() < 0
        and first.untyped_storage() is second.untyped_storage()
        and (first.dtype, first.stride(), first.shape[::2]) == (second.dtype, second.stride(), second.shape[::2])
        and second.storage_offset() == first.storage_offset() + first.shape[1] * first.stride(1)
    )


# Their results are detached, as autograd forbids writing to a view that a custom function has made.
class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        batch, ctx.length, channels = first.shape
        return first.as_strided((batch, ctx.length + second.shape[1], channels), first.stride()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad[:, : ctx.length], grad[:, ctx.length :]


class _Part(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, length: int) -> tuple[Tensor, Tensor]:
        return x[:, :length].detach(), x[:, length:].detach()

    @staticmethod
    def backward(ctx: Any, first: Tensor, second: Tensor) -> tuple[Tensor, None]:
        return joined(first, second), None
