"""Checks the calls that the binding did not take, and gives them a form that it may."""

import math
from typing import Any

import torch
from torch import Tensor

from anyattn._rowwise.call import ACTIVATION_TENSORS, GROUP_TENSORS, MODULATION_TENSORS, ROPE_TENSORS, Options, Tensors
from anyattn._scalars import read_number

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_NAMES = {"norm_rope": ROPE_TENSORS, "activate": ACTIVATION_TENSORS, "group_norm": GROUP_TENSORS}
_ACTIVATIONS = "gelu", "gelu_tanh", "silu"


def rope_tensors(x: Any, weight: Any, cos: Any, sin: Any) -> tuple[Any, ...]:
    """Four for each part."""
    if not isinstance(x, (list, tuple)):
        return (x, weight, *_tables(cos, sin))
    if len(x) == 0:
        raise ValueError("x has no parts")
    for part in x:
        _check_part(part, x[0])
    lengths = [part.shape[1] for part in x]
    if not isinstance(cos, (list, tuple)):
        cos, sin = _tables(cos, sin)
    each = [_for_each_part(name, given, lengths) for name, given in (("weight", weight), ("cos", cos), ("sin", sin))]
    tensors: list[Any] = []
    for index, part in enumerate(x):
        tensors += [part, each[0][index], *_tables(each[1][index], each[2][index])]
    return tuple(tensors)


def _tables(cos: Any, sin: Any) -> Tensors:
    if sin is None and isinstance(cos, Tensor) and cos.is_complex():
        return torch.view_as_real(cos.resolve_conj()).unbind(-1)
    return cos, sin


def _for_each_part(name: str, given: Any, lengths: list[int]) -> Tensors:
    if isinstance(given, (list, tuple)):
        if len(given) != len(lengths):
            raise ValueError(f"x has {len(lengths)} parts, but {name} has {len(given)}")
        return given
    if name == "weight" or not isinstance(given, Tensor) or given.dim() < 3 or given.shape[-3] == 1:
        return [given] * len(lengths)
    if given.shape[-3] != sum(lengths):
        raise ValueError(f"{name} has {given.shape[-3]} tokens, but the parts of x have {sum(lengths)} in all")
    return given.split_with_sizes(lengths, -3)


def checked(options: Options, tensors: Tensors) -> tuple[Options, Tensors]:
    """Also rounds float64 operands, unless the arithmetic is in float64."""
    is_rope, names = options.operation == "norm_rope", _NAMES.get(options.operation, MODULATION_TENSORS)
    _check_choice("norm", options.norm, ("head", "token", None) if is_rope else ("layer", "rms", None))
    _check_choice("pairs", options.pairs, ("adjacent", "halves"))
    _check_choice("dtype", options.dtype, (*_DTYPES, None))
    eps, offset = _number("eps", options.eps), _number("weight_offset", options.weight_offset)
    if eps < 0:
        raise ValueError(f"eps is {eps}; it cannot be negative")
    x = tensors[0]
    _check_tensor("x", x, x)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            _check_tensor(names[index % len(names)], tensor, x)
    if x.dim() == 0:
        raise ValueError("x has no axes; its last must be the channels")
    if is_rope:
        for first in range(0, len(tensors), 4):
            _check_part(tensors[first], x)
            _check_rope(*tensors[first : first + 4])
    elif options.operation == "group_norm":
        _check_groups(options, *tensors)
    elif options.operation == "activate":
        _check_activation(options, *tensors)
    else:
        _check_modulation(options, tensors)
    if x.dtype != torch.float64:
        tensors = [tensor if tensor is None or tensor.dtype != torch.float64 else tensor.float() for tensor in tensors]
    operation, norm, _, dtype, pairs, _, activation, gate, groups = options  # torch 2.6 cannot compile `_replace`
    return Options(operation, norm, eps, dtype, pairs, offset, activation, gate, groups), tuple(tensors)


def with_three_axes(tensors: Tensors) -> Tensors:
    """(samples, tokens, channels), from more."""
    x = tensors[0]
    samples = math.prod(x.shape[:-2])

    def reshape(tensor: Tensor) -> Tensor:
        rows = (1, 1, *tensor.shape)[-2:]
        if math.prod(tensor.shape[:-2]) == 1:
            return tensor.reshape(1, *rows)
        return tensor.expand(*x.shape[:-2], *rows).reshape(samples, *rows)

    return tuple(None if tensor is None else reshape(tensor) for tensor in tensors)


def _check_choice(name: str, given: object, choices: tuple[Any, ...]) -> None:
    if given not in choices:
        raise ValueError(f"{name} is {given!r}; it must be one of {', '.join(map(repr, choices))}")


def _number(name: str, given: Any) -> float:
    number = read_number(name, given)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {number}; it must be finite")
    return number


