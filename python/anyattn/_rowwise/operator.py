"""The traced path: an operator each way, which compilers and dispatch modes can see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn._rowwise import passes
from anyattn._rowwise.call import Options, Tensors
from anyattn._rowwise.function import differentiable
from anyattn._torch.private import TRANSFORMS_KEY, never_compiled

_OPTIONS = (
    "str operation, str? norm, float eps, ScalarType? dtype, str pairs, float weight_offset, "
    "str? activation, str? gate, SymInt groups"
)


def _forward_through(run: Callable[[Options, Tensors], Tensors]) -> Callable[..., list[Tensor]]:
    def kernel(tensors: Tensors, *options: Any) -> list[Tensor]:
        return list(run(Options(*options), tuple(tensors)))

    return never_compiled(kernel)


def _backward_through(run: Callable[[Options, Tensors, Tensors], Tensors]) -> Callable[..., list[Tensor]]:
    def kernel(tensors: Tensors, wanted: Tensors, *options: Any) -> list[Tensor]:
        return [found for found in run(Options(*options), tuple(tensors), tuple(wanted)) if found is not None]

    return never_compiled(kernel)


_library = torch.library.Library("anyattn", "FRAGMENT")
_tags = (torch.Tag.pt2_compliant_tag,)
_library.define(f"rowwise(Tensor?[] tensors, {_OPTIONS}) -> Tensor[]", tags=_tags)
_library.define(f"rowwise_backward(Tensor?[] tensors, bool[] wanted, {_OPTIONS}) -> Tensor[]", tags=_tags)
_library.impl("rowwise", _forward_through(passes.run_forward), "CompositeExplicitAutograd")
_library.impl("rowwise_backward", _backward_through(passes.run_backward), "CompositeExplicitAutograd")
torch.library.register_fake("anyattn::rowwise", _forward_through(passes.define_forward), lib=_library)
torch.library.register_fake("anyattn::rowwise_backward", _backward_through(passes.define_backward), lib=_library)
for _key in "Autograd", TRANSFORMS_KEY:
    _library.impl("rowwise", _forward_through(differentiable), _key)
