"""The forward and the backward of checked calls, with no record for autograd: a kernel, or else the definition."""

import torch
from torch.compiler import is_compiling

from anyattn._native import are_plain, check_storage, rowwise_backward, rowwise_forward
from anyattn._rowwise import activation, groups, modulation, rope
from anyattn._rowwise.call import Options, Tensors
from anyattn._torch import libraries  # noqa: F401  # it binds torch
from anyattn._torch.private import are_transforms_active, below_autograd, dual_level

_DEFINITIONS = {"norm_rope": rope, "activate": activation, "group_norm": groups}


def is_transformed() -> bool:
    return are_transforms_active() or dual_level() >= 0


def define_forward(options: Options, tensors: Tensors) -> Tensors:
    results: Tensors = _DEFINITIONS.get(options.operation, modulation).forward(options, tensors)
    return results


def define_backward(options: Options, tensors: Tensors, wanted: Tensors) -> Tensors:
    gradients: Tensors = _DEFINITIONS.get(options.operation, modulation).backward(options, tensors, wanted)
    return gradients


def run_forward(options: Options, tensors: Tensors) -> Tensors:
    return rowwise_forward(options, tensors) or define_forward(options, _stored(tensors))


def run_backward(options: Options, tensors: Tensors, wanted: Tensors) -> Tensors:
    return rowwise_backward(options, tensors, wanted) or define_backward(options, _stored(tensors), wanted)


def _stored(tensors: Tensors) -> Tensors:
    """Offloading and FSDP free a tensor's storage, and torch's operations would read past its end."""
    for tensor in tensors:
        if tensor is not None:
            check_storage("a tensor", tensor)
    return tensors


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
    if not is_compiling() and (gradients := rowwise_backward(options, tensors, wanted)):
        return gradients
    if torch.is_grad_enabled() or is_transformed() or not is_traced:
        return define_backward(options, tensors, wanted)
    with below_autograd():
        found = iter(torch.ops.anyattn.rowwise_backward.default(list(tensors), list(wanted), *options))
    return [next(found) if is_wanted else None for is_wanted in wanted]
