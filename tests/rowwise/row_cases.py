"""Calls of the row-wise operators, and the same arithmetic as models write it, which judges them."""

import math
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.nn.functional as F

import anyattn
from anyattn import _native
from anyattn._rowwise import passes

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def plain_norm_rope(x, weight=None, cos=None, sin=None, *, eps=1e-6, norm="head", pairs="adjacent", weight_offset=0):
    dtype, width = x.dtype, x.shape[3]
    if norm is not None:
        x = F.rms_norm(x, x.shape[2 if norm == "token" else 3 :], eps=eps)
    if weight is not None:
        x = x * (weight + weight_offset).reshape(-1, width)
    if cos is not None:
        if cos.is_complex():
            cos, sin = cos.real, cos.imag
        if cos.shape[-1] != width:
            cos, sin = (
                t.repeat_interleave(2, -1) if pairs == "adjacent" else torch.cat((t, t), -1) for t in (cos, sin)
            )
        turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        if pairs == "adjacent":
            across = torch.stack((-turning[..., 1::2], turning[..., ::2]), -1).flatten(3)
        else:
            across = torch.cat((-turning[..., cos.shape[-1] // 2 :], turning[..., : cos.shape[-1] // 2]), -1)
        x = torch.cat((turning * cos + across * sin, rest), -1)
    return x.to(dtype)


def plain_modulate(x, scale=None, shift=None, *, norm="layer", eps=1e-6, weight=None, bias=None, dtype=None):
    dtype = torch.float64 if x.dtype == torch.float64 else dtype or x.dtype
    if norm is not None:
        x = (F.layer_norm if norm == "layer" else F.rms_norm)(x, x.shape[-1:], eps=eps)
    for factor, term in (weight, bias), (None if scale is None else 1 + scale, shift):
        x = x if factor is None else x * factor
        x = x if term is None else x + term
    return x.to(dtype)


def plain_gated_add(x, gate, y):
    return (x + (y if gate is None else gate * y)).to(x.dtype)


def plain_add_modulate(x, gate, y, scale, shift, **options):
    total = x if y is None else plain_gated_add(x, gate, y)
    return total, plain_modulate(total, scale, shift, **options)


def plain_activate(x, activation, *, gate=None, behind=None):
    function = {"gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu}[activation]
    if gate is None:
        x = function(x)
    else:
        first, second = x.chunk(2, -1)
        x = function(first) * second if gate == "first" else first * function(second)
    return x if behind is None else torch.cat((behind, x), -1)


def plain_group_norm(x, groups, weight=None, bias=None, *, eps=1e-5, offset=None, activation=None):
    dtype = x.dtype
    if offset is not None:
        x = x + offset.reshape(offset.shape + (1,) * (x.dim() - 2))
    x = F.group_norm(x if weight is None else x.to(weight.dtype), groups, weight, bias, eps)
    return (x if activation is None else plain_activate(x, activation)).to(dtype)


def plain_parts(x, weight=None, cos=None, sin=None, **options):
    if isinstance(x, torch.Tensor):
        return plain_norm_rope(x, weight, cos, sin, **options)
    if isinstance(cos, list):
        parts = zip(x, weight, cos, sin or [None] * len(x), strict=True)
        return torch.cat([plain_norm_rope(*part, **options) for part in parts], 1)
    joined = torch.cat([plain_norm_rope(*part, **options) for part in zip(x, weight, strict=True)], 1)
    return plain_norm_rope(joined, None, cos, sin, **{**options, "norm": None})


PLAIN = {
    "norm_rope": plain_parts, "modulate": plain_modulate, "gated_add": plain_gated_add,
    "add_modulate": plain_add_modulate, "activate": plain_activate, "group_norm": plain_group_norm,
}  # fmt: skip


@dataclass
class T:
    """A random tensor. `view` takes it from a larger one, and `dtype` defaults to the case's."""

    shape: tuple
    dtype: torch.dtype | None = None
    grad: bool = True
    view: object = None
    mean: float = 0

    def make(self, device, dtype):
        dtype = self.dtype or dtype
        tensor = (torch.randn(self.shape, device=device, dtype=dtype if dtype.is_complex else F32) + self.mean).to(
            dtype
        )
        return (self.view(tensor) if self.view else tensor).requires_grad_(self.grad)


def frozen(*shape, dtype=None, view=None):
    return T(shape, dtype, False, view)


def map_leaves(function, given):
    if isinstance(given, list):
        return [map_leaves(function, part) for part in given]
    return function(given) if isinstance(given, (T, torch.Tensor)) else given


def leaves(arguments):
    flat = [part for given in arguments.values() for part in (given if isinstance(given, list) else [given])]
    return [tensor for tensor in flat if isinstance(tensor, torch.Tensor) and tensor.requires_grad]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@dataclass
class Case:
    operation: str
    arguments: dict = field(default_factory=dict)
    dtype: torch.dtype = BF16

    @property
    def function(self):
        return getattr(anyattn, self.operation)

    def make(self, device, dtype=None):
        return {k: map_leaves(lambda t: t.make(device, dtype or self.dtype), v) for k, v in self.arguments.items()}

    def check(self, device, dtype=None, function=None):
        return check(self.operation, self.make(device, dtype), function)


def with_gradients(function, arguments, incoming):
    results = as_tuple(function(**arguments))
    pairs = [
        (result, grad.to(result.dtype)) for result, grad in zip(results, incoming, strict=True) if result.requires_grad
    ]
    outputs, grads = zip(*pairs, strict=True) if pairs else ((), ())
    return *results, *(torch.autograd.grad(outputs, leaves(arguments), grads) if pairs else ())


def in_float64(tensor):
    return (
        tensor.detach()
        .to(torch.complex128 if tensor.is_complex() else torch.float64)
        .requires_grad_(tensor.requires_grad)
    )


def check(operation, arguments, function=None, incoming=None):
    """Each result and gradient is about as close to float64 as the unfused one, or closer."""
    plain = PLAIN[operation]
    incoming = incoming or [torch.randn_like(result) for result in as_tuple(plain(**arguments))]
    ours = with_gradients(function or getattr(anyattn, operation), arguments, incoming)
    unfused = with_gradients(plain, arguments, incoming)
    truths = with_gradients(plain, {k: map_leaves(in_float64, v) for k, v in arguments.items()}, incoming)
    for index, (result, theirs, truth) in enumerate(zip(ours, unfused, truths, strict=True)):
        assert (result.shape, result.dtype) == (theirs.shape, theirs.dtype), index
        if truth.numel() == 0:
            continue
        rounding = torch.finfo(result.dtype).eps / 2
        for order, share in (2, 1.05 if truth.numel() > 2000 else 2), (math.inf, 2):
            error, plain_error, size = (
                torch.linalg.vector_norm(t.detach(), order) for t in (result - truth, theirs - truth, truth)
            )
            floor = 2.0**-20 * size + (rounding * size if share == 2 else 0)
            assert error <= share * plain_error + floor, f"result {index}, norm {order}: {error} against {plain_error}"
    return ours


def rope(dtype=BF16, **arguments):
    return Case("norm_rope", arguments, dtype)


def tables(*shape, dtype=F32, view=None):
    return {"cos": frozen(*shape, dtype=dtype, view=view), "sin": frozen(*shape, dtype=dtype, view=view)}


def chunk(*shape, dtype=None, grad=True):
    """One of the six that a block cuts from its timestep's embedding."""
    return T((*shape[:-1], 6 * shape[-1]), dtype, grad, lambda t: t.chunk(6, -1)[4])


def of_qkv(batch, tokens, heads, width):
    return T((batch, tokens, 3, heads, width), view=lambda t: t[:, :, 1])


def shifted(*shape):
    return T((*shape[:-1], shape[-1] + 1), view=lambda t: t[..., 1:])


def modulation(operation, shape, operand, dtype=BF16, **changes):
    names = {"gated_add": ("gate",), "modulate": ("scale", "shift"), "add_modulate": ("gate", "scale", "shift")}
    arguments = {"x": T(shape), **dict.fromkeys(names[operation], operand)}
    return Case(operation, arguments | ({} if operation == "modulate" else {"y": T(shape)}) | changes, dtype)


def resnet(shape, groups, dtype=BF16, **changes):
    arguments = {"x": T(shape), "groups": groups, "weight": T(shape[1:2]), "bias": T(shape[1:2]), "activation": "silu"}
    return Case("group_norm", arguments | {"offset": T(shape[:2])} | changes, dtype)


def complex_table(*shape):
    return frozen(*shape, dtype=torch.complex64)


# fmt: off
CASES = {
    "flux": rope(x=[T((2, 5, 24, 128)), of_qkv(2, 14, 24, 128)], weight=[T((128,)), T((128,))], **tables(19, 1, 128)),
    "flux-lora": rope(x=T((1, 9, 24, 128)), weight=frozen(128), **tables(9, 1, 128, view=lambda t: t[..., ::2])),
    "wan": rope(x=T((2, 11, 12, 128)), weight=T((1536,)), norm="token", **tables(1, 11, 1, 64, dtype=torch.float64)),
    "wan-cross": rope(F16, x=T((2, 7, 40, 128)), weight=frozen(5120), norm="token"),
    "qwen": rope(x=[T((2, 3, 5, 64)), T((2, 8, 5, 64))], weight=[T((64,)), None], cos=[complex_table(3, 1, 32), None]),
    "z-image": rope(x=T((3, 7, 30, 128)), weight=T((128,), F32), cos=complex_table(3, 7, 1, 64), eps=1e-5),
    "ltx": rope(F16, x=T((2, 6, 8, 64)), weight=T((8, 64)), norm="token", **tables(2, 6, 8, 64, dtype=F16)),
    "ltx-2": rope(x=T((2, 6, 4, 64)), weight=T((256,)), norm="token", pairs="halves",
                  **tables(2, 4, 6, 32, view=lambda t: t.transpose(1, 2))),
    "minimax": rope(x=of_qkv(1, 9, 7, 128), weight=T((128,)), pairs="halves", **tables(9, 1, 48, dtype=BF16)),
    "krea": rope(F32, x=T((2, 5, 3, 96)), weight=T((96,)), weight_offset=1.0, **tables(5, 1, 18)),
    "rotation-alone": rope(F32, x=T((2, 5, 3, 40)), norm=None, pairs="halves", **tables(5, 1, 40)),
    "odd-heads": rope(x=shifted(2, 5, 3, 21), weight=T((3, 21)), pairs="halves", **tables(5, 1, 7)),
    "channels-outermost": rope(F16, x=T((2, 12, 5, 3), view=lambda t: t.permute(0, 2, 3, 1)), weight=T((12,)),
                               **tables(3)),
    "wide-heads": rope(x=T((1, 4, 3, 520)), weight=T((520,)), **tables(4, 1, 260)),
    "flux-block": modulation("add_modulate", (2, 13, 3072), chunk(2, 1, 3072)),
    "flux-block-lora": modulation("add_modulate", (1, 9, 3072), chunk(1, 1, 3072, grad=False)),
    "wan-block": modulation("add_modulate", (2, 7, 1536), chunk(2, 1, 1536, dtype=F32), F16),
    "wan-2.2": modulation("add_modulate", (2, 5, 640), chunk(2, 5, 640, dtype=F32)),
    "wan-affine": modulation("add_modulate", (2, 9, 320), None, weight=T((320,), F32), bias=T((320,), F32)),
    "first-norm": modulation("add_modulate", (3, 6, 1152), chunk(3, 1, 1152), gate=None, y=None),
    "autocast": modulation("add_modulate", (2, 5, 264), T((2, 1, 264), BF16), F32, y=T((2, 5, 264), BF16)),
    "everything": modulation("modulate", (3, 7, 72), T((3, 1, 72)), F32, weight=T((72,)), bias=T((1, 72))),
    "rms": modulation("modulate", (2, 7, 6144), T((1, 1, 6144)), norm="rms", shift=None, weight=frozen(6144)),
    "no-norm": modulation("modulate", (9, 2056), T((2056,)), F16, norm=None),
    "far-from-zero": modulation("modulate", (2, 5, 1000), frozen(1000), x=T((2, 5, 1000), mean=100)),
    "odd-width": modulation("add_modulate", (2, 5, 37), shifted(2, 1, 37), x=T((2, 37, 5), view=lambda t: t.mT)),
    "five-axes": modulation("modulate", (2, 3, 2, 5, 64), T((2, 3, 1, 1, 64), F32), F16, shift=T((64,))),
    "last-add": modulation("gated_add", (2, 11, 3072), chunk(2, 1, 3072, grad=False)),
    "trained-gate": modulation("gated_add", (2, 11, 20000), T((2, 1, 20000), F32),
                               y=T((2, 15, 20000), view=lambda t: t[:, 4:])),
    "gelu-behind": Case("activate", {"x": T((2, 5, 2304)), "activation": "gelu_tanh", "behind": T((2, 5, 576))}),
    "geglu": Case("activate", {"x": T((2, 7, 2560)), "activation": "gelu", "gate": "second"}, F16),
    "swiglu": Case("activate", {"x": T((5, 38)), "activation": "silu", "gate": "first", "behind": T((5, 3))}, F32),
    "resnet": resnet((2, 20, 48, 56), 2),
    "resnet-lora": resnet((3, 64, 8, 8), 32, F16, weight=frozen(64), bias=frozen(64), offset=None, activation=None),
    "odd-picture": resnet((2, 6, 3, 19, 21), 3, F32, x=T((2, 6, 3, 19, 21), mean=30), offset=chunk(2, 6)),
    "long-planes": resnet((1, 2, 70008), 2, x=T((1, 5, 70008), view=lambda t: t[:, 3:]), activation="gelu"),
}
# fmt: on


def compile_case(name, architecture):
    """Runs it on the CPU, and compiles each pass that a GPU would launch."""
    reports, define_forward, define_backward = [], passes.define_forward, passes.define_backward

    def forward(options, tensors):
        reports.append(_native.rowwise_compile(options, tensors, None, architecture))
        return define_forward(options, tensors)

    def backward(options, tensors, wanted):
        reports.append(_native.rowwise_compile(options, tensors, wanted, architecture))
        return define_backward(options, tensors, wanted)

    with mock.patch.multiple(passes, define_forward=forward, define_backward=backward):
        CASES[name].check("cpu")
    return reports
