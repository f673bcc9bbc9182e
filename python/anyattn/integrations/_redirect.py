"""Makes one object call another function where its class calls torch's scaled_dot_product_attention.

The object gets a subclass whose methods are its own, bound to globals in which that one name leads elsewhere. Unlike a
hook or a torch function mode, this costs nothing in a call and keeps no state, so it holds in any thread, in
checkpointing's recomputation, under torch.compile and whether or not `anyattn.enable` is on.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_SDPA = "scaled_dot_product_attention"


def calls_sdpa(kind: type) -> bool:
    return bool(_callers(kind))


def redirected(kind: type, attend: Callable[..., Tensor]) -> type:
    """The subclass of `kind` that calls `attend`. A class that was redirected before is taken back to its origin."""
    return _subclass(vars(kind).get("_anyattn_origin", kind), attend)


@functools.cache
def _subclass(kind: type, attend: Callable[..., Tensor]) -> type:
    functional = _shadow(torch.nn.functional, **{_SDPA: attend})
    nn = _shadow(torch.nn, functional=functional)
    shadows = {id(torch.nn.functional): functional, id(torch.nn): nn, id(torch): _shadow(torch, nn=nn)}
    methods = {name: _rebind(method, shadows, attend) for name, method in _callers(kind).items()}
    return type(kind.__name__, (kind,), {**methods, "_anyattn_origin": kind})


@functools.cache
def _callers(kind: type) -> dict[str, types.FunctionType]:
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, types.FunctionType) and _SDPA in member.__code__.co_names
    }


def _shadow(module: types.ModuleType, **replaced: Any) -> types.ModuleType:
    shadow = types.ModuleType(f"{__name__}.{module.__name__}")
    vars(shadow).update(replaced, __getattr__=lambda name: getattr(module, name))
    return shadow


def _rebind(
    method: types.FunctionType, shadows: dict[int, types.ModuleType], attend: Callable[..., Tensor]
) -> types.FunctionType:
    scope: dict[str, Any] = {name: shadows.get(id(value), value) for name, value in method.__globals__.items()}
    scope[_SDPA] = attend
    scope.pop("__name__", None)  # torch.compile would look the globals up in the module of that name
    # A code object of its own, since torch.compile keeps its graphs on the code object.
    copy = types.FunctionType(method.__code__.replace(), scope, None, method.__defaults__, method.__closure__)
    copy.__kwdefaults__, copy.__module__ = method.__kwdefaults__, method.__module__
    return copy
