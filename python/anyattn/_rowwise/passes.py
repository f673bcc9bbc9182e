"""The forward and the backward of checked calls, with no record for autograd: a kernel, or else the definition."""

import torch

from anyattn._native import are_plain
from anyattn._rowwise import modulation, rope
from anyattn._rowwise.call import Options, Tensors
from anyattn._torch import libraries  # noqa: F401  # it binds torch
from anyattn._torch.private import are_transforms_active, below_autograd, dual_level


def is_transformed() -> bool:
    return are_transforms_active() or dual_level() >= 0


def define_forward(options: Options, tensors: Tensors) -> Tensors:
    return (rope.forward if options.operation == "norm_rope" else modulation.forward)(options, tensors)


def define_backward(options: Options, tensors: Tensors, wanted: Tensors) -> Tensors:
    return (rope.backward if options.operation == "norm_rope" else modulation.backward)(options, tensors, wanted)


def run_forward(options: Options, tensors: Tensors) -> Tensors:
    return define_forward(options, tensors)


def run_backward(options: Options, tensors: Tensors, wanted: Tensors) -> Tensors:
    return define_backward(options, tensors, wanted)


def forward_operator(options: Options, tensors: Tensors) -> Tensors:
    operation, *rest = options
    if operation == "add_modulate" and tensors[1] is None:  # an operator cannot return its input
        return tensors[0], torch.ops.anyattn.rowwise.default(list(tensors), "modulate", *rest)[0]
    return tuple(torch.ops.anyattn.rowwise.default(list(tensors), operation, *rest))


def forward(options: Options, tensors: Tensors) -> Tensors:
    with torch.no_grad():
        if are_plain(tuple(tensors)):
            return run_forward(options, tensors)
        with below_autograd():
            return forward_operator(options, tensors)


def backward(options: Options, tensors: Tensors, wanted: Tensors, *, is_traced: bool) -> Tensors:
    """`is_traced` tells of the forward. What records or batches the backward may have begun since."""
    if torch.is_grad_enabled() or is_transformed() or not is_traced:
        return define_backward(options, tensors, wanted)
    with below_autograd():
        found = iter(torch.ops.anyattn.rowwise_backward.default(list(tensors), list(wanted), *options))
    return [next(found) if is_wanted else None for is_wanted in wanted]
