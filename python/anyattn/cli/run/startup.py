"""What each Python process of a run does at its start and its exit. It leaves importing torch to the program."""

import atexit
import json
import os
import sys
from collections import Counter
from typing import NamedTuple

import anyattn
from anyattn import _stats
from anyattn._imports import after_import
from anyattn.compat import provide

VARIABLE = "ANYATTN_RUN"


class Settings(NamedTuple):
    precision: str | None
    backend: str | None
    centre_keys: bool
    packages: list[str]
    report: str | None  # a file to which each process adds a line of its calls
    first_process: int  # which prints their sum


def start() -> None:
    if VARIABLE not in os.environ:
        return
    settings = Settings(*json.loads(os.environ[VARIABLE]))
    if settings.packages:
        provide(*settings.packages)
    after_import(
        "torch", lambda: anyattn.enable(settings.precision, backend=settings.backend, centre_keys=settings.centre_keys)
    )
    if settings.report is not None:
        report = _Report(settings.report, settings.first_process)
        atexit.register(report.finish)
        after_import("multiprocessing.util", report.follow_multiprocessing)


class _Report:
    def __init__(self, path: str, first_process: int) -> None:
        self._path, self._first_process = path, first_process
        self._reported = _stats.totals()
        os.register_at_fork(after_in_child=self._take_calls)  # those of the parent are the parent's to report

    def follow_multiprocessing(self) -> None:
        """Its forked processes skip atexit."""
        util = sys.modules["multiprocessing.util"]
        util.register_after_fork(self, lambda report: util.Finalize(None, report.finish, exitpriority=0))

    def finish(self) -> None:
        calls = self._take_calls()
        if os.getpid() == self._first_process:
            _print([calls, *self._collect()])
        elif calls:
            self._hand_in(calls)

    def _take_calls(self) -> Counter[str]:
        before, self._reported = self._reported, _stats.totals()
        return Counter({f"{name} ({precision})": n for (name, precision), n in (self._reported - before).items()})

    def _hand_in(self, calls: Counter[str]) -> None:
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "w") as file:
                file.write(json.dumps(calls) + "\n")
        except OSError:  # the first process has gone, or is on another machine
            _print([calls])

    def _collect(self) -> list[Counter[str]]:
        try:
            with open(self._path) as file:
                os.unlink(self._path)
                return [Counter(json.loads(line)) for line in file]
        except OSError:
            return []


def _print(processes: list[Counter[str]]) -> None:
    processes = [calls for calls in processes if calls]
    served = ", ".join(f"{n:,} on {place}" for place, n in sum(processes, Counter[str]()).most_common())
    where = f" in {len(processes)} processes" if len(processes) > 1 else ""
    print(f"anyattn: attention calls{where}: {served or 'none arrived'}", file=sys.stderr, flush=True)
