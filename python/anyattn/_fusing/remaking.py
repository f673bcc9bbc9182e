"""`norm_rope` saves its input, and attention would save its result. That one is made again in the backward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from anyattn._torch.private import (
    dual_level,
    has_storage,
    is_eager,
    may_hook_saved_tensors,
    saved_tensor_hooks,
    version_of,
)

_ORIGIN = "_anyattn_origin"  # an attribute of a tensor
_Load = Callable[[], Tensor]


def made_by(make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`make(*inputs)`, which must save them all."""
    result = make(*inputs)
    if result.requires_grad:
        vars(result)[_ORIGIN] = make, inputs, version_of(result)
    return result


def can_remake(_: object, tensors: Sequence[Tensor]) -> bool:
    if saved_tensor_hooks is None or not any(_ORIGIN in vars(x) for x in tensors):
        return False
    return may_hook_saved_tensors() and all(map(is_eager, tensors)) and dual_level() < 0


@contextmanager
def remaking(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Saves the inputs of those that are `made_by` in their place. Outer hooks, such as a checkpoint's, get all."""
    made = [x for x in tensors if _ORIGIN in vars(x)]
    pack, unpack = saved_tensor_hooks(False) or (_with_version, _unchanged)

    def save(tensor: Tensor) -> _Load:
        for x in made if type(tensor) is Tensor and has_storage(tensor) else ():
            make, inputs, version = vars(x)[_ORIGIN]
            if tensor.untyped_storage() is x.untyped_storage() and (tensor.dtype, version_of(x)) == (x.dtype, version):
                loads = [functools.partial(unpack, pack(it)) for it in inputs]
                return functools.partial(_remade, make, loads, tensor.shape, tensor.stride(), tensor.storage_offset())
        return functools.partial(unpack, pack(tensor))

    try:
        with torch.autograd.graph.saved_tensors_hooks(save, lambda load: load()):
            yield
    finally:
        made.clear()  # autograd keeps the hooks


def _remade(make: Callable[..., Tensor], loads: Sequence[_Load], *layout: Any) -> Tensor:
    with torch.no_grad():
        return make(*(load() for load in loads)).as_strided(*layout)


# Under hooks, autograd leaves this check to them.
def _with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _unchanged(saved: tuple[Tensor, int]) -> Tensor:
    if version_of(saved[0]) != saved[1]:
        raise RuntimeError("a tensor that attention's backward needs has been modified by an inplace operation")
    return saved[0]