def _check_tensor(name: str, tensor: Any, x: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _DTYPES:
        remedy = "a complex table is given as cos alone" if name in ("cos", "sin") and tensor.is_complex() else None
        raise ValueError(f"{name} is {tensor.dtype}; {remedy or 'cast it to float16, bfloat16, float32 or float64'}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{name} is not a dense tensor")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")


def _check_part(x: Any, first: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor or a sequence of them, not {type(x).__name__}")
    if x.dim() != 4:
        raise ValueError(f"x is {tuple(x.shape)}; it must be (batch, tokens, heads, channels)")
    if x.shape[0] != first.shape[0] or x.shape[2:] != first.shape[2:] or x.dtype != first.dtype:
        raise ValueError(
            f"the parts of x may differ only in their tokens, but one is {first.dtype} {tuple(first.shape)} and "
            f"another {x.dtype} {tuple(x.shape)}"
        )


def _check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...], axes: str) -> None:
    if tensor.dim() > len(shape) or any(
        tensor.shape[axis] != 1 and tensor.shape[axis] != shape[axis] for axis in range(-tensor.dim(), 0)
    ):
        raise ValueError(f"{name} is {tuple(tensor.shape)}, which does not broadcast to {axes}, {shape}")


def _check_rope(x: Tensor, weight: Tensor | None, cos: Tensor | None, sin: Tensor | None) -> None:
    heads, channels = x.shape[2:]
    shapes = (channels,), (heads * channels,), (heads, channels)
    if weight is not None and not any(tuple(weight.shape) == shape for shape in shapes):
        raise ValueError(f"weight is {tuple(weight.shape)}; it must be {shapes[0]}, {shapes[1]} or {shapes[2]}")
    if cos is None and sin is None:
        return
    if cos is None or sin is None:
        raise ValueError("give both cos and sin, or one complex table as cos")
    if cos.dim() == 0 or sin.dim() == 0 or cos.shape[-1] != sin.shape[-1]:
        raise ValueError(f"cos is {tuple(cos.shape)} and sin {tuple(sin.shape)}; their last axes must count the pairs")
    if 2 * cos.shape[-1] > channels and (cos.shape[-1] != channels or channels % 2):
        raise ValueError(
            f"cos has {cos.shape[-1]} pairs, but a head has only {channels} channels. If it holds each value twice, "
            'give [..., ::2], or with pairs="halves" its first half'
        )
    for name, table in ("cos", cos), ("sin", sin):
        _check_broadcast(name, table, (*x.shape[:3], cos.shape[-1]), "(batch, tokens, heads, pairs)")


def _check_modulation(options: Options, tensors: Tensors) -> None:
    x, y, gate = tensors[:3]
    if y is None and (gate is not None or options.operation == "gated_add"):
        raise TypeError("y must be a tensor, not None")
    if y is not None and y.shape != x.shape:
        raise ValueError(f"y is {tuple(y.shape)}, but x is {tuple(x.shape)}")
    for name, tensor in zip(MODULATION_TENSORS[2:], tensors[2:], strict=True):
        if tensor is not None:
            _check_broadcast(name, tensor, tuple(x.shape), "x's shape")


def _check_activation(options: Options, x: Tensor, behind: Tensor | None) -> None:
    _check_choice("activation", options.activation, _ACTIVATIONS)
    _check_choice("gate", options.gate, ("first", "second", None))
    if options.gate is not None and x.shape[-1] % 2:
        raise ValueError(f"x has {x.shape[-1]} channels, but a gate needs two halves")
    if behind is not None and (behind.dtype != x.dtype or behind.dim() != x.dim() or behind.shape[:-1] != x.shape[:-1]):
        raise ValueError(
            f"behind is {behind.dtype} {tuple(behind.shape)} and x is {x.dtype} {tuple(x.shape)}; they may differ only "
            "in their channels"
        )


def _check_groups(options: Options, x: Tensor, *operands: Tensor | None) -> None:
    _check_choice("activation", options.activation, (*_ACTIVATIONS, None))
    if x.dim() < 2:
        raise ValueError(f"x is {tuple(x.shape)}; it must be (batch, channels, ...)")
    if isinstance(options.groups, bool) or not isinstance(options.groups, int):
        raise TypeError(f"groups is {options.groups!r}; it must be an int")
    if options.groups < 1 or x.shape[1] % options.groups:
        raise ValueError(f"groups is {options.groups}; it must divide x's {x.shape[1]} channels")
    for name, tensor in zip(GROUP_TENSORS[1:], operands, strict=True):
        shape = tuple(x.shape[0 if name == "offset" else 1 : 2])
        if tensor is not None and tuple(tensor.shape) != shape:
            raise ValueError(f"{name} is {tuple(tensor.shape)}; it must be {shape}")
