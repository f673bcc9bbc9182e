"""What the stand-ins share: tokens before heads, bands counted from the last token, and the options of `enable`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from anyattn._attention.api import attention
from anyattn._attention.arguments import check_tensor
from anyattn._attention.call import read_window
from anyattn._attention.varlen import attention_varlen
from anyattn._switching.route import Route, current_route

_NOT_ENABLED = Route()


def check_rank(layout: str, **tensors: Tensor) -> None:
    """`layout` names the axes, as in "batch, tokens, heads, head size"."""
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        if tensor.ndim != layout.count(",") + 1:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be ({layout})")


def route_options(precision: str | None = None) -> dict[str, Any]:
    """The options of `enable`. `precision` applies unless that names one."""
    route = current_route() or _NOT_ENABLED
    return {"precision": route.precision or precision, "backend": route.backend, "centre_keys": route.centre_keys}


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
    if window is not None:
        window = read_window(window)
        if from_end and starts is None and query.shape[1] == 1 and window[0] == -1:
            window = None  # the last query sees every key
    aligned = query.shape[-3] == key.shape[-3] if starts is None else starts[0] is starts[1]
    # Reversing the tokens turns a band from the end into one from the start, with no look at the offsets.
    reverse = from_end and window is not None and not aligned
    if reverse and window is not None:
        window = window[1], window[0]
        if starts is not None:
            starts = query.shape[0] - starts[0].flip(0), key.shape[0] - starts[1].flip(0)
        query, key, value = query.flip(-3), key.flip(-3), value.flip(-3)
    if window in ((-1, 0), (-1, -1)):
        options["is_causal"], window = window == (-1, 0), None

    options.update(route_options(precision), window=window, return_lse=return_lse)
    with _keep_dtype(query, key, value):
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


def _keep_dtype(query: Tensor, key: Tensor, value: Tensor) -> AbstractContextManager[Any]:
    """Autocast does not reach these packages' kernels, so a caller that casts up by hand gets what it asked for."""
    device = query.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return nullcontext()
    if query.dtype == key.dtype == value.dtype != torch.get_autocast_dtype(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()
