"""Counts calls by back end and precision, and tells the user about them."""

import contextlib
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

# Back end, precision, and why the call did not get the kernel that it asked for; or the arguments of `note`.
Group = tuple[str, str, str]
FEATURES = "fuse", "keep_attention", "graphs"

# `anyattn run` sets it, and is shown each call's group and query. Only then are the planner's reasons sought.
reporter: Callable[[Group, Any], None] | None = None
quiet = False  # `anyattn run --quiet` sets it

notes: Counter[tuple[str, str, str]] = Counter()  # calls by the arguments of `note`

# binding/shortcut.cpp adds to it too, while there is no reporter and no tape.
calls: defaultdict[tuple[str, str], int] = defaultdict(int)

Tape = Counter[tuple[Callable[..., None], tuple[str, ...]]]  # calls of `count` and `note`
tapes: dict[int, Tape] = {}  # by thread, while it tries or captures a CUDA graph


def count(backend: str, precision: str, reason: str = "", query: Any = None) -> None:
    if tapes and _tape(count, backend, precision, reason):
        return
    calls[backend, precision] += 1
    if reporter is not None:
        reporter((backend, precision, reason), query)


def note(feature: str, subject: str, refusal: str = "") -> None:
    """Counts a call of `subject`, such as a block's class, that `feature` served, or else why it did not.

    `anyattn run` reports these at the end. Without it, each refusal is said once.
    """
    key = feature, subject, refusal
    if tapes and _tape(note, *key):
        return
    if reporter is not None:
        reporter(key, None)
    elif refusal and key not in notes:
        say(f"{subject} runs without {feature}: {refusal}")
    notes[key] += 1


@contextlib.contextmanager
def taping() -> Iterator[Tape]:
    """This thread's calls are then counted only by `play`."""
    tapes[threading.get_ident()] = tape = Tape()
    try:
        yield tape
    finally:
        del tapes[threading.get_ident()]


def is_taping() -> bool:
    return threading.get_ident() in tapes


def _tape(function: Callable[..., None], *arguments: str) -> bool:
    if (tape := tapes.get(threading.get_ident())) is not None:
        tape[function, arguments] += 1
    return tape is not None


def play(tape: Tape) -> None:
    for function, arguments in tape.elements():
        function(*arguments)


def say(message: str) -> None:
    if not quiet and sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # the program may have closed the stream
            print(f"anyattn: {message}", file=sys.stderr, flush=True)


def stats(*, reset: bool = False) -> Counter[tuple[str, str]]:
    """The forward calls so far by (back end, precision), such as {("cpu", "exact"): 32}.

    With `reset`, counting then starts again from zero.
    """
    so_far = Counter(calls)
    if reset:
        calls.clear()
    return so_far
