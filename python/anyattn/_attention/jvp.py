"""The forward-mode derivative of plain tensors, where a kernel gives it."""

from collections.abc import Sequence

from torch import Tensor

from anyattn import _native
from anyattn._attention import passes
from anyattn._attention.call import Call
from anyattn._attention.layout import empty_in_order
from anyattn._torch import private


def leaves_state(call: Call) -> bool:
    """Whether the kernel could use the results of this call's forward, if that kept a backward's state."""
    return _has_kernels(call) and call.options.precision in (None, "exact")


def fused_tangents(
    call: Call, tangents: Sequence[Tensor | None], output: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """As `sliced.tangents`, or None if no kernel takes the call. Without an exact state it runs the forward again."""
    *moved, of_mask = tangents
    given = [tangent for tangent in moved if tangent is not None]
    if not (_has_kernels(call) and given and of_mask is None):
        return None
    if not all(private.has_storage(tangent) and tangent.dtype is call.query.dtype for tangent in given):
        return None
    if output is None or state is None or not (call.options.needs_backward and leaves_state(call)):
        call = call.with_options(precision=None, needs_backward=True)
        output, state = passes.run_forward(call, counted=False)
        assert state is not None
    return _native.jvp(call, output, state, moved, empty_in_order)


def _has_kernels(call: Call) -> bool:
    return call.query.is_cuda and "cuda" in private.DEVICES_WITH_KERNELS
