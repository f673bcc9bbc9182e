"""The traced path: an operator for each pass, which compilers, tracers, dispatch modes and tensor subclasses can see.

The forward takes any call that `attention` does, so a graph keeps no fact about the tensors that it was traced from.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._attention import passes
from anyattn._attention.call import TENSORS, Call, Options, Results, call_of
from anyattn._attention.function import (
    differentiable,
    differentiable_backward,
    differentiable_jvp,
    run_jvp,
    with_gradients_needed,
)
from anyattn._attention.layout import empty_in_order, evaluate
from anyattn._imports import after_import
from anyattn._torch.private import TRANSFORMS_KEY, never_compiled

_TYPES: dict[Any, str] = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_TYPES |= {kind | None: f"{name}?" for kind, name in _TYPES.items()}
_SAVED = TENSORS + 4  # the backward's tensors
_PUSHED = TENSORS + 6  # the jvp's


def run(call: Call) -> tuple[Tensor, Tensor | None]:
    # Which gradients are needed is found each time that the graph runs.
    *fields, options = call  # torch 2.6 cannot compile a named tuple's slices or `_replace`
    *given, _needs_backward, _mask_gradient = options
    output, lse, _ = torch.ops.anyattn.forward.default(*fields, *given, False, False)
    return output, lse if options.return_lse else None


def _declare(fields: dict[str, Any]) -> str:
    return ", ".join(f"{_TYPES[kind]} {name}" for name, kind in fields.items() if kind is not Options)


def _filled(results: Sequence[Tensor | None], like: Tensor, *dtypes: torch.dtype) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    pairs = zip(results, dtypes, strict=True)
    return tuple(like.new_empty(0, dtype=dtype) if result is None else result for result, dtype in pairs)


def _forward_through(run: Callable[[Call], Results]) -> Callable[..., tuple[Tensor, ...]]:
    def kernel(*arguments: Any) -> tuple[Tensor, ...]:
        call = call_of(arguments, Options(*arguments[TENSORS:]))
        return _filled(evaluate(call, run), call.query, call.query.dtype, torch.float32, torch.int32)

    return never_compiled(kernel)


def _backward_through(run: Callable[..., Sequence[Tensor | None]]) -> Callable[..., tuple[Tensor, ...]]:
    def kernel(*arguments: Any) -> tuple[Tensor, ...]:
        return _filled(run(Options(*arguments[_SAVED:]), *arguments[:_SAVED]), arguments[0], *[arguments[0].dtype] * 4)

    return never_compiled(kernel)


def _jvp_through(run: Callable[..., Sequence[Tensor]]) -> Callable[..., tuple[Tensor, ...]]:
    def kernel(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(run(Options(*arguments[_PUSHED:]), *arguments[:_PUSHED]))

    return never_compiled(kernel)


def _run_backward(options: Options, *tensors: Any) -> Sequence[Tensor | None]:
    grad_output, grad_lse, output, state = tensors[TENSORS:]
    return passes.backward(call_of(tensors, options), output, state, grad_output, grad_lse)


def _forward_shapes(call: Call) -> Results:
    query, rows, options = call.query, call.query.shape[:3], call.options
    planes = 2 if options.needs_backward or options.return_lse else 0  # as state_planes in the binding
    if options.needs_backward and query.itemsize == 2:
        planes += (call.value.shape[3] + 7) // 8 * 2
    return (
        empty_in_order(query, call.value.shape[3]),
        query.new_empty((*rows, 2), dtype=torch.float32) if call.options.return_lse else None,
        query.new_empty((planes, *rows), dtype=torch.int32) if planes else None,
    )


def _backward_shapes(options: Options, *tensors: Any) -> Sequence[Tensor | None]:
    grad_mask = tensors[3].new_empty(tensors[3].shape) if options.mask_gradient else None
    return *(empty_in_order(tensor, tensor.shape[3]) for tensor in tensors[:3]), grad_mask


def _jvp_shapes(_: Options, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Sequence[Tensor]:
    return empty_in_order(query, value.shape[3]), query.new_empty(query.shape[:3], dtype=torch.float32)


def _register(name: str, schema: str, through: Any, plain: Any, shapes: Any, recorded: Any) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, through(plain), "CompositeExplicitAutograd")
    torch.library.register_fake(f"anyattn::{name}", through(shapes), lib=_library)
    for key in "Autograd", TRANSFORMS_KEY:  # under torch.func, an autograd function can be applied only at the second
        _library.impl(name, through(recorded), key)


def _count_flops() -> None:
    """As FlopCounterMode counts torch's fused attention. The formulas get shapes for tensors."""

    def flops(output: Sequence[int], key: Sequence[int], head_products: int, value_products: int) -> int:
        return 2 * math.prod(output[:-1]) * key[-2] * (head_products * key[-1] + value_products * output[-1])

    def jvp_products(*shapes: Any) -> tuple[int, int]:
        query, key, value = (shape is not None for shape in shapes[TENSORS : TENSORS + 3])
        return 1 + query + key, (query or key) + value

    register = sys.modules["torch.utils.flop_counter"].register_flop_formula
    register(torch.ops.anyattn.forward)(lambda *shapes, out_shape: flops(out_shape[0], shapes[1], 1, 1))
    register(torch.ops.anyattn.jvp)(lambda *shapes, out_shape: flops(out_shape[0], shapes[1], *jvp_products(*shapes)))
    register(torch.ops.anyattn.backward)(lambda *shapes, out_shape: flops(shapes[TENSORS], shapes[1], 3, 2))


_library = torch.library.Library("anyattn", "DEF")
_tensors, _options = _declare(Call.__annotations__), _declare(Options.__annotations__)
_register(
    "forward", f"({_tensors}, {_options}) -> (Tensor, Tensor, Tensor)", _forward_through,
    passes.forward, _forward_shapes, lambda call: differentiable(with_gradients_needed(call), in_graph=True),
)  # fmt: skip
_register(
    "backward",
    f"({_tensors}, Tensor grad_output, Tensor? grad_lse, Tensor? output, Tensor? state, {_options}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _backward_through, _run_backward, _backward_shapes, differentiable_backward,
)  # fmt: skip
_register(
    "jvp",
    f"({_tensors}, Tensor? of_query, Tensor? of_key, Tensor? of_value, Tensor? of_mask, Tensor? output, Tensor? state, "
    f"{_options}) -> (Tensor, Tensor)",
    _jvp_through, run_jvp, _jvp_shapes, differentiable_jvp,
)  # fmt: skip
after_import("torch.utils.flop_counter", _count_flops)
