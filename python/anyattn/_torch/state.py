"""Tells whether anything stands between a call and its tensors' memory."""

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from anyattn._torch.private import has_dispatch_modes, is_exporting, is_jit_tracing

_PLAIN = frozenset((Tensor, Parameter, type(None)))


def are_plain(*tensors: Tensor | None) -> bool:
    """The kernels write through raw pointers, which a dispatch mode or a subclass would miss."""
    return not has_dispatch_modes() and _PLAIN.issuperset(map(type, tensors))


def may_be_replayed() -> bool:
    """Whether these operations may be recorded, and then run on tensors with other strides."""
    return is_exporting() if is_compiling() else bool(has_dispatch_modes()) or is_jit_tracing()
