"""Gives a fast function every derivative, and vmap, from its definition in torch operations.

Nothing is saved but its inputs, so the definition's memory is spent only if such a derivative is really taken.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyattn._torch.private import are_transforms_active, direct_apply, dual_level, is_functionalizing

_Tensors = Sequence[Tensor | None]
_Function = Callable[..., _Tensors]


@dataclass(frozen=True)
class Rule:
    """Both functions take and give tensors or None."""

    run: _Function
    define: _Function
    map_samples: Callable[[_Function, int, Sequence[int | None], _Tensors], _Tensors]  # with the samples first
    aids: int = 0  # the last tensors, which only `run` takes, and which only make it faster

    def inputs(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments[: len(arguments) - self.aids]

    def derived(self, define: _Function) -> "Rule":
        return Rule(define, define, self.map_samples)


def apply_rule(rule: Rule, *tensors: Tensor | None) -> Any:
    if are_transforms_active():
        return rule.define(*rule.inputs(tensors)) if is_functionalizing() else _Defined.apply(rule, *tensors)
    return _apply(rule, *tensors) if torch.is_grad_enabled() or dual_level() >= 0 else rule.run(*tensors)


class _Defined(torch.autograd.Function):
    @staticmethod
    def forward(rule: Rule, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(rule.run(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.rule, tensors = inputs[0], inputs[0].inputs(inputs[1:])
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        define = _pull_back(ctx.rule.define, ctx.rule.inputs(ctx.needs_input_grad[1:]))
        return None, *apply_rule(ctx.rule.derived(define), *ctx.saved_tensors, *gradients), *[None] * ctx.rule.aids

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        tangents = ctx.rule.inputs(tangents)
        define = _push_forward(ctx.rule.define, [tangent is not None for tangent in tangents])
        return apply_rule(ctx.rule.derived(define), *ctx.saved_tensors, *tangents)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], rule: Rule, *tensors: Tensor | None) -> tuple[Any, Any]:
        def run(*inputs: Tensor | None) -> Any:
            return apply_rule(rule, *inputs, *[None] * rule.aids)

        results = rule.map_samples(run, info.batch_size, rule.inputs(axes[1:]), rule.inputs(tensors))
        return tuple(results), tuple(None if result is None else 0 for result in results)


_apply = direct_apply(_Defined)


def _pull_back(function: _Function, wanted: Sequence[bool]) -> _Function:
    """From the inputs and the outputs' gradients, to the gradients of the inputs that are wanted."""

    def vjp(*tensors: Any) -> _Tensors:
        nested, inputs = torch.is_grad_enabled(), list(tensors[: len(wanted)])
        with torch.enable_grad():
            for index, tensor in enumerate(inputs):
                if not nested or (wanted[index] and not tensor.requires_grad):
                    inputs[index] = None if tensor is None else tensor.detach().requires_grad_(wanted[index])
                elif wanted[index]:
                    inputs[index] = tensor.view_as(tensor)  # one tensor may be several of the inputs
            pairs = zip(function(*inputs), tensors[len(wanted) :], strict=True)
            used = [(out, grad) for out, grad in pairs if grad is not None and out is not None and out.requires_grad]
        leaves = [tensor for tensor, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        if used:
            outputs: Any = [output for output, _ in used]
            incoming = [gradient for _, gradient in used]
            found = iter(torch.autograd.grad(outputs, leaves, incoming, create_graph=nested, materialize_grads=True))
        else:
            found = map(torch.zeros_like, leaves)
        return [next(found) if is_wanted else None for is_wanted in wanted]

    return vjp


def _push_forward(function: _Function, moving: Sequence[bool]) -> _Function:
    """From the inputs and their tangents, to the outputs' tangents. Forward-mode AD cannot nest, so it pulls twice."""

    def jvp(*tensors: Any) -> _Tensors:
        inputs, tangents = tensors[: len(moving)], tensors[len(moving) :]
        with torch.no_grad():
            zeros = [None if output is None else torch.zeros_like(output) for output in function(*inputs)]
        wanted = [False] * len(inputs) + [zero is not None for zero in zeros]
        return _pull_back(_pull_back(function, moving), wanted)(*inputs, *zeros, *tangents)[len(inputs) :]

    return jvp
