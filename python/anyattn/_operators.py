"""The traced route: torch.library operators, which compilers, tracers and tensor subclasses can see."""

from typing import Any

import torch
from torch import Tensor

from . import _dispatch, _native
from ._autograd import backward_backend
from ._call import Call, Options
from ._dropout import draw_seed
from ._layout import empty_in_order

_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? query_starts, Tensor? key_starts, "
    "int flags, int backend, int precision, float scale, float softcap, float dropout, "
    "SymInt window_left, SymInt window_right"
)


def run(call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    tensors = call.query, call.key, call.value, call.mask, call.query_starts, call.key_starts
    output, lse = _forward(draw_seed(call), *tensors, *call.options)
    return output, lse[0] if return_lse else None


def _as_call(*arguments: Any) -> Call:
    query, key, value, mask, query_starts, key_starts, *options = arguments
    return Call(query, key, value, mask, Options(*options), query_starts, key_starts)


@torch.library.custom_op("anyattn::forward", mutates_args=(), schema=f"(Tensor? seed, {_CALL}) -> (Tensor, Tensor)")
def _forward(seed: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    call = _as_call(*arguments)
    backend, lse = _dispatch.plan(call), _dispatch.empty_lse(call.query)
    return _dispatch.forward(call, backend, seed, lse), lse


@torch.library.custom_op(
    "anyattn::backward",
    mutates_args=(),
    schema=f"(Tensor? seed, Tensor output, Tensor lse, Tensor? grad_output, Tensor? grad_lse, {_CALL}) -> Tensor[]",
)
def _backward(
    seed: Tensor | None,
    output: Tensor,
    lse: Tensor,
    grad_output: Tensor | None,
    grad_lse: Tensor | None,
    *arguments: Any,
) -> list[Tensor]:
    call = _as_call(*arguments)
    gradients = _dispatch.backward(call, _native.plan(call)[0], seed, output, lse, grad_output, grad_lse)
    return [gradient for gradient in gradients if gradient is not None]


@_forward.register_fake
def _forward_shapes(seed: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    call = _as_call(*arguments)
    return empty_in_order(call.query, call.value.shape[3]), _dispatch.empty_lse(call.query)


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    query, key, value, mask, options, _, _ = _as_call(*arguments[5:])
    gradients = [empty_in_order(tensor, tensor.shape[3]) for tensor in (query, key, value)]
    if mask is not None and options.flags & _native.MASK_GRADIENT:
        gradients.append(mask.new_empty(mask.shape))
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], output[0], *inputs[:7])
    ctx.set_materialize_grads(False)
    # A traced graph may be differentiated in more ways than the call that it was traced from.
    flags = inputs[7] | _native.NEEDS_BACKWARD | (_native.MASK_GRADIENT if ctx.needs_input_grad[4] else 0)
    ctx.options = Options(flags, *inputs[8:])


def _differentiate(ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    lse, output, seed, *tensors = ctx.saved_tensors
    gradients: list[Tensor | None]
    if torch.is_grad_enabled():
        call = _as_call(*tensors, *ctx.options)
        gradients = [*_dispatch.backward(call, backward_backend(call, 0), seed, output, lse, grad_output, grad_lse)]
    else:
        gradients = [*_backward(seed, output, lse, grad_output, grad_lse, *tensors, *ctx.options), None]
    return (None, *gradients[:4], None, None, *[None] * len(ctx.options))


_forward.register_autograd(_differentiate, setup_context=_save)
