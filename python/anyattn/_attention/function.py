"""The eager route: an autograd function, which costs less host time than an operator."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyattn._attention import dispatch as _dispatch
from anyattn._attention import operator as _operators
from anyattn._attention.call import Call
from anyattn._attention.dropout import draw_seed
from anyattn._native import NEEDS_BACKWARD, is_plain_backward


def run(call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    if call.options.flags & NEEDS_BACKWARD:
        if not return_lse:
            return _apply(call.query, call.key, call.value, call.mask, call, False), None
        output, lse = _apply(call.query, call.key, call.value, call.mask, call, True)
    else:
        backend = _dispatch.plan(call)
        if not return_lse:
            return _dispatch.forward(call, backend, draw_seed(call), None), None
        lse = _dispatch.empty_lse(call.query)
        output = _dispatch.forward(call, backend, draw_seed(call), lse)
    return output, lse[0]


def is_transformed() -> bool:
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, call: Call, return_lse: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        backend = _dispatch.plan(call)
        seed, lse = draw_seed(call), _dispatch.empty_lse(query)
        output = _dispatch.forward(call, backend, seed, lse)
        # Checkpointing matches saved tensors by order and shape. With lse first, a recomputation that goes through
        # torch's attention instead is an error, where it could otherwise swap query and key unnoticed.
        ctx.save_for_backward(lse, output, seed, query, key, value, mask, call.query_starts, call.key_starts)
        ctx.plan = call.options, backend
        if not return_lse:
            return output
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        lse, output, seed, query, key, value, mask, query_starts, key_starts = ctx.saved_tensors
        options, backend = ctx.plan
        call = Call(query, key, value, mask, options, query_starts, key_starts)
        if torch.compiler.is_compiling() or not is_plain_backward(grad_output, grad_lse):
            return (*_operators.backward(call, seed, output, lse, grad_output, grad_lse), None, None)
        return (*_dispatch.backward(call, backend, seed, output, lse, grad_output, grad_lse), None, None)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Function.apply less its Python wrapper, which serves only torch.func's transforms and costs microseconds."""
    base: Any = super(torch.autograd.Function, function)
    return cast(Callable[..., Any], base.apply)


_apply = direct_apply(_Attention)
