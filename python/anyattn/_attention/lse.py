"""A log-sum-exp and its rounding residual, which inside the package lie side by side on a last axis.

Beside a bias of -1e9, float32 loses the logarithm of the sum, which is all that tells `merge` how to weigh the parts.
So the tensor that users get has its residual as an attribute.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from anyattn._torch.private import is_eager, view_base, without_subclasses

_ATTRIBUTE = "anyattn_residual"
_LARGEST_WITHOUT_RESIDUAL = 2.0**16  # up to here, rounding changes a part's weight by 0.2% at most
# The oldest versions that were seen to compile each. 2.6 compiles neither, and 2.11 fails on the subclass as an input.
_COMPILES_ATTRIBUTE = torch.__version__ >= "2.11"
_HAS_SUBCLASS = torch.__version__ >= "2.16" and without_subclasses is not None
_REARRANGING = {
    "stack", "cat", "concat", "__getitem__", "select", "narrow", "index_select", "split", "chunk", "unbind", "flip",
    "transpose", "swapaxes", "permute", "movedim", "t", "T", "mT", "view", "reshape", "flatten", "unflatten", "squeeze",
    "unsqueeze", "expand", "contiguous", "clone", "detach", "to", "cpu", "cuda", "float", "double",
}  # fmt: skip


def add_to_lse(value: Tensor, term: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Their sum, beside its residual."""
    total = (value + term).to(dtype)
    return torch.stack((total, ((value - total) + term).detach().to(dtype).where(total.isfinite(), 0)), -1)


def is_bias(mask: Tensor | None) -> bool:
    return mask is not None and mask.is_floating_point()


def public_lse(lse: Tensor, *, biased: bool = False) -> Tensor:
    """Only a bias makes a huge one likely, so only then is the residual worth a subclass."""
    value, residual = (x.clone(memory_format=torch.contiguous_format) for x in (lse[..., 0], lse.detach()[..., 1]))
    if is_dynamo_compiling() and not _COMPILES_ATTRIBUTE:
        return value
    if biased and _HAS_SUBCLASS and (is_dynamo_compiling() or is_eager(lse)):
        value = value.as_subclass(BiasedLse)
    return _attach(value, residual)


def residual_of(lse: Tensor) -> Tensor:
    """Of a tensor from the user. It is NaN where it is lost and may be large."""
    residual = _carried(lse)
    may_be_large = (lse.abs() > _LARGEST_WITHOUT_RESIDUAL) & lse.isfinite() & (lse == lse.float())
    return residual.where(may_be_large, residual.nan_to_num(0.0))


class BiasedLse(Tensor):
    """Whatever rearranges, copies or moves it does the same to its residual. All else gives plain tensors."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclasses():
            result = func(*args, **kwargs)
            name = getattr(func, "__name__", "")
            name = func.__self__.__name__ if name == "__get__" else name
            if not args or (result is args[0] and (name in _REARRANGING or name == "requires_grad_")):
                return result
            if (result is args[0] or name == "__setitem__") and hasattr(args[0], _ATTRIBUTE):  # it was written to
                getattr(args[0], _ATTRIBUTE).fill_(math.nan)  # for its views too
            if name not in _REARRANGING or "out" in kwargs or not _are_floats(result):
                return result
            rest = func(_each(_carried, args[0]), *args[1:], **kwargs)
            return _each(lambda value, residual: _attach(value.as_subclass(cls), residual), result, rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # `torch.load` refuses classes that it does not know

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __format__(self, specification: str) -> str:
        return format(self._plain(), specification)

    def _plain(self) -> Tensor:
        return _attach(self.data.requires_grad_(self.requires_grad), _carried(self))


def _carried(lse: Tensor) -> Tensor:
    residual: Tensor | None = getattr(lse, _ATTRIBUTE, None)
    base = view_base(lse) if residual is None and type(lse) is not BiasedLse else None
    if (whole := getattr(base, _ATTRIBUTE, None)) is not None:
        residual = whole.as_strided(lse.shape, lse.stride(), lse.storage_offset())
    return torch.full_like(lse, math.nan, dtype=torch.float32) if residual is None else residual


def _are_floats(result: Any) -> bool:
    """A narrower dtype has lost more than the residual holds."""
    parts = [result] if isinstance(result, Tensor) else result
    return all(part.dtype in (torch.float32, torch.float64) for part in parts)


def _each(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    return function(first, *others) if isinstance(first, Tensor) else tuple(map(function, first, *others))


def _attach(value: Tensor, residual: Tensor) -> Tensor:
    setattr(value, _ATTRIBUTE, residual)
    return value
