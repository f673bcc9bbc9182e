"""Measures in a child process, so that a crash or a faulting kernel costs one cell and not the run."""

import contextlib
import multiprocessing
import signal
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from anyattn._measure.models import cells
from anyattn._measure.models.cells import Candidate, Cell, Settings, Workload


class _Child:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, settings), daemon=True)
        self.process.start()
        theirs.close()

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Worker:
    """One child at a time does the work. On a GPU the next has its imports done, and waits."""

    def __init__(self, settings: Settings, keeps_spare: bool = True) -> None:
        self._settings = settings
        self._children = [_Child(settings) for _ in range(2 if keeps_spare and settings.device != "cpu" else 1)]

    def measure(self, workload: Workload, candidate: Candidate, seconds: float | None = None) -> Cell:
        cell: Cell = self._ask("measure", (workload, candidate), seconds)
        return cell

    def take_turns(
        self, workload: Workload, candidates: Sequence[Candidate], seconds: float | None = None
    ) -> dict[str, float] | Cell:
        times: dict[str, float] | Cell = self._ask("take_turns", (workload, candidates), seconds)
        return times

    def _ask(self, method: str, arguments: tuple[object, ...], seconds: float | None) -> Any:
        """Gives the result of that method of `Bench`, or a cell that says why there is none."""
        if seconds is not None and seconds <= 0:
            return Cell(cells.OUT_OF_TIME)
        child = self._children[0]
        try:
            child.pipe.send((method, arguments))
            answer = child.pipe.recv() if child.pipe.poll(seconds) else Cell(cells.OUT_OF_TIME)
            usable = not isinstance(answer, Cell) or answer.status not in (cells.FAILS, cells.OUT_OF_TIME)
        except (EOFError, OSError):
            child.process.join(5)
            answer, usable = Cell(cells.FAILS, f"the process ended with status {child.process.exitcode}"), False
        if not usable:
            self._children.pop(0).end()
            self._children.append(_Child(self._settings))
        return answer

    def close(self) -> None:
        while self._children:
            self._children.pop().end()


def _serve(pipe: Connection, settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    warnings.simplefilter("ignore")
    from anyattn._measure.models.steps import Bench

    bench = None
    with contextlib.suppress(EOFError, OSError):
        while True:
            method, arguments = pipe.recv()
            try:
                bench = bench or Bench(settings)  # not earlier, so that a waiting child leaves the GPU alone
                answer = getattr(bench, method)(*arguments)
            except Exception as error:
                answer = Cell(cells.FAILS, f"{type(error).__name__}: {error}".splitlines()[0])
            pipe.send(answer)
