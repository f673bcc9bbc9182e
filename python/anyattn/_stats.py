"""Counts calls by back end and precision."""

from collections import Counter, defaultdict

from . import _native

BACKEND_NAMES = {number: name for name, number in _native.BACKENDS.items()}
PRECISION_NAMES = {number: name for name, number in _native.PRECISIONS.items()}

_calls: defaultdict[tuple[str, str], int] = defaultdict(int)
_before_reset: Counter[tuple[str, str]] = Counter()


def count(backend: str, precision: str) -> None:
    _calls[backend, precision] += 1


def stats(*, reset: bool = False) -> Counter[tuple[str, str]]:
    """The forward calls so far by (back end, precision), such as {("cpu", "exact"): 32}.

    With `reset`, counting then starts again from zero.
    """
    calls = Counter(_calls)
    if reset:
        _calls.clear()
        _before_reset.update(calls)
    return calls


def totals() -> Counter[tuple[str, str]]:
    """Every call of this process, whatever `stats` has reset."""
    return _before_reset + stats()
