"""What the stand-ins share: tokens before heads, bands counted from the last token, and the options of `enable`."""

import operator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from anyattn import attention, attention_varlen
from anyattn._scalars import read_flag
from anyattn._switching.settings import Settings, current

BATCHED, PACKED = "batch, tokens, heads, head size", "tokens, heads, head size"


def check_rank(layout: str, **tensors: Tensor) -> None:
    """`layout` names the axes."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
        if tensor.ndim != layout.count(",") + 1:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be ({layout})")


def check_flags(**flags: object) -> None:
    """A flag that is neither true nor false is an argument in the wrong position, or text."""
    for name, flag in flags.items():
        read_flag(name, flag)


def refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} is given, but anyattn's stand-in does not support it")


def read_window(window: Any) -> tuple[int, int]:
    try:
        left, right = (operator.index(side) for side in window)
    except (TypeError, ValueError):
        raise TypeError(f"window_size is {window!r}; it must be a pair of integers (left, right)") from None
    return max(left, -1), max(right, -1)


def enabled_options(precision: str | None = None) -> dict[str, Any]:
    """The options of `enable`. `precision` applies unless that names one."""
    return (current() or Settings()).over(Settings(precision)).options()


def offsets_with_gaps(queries: tuple[Tensor, Tensor], keys: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Offsets from each sequence's (start, stop). A gap becomes a sequence that has no keys, or no queries."""
    query_starts = torch.stack((*queries, queries[0].roll(-1)), 1).flatten()
    return query_starts[:-1], torch.stack((*keys, keys[1]), 1).flatten()[:-1]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    starts: tuple[Tensor, Tensor] | None = None,
    window: tuple[int, int] | None = None,
    from_end: bool = False,
    return_lse: bool = False,
    precision: str | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attention over (batch, tokens, heads, head size), or over (tokens, heads, head size) packed at `starts`.

    With `from_end`, the window lines the last query up with the last key. Gives a contiguous output and, if asked, the
    log-sum-exp, in which heads come before tokens.
    """
    if window == (-1, -1) or (from_end and window and window[0] == -1 and starts is None and query.shape[1] == 1):
        window = None  # the last query sees every key
    if starts is not None:
        check_rank("sequences + 1", cu_seqlens_q=starts[0], cu_seqlens_k=starts[1])
    aligned = query.shape[-3] == key.shape[-3] if starts is None else starts[0] is starts[1]
    # Reversing the tokens turns a band from the end into one from the start, with no look at the offsets.
    reverse = from_end and window is not None and not aligned
    if reverse and window is not None:
        window = window[1], window[0]
        if starts is not None:
            starts = query.shape[0] - starts[0].flip(0), key.shape[0] - starts[1].flip(0)
        query, key, value = query.flip(-3), key.flip(-3), value.flip(-3)
    if window == (-1, 0):
        options["is_causal"], window = True, None

    options.update(enabled_options(precision), window=window, return_lse=return_lse)
    # Autocast does not reach these packages' kernels, so a caller that casts up by hand gets what it asked for.
    keep_dtype = query.dtype == key.dtype == value.dtype and not query.is_meta
    device = query.device.type
    with torch.autocast(device, enabled=False) if keep_dtype and torch.is_autocast_enabled(device) else nullcontext():
        if starts is None:
            result = attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask, **options)
        else:
            result = attention_varlen(query, key, value, *starts, **options)
    output, lse = result if return_lse else (result, None)
    if starts is None:
        output = output.transpose(1, 2)
    if reverse:
        output, lse = output.flip(-3), None if lse is None else lse.flip(-1)
    return output.contiguous(), lse
