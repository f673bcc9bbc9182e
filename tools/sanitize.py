"""Runs every family of CUDA kernels, forward and backward, under compute-sanitizer's memcheck and racecheck.

    python tools/sanitize.py
    python tools/sanitize.py --tools racecheck --groups hopper sm75

Each tool and group gets a process of its own. The exit status is 1 if any of them reports, fails or runs out of time.
The `hopper` groups need an sm_90 card.
"""

import argparse
import itertools
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # only the children need torch, which is slow to import
    from torch import Tensor


@dataclass(frozen=True)
class Call:
    head_size: int
    value_size: int
    dtype: str = "bfloat16"
    heads: tuple[int, int] = (2, 2)  # of the queries and of the keys
    tokens: tuple[int, int] = (150, 270)
    mask: str | None = None  # "keys", "finite", "dense", "bias", "gradient" or "packed"
    options: dict[str, Any] = field(default_factory=dict)
    blocks: tuple[int, int] | None = None  # the size of a block mask's; with a "dense" mask, half of them are partial
    jvp: bool = False  # in place of the backward


@dataclass(frozen=True)
class Group:
    backend: str
    calls: tuple[Call, ...]
    architecture: int | None = None  # the card to emulate


_PLAIN = (
    Call(64, 64, heads=(70, 70), tokens=(130, 130)),  # more work tiles than multiprocessors
    Call(64, 64, heads=(1, 1), tokens=(2048, 2050), mask="finite"),
    Call(21, 7, tokens=(400, 45), mask="keys"),
    Call(40, 40, heads=(2, 1), mask="keys", options={"is_causal": True}),
)
_OPTIONS = (
    Call(72, 72, heads=(2, 1), mask="packed", options={"dropout_p": 0.1, "deterministic": True}),
    Call(128, 128, mask="dense", options={"window": (90, 30), "softcap": 30.0}),
    Call(160, 96, mask="gradient"),
    Call(64, 64, heads=(8, 8), tokens=(1024, 1030), mask="gradient"),  # enough to look for underflowing biases
)
_DENSE = (
    Call(64, 64, tokens=(150, 1001), mask="bias"),  # a copy, in rings that wrap
    Call(128, 128, tokens=(330, 264), mask="bias"),
    Call(64, 64, tokens=(200, 656), mask="dense"),
)
_SPLIT_KEYS = (Call(128, 128, heads=(40, 2), tokens=(1, 1100)), Call(21, 7, tokens=(70, 1100), mask="keys"))
_DECODING = (
    Call(128, 128, heads=(4, 2), tokens=(1, 1100)),
    Call(21, 7, heads=(6, 2), tokens=(5, 3001), mask="bias"),
    Call(200, 256, heads=(3, 1), tokens=(3, 270), mask="dense"),
    Call(64, 64, tokens=(2, 45), mask="keys"),
)
_EIGHT_BITS = (
    Call(128, 128, heads=(1, 1), tokens=(330, 2300), options={"precision": "int8_fp8"}),  # every ring wraps
    Call(128, 128, mask="keys", options={"precision": "int8_fp8"}),
    Call(72, 40, heads=(2, 1), mask="packed", options={"precision": "int8"}),
    Call(21, 7, heads=(2, 1), mask="packed", options={"precision": "int8_fp8"}),
)
_CENTRED = (  # each way of centring the keys
    Call(128, 128, heads=(2, 1), mask="packed"),
    Call(128, 128, tokens=(400, 530), mask="keys", options={"deterministic": True}),
    Call(128, 128, tokens=(150, 77)),
    Call(64, 64, mask="dense", options={"precision": "int8", "is_causal": True}),
)
_BLOCKS = (
    Call(128, 128, heads=(50, 25), tokens=(330, 400), blocks=(64, 64)),  # blocks draw further work tiles
    Call(128, 128, tokens=(330, 700), mask="dense", blocks=(128, 128), options={"deterministic": True}),
    Call(64, 64, mask="dense", blocks=(7, 33)),
    Call(72, 24, heads=(128, 1), tokens=(70, 130), blocks=(64, 64)),  # so many queries that the keys are copied
)
_JVP = (
    Call(128, 128, tokens=(150, 530), jvp=True),
    Call(21, 7, "float16", heads=(2, 1), mask="keys", options={"is_causal": True}, jvp=True),
    Call(200, 256, mask="dense", jvp=True),
)
GROUPS = {
    "hopper": Group("hopper", _PLAIN),
    "hopper-options": Group("hopper", _OPTIONS),
    "hopper-dense": Group("hopper", _DENSE + _SPLIT_KEYS),
    "hopper-wide": Group(
        "hopper",
        (
            Call(128, 128, "float16"),
            Call(80, 80, tokens=(150, 530), options={"deterministic": True}),
            Call(200, 256, tokens=(150, 330), mask="keys", options={"deterministic": True}),
            Call(160, 160),
        ),
    ),
    "hopper-8bit": Group("hopper", _EIGHT_BITS),
    "hopper-8bit-more": Group(
        "hopper",
        (
            Call(
                128, 128, heads=(70, 35), tokens=(200, 260), options={"precision": "int8"}
            ),  # several work tiles a block
            Call(256, 256, heads=(1, 1), tokens=(150, 330), options={"precision": "int8_fp8"}),
        ),
    ),
    "hopper-centred": Group("hopper", _CENTRED),
    "decoding": Group("hopper", _DECODING),
    "mma": Group("mma", _PLAIN),
    "mma-options": Group("mma", _OPTIONS),
    "mma-dense": Group("mma", _DENSE + _SPLIT_KEYS),
    "mma-wide": Group(
        "mma",
        (
            Call(512, 512, heads=(1, 1)),
            Call(64, 64, "float32", tokens=(150, 530), options={"deterministic": True, "centre_keys": True}),
            Call(160, 96, "float32", heads=(1, 1), mask="gradient"),
            Call(72, 200, "float32", heads=(1, 1), mask="bias"),
        ),
    ),
    "mma-8bit": Group("mma", _EIGHT_BITS),
    "mma-centred": Group("mma", _CENTRED),
    "sm75-8bit": Group(
        "mma",
        (
            Call(128, 128, "float16", mask="keys", options={"precision": "int8"}),
            Call(64, 64, mask="packed"),
        ),
        architecture=75,
    ),
    "sm75": Group(
        "mma",
        (
            Call(64, 64, "float16"),
            Call(200, 256, "float16", heads=(1, 1), mask="keys", options={"deterministic": True}),
            Call(21, 7, "bfloat16", tokens=(150, 45), mask="keys"),
        ),
        architecture=75,
    ),
    "sm86": Group("mma", (Call(64, 64), _OPTIONS[1], Call(512, 512, heads=(1, 1))), architecture=86),
    "sm89-8bit": Group("mma", _EIGHT_BITS, architecture=89),
    "hopper-jvp": Group("hopper", _JVP),
    "mma-jvp": Group("mma", (*_JVP, Call(72, 40, "float32", mask="bias", jvp=True))),
    "rowwise": Group("rowwise", ()),
    "hopper-blocks": Group("hopper", _BLOCKS),
    "mma-blocks": Group("mma", _BLOCKS),
}
_CLEAN = {"memcheck": r"ERROR SUMMARY: 0 errors", "racecheck": r"RACECHECK SUMMARY: 0 hazards"}
_FINISHED = "every call finished"


