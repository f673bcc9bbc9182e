"""Switches the attention of mindone.diffusers. The graph compiler must be able to read the replacements."""

import importlib
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from ._arguments import FUSED_DTYPES, TARGETS
from ._attention import attention

_Attend = Callable[..., Tensor]
_NAME = "scaled_dot_product_attention"
_LARGEST_HEAD_SIZE = 512

_undo = ExitStack()


def enable_mindone() -> bool:
    """Sends the attention of mindone.diffusers to `attention`, and tells whether it did: on the CPU and Ascend.

    A graph keeps the attention that it was compiled with, so call this before a model first runs.
    """
    disable_mindone()
    if (target := ms.get_context("device_target")) not in TARGETS:
        warnings.warn(f"anyattn leaves mindone's attention as it is on {target}", stacklevel=2)
        return False
    owners = [(_find(module, kind), wrap) for module, kind, wrap in _PLACES]
    for owner, wrap in owners:
        if owner is not None and _NAME in vars(owner):
            original = vars(owner)[_NAME]
            _undo.callback(setattr, owner, _NAME, original)
            setattr(owner, _NAME, wrap(original))
    return True


def disable_mindone() -> None:
    """Gives mindone its own attention back."""
    _undo.close()


def _find(module: str, kind: str | None) -> Any:
    """The class, or else the module. None if this version of mindone lacks it."""
    name = f"mindone.diffusers.models.{module}"
    try:
        found = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None
    return found if kind is None else getattr(found, kind, None)


def _is_fused(query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> bool:
    """What `attention` would refuse stays with mindone, which then runs it or raises its own error."""
    if ops.is_sequence_value_unknown(query.shape) or ops.is_sequence_value_unknown(key.shape):
        return False
    return bool(
        dropout_p == 0
        and query.dtype in FUSED_DTYPES
        and query.dtype == key.dtype == value.dtype
        and 2 <= query.ndim == key.ndim == value.ndim <= 4
        and query.shape[:-3] == key.shape[:-3]
        and key.shape[:-1] == value.shape[:-1]
        and max(query.shape[-1], value.shape[-1]) <= _LARGEST_HEAD_SIZE
    )


def _cast(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """mindone takes an additive mask in any dtype."""
    return mask if mask is None or mask.dtype in (ms.bool_, query.dtype) else mask.astype(ms.float32)


def _function(original: _Attend) -> _Attend:
    def attend(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False, backend: str = "flash",
    ) -> Tensor:  # fmt: skip
        if not _is_fused(query, key, value, dropout_p):
            return original(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, backend)
        return attention(query, key, value, _cast(attn_mask, query), 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)

    return attend


def _method(original: _Attend, tokens_first: bool = False) -> _Attend:
    def attend(
        self: Any, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, scale: float | None = None,
    ) -> Tensor:  # fmt: skip
        if not _is_fused(query, key, value, dropout_p):
            return original(self, query, key, value, attn_mask, dropout_p, is_causal, scale)
        if tokens_first:
            query, key, value = query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2)
        scale = self.scale if scale is None else scale
        output = attention(query, key, value, _cast(attn_mask, query), 0.0, is_causal, scale=scale, enable_gqa=True)
        return output.swapaxes(1, 2) if tokens_first else output

    return attend


def _method_on_tokens_first(original: _Attend) -> _Attend:
    return _method(original, tokens_first=True)


# Each of these has its own scaled_dot_product_attention, or has imported one by name.
_PLACES: tuple[tuple[str, str | None, Callable[[_Attend], _Attend]], ...] = (
    ("layers_compat", None, _function),
    ("attention_dispatch", None, _function),
    ("attention_processor", "Attention", _method),
    ("attention_processor", "MochiAttention", _method),
    ("autoencoders.autoencoder_kl_cosmos", "CosmosCausalAttention", _method),
    ("transformers.transformer_hidream_image", "HiDreamAttention", _method),
    ("transformers.transformer_flux", "FluxAttention", _method_on_tokens_first),
    ("transformers.transformer_kandinsky", "Kandinsky5Attention", _method_on_tokens_first),
)
