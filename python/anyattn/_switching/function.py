"""The function that takes the place of torch.nn.functional.scaled_dot_product_attention."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anyattn._attention.api import attention
from anyattn._attention.arguments import is_causal_bias
from anyattn._stats import count
from anyattn._switching.route import current_route, pin

# Torch compares functions with this attribute to recognise SDPA, so it is never replaced.
BUILTIN = torch._C._nn.scaled_dot_product_attention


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
    """`anyattn.attention` with the options of `anyattn.enable`, or torch's attention after `anyattn.disable`."""
    route = current_route()
    if route is None or ((type(query) is not Tensor or query.is_nested) and _stays_with_torch(query, attn_mask)):
        return BUILTIN(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa,
        precision=route.precision, centre_keys=route.centre_keys, backend=route.backend,
    )  # fmt: skip


def torch_attention(*arguments: Any, **options: Any) -> Tensor:
    """Torch's own SDPA, for eager code that compares with it, whether routing is on or not."""
    with pin(None):
        return BUILTIN(*arguments, **options)


def belongs_to_torch(query: Any) -> bool:
    """Nested and distributed tensors, and torch.fx's proxies, have rules for torch's attention and none for ours."""
    return not isinstance(query, Tensor) or query.is_nested or hasattr(query, "device_mesh")


def _stays_with_torch(query: Any, mask: Tensor | None) -> bool:
    if not belongs_to_torch(query) or is_causal_bias(mask) or getattr(current_route(), "backend", None) is not None:
        return False
    if not torch.compiler.is_compiling():
        count("torch", "exact")
    return True


def teach_causal_bias() -> None:
    """CausalBias expects the function in torch.nn.functional. For any other it acts as an uninitialised tensor."""
    bias: Any = sys.modules["torch.nn.attention.bias"].CausalBias
    original = bias.__torch_function__.__func__

    def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is BUILTIN and current_route() is not None:
            return scaled_dot_product_attention(*args, **(kwargs or {}))
        return original(cls, functional.scaled_dot_product_attention if func is BUILTIN else func, types, args, kwargs)

    bias.__torch_function__ = classmethod(torch_function)


def teach_torchscript() -> None:
    """TorchScript cannot compile the function, so it records the operator, which `dispatcher` then catches."""
    builtins = sys.modules.get("torch.jit._builtins")  # torch.jit is being removed
    if builtins is not None:
        builtins._register_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
