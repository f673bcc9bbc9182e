"""The promise of switching: a random small program does the same with `enable` or `switch` as without.

Values, gradients, the output's strides and the kind of any exception are compared with those of torch.
"""

import contextlib
import functools
import os
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import anyattn
from rigs import CPU, HOPPER, on

pytestmark = pytest.mark.filterwarnings("ignore")
SCALE = int(os.environ.get("ANYATTN_TEST_PROGRAMS", 1))  # times as many programs


def halve_query(function, arguments):
    return (arguments[0] / 2, *arguments[1:]) if function is functional.scaled_dot_product_attention else arguments


class HalvingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        return function(*halve_query(function, arguments), **(options or {}))


class HalvingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        return super().__torch_function__(function, types, halve_query(function, arguments), options)


class Attend(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options = options

    def forward(self, query, key, value, mask=None):
        return functional.scaled_dot_product_attention(query, key, value, mask, **self.options)


def rotating_in_place(attend):
    """As Wan writes its rotated queries."""

    def rotate(query, *others):
        rotated = torch.empty_like(query.transpose(-1, -2))
        rotated[..., ::2], rotated[..., 1::2] = -query.mT[..., ::2], query.mT[..., 1::2]
        return attend(rotated.mT, *others)

    return rotate


def weights_for(output):
    return torch.linspace(-3, 3, output.numel(), device=output.device).sin().view(output.shape).to(output.dtype)


def loss(output):
    return (output * weights_for(output)).sum()


def with_gradients(output, tensors):
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    if output.requires_grad:
        loss(output).backward()
    return [output, *(leaf.grad for leaf in leaves)]


def plainly(attend, tensors):
    return with_gradients(attend(*tensors), tensors)


def inside(context):
    def use(attend, tensors):
        with context():
            output = attend(*tensors)
        return with_gradients(output, tensors)

    return use


def overwriting(which):
    """Between the forward and the backward."""

    def use(attend, tensors):
        given = [tensor if index != which else tensor.clone() for index, tensor in enumerate(tensors)]
        output = attend(*given)
        if which is None:
            output.mul_(2)
        elif which < len(given):
            given[which].detach().zero_()
        return with_gradients(output, tensors)

    return use


def with_a_mask_from_inference_mode(attend, tensors):
    with torch.inference_mode():
        masks = [mask.clone() for mask in tensors[3:]]
    return with_gradients(attend(*tensors[:3], *masks), tensors[:3])


def as_subclass(attend, tensors):
    output = attend(tensors[0].as_subclass(HalvingTensor), *tensors[1:])
    return [type(output), *with_gradients(output.as_subclass(torch.Tensor), tensors)]


def as_wrapper_subclass(attend, tensors):
    return [attend(*(TwoTensor(tensor.detach(), tensor.detach()) for tensor in tensors)).a]


def twice_differentiated(attend, tensors):
    leaves = [tensor.requires_grad_() for tensor in tensors[:3]]
    first = torch.autograd.grad(loss(attend(*tensors)), leaves, create_graph=True)
    return [None, *first, *torch.autograd.grad(sum(map(loss, first)), leaves, materialize_grads=True)]


def with_dual_tensors(attend, tensors):
    with forward_ad.dual_level():
        duals = (forward_ad.make_dual(tensor.detach().contiguous(), weights_for(tensor)) for tensor in tensors[:3])
        return [None, *forward_ad.unpack_dual(attend(*duals, *tensors[3:]))]


def grad(attend):
    return torch.func.grad(lambda *tensors: loss(attend(*tensors)), (0, 1, 2))


def vmap(attend):
    def mapped(query, *others):
        return torch.vmap(lambda sample: attend(sample, *others), randomness="same")(torch.stack((query, -query)))

    return mapped


def jvp(attend):
    def tangent(*tensors):
        primals = tuple(tensor.contiguous() for tensor in tensors[:3])
        return torch.add(
            *torch.func.jvp(lambda *xs: attend(*xs, *tensors[3:]), primals, tuple(map(torch.cos, primals)))
        )

    return tangent


def compiled(attend, **options):
    return torch.compile(attend, backend="aot_eager", fullgraph=True, **options)


def transformed(*transforms):
    def use(attend, tensors):
        results = functools.reduce(lambda function, transform: transform(function), transforms, attend)(*tensors)
        return [None, *(results if isinstance(results, tuple) else with_gradients(results, tensors))]

    return use


def exported(attend, tensors):
    program = torch.export.export(attend, tuple(tensors))
    operators = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    return [*plainly(program.module(), tensors), *operators]


def traced(tracer):
    def use(attend, tensors):
        return plainly(tracer(attend, [tensor.detach() for tensor in tensors]), tensors)

    return use


EAGER = {
    "plain": plainly,
    "no_grad": inside(torch.no_grad),
    "inference_mode": inside(torch.inference_mode),
    "function_mode": inside(HalvingMode),
    "saved_tensor_hooks": inside(torch.autograd.graph.save_on_cpu),
    "math": inside(lambda: sdpa_kernel(SDPBackend.MATH)),
    "output_overwritten": overwriting(None),
    "key_overwritten": overwriting(1),
    "mask_overwritten": overwriting(3),
    "inference_mask": with_a_mask_from_inference_mode,
    "subclass": as_subclass,
    "wrapper_subclass": as_wrapper_subclass,
    "checkpoint": lambda attend, tensors: plainly(functools.partial(checkpoint, attend, use_reentrant=False), tensors),
    "reentrant": lambda attend, tensors: plainly(functools.partial(checkpoint, attend, use_reentrant=True), tensors),
    "second_derivative": twice_differentiated,
    "dual": with_dual_tensors,
    "grad": transformed(grad),
    "vmap": transformed(vmap),
    "jvp": transformed(jvp),
    "vmap_of_grad": transformed(grad, vmap),
    "grad_of_vmap": transformed(vmap, grad),
    "jvp_of_jvp": transformed(jvp, jvp),
    "grad_of_jvp": transformed(jvp, grad),
    "functionalize": transformed(torch.func.functionalize),
    "make_fx": traced(lambda attend, tensors: make_fx(attend)(*tensors)),
}
COMPILED = {
    "compile": lambda attend, tensors: plainly(compiled(attend), tensors),
    "dynamic": lambda attend, tensors: plainly(compiled(attend, dynamic=True), tensors),
    "compiled_inference": lambda attend, tensors: inside(torch.inference_mode)(compiled(attend), tensors),
    "compiled_mode": lambda attend, tensors: inside(HalvingMode)(compiled(attend), tensors),
    "compiled_mutation": transformed(rotating_in_place, compiled),
    "compiled_grad": transformed(grad, compiled),
    "compiled_vmap": transformed(vmap, compiled),
    "compiled_jvp": transformed(jvp, compiled),
    "export": exported,
}
if hasattr(torch.jit, "trace"):
    COMPILED["jit_trace"] = traced(lambda attend, tensors: torch.jit.trace(attend, tensors, check_trace=False))


@dataclass
class Program:
    tensors: list  # of (shape, dtype, layout, requires_grad)
    options: dict
    autocast: bool
    seed: int

    @classmethod
    def draw(cls, rig, dice):
        def mostly(usual, *others):
            return usual if dice.random() < 0.8 else dice.choice(others)

        def tensor(*shape):
            layout = mostly(usual_layout, *layouts)
            return shape, mostly(dtype, dtype, dtype, dtype, torch.float16), layout, trains and mostly(True, False)

        on_cpu, layouts = rig.device == "cpu", ("contiguous", "tokens_first", "sliced", "strided", "expanded")
        dtype = mostly(rig.dtype, torch.bfloat16, torch.bfloat16, torch.float64)
        usual_layout, trains = dice.choice(layouts[:2]), mostly(True, False)
        batch, heads, kv_heads = mostly((2,), (), (1,), (2, 3)), 4, mostly(4, 2, 1)
        queries, keys, size = mostly(5, 1, 7), mostly(7, 1, 7, 0), mostly(8, 5) if on_cpu else 64
        kv_batch = mostly(batch, batch, (1,) * len(batch), ())
        tensors = [
            tensor(*batch, heads, queries, size),
            tensor(*kv_batch, kv_heads, keys, size),
            tensor(*kv_batch, kv_heads, keys, mostly(size, size, 16) if on_cpu else size),
        ]
        if dice.random() < 0.5:
            shape = [dice.choice((1, full)) for full in (*batch, heads, queries)] + [mostly(keys, keys, 1, 3)]
            kind = mostly(dice.choice((torch.bool, dtype)), torch.float32 if on_cpu else dtype, torch.int64)
            shape[-1] = shape[-1] if on_cpu else keys  # torch's GPU kernels misread those other masks
            shape = tuple(shape[mostly(0, -2, -2, -1) :])
            tensors.append(
                (shape, kind, mostly("contiguous", *layouts), kind.is_floating_point and mostly(False, True))
            )
        options = {
            "dropout_p": mostly(0.0, 0.0, 0.3) if on_cpu else 0.0,
            "is_causal": mostly(False, True),
            "scale": mostly(None, 0.3, 1.0),
            "enable_gqa": mostly(kv_heads != heads, False, True),
        }
        return cls(tensors, options, mostly(False, True), dice.getrandbits(32))

    def make(self, device, shape, dtype, layout, requires_grad):
        tensor = torch.randn(shape, device=device)
        if dtype == torch.bool:
            tensor = (tensor > -1) | (torch.arange(shape[-1], device=device) == 0)  # cuDNN gives noise in an empty row
        tensor = tensor.to(dtype)
        if layout == "tokens_first" and len(shape) > 2:
            tensor = tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
        elif layout == "sliced":
            tensor = torch.cat((tensor, tensor), -1)[..., : shape[-1]]
        elif layout == "strided":
            tensor = tensor.repeat_interleave(2, -1)[..., ::2]
        elif layout == "expanded" and len(shape) > 2:
            tensor = tensor[:1].expand(shape)
        return tensor.requires_grad_(requires_grad)

    def run(self, rig, use, switch):
        """Gives the results, or the exception."""
        torch.manual_seed(self.seed)
        if use in COMPILED.values():
            torch.compiler.reset()
        tensors, attend = [self.make(rig.device, *tensor) for tensor in self.tensors], Attend(self.options)
        try:
            with self.sound_kernels(use), switch(attend), torch.autocast(rig.device, torch.bfloat16, self.autocast):
                return use(attend, tensors)
        except Exception as error:
            return error

    def sound_kernels(self, use):
        """With a mask, grouped heads, odd strides or functionalize, cuDNN in torch 2.11 may give noise or fault."""
        shapes, _, layouts, _ = zip(*self.tensors, strict=True)
        is_usual = len(shapes) == 3 and shapes[0][:-2] == shapes[1][:-2] and set(layouts) == {"tokens_first"}
        if is_usual and use is not EAGER["functionalize"]:
            return contextlib.nullcontext()
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])

    def compare(self, results, wanted, same_kernel):
        if isinstance(wanted, Exception):
            assert type(results) is type(wanted), f"torch raises {wanted!r}"
            return
        if isinstance(results, Exception):
            raise results
        is_coarse = self.autocast or any(dtype.itemsize == 2 for _, dtype, _, _ in self.tensors)
        for index, (result, theirs) in enumerate(zip(results, wanted, strict=True)):
            if not isinstance(theirs, torch.Tensor):
                assert result == theirs
                continue
            assert (result.shape, result.dtype) == (theirs.shape, theirs.dtype)
            if index == 0 and same_kernel and theirs.numel():
                assert strides(result) == strides(theirs)
            if self.options["dropout_p"]:  # it drops other weights
                assert result.isfinite().all()
            elif theirs.numel():
                tolerance = (0.06 if is_coarse else 1e-4) * max(1, theirs.abs().max().item())
                torch.testing.assert_close(result, theirs, rtol=0, atol=tolerance)


def strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def switches():
    yield lambda _: anyattn.enable()
    with contextlib.suppress(ImportError):
        from anyattn.integrations.diffusers import switch

        yield switch


@on(CPU, HOPPER)
@pytest.mark.parametrize("name", [*EAGER, *COMPILED])
def test_a_program_does_the_same(rig, name):
    use, dice, ways = (EAGER | COMPILED)[name], random.Random(name), list(switches())
    served = 0
    for index in range(SCALE * rig.size(gpu=12 if name in EAGER else 5, cpu=40 if name in EAGER else 4)):
        program = Program.draw(rig, dice)
        program.autocast &= name != "make_fx" or rig.device == "cpu"  # torch's own graph may then raise on a GPU
        switch = ways[0 if name in ("export", "jit_trace") else index % len(ways)]  # a graph is no longer the model
        wanted = program.run(rig, use, contextlib.nullcontext)
        anyattn.stats(reset=True)
        results = program.run(rig, use, switch)
        calls = anyattn.stats()
        # Where torch's fused kernel refuses a program that its math kernel runs, anyattn may run it too.
        if is_refused := isinstance(wanted, Exception) and not isinstance(results, Exception):
            wanted = program.run(rig, use, lambda _: sdpa_kernel(SDPBackend.MATH))
        try:
            program.compare(results, wanted, same_kernel=not is_refused)
            assert calls or isinstance(results, Exception), "the call was not counted"
        except Exception as error:
            raise AssertionError(f"program {index}: {program}") from error
        served += any(backend != "torch" for backend, _ in calls)
    assert (served == 0) == (name in ("math", "wrapper_subclass", "functionalize"))