def make_arguments(call: Call, device: str) -> "list[Tensor]":
    """Query, key, value and any mask. They are made on the host, so that few of torch's kernels have to be loaded."""
    import torch

    dtype, (heads, kv_heads), (queries, keys) = getattr(torch, call.dtype), call.heads, call.tokens
    shapes = (heads, queries, call.head_size), (kv_heads, keys, call.head_size), (kv_heads, keys, call.value_size)
    tensors = [torch.randn(1, *shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]
    if call.blocks is not None:
        return [*tensors, make_block_mask(call.blocks, call, device)]
    if call.mask in (None, "packed"):
        return tensors
    mask = torch.rand(queries if call.mask in ("dense", "bias", "gradient") else 1, keys) < 0.8
    mask[:, 100:-10] = False  # whole tiles are hidden
    if call.mask in ("finite", "bias", "gradient"):
        mask = torch.where(mask, 0, -10000 if call.mask == "finite" else -math.inf).to(dtype)
    return [*tensors, mask.to(device).requires_grad_(call.mask == "gradient")]


def make_block_mask(size: tuple[int, int], call: Call, device: str) -> Any:
    """On a GPU, some of its counts and indices, and of those in its mask_mod, lie out of range."""
    import torch
    from torch.nn.attention.flex_attention import BlockMask, noop_mask

    rows, columns = (-(-tokens // side) for tokens, side in zip(call.tokens, size, strict=True))
    past, shape = 0 if device == "cpu" else 2, (2, 1, call.heads[0], rows)
    counts = torch.randint(-past, columns + 1 + past, shape, dtype=torch.int32).to(device)
    indices = torch.randint(-past, columns + past, (*shape, columns), dtype=torch.int32).to(device)
    ranks = torch.randperm(max(call.tokens) - 20 * past).to(device)
    mask_mod = (lambda sample, head, query, key: ranks[query] > ranks[~key]) if call.mask else noop_mask
    return BlockMask(call.tokens, counts[0], indices[0], counts[1], indices[1], None, None, None, None, size, mask_mod)


def run_call(call: Call, backend: str, device: str) -> None:
    import torch

    import anyattn

    tensors = make_arguments(call, device)
    options = {"backend": backend, "enable_gqa": True, **call.options}
    if call.jvp:
        options["backend"] = None if device == "cpu" else backend  # there it runs in slices
        primals, tangents = tuple(tensors[:3]), tuple(make_arguments(call, device)[:3])
        results = torch.func.jvp(lambda *inputs: anyattn.attention(*inputs, *tensors[3:], **options), primals, tangents)
        if not all(result.cpu().isfinite().all() for result in results):
            raise RuntimeError(f"a result of {call} is not finite")
        return
    if call.mask == "packed":
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in tensors)
        good, bad = [0, 7, 7, 140], [-5, 260, 100, 2**31 - 1]
        pairs = [(good, good), (good, bad), (bad, good), (bad, bad)] if device != "cpu" else [(good, good)]
        starts = torch.tensor(pairs, dtype=torch.int32).to(device)
        outputs = [anyattn.attention_varlen(query, key, value, pair[0], pair[1], **options) for pair in starts]
    else:
        query, key, value, *mask = tensors
        outputs = [anyattn.attention(query, key, value, mask[0] if mask else None, **options)]
    for index, output in enumerate(outputs):
        grad_output = torch.randn(output.shape, dtype=output.dtype).to(device)
        gradients = torch.autograd.grad(output, [x for x in tensors if getattr(x, "requires_grad", False)], grad_output)
        sound, what = (torch.isnan, "NaN, with bad offsets") if index > 0 else (torch.isfinite, "finite")
        if not all(sound(result.cpu()).all() for result in (output.detach(), *gradients)):
            raise RuntimeError(f"a result of {call} is not {what}")


def run_rowwise(device: str) -> None:
    """Whole chunks and single channels, with a last step and a last warp that are partly empty."""
    import torch

    import anyattn

    def draw(*shape: int) -> "Tensor":
        return torch.randn(shape, dtype=torch.bfloat16).to(device).requires_grad_()

    outputs = []
    for heads, width, norm, pairs in (
        (7, 128, "head", "adjacent"),
        (5, 72, "token", "halves"),
        (3, 21, "token", "halves"),
    ):
        weight, table = draw(width if norm == "head" else heads * width), draw(901, 1, width // 3).detach()
        outputs.append(anyattn.norm_rope(draw(2, 901, heads, width), weight, table, table, norm=norm, pairs=pairs))
    for width in 1160, 37:
        x, y, gate, weight = draw(2, 901, width), draw(2, 901, width), draw(2, 1, width), draw(width)
        outputs += anyattn.add_modulate(x, gate, y, gate, y, weight=weight, norm="layer" if width > 64 else "rms")
        outputs += (
            anyattn.gated_add(x, gate, y),
            anyattn.activate(draw(2, 901, 2 * width), "silu", gate="first", behind=x),
        )
    for length in 2056, 77:
        outputs.append(anyattn.group_norm(draw(3, 15, length), 5, draw(15), offset=draw(3, 15), activation="silu"))
    torch.autograd.backward(outputs, [draw(*output.shape).detach() for output in outputs])
    if not all(tensor is not None and tensor.cpu().isfinite().all() for tensor in (*outputs, weight.grad, gate.grad)):
        raise RuntimeError("a row-wise result is not finite")


def run_child(tool: str, group: Group) -> None:
    if group.backend == "rowwise":
        run_rowwise("cuda")
    # The two tools start at opposite ends, so that each finds the kernels of its later calls in the cache.
    for call in group.calls if tool == "memcheck" else reversed(group.calls):
        print(call, flush=True)
        run_call(call, group.backend, "cuda")
    print(_FINISHED, flush=True)


def sanitize(program: str, tool: str, name: str, timeout: int) -> bool:
    """Prints the outcome, and says whether it is clean."""
    command = [program, "--tool", tool, "--kernel-name", "kns=anyattn_", "--error-exitcode", "1", "--print-limit", "5"]
    command += ["--show-backtrace", "no", "--launch-timeout", str(timeout)]
    environment = {**os.environ, "ANYATTN_EMULATE_ARCH": str(GROUPS[name].architecture or ""), "OMP_NUM_THREADS": "1"}
    if tool == "memcheck":  # each tensor is then an allocation of its own, with a gap after it
        command += ["--padding", "4096", "--report-api-errors", "no"]
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    command += [sys.executable, __file__, "--child", "--tools", tool, "--groups", name]

    start = time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
            clean = process.returncode == 0 and _FINISHED in output and re.search(_CLEAN[tool], output)
            outcome = "clean" if clean else "FAILED"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # the sanitizer and its child
            output, outcome = process.communicate()[0], "TIMED OUT"
    details = "" if outcome == "clean" else "".join(f"\n    {line}" for line in output.splitlines())
    print(f"{tool:<10} {name:<15} {outcome} ({time.perf_counter() - start:.0f} s){details}", flush=True)
    return outcome == "clean"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", nargs="+", choices=_CLEAN, default=list(_CLEAN))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--jobs", type=int, default=2 * (os.cpu_count() or 1), help="processes at a time")
    parser.add_argument("--timeout", type=int, default=90, help="seconds for each process (default: %(default)s)")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if not (0 < arguments.jobs <= 4096 and 0 < arguments.timeout <= 86400):
        parser.error("--jobs must be from 1 to 4096, and --timeout from 1 to 86400")
    if arguments.child:
        run_child(arguments.tools[0], GROUPS[arguments.groups[0]])
        return 0
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if program is None:
        parser.error("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    runs = itertools.product(arguments.tools, arguments.groups)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        clean = list(pool.map(lambda run: sanitize(program, run[0], run[1], arguments.timeout), runs))
    print(f"{sum(clean)} of {len(clean)} runs are clean")
    return int(not all(clean))


if __name__ == "__main__":
    sys.exit(main())
