"""Counts calls by back end and precision, and tells the user about them."""

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

Group = tuple[str, str, str]  # back end, precision, and why the call did not get the kernel that it asked for

# `anyattn run` sets it, and is shown each call's group and query. Only then are the planner's reasons sought.
reporter: Callable[[Group, Any], None] | None = None
quiet = False  # `anyattn run --quiet` sets it

notes: Counter[tuple[str, str, str]] = Counter()  # calls by the arguments of `note`

_calls: defaultdict[tuple[str, str], int] = defaultdict(int)


def count(backend: str, precision: str, reason: str = "", query: Any = None) -> None:
    _calls[backend, precision] += 1
    if reporter is not None:
        reporter((backend, precision, reason), query)


def note(feature: str, subject: str, refusal: str = "") -> None:
    """Counts a call of `subject`, such as a block's class, that `feature` served, or else why it did not.

    `anyattn run` reports these at the end. Without it, each refusal is said once.
    """
    key = feature, subject, refusal
    if refusal and reporter is None and key not in notes:
        say(f"{subject} runs without {feature}: {refusal}")
    notes[key] += 1


def say(message: str) -> None:
    if not quiet and sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # the program may have closed the stream
            print(f"anyattn: {message}", file=sys.stderr, flush=True)


def stats(*, reset: bool = False) -> Counter[tuple[str, str]]:
    """The forward calls so far by (back end, precision), such as {("cpu", "exact"): 32}.

    With `reset`, counting then starts again from zero.
    """
    calls = Counter(_calls)
    if reset:
        _calls.clear()
    return calls
