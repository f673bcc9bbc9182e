"""The one autograd function. It only records a forward that has already run."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from anyattn._native import are_plain
from anyattn._rowwise import passes
from anyattn._rowwise.call import Options, Tensors
from anyattn._torch.private import base_apply, is_graph_retained, version_of

_SAVE_THEIR_INPUTS = "norm_rope", "group_norm"


def differentiable(options: Options, tensors: Tensors) -> Tensors:
    """The forward of a checked call, recorded for every kind of derivative."""
    tables = (*tensors[2::4], *tensors[3::4]) if options.operation == "norm_rope" else ()
    if passes.is_transformed() or needs_gradient(tables):
        return passes.define_forward(options, tensors)
    return recorded(options, passes.forward(options, tensors), tensors, is_traced=not are_plain(tuple(tensors)))


def needs_gradient(tensors: Tensors) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return is_grad_enabled()
    return False


def recorded(options: Options, results: Tensors, tensors: Tensors, is_traced: bool = False) -> Tensors:
    return _apply(*tensors, (options, results, is_traced)) if needs_gradient(tensors) else results


class Rowwise(torch.autograd.Function):
    """Takes a call's tensors, and then one tuple, which autograd passes by."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        options, results, ctx.is_traced = inputs[-1]
        ctx.options = options
        ctx.set_materialize_grads(False)
        if options.operation in _SAVE_THEIR_INPUTS:
            ctx.save_for_backward(*inputs[:-1])
        elif options.operation == "activate":
            ctx.save_for_backward(inputs[0] if ctx.needs_input_grad[0] else None)
            ctx.offset = 0 if inputs[1] is None else inputs[1].shape[-1]
        else:
            _save_modulation(ctx, inputs[:-1], results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        options, wanted = ctx.options, ctx.needs_input_grad[:-1]
        if grads[0] is None and grads[-1] is None:
            return (None,) * (len(wanted) + 1)
        if options.operation in _SAVE_THEIR_INPUTS:
            return *passes.backward(options, (*ctx.saved_tensors, grads[0]), wanted, is_traced=ctx.is_traced), None
        if options.operation == "activate":
            return *_activation_backward(ctx, grads[0], wanted), None
        return *_modulation_backward(ctx, grads, wanted), None


def _save_modulation(ctx: Any, tensors: Tensors, results: Tensors) -> None:
    x, y, gate, weight, bias, scale, shift = tensors
    needs = ctx.needs_input_grad
    ctx.y_dtype, ctx.gate = None if y is None else y.dtype, None
    if len(results) == 2 and True not in needs[:3]:
        ctx.mark_non_differentiable(results[0])
    if ctx.options.operation != "gated_add":
        total = x if y is None else results[0]
        ctx.save_for_backward(total, y if needs[2] else None, gate, weight, bias, scale, shift if needs[6] else None)
    elif gate is None or needs[2] or (gate.dim() > 1 and gate.shape[-2] != 1) or gate.is_inference():
        ctx.save_for_backward(None, y if needs[2] else None, gate, None, None, None, None)
    else:
        # A checkpoint's recomputation ends at the last saved tensor. With this small one kept aside, that comes before
        # the matrix product that makes y.
        ctx.gate = gate, version_of(gate)


def _modulation_backward(ctx: Any, grads: Tensors, wanted: Tensors) -> Tensors:
    operation, norm, eps = ctx.options[:3]
    saved: Tensors = ctx.saved_tensors  # it raises in a second backward, unless the graph was retained
    if ctx.gate is not None:
        saved = None, None, _unchanged(*ctx.gate), None, None, None, None
        ctx.gate = ctx.gate if is_graph_retained() else None
    grad_sum = None if operation == "modulate" else grads[0]
    grad_output = None if operation == "gated_add" else grads[-1]
    # A plain sum hands one gradient to both of its terms.
    shares = wanted[1] and saved[2] is None and ctx.y_dtype == (grads[0] if saved[0] is None else saved[0]).dtype
    computed = (True, False, *wanted[2:]) if shares else wanted
    if grad_output is None:
        if shares and grad_sum is not None and grad_sum.stride()[-1:] > (1,):  # each would transpose it for itself
            grad_sum = grad_sum.contiguous()
        computed = False, *computed[1:3], False, False, False, False
    found: Tensors = (None,) * 7
    if True in computed:
        options = Options(operation, norm, eps, ctx.y_dtype)
        found = passes.backward(options, (*saved, grad_sum, grad_output), computed, is_traced=ctx.is_traced)
    grad_x = grad_sum if grad_output is None else found[0]
    return grad_x if wanted[0] else None, grad_x if shares else found[1], *found[2:]


def _activation_backward(ctx: Any, grad: Any, wanted: Tensors) -> Tensors:
    grad_behind = grad.narrow(-1, 0, ctx.offset) if wanted[1] else None
    if not wanted[0]:
        return None, grad_behind
    tensors = *ctx.saved_tensors, None, grad[..., ctx.offset :] if ctx.offset else grad
    return passes.backward(ctx.options, tensors, (True, False), is_traced=ctx.is_traced)[0], grad_behind


def _unchanged(gate: Tensor, version: int) -> Tensor:
    if version_of(gate) != version:
        raise RuntimeError("the gate of gated_add was modified by an inplace operation, but its backward needs it")
    return gate


_apply = base_apply(Rowwise)
