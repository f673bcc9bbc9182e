"""PEFT makes a LoRA's product, scales it and adds it, in three passes over the tokens. One matrix product does all."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from anyattn._fusing.decisions import decided
from anyattn._fusing.recipe import Part, is_tensor
from anyattn._torch.private import is_eager

_LINEAR = Part("nn.Linear", weight=lambda weight: is_tensor(weight, 2))
_UP = Part("nn.Linear", bias=None, **_LINEAR.attributes)
_DROPOUT = Part("nn.Identity", "nn.Dropout")
# Nothing but this code sees the result of such a base layer, so it may be written to.
_LAYER = Part("Linear", base_layer=_LINEAR, disable_adapters=False, merged=False, lora_variant={})
_AUTOCAST_DTYPES = {torch.float16, torch.bfloat16, torch.float32}


def projected(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, for any layer."""
    y: Tensor = _adapted(layer, x) if decided(layer, _is_plain, x) else layer(x)
    return y


def _adapted(layer: Any, x: Tensor) -> Any:
    y = layer.base_layer(x.flatten(0, -2))  # autograd would copy the gradient of a view that is written to
    add = Tensor.addmm_ if is_eager(y) else Tensor.addmm
    for name in _adapters(layer):
        down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        if type(dropout) is not nn.Identity:  # only a mask depends on this cast, which autocast undoes
            x = layer._cast_input_dtype(x, down.weight.dtype)
        y = add(y, down(dropout(x)).flatten(0, -2), up.weight.to(y.dtype).T, alpha=layer.scaling[name])
    return y.unflatten(0, x.shape[:-1])


def _adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _is_plain(layer: Any, x: Tensor) -> bool:
    if _LAYER.refusal(layer, "it") or has_torch_function((x,)):
        return False
    dtypes = {x.dtype, layer.base_layer.weight.dtype}
    for name in _adapters(layer):
        down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        refusal = _LINEAR.refusal(down, "it") or _UP.refusal(up, "it") or _DROPOUT.refusal(dropout, "it")
        if refusal or type(layer.scaling[name]) not in (int, float):
            return False
        dtypes |= {down.weight.dtype, up.weight.dtype}
    return len(dtypes) == 1 or (dtypes <= _AUTOCAST_DTYPES and torch.is_autocast_enabled(x.device.type))
