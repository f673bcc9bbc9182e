"""`enable` and `disable`: sends torch's scaled_dot_product_attention here."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._arguments import is_causal_bias
from ._attention import attention
from ._call import read_backend, read_precision
from ._stats import count

_Function = Callable[..., Tensor]

# While routing is on: the function that was replaced, and its replacement.
_active: tuple[_Function, _Function] | None = None


def enable(precision: str | None = None, *, backend: str | None = None) -> ExitStack:
    """Sends every call of torch.nn.functional.scaled_dot_product_attention to `attention`, in all threads.

    It takes effect at once. Used in a `with` statement, it puts back the earlier state at the end of the block.
    """
    read_precision(precision)
    read_backend(backend)
    undo = ExitStack()
    undo.callback(_install, _active and _active[1])
    _install(_replacement(precision, backend))
    return undo


def disable() -> None:
    """Puts back the function that `enable` replaced."""
    _install(None)


def _install(replacement: _Function | None) -> None:
    global _active
    original = functional.scaled_dot_product_attention if _active is None else _active[0]
    functional.scaled_dot_product_attention = replacement or original
    _active = None if replacement is None else (original, replacement)


def _replacement(precision: str | None, backend: str | None) -> _Function:
    def scaled_dot_product_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if backend is None and _belongs_to_torch(query) and not is_causal_bias(attn_mask):
            if not torch.compiler.is_compiling():
                count("torch", "exact")
            return torch._C._nn.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        return attention(
            query, key, value, attn_mask, dropout_p, is_causal,
            scale=scale, enable_gqa=enable_gqa, precision=precision, backend=backend,
        )  # fmt: skip

    return scaled_dot_product_attention


def _belongs_to_torch(query: Any) -> bool:
    """Nested and distributed tensors bring their own rules for torch's attention, and have none for ours."""
    return getattr(query, "is_nested", False) or (type(query) is not Tensor and hasattr(query, "device_mesh"))
