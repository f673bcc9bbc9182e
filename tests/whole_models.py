"""Compares a whole model's outputs and parameter gradients through anyattn with those through PyTorch."""

import contextlib
import copy
from collections import defaultdict

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import anyattn


class CountCalls(TorchFunctionMode):
    """Counts the calls that reach torch's own attention function."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.count += function is torch._C._nn.scaled_dot_product_attention
        return function(*arguments, **(options or {}))


@contextlib.contextmanager
def unfused():
    """PyTorch's plain attention, in the inputs' dtype."""
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


def results(model, inputs):
    """The output, and each module's gradients joined: a key's bias alone has none but for rounding."""
    model.zero_grad()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        output = model(**inputs)[0]
        # Not from the global generator, so that every run has the same, and a model's dropout is left alone.
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.device)
        (output.float() * weights).sum().div(16).backward()
    groups = defaultdict(list, output=[output.detach().flatten()])
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            groups[name.rpartition(".")[0]].append(parameter.grad.flatten())
    return {name: torch.cat(tensors).float() for name, tensors in groups.items()}


def widen(value):
    if isinstance(value, dict):
        return {name: widen(item) for name, item in value.items()}
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value


class Reference:
    """PyTorch's results in float32, and how far PyTorch itself strays from them in the model's dtype."""

    def __init__(self, model, inputs, dtype):
        with unfused(), CountCalls() as counter:
            self.wanted = plain = results(model, inputs)
        if dtype != torch.float32:
            with unfused():
                self.wanted = results(copy.deepcopy(model).float(), widen(inputs))
        self.calls = counter.count
        floor = max(4 * torch.finfo(dtype).eps, 2e-4)
        self.limits = {name: 2 * (plain[name] - it).norm() + floor * it.norm() for name, it in self.wanted.items()}
        assert self.calls > 0
        assert all(limit.isfinite() for limit in self.limits.values())

    def check(self, model, inputs, backend):
        """Runs the model as it is now set up. Every call that PyTorch served before must go to `backend`."""
        anyattn.stats(reset=True)
        ours = results(model, inputs)
        assert anyattn.stats() == {(backend, "exact"): self.calls}
        self.check_values(ours)

    def check_values(self, ours):
        assert ours.keys() == self.wanted.keys()
        for name, wanted in self.wanted.items():
            error = (ours[name] - wanted).norm()
            assert error <= self.limits[name], f"{name} is off by {error:.3g}; its norm is {wanted.norm():.3g}"


def pretrained(load, name, **options):
    """Skips the test if the files cannot be had."""
    try:
        return load(name, **options)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {str(error).splitlines()[0]}")
