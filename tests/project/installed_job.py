"""What test_packaging.py runs in each fresh environment: `python installed_job.py train|compile|find`."""

import re
import sys
from pathlib import Path

import torch
from torch.nn import functional

import anyattn
from anyattn import _native
from anyattn._attention.arguments import first_call
from anyattn._attention.explain import compile_for
from anyattn._torch.libraries import find_nvrtc
from block_masks import random_mask
from exactness import check_exact
from row_cases import compile_case

STEPS = 20


def train_lora(dtype):
    """The losses of a LoRA on the query projection of one masked layer, as it learns another projection's output."""
    torch.manual_seed(0)
    tokens, context, weight, change, down = (
        torch.randn(shape).to(dtype) for shape in ((2, 2, 96, 40), (2, 2, 77, 40), (40, 40), (40, 40), (40, 4))
    )
    up = torch.zeros(4, 40, dtype=dtype, requires_grad=True)
    mask = torch.arange(77) < torch.tensor([77, 30]).view(2, 1, 1, 1)

    def layer(change):
        return functional.scaled_dot_product_attention(tokens @ (weight + change) / 40**0.5, context, context, mask)

    target = layer(change)
    optimiser = torch.optim.SGD([down.requires_grad_(), up], lr=30)
    losses = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = functional.mse_loss(layer(down @ up), target)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def train():
    for dtype in (torch.float32, torch.bfloat16):
        tensors = (torch.randn(2, 3, length, 72).to(dtype) for length in (150, 77, 77))
        check_exact(*tensors, torch.rand(2, 1, 1, 77) > 0.3, backend="cpu")
    anyattn.stats(reset=True)
    with anyattn.enable():
        losses = train_lora(torch.float32)
    assert anyattn.stats() == {("cpu", "exact"): STEPS + 1}
    assert losses[-1] < 0.95 * losses[0], losses
    torch.testing.assert_close(losses, train_lora(torch.float64), rtol=1e-4, atol=0)


def compile_kernels():
    """Prints the names of the kernels compiled, and the paths of NVRTC's libraries."""

    def stand_in(*shape, dtype=torch.float16):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    aligned, unaligned = [stand_in(1, 8, 4096, 64)] * 3, [stand_in(1, 8, 4096, 36)] * 3
    bias = stand_in(1, 1, 4096, 4096).detach()
    reports = [
        compile_for(90, *aligned, bias, centre_keys=True),
        compile_for(90, *aligned, backend="hopper", precision="int8_fp8"),
        compile_for(89, *aligned, backend="mma", precision="int8_fp8"),
        compile_for(86, *[stand_in(1, 8, 4096, 64, dtype=torch.float32)] * 3),
        compile_for(75, *unaligned, dropout_p=0.1),
        compile_for(90, stand_in(1, 8, 1, 64).detach(), *(x.detach() for x in aligned[1:])),
        compile_for(80, *[stand_in(1, 8, 4096, 160, dtype=torch.float32).detach()] * 3),
        compile_for(90, *[torch.empty(1, 1, 256, 64).half()] * 3, random_mask((1, 1), (256, 256), (128, 128))[0]),
        *(_native.compile_jvp(first_call(*aligned), aligned, architecture) for architecture in (86, 90)),
        *(report for name in ("flux", "wan-block", "geglu", "resnet-lora") for report in compile_case(name, 90)),
    ]
    starts = torch.empty(5, dtype=torch.int32, device="meta")
    call = first_call(*aligned)
    reports.append(_native.compile(call._replace(query_starts=starts, key_starts=starts), 90))
    print(*re.findall(r"'(anyattn_\w+)' for", "".join(reports)))
    # A system toolkit may exist, so this looks at what the process has loaded.
    print(*set(re.findall(r"/\S*libnvrtc\S*", Path("/proc/self/maps").read_text())))


def find():
    """The search that is left when torch was built without CUDA."""
    print(find_nvrtc(None))


if __name__ == "__main__":
    assert Path(anyattn.__file__).is_relative_to(sys.prefix), anyattn.__file__
    {"train": train, "compile": compile_kernels, "find": find}[sys.argv[1]]()
