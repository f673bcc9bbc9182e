"""The report of a run. Each process counts its calls in a mapped file, so they are known however it ends."""

import contextlib
import json
import mmap
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import anyattn
from anyattn._stats import FEATURES, Group, say

_GROUPS = 512  # a ledger has this many counters of 8 bytes, and then a line for each group
_MOST_REASONS = 12
_UNUSUAL_DESCRIPTOR = 100  # shell scripts reuse the low ones
_STARTED, _REPORTED = "started", "reported"
_UNREACHED = {
    "fuse": "no diffusers model with blocks that it knows was called outside torch.compile",
    "keep_attention": "no attention call was recomputed by a checkpoint of torch's",
    "graphs": "no diffusers denoiser was called outside torch.compile",
}


class Ledger:
    """This process's calls. `owner` is the outermost Python process above it, which reports them."""

    def __init__(self, folder: str, features: list[str], owner: int) -> None:
        self._folder, self._features, self._owner = Path(folder), features, owner
        self.start_again()

    def start_again(self) -> None:
        self._path: Path | None = None
        self._slots: dict[Group, int] = {}
        self._counts: Any = [0] * _GROUPS
        self._lock, self._has_started = threading.Lock(), False

    def add(self, group: Group, query: Any) -> None:
        if (slot := self._slots.get(group)) is None:
            with self._lock:
                slot = self._open_slot(group, query)
        self._counts[slot] += 1

    def finish(self, is_program: bool) -> None:
        # If its file is missing or was collected, the owner has gone or is on another machine.
        is_alone = self._path is None or not self._path.exists() or _receipt(self._path).exists()
        processes = [Counter({group: self._counts[slot] for group, slot in self._slots.items()})] * is_alone
        if os.getpid() == self._owner:
            processes += _collect(self._folder, f"{self._owner}-*")
        if any(processes) or is_program:  # a shell script may start many idle ones
            _create(self._folder / _REPORTED)
            _print(processes, self._features)

    def _open_slot(self, group: Group, query: Any) -> int:
        if not self._slots:
            self._open()
        if group[0] not in FEATURES and not self._has_started:
            self._has_started = True
            if _create(self._folder / _STARTED):
                say(f"version {anyattn.__version__}; the first attention call{_device(query)} ran on {_place(group)}")
        if len(self._slots) >= _GROUPS - 32:  # reasons may name shapes; the rest is for groups without
            group = (group[0], "others", "of too many kinds to list") if group[0] in FEATURES else (*group[:2], "")
        if group not in self._slots:
            if self._path is not None:
                with contextlib.suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "w") as file:
                    file.write(json.dumps(group) + "\n")
            self._slots[group] = len(self._slots)
        return self._slots[group]

    def _open(self) -> None:
        with contextlib.suppress(OSError):
            descriptor, path = tempfile.mkstemp(prefix=f"{self._owner}-", dir=self._folder)
            with open(descriptor, "r+b") as file:
                file.write(bytes(8 * _GROUPS))
                file.flush()
                self._counts, self._path = memoryview(mmap.mmap(descriptor, 8 * _GROUPS)).cast("q"), Path(path)


def report_after_exit(folder: str, features: list[str]) -> None:
    """Leaves a process that waits for this one's end. A handler for SIGTERM would change how the program ends."""
    import fcntl  # Windows lacks it

    if os.getpid() == 1 or not os.path.isdir(folder):  # nothing outlives a container's first process
        return
    # A record lock lasts through exec and ends with the process, and no child inherits it.
    with open(Path(folder, "lock"), "w") as file:
        lock = fcntl.fcntl(file, fcntl.F_DUPFD, _UNUSUAL_DESCRIPTOR)
    fcntl.lockf(lock, fcntl.LOCK_EX)
    if child := os.fork():
        with contextlib.suppress(ChildProcessError):  # where SIGCHLD is ignored
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:  # it is not the program's child
            os.closerange(0, 2)
            fcntl.lockf(lock, fcntl.LOCK_EX)
            report_the_rest(folder, features)
    finally:
        os._exit(0)


def report_the_rest(folder: str, features: list[str]) -> None:
    """After the program has ended: the calls of processes that were killed. It removes the folder."""
    processes = _collect(Path(folder), "*-*")
    if processes or (os.path.isdir(folder) and _create(Path(folder, _REPORTED))):
        _print(processes, features)
    shutil.rmtree(folder, ignore_errors=True)


def cancel_report(folder: str) -> None:
    _create(Path(folder, _REPORTED))


def _create(path: Path) -> bool:
    """False if another process was first."""
    with contextlib.suppress(OSError):
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
    return True


def _collect(folder: Path, pattern: str) -> list[Counter[Group]]:
    processes = []
    for path in list(folder.glob(pattern)):
        if not _create(_receipt(path)):
            continue
        with contextlib.suppress(OSError, ValueError, TypeError):
            data = path.read_bytes()
            groups = (tuple(json.loads(line)) for line in data[8 * _GROUPS :].splitlines())
            processes.append(Counter[Any](dict(zip(groups, memoryview(data[: 8 * _GROUPS]).cast("q"), strict=False))))
    return processes


def _receipt(ledger: Path) -> Path:
    """Marks a ledger as collected. Windows would not rename a file that is mapped."""
    return ledger.with_name(ledger.name.replace("-", "."))


def _device(query: Any) -> str:
    if query is None:
        return ""
    name = f", {sys.modules['torch'].cuda.get_device_name(query.device)}" if query.is_cuda else ""
    return f" (device {query.device}{name})"


def _place(group: Group) -> str:
    return f"{group[0]} ({group[1]})"


def _print(processes: list[Counter[Group]], features: list[str]) -> None:
    processes = [calls for calls in processes if calls]
    groups, places = sum(processes, Counter[Group]()).most_common(), Counter[str]()
    attention = [(group, calls) for group, calls in groups if group[0] not in FEATURES]
    for group, calls in attention:
        places[_place(group)] += calls
    served = ", ".join(f"{calls:,} on {place}" for place, calls in places.most_common())
    where = f" in {len(processes)} processes" if len(processes) > 1 else ""
    reasons = [f"{calls:,} on {_place(group)}: {group[2]}" for group, calls in attention if group[2]]
    _say_with_reasons(f"attention calls{where}: {served or 'none arrived'}", reasons)
    for feature in FEATURES:
        notes = [(subject, refusal, calls) for (name, subject, refusal), calls in groups if name == feature]
        served = ", ".join(f"{calls:,} calls of {subject}" for subject, refusal, calls in notes if not refusal)
        reasons = [f"not {calls:,} of {subject}: {refusal}" for subject, refusal, calls in notes if refusal]
        if notes or feature in features:
            _say_with_reasons(f"{feature} served {served or 'nothing'}", reasons if notes else [_UNREACHED[feature]])


def _say_with_reasons(line: str, reasons: list[str]) -> None:
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = [f"and {len(reasons) - _MOST_REASONS} rarer reasons"]
    say("\n  ".join([line, *reasons]))
