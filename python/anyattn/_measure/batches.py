"""Lets cuDNN build the plans of several cases at once. A plan takes up to a second, and timing its case far less."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import torch

from anyattn._measure.cases import Case, make_call, make_inputs
from anyattn._measure.measure import Row, Settings, measure
from anyattn._measure.peers import TORCH_DEFAULT, peer_attention
from anyattn._measure.precompile import compiler_threads

Run = tuple[Case, str, Sequence[bool]]
"""A case with its dtype and passes."""

_BATCH = 100  # cases that are prepared before any of them is timed


def measure_all(runs: Sequence[Run], settings: Settings, announce: Callable[[Run], None]) -> Iterator[Row]:
    """`measure` for each run in turn. Nothing else runs while one is timed."""
    # Holding torch to one of its back ends would hold every thread.
    if settings.device.type != "cuda" or TORCH_DEFAULT not in settings.peers or settings.host:
        for run in runs:
            announce(run)
            yield from measure(*run, settings)
        return
    # Torch keeps the plans for each thread, so a case is timed on the thread that prepared it.
    with contextlib.ExitStack() as stack:
        threads = [
            stack.enter_context(ThreadPoolExecutor(1, initializer=_start, initargs=(settings.device,)))
            for _ in range(compiler_threads())
        ]
        for first in range(0, len(runs), _BATCH):
            batch = runs[first : first + _BATCH]
            for run, thread in zip(batch, _prepare_all(batch, threads, settings.device), strict=True):
                announce(run)
                yield from thread.submit(list[Row], measure(*run, settings)).result()


def _prepare_all(runs: Sequence[Run], threads: Sequence[Executor], device: torch.device) -> list[Executor]:
    """Gives the thread that took each run."""
    waiting = collections.deque(enumerate(runs))
    takers: dict[int, Executor] = {}

    def work(thread: Executor) -> None:
        while True:
            try:
                index, run = waiting.popleft()
            except IndexError:
                return
            takers[index] = thread
            _prepare(run, device)

    try:
        for done in [thread.submit(work, thread) for thread in threads]:
            done.result()
    finally:
        waiting.clear()  # so that an interrupt need not wait for them
    return [takers[index] for index in range(len(runs))]


def _start(device: torch.device) -> None:
    torch.cuda.set_device(device)
    torch.autograd.set_multithreading_enabled(False)  # else all backwards would share one thread


def _prepare(run: Run, device: torch.device) -> None:
    case, dtype, passes = run
    with contextlib.suppress(RuntimeError):  # its row says why, unless the other threads took the memory
        inputs = make_inputs(case, getattr(torch, dtype), device)
        for backward in passes:
            make_call(peer_attention(TORCH_DEFAULT), inputs, backward)()
    torch.cuda.synchronize()
