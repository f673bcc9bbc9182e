"""The forward and the backward, on plain tensors with four axes: one call of the binding each, or `sliced`."""

import torch
from torch import Tensor

from anyattn import _native, _stats
from anyattn._attention import sliced
from anyattn._attention.call import Call, Gradients, Results
from anyattn._attention.layout import empty_in_order
from anyattn._torch.libraries import locate_nvrtc

_MOST_REASONS = 1024
_reasons: dict[object, str] = {}


def state_planes(call: Call) -> int:
    """The state is int32 (planes, batch, heads, queries), and holds what the C interface saves beside the output.

    Those are the bits of the log-sum-exp and of its residual, then for a 16-bit backward the output's residual.
    """
    options = call.options
    if not options.needs_backward:
        return 2 if options.return_lse else 0
    return 2 + (call.value.shape[3] + 7) // 8 * 2 if call.query.itemsize == 2 else 2


def forward(call: Call, *, counted: bool = True) -> Results:
    if call.query.is_cuda:
        locate_nvrtc()
    output, state, backend, precision = _native.forward(call, state_planes(call), empty_in_order)
    if backend == "sliced":
        del output
        output, lse = sliced.forward(call)
        if state is not None:
            state.zero_()[:2] = lse.view(torch.int32).movedim(-1, 0)
    if counted:
        _stats.count(backend, precision, _reason(call, backend, precision) if _stats.reporter else "", call.query)
    if state is None or not call.options.return_lse:
        return output, None, state
    return output, torch.stack(state[:2].view(torch.float32).unbind(), -1), state


def backward(
    call: Call, output: Tensor | None, state: Tensor | None, grad_output: Tensor, grad_lse: Tensor | None
) -> Gradients:
    """`grad_lse` is (batch, heads, queries). Without the state, it runs the forward again."""
    if output is None or state is None:
        output, _, state = forward(call, counted=False)
        assert state is not None
    mask = call.mask if call.options.mask_gradient else None
    grad_mask = None if mask is None else mask.new_empty(mask.shape, dtype=torch.float32)
    gradients = _native.backward(call, output, state, grad_output, grad_lse, grad_mask, empty_in_order)
    if gradients is None:
        return sliced.backward(call, grad_output, grad_lse)
    return gradients if mask is None or grad_mask is None else (*gradients[:3], grad_mask.to(mask.dtype))


def explain(call: Call, architecture: int = 0) -> tuple[str, str, list[str]]:
    """Validates the call, and gives its back end, its precision and the reasons."""
    if call.query.is_cuda:
        locate_nvrtc()
    backend, precision, reasons = _native.explain(call, architecture)
    return backend, precision, reasons.splitlines()


def objections(reasons: list[str]) -> str:
    return "; ".join(reason for reason in reasons if reason.startswith("not ") or " means " in reason)


def _reason(call: Call, backend: str, precision: str) -> str:
    """Why the call ran in slices, or in more bits than it allowed."""
    if backend != "sliced" and call.options.precision in (None, precision):
        return ""
    kind = call.options, call.query.dtype, call.query.device, *(x if x is None else x.shape for x in call[:5])
    if (reason := _reasons.get(kind)) is None:
        if len(_reasons) >= _MOST_REASONS:
            _reasons.clear()
        reason = _reasons[kind] = objections(explain(call)[2])
    return reason
