"""What each Python process of a run does at its start and its exit. It leaves importing torch to the program."""

import atexit
import contextlib
import json
import os
import sys
import tempfile
from collections import Counter
from typing import NamedTuple

import anyattn
from anyattn import _stats
from anyattn._imports import after_import
from anyattn.compat import provide

VARIABLE = "ANYATTN_RUN"
_REPORT_VARIABLE = "ANYATTN_RUN_REPORT"


class Settings(NamedTuple):
    precision: str | None
    backend: str | None
    centre_keys: bool
    packages: list[str]
    quiet: bool
    program: int | None  # its process ID, where that is known


def start() -> None:
    if VARIABLE not in os.environ:
        return
    settings = Settings(*json.loads(os.environ[VARIABLE]))
    if settings.packages:
        provide(*settings.packages)
    after_import(
        "torch", lambda: anyattn.enable(settings.precision, backend=settings.backend, centre_keys=settings.centre_keys)
    )
    if not settings.quiet:
        report = _Report(settings.program)
        atexit.register(report.finish)
        after_import("multiprocessing.util", report.follow_multiprocessing)


class _Report:
    """The outermost Python process makes a file, those under it add their calls, and it prints the sum."""

    def __init__(self, program: int | None) -> None:
        if _REPORT_VARIABLE not in os.environ:
            path = ""
            with contextlib.suppress(OSError):  # without the file, each process prints its own line
                descriptor, path = tempfile.mkstemp(prefix="anyattn-run-")
                os.close(descriptor)
            os.environ[_REPORT_VARIABLE] = json.dumps([os.getpid(), path])
        self._outermost, self._path = json.loads(os.environ[_REPORT_VARIABLE])
        self._program = program
        self._reported = _stats.totals()
        if hasattr(os, "fork"):
            os.register_at_fork(after_in_child=self._take_calls)  # those of the parent are the parent's to report

    def follow_multiprocessing(self) -> None:
        """Its forked processes skip atexit."""
        util = sys.modules["multiprocessing.util"]
        util.register_after_fork(self, lambda report: util.Finalize(None, report.finish, exitpriority=0))

    def finish(self) -> None:
        calls = self._take_calls()
        if os.getpid() == self._outermost:
            processes = [calls, *self._collect()]
            if any(processes) or self._program in (os.getpid(), None):  # a shell script may start many idle ones
                _print(processes)
        elif calls:
            self._hand_in(calls)

    def _take_calls(self) -> Counter[str]:
        before, self._reported = self._reported, _stats.totals()
        return Counter({f"{name} ({precision})": n for (name, precision), n in (self._reported - before).items()})

    def _hand_in(self, calls: Counter[str]) -> None:
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "w") as file:
                file.write(json.dumps(calls) + "\n")
        except OSError:  # the outermost process has gone, or is on another machine
            _print([calls])

    def _collect(self) -> list[Counter[str]]:
        try:
            with open(self._path) as file:
                lines = file.readlines()
        except OSError:
            return []
        with contextlib.suppress(OSError):  # Windows refuses while any process has it open
            os.unlink(self._path)
        return [Counter(json.loads(line)) for line in lines]


def _print(processes: list[Counter[str]]) -> None:
    processes = [calls for calls in processes if calls]
    served = ", ".join(f"{n:,} on {place}" for place, n in sum(processes, Counter[str]()).most_common())
    where = f" in {len(processes)} processes" if len(processes) > 1 else ""
    print(f"anyattn: attention calls{where}: {served or 'none arrived'}", file=sys.stderr, flush=True)
