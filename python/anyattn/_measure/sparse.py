"""Times block-sparse calls, beside compiled FlexAttention and beside dense attention."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import anyattn
from anyattn._measure.cases import Attention, Call, Case, Inputs, make_call, make_inputs
from anyattn._measure.check import Checker
from anyattn._measure.timing import ClockTimer, Timer, median_seconds

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

OURS, FLEX, DENSE = "anyattn", "flex", "dense"


@dataclass(frozen=True)
class Pattern:
    """About an eighth of the blocks are listed in each."""

    name: str
    kind: str
    block: int = 128
    head_size: int = 128
    precision: str | None = None  # of 8 bits, for GPUs only


PATTERNS = (
    Pattern("random-128", "random"),
    Pattern("random-64", "random", block=64),
    Pattern("uneven", "uneven"),
    Pattern("window", "window"),
    Pattern("documents", "documents"),
    Pattern("neighbourhood", "neighbourhood"),
    Pattern("random-128-d64", "random", head_size=64),
    Pattern("random-64-d64", "random", block=64, head_size=64),
    Pattern("random-128-int8", "random", precision="int8"),
)
SIZES = {"full": (12, 32768), "small": (2, 8192)}  # heads and tokens


@dataclass(frozen=True)
class Row:
    pattern: str
    backward: bool
    share: float  # of the blocks
    seconds: dict[str, float]
    faults: dict[str, str]  # why a candidate has no time


class _EagerTimer:
    """It counts the tracing of `mask_mod`, as a graph would not. The first of three calls lets the host get ahead."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.results = call()

    def sample(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._call()
        start.record()
        self._call()
        self._call()
        end.record()
        end.synchronize()
        seconds = float(start.elapsed_time(end)) / 2e3
        time.sleep(min(seconds, 0.1))  # as in timing.py, so that no candidate heats the card for the next
        return seconds


def make_mask(pattern: Pattern, heads: int, tokens: int, device: torch.device) -> "tuple[BlockMask, Tensor]":
    """Also gives the dense masks of the first and the last head."""
    from torch.nn.attention.flex_attention import BlockMask  # importing it takes seconds

    blocks, side, mask_mod = tokens // pattern.block, pattern.block, _mask_mod(pattern.kind, tokens, device)
    if mask_mod is None:
        counts = torch.full((1, heads, blocks, 1), max(blocks // 8, 1), device=device)
        if pattern.kind == "uneven":  # as a cumulative share gives them: many short rows, and a few long ones
            counts = (counts * torch.empty(counts.shape, device=device).exponential_()).ceil().clamp(min=1)
        full = torch.rand(1, heads, blocks, blocks, device=device).argsort() < counts
        partial, dense = torch.zeros_like(full), full[:, [0, -1]].repeat_interleave(side, 2).repeat_interleave(side, 3)
    else:
        positions = torch.arange(tokens, dtype=torch.int32, device=device)
        dense = mask_mod(0, 0, positions[:, None], positions)[None, None]
        by_block = dense.view(1, 1, blocks, side, blocks, side)
        full = by_block.all(5).all(3)
        partial = by_block.any(5).any(3) & ~full
    lists = [x for kept in (partial, full) for x in (kept.sum(3).int(), (~kept).byte().argsort(stable=True).int())]
    return BlockMask.from_kv_blocks(*lists, side, mask_mod, (tokens, tokens)), dense  # type: ignore[arg-type, call-arg]


def _mask_mod(kind: str, tokens: int, device: torch.device) -> Callable[..., Tensor] | None:
    if kind == "window":
        reach = tokens // 16 - 24
        return lambda sample, head, query, key: (query - key).abs() <= reach
    if kind == "documents":
        document = torch.arange(tokens, device=device) // (tokens // 8 - 37)
        return lambda sample, head, query, key: document[query] == document[key]
    if kind == "neighbourhood":  # in 8 frames whose rows have 32 tokens, so that every block is partial
        height = tokens // 256

        def near(query: Tensor, key: Tensor, size: int, width: int) -> Tensor:
            first = (query % size - width // 2).clamp(0, size - width)
            return (key % size >= first) & (key % size < first + width)

        return lambda sample, head, query, key: (
            near(query // (32 * height), key // (32 * height), 8, 3)
            & near(query // 32, key // 32, height, max(height * 9 // 32, 1))
            & near(query, key, 32, 15)
        )
    return None


def measure(
    pattern: Pattern, size: str, dtype: torch.dtype, device: torch.device, passes: Sequence[bool], rounds: int,
    with_flex: bool, **options: Any,
) -> Iterator[Row]:  # fmt: skip
    """Each call starts from the BlockMask. `options` are those of `attention`."""
    heads, tokens = SIZES[size]
    inputs = make_inputs(Case("", 1, heads, tokens, tokens, pattern.head_size), dtype, device, torch.initial_seed())
    mask, dense = make_mask(pattern, heads, tokens, device)
    query, key, value, grad_output = _ends((inputs.query, inputs.key, inputs.value, inputs.grad_output))
    checker = Checker(Inputs(query, key, value, grad_output, dense))
    if pattern.precision:  # on a back end that is named, it runs even where it would not pay
        plan = anyattn.explain(inputs.query, inputs.key, inputs.value, mask, **options)
        options |= {"backend": plan.backend, "precision": pattern.precision}
    ours = functools.partial(anyattn.attention, **options)
    candidates: dict[str, Attention] = {OURS: ours, DENSE: ours}
    if with_flex:
        candidates[FLEX] = _compiled_flex(pattern)
    for backward in passes:
        timers: dict[str, Timer] = {}
        faults = {}
        for name, attention in candidates.items():
            call = make_call(attention, inputs if name == DENSE else replace(inputs, mask=mask), backward)  # type: ignore[arg-type]
            try:
                timer = _EagerTimer(call) if device.type == "cuda" else ClockTimer(call)
            except Exception as error:  # the compiler has exceptions of its own
                faults[name] = f"fails: {error}".splitlines()[0]
                continue
            precision = pattern.precision if name == OURS else None
            if name != DENSE and not (verdict := checker(_ends(timer.results), precision)).ok:
                faults[name] = f"is wrong: {verdict}"
            else:
                timers[name] = timer
        yield Row(pattern.name, backward, 1 - mask.sparsity() / 100, median_seconds(timers, rounds), faults)


def _ends(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor[:, [0, -1]] for tensor in tensors]


def _compiled_flex(pattern: Pattern) -> Attention:
    """Its default tiles do not fit blocks of 64."""
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()  # past its limit of recompilations, it would run uncompiled
    mode = None if pattern.block == 128 else "max-autotune-no-cudagraphs"
    flex: Attention = torch.compile(flex_attention, fullgraph=True, dynamic=False, mode=mode)
    return lambda *tensors, attn_mask, **_: flex(*tensors, block_mask=attn_mask)
