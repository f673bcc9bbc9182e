"""Counts calls by back end and precision."""

from collections import Counter, defaultdict

from . import _native

BACKEND_NAMES = {number: name for name, number in _native.BACKENDS.items()}
PRECISION_NAMES = {number: name for name, number in _native.PRECISIONS.items()}

_calls: defaultdict[tuple[str, str], int] = defaultdict(int)


def count(backend: str, precision: str) -> None:
    _calls[backend, precision] += 1


def stats(*, reset: bool = False) -> Counter[tuple[str, str]]:
    """The forward calls so far by (back end, precision), such as {("cpu", "exact"): 32}.

    With `reset`, counting then starts again from zero.
    """
    calls = Counter(_calls)
    if reset:
        _calls.clear()
    return calls
