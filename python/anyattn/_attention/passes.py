"""The forward and the backward, on plain tensors with four axes: one call of the binding each, or else in slices."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from anyattn import _native, _stats
from anyattn._attention import sliced, vendor
from anyattn._attention.call import Call, Gradients, Results
from anyattn._attention.layout import empty_in_order
from anyattn._torch import libraries  # noqa: F401  # it binds torch

_MOST_REASONS = 1024
_reasons: dict[object, str] = {}


class _Thread(threading.local):
    keeper: Callable[[Call], tuple[Tensor, Tensor | None]] | None = None  # it stands in for `run_forward`


thread = _Thread()


def forward(call: Call, *, counted: bool = True) -> Results:
    output, state = thread.keeper(call) if counted and thread.keeper else run_forward(call, counted=counted)
    if state is None or not call.options.return_lse:
        return output, None, state
    return output, torch.stack(state[:2].view(torch.float32).unbind(), -1), state


def run_forward(call: Call, *, counted: bool = True) -> tuple[Tensor, Tensor | None]:
    """Gives the output and the state."""
    output, state, backend, precision = _native.forward(call, empty_in_order)
    if backend == "sliced":
        del output
        device = vendor.choose(call)
        backend = "sliced" if device is None else "vendor"
        output, lse = sliced.forward(call) if device is None else vendor.forward(call, device)
        if state is not None:
            state.zero_()[:2] = lse.view(torch.int32).movedim(-1, 0)
    if counted:
        count(call, backend, precision)
    return output, state


def backward(
    call: Call, output: Tensor | None, state: Tensor | None, grad_output: Tensor, grad_lse: Tensor | None
) -> Gradients:
    """`grad_lse` is (batch, heads, queries). Without the state, it runs the forward again."""
    if output is None or state is None:
        output, state = run_forward(call, counted=False)
        assert state is not None
    mask = call.mask if call.options.mask_gradient else None
    grad_mask = None if mask is None else mask.new_empty(mask.shape, dtype=torch.float32)
    gradients = _native.backward(call, output, state, grad_output, grad_lse, grad_mask, empty_in_order)
    if gradients is None:
        if (device := vendor.choose(call)) is None:
            return sliced.backward(call, grad_output, grad_lse)
        return vendor.backward(call, device, output, state[0].view(torch.float32), grad_output, grad_lse)
    return gradients if mask is None or grad_mask is None else (*gradients[:3], grad_mask.to(mask.dtype))


def count(call: Call, backend: str, precision: str) -> None:
    _stats.count(backend, precision, _reason(call, backend, precision) if _stats.reporter else "", call.query)


def explain(call: Call, architecture: int = 0) -> tuple[str, str, list[str]]:
    """Validates the call, and gives its back end, its precision and the reasons."""
    backend, precision, reasons = _native.explain(call, architecture)
    lines = reasons.splitlines()
    if backend == "sliced":
        backend, lines = vendor.explain(call, lines)
    return backend, precision, lines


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
