"""Plans a call, allocates its results, and runs it on the chosen back end."""

import torch
from torch import Tensor

from anyattn import _native
from anyattn._attention import sliced as _sliced
from anyattn._attention.call import Call
from anyattn._stats import BACKEND_NAMES, PRECISION_NAMES, count
from anyattn._torch.libraries import locate_nvrtc

SLICED = _native.BACKENDS["sliced"]


def plan(call: Call) -> int:
    """Validates the call and gives its back end."""
    if call.query.is_cuda:
        locate_nvrtc()
    backend, precision = _native.plan(call)
    count(BACKEND_NAMES[backend], PRECISION_NAMES[precision])
    return backend


def require_sliced(call: Call, purpose: str) -> None:
    if call.options.backend not in (0, SLICED):
        name = BACKEND_NAMES[call.options.backend]
        raise NotImplementedError(f'backend "{name}" cannot run {purpose}. Leave backend unset to run it in slices')


def empty_lse(query: Tensor) -> Tensor:
    """Room for the log-sum-exp and, behind it, for what rounding to float32 took from it."""
    batch, heads, queries, _ = query.shape
    return query.new_empty((2, batch, heads, queries), dtype=torch.float32)


def forward(call: Call, backend: int, seed: Tensor | None, lse: Tensor | None) -> Tensor:
    """Gives the output, and fills `lse` (from `empty_lse`) if that is given."""
    if backend == SLICED:
        output, rows = _sliced.forward(call, seed)
        if lse is not None:
            lse[0], lse[1] = rows, 0
        return output
    return _native.forward(call, seed, lse)


def backward(
    call: Call,
    backend: int,
    seed: Tensor | None,
    output: Tensor,
    lse: Tensor,
    grad_output: Tensor | None,
    grad_lse: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Gives the gradients of query, key, value and mask. `grad_lse` has the shape of `lse`."""
    if grad_output is None:
        grad_output = torch.zeros_like(output)
    if backend == SLICED:
        return _sliced.backward(call, seed, grad_output, None if grad_lse is None else grad_lse[0])
    mask = call.mask
    grad_lse = None if grad_lse is None else grad_lse[:1].contiguous()
    if mask is None or not call.options.flags & _native.MASK_GRADIENT:
        return (*_native.backward(call, seed, output, lse, grad_output, grad_lse, None), None)
    grad_mask = mask.new_empty(mask.shape, dtype=torch.float32)
    return (*_native.backward(call, seed, output, lse, grad_output, grad_lse, grad_mask), grad_mask.to(mask.dtype))
