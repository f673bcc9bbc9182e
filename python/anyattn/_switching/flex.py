"""Serves torch's `flex_attention` where it has no `score_mod` and there is a kernel.

It is a Python function that refuses gradients on the CPU before any operator sees the call, and programs import it by
name. So the function stays torch's own object, and gets other code.
"""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn import _stats
from anyattn._attention import passes
from anyattn._attention.api import attention
from anyattn._attention.blocks import FLEX, is_block_mask, misfit
from anyattn._attention.call import Call, Options
from anyattn._switching import hook
from anyattn._switching.settings import Settings, current
from anyattn._torch import private

_PLAIN = Tensor, torch.nn.Parameter
_torch_function: Callable[..., Any]


def install() -> None:
    global _torch_function
    module = sys.modules[FLEX]
    function = module.flex_attention
    if function.__code__ is _forward_call.__code__:
        return
    if function.__globals__ is not vars(module) or function.__closure__:
        raise AttributeError("something else has replaced flex_attention")
    copy = types.FunctionType(function.__code__, vars(module), function.__name__, function.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    _torch_function = function.__wrapped__ = copy
    vars(module)[_anyattn_flex_attention.__name__] = _anyattn_flex_attention
    function.__code__ = _forward_call.__code__
    function.__defaults__ = function.__kwdefaults__ = None


def _forward_call(*arguments: Any, **options: Any) -> Any:
    """This code runs with the globals of torch's module."""
    return _anyattn_flex_attention(*arguments, **options)


def _anyattn_flex_attention(*arguments: Any, **options: Any) -> Any:
    results = _serve(*arguments, **options)
    return _torch_function(*arguments, **options) if results is None else results


def _serve(
    query: Any = None, key: Any = None, value: Any = None, score_mod: Any = None, block_mask: Any = None,
    scale: Any = None, enable_gqa: Any = False, return_lse: Any = False, kernel_options: Any = None, *unknown: Any,
    return_aux: Any = None, **unknown_options: Any,
) -> Any:  # fmt: skip
    """None leaves the call to torch, which raises what the caller expects if it is wrong."""
    if score_mod is not None:
        objection = "it has a score_mod"
    elif unknown or unknown_options or (return_aux is not None and (return_lse or any(return_aux[1:]))):
        objection = "it asks for more than the output and the lse"
    else:
        objection = _objection_to_tensors(query, key, value, block_mask, enable_gqa)
    if objection:
        choose(objection)
        return None
    sizes = operator.index(query.shape[3]), operator.index(value.shape[3])
    if (settings := choose("", query.device, query.dtype, *sizes, block_mask is not None)) is None:
        return None
    precision, backend, centre_keys = settings
    given = {"precision": precision, "backend": backend, "centre_keys": centre_keys}
    wants_lse = bool(return_lse) or (return_aux is not None and return_aux.lse)
    results = attention(query, key, value, block_mask, scale=scale, enable_gqa=True, return_lse=wants_lse, **given)  # type: ignore[arg-type]
    if return_aux is None:
        return results
    output, lse = results if wants_lse else (results, None)
    return output, sys.modules[FLEX].AuxOutput(lse=lse)


def _objection_to_tensors(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool) -> str:
    for tensor in query, key, value:
        if type(tensor) not in _PLAIN or tensor.is_nested or tensor.ndim != 4:
            return "its tensors are not plain ones with four axes"
        if tensor.dtype != query.dtype or tensor.device != query.device or not tensor.is_floating_point():
            return "its tensors are not floats of one dtype on one device"
        if tensor.shape[0] != query.shape[0] or tensor.numel() == 0:
            return "its tensors are empty, or differ in batch size"
    heads_agree = query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1]
    if not heads_agree or query.shape[3] != key.shape[3] or key.shape[:3] != value.shape[:3]:
        return "its tensors differ in shape"
    if mask is not None and (not is_block_mask(mask) or misfit(mask, query, key, value)):
        return "its block_mask was made for other tensors"
    return ""


def decide(settings: Settings | None, count: Callable[[Callable[[], None]], None], *call: Any) -> Any:
    """The settings to serve with as a plain tuple, or None. `call` is an objection, and else the kind of call."""
    if settings is None:
        return None
    if reason := call[0] or _why_no_kernel(settings.backend, *call[1:]):
        count(functools.partial(_stats.count, "torch", "exact", f"FlexAttention: {reason}"))
        return None
    return tuple(settings)


@private.never_compiled
def choose(*call: Any) -> Any:
    """torch.compile replaces each call with its result, and guards on the settings. An exported graph keeps torch's."""
    return None if private.find_fake_mode(()) else decide(current(), lambda count: count(), *call)


@functools.cache
def _why_no_kernel(
    backend: str | None, device: torch.device, dtype: torch.dtype, size: int, value_size: int, has_blocks: bool
) -> str:
    if backend is None and (reason := hook.why_torch_is_faster(device, dtype, size, value_size, False)):
        return reason
    with private.without_dispatch_modes():
        key, value = (torch.empty((1, 1, 1, channels), dtype=dtype, device=device) for channels in (size, value_size))
        lists = torch.empty((1, 1, 1, 3), dtype=torch.int32, device=device) if has_blocks else None
        options = Options(backend=backend, block_queries=1, block_keys=1, needs_backward=True)
        try:
            planned, _, reasons = passes.explain(Call(key, key, value, partial_blocks=lists, options=options))
        except NotImplementedError as error:
            return str(error).partition(". Leave")[0]
    return passes.objections(reasons) if planned == "sliced" and backend is None else ""
