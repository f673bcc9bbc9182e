"""The traced route: torch.library operators, which compilers, tracers and tensor subclasses can see."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyattn import _native
from anyattn._attention import dispatch as _dispatch
from anyattn._attention.call import Call, Options
from anyattn._attention.dropout import draw_seed
from anyattn._attention.layout import empty_in_order

_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? query_starts, Tensor? key_starts, "
    "int flags, int backend, int precision, float scale, float softcap, float dropout, "
    "SymInt window_left, SymInt window_right"
)

_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_is_batched = getattr(torch._C._functorch, "is_legacy_batchedtensor", _is_wrapped)  # by `is_grads_batched`


def run(call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    output, lse = _forward(draw_seed(call), *_as_arguments(call))
    return output, lse[0] if return_lse else None


def backward(
    call: Call, seed: Tensor | None, output: Tensor, lse: Tensor, grad_output: Tensor | None, grad_lse: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The gradients of query, key, value and mask, after a forward by any route."""
    if purpose := unfused_purpose(grad_output, grad_lse):
        _dispatch.require_sliced(call, purpose)
        return _dispatch.backward(call, _dispatch.SLICED, seed, output, lse, grad_output, grad_lse)
    return (*_backward(seed, output, lse, grad_output, grad_lse, *_as_arguments(call)), None)[:4]


def unfused_purpose(*gradients: Tensor | None) -> str | None:
    """Names a backward that only `sliced` can run, as autograd or a transform must follow its operations."""
    if torch.is_grad_enabled():
        return "a backward with create_graph=True"
    if torch.compiler.is_compiling():
        return None
    for gradient in gradients:
        if gradient is not None and (_is_batched(gradient) or _is_wrapped(gradient) or _has_tangent(gradient)):
            return "a backward under is_grads_batched, forward-mode AD or a torch.func transform"
    return None


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _as_arguments(call: Call) -> tuple[Any, ...]:
    return call.query, call.key, call.value, call.mask, call.query_starts, call.key_starts, *call.options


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
    gradients = backward(_as_call(*tensors, *ctx.options), seed, output, lse, grad_output, grad_lse)
    return (None, *gradients, None, None, *[None] * len(ctx.options))


_forward.register_autograd(_differentiate, setup_context=_save)
