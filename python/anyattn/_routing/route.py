"""Where calls go at present."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Route:
    """The arguments of `enable`."""

    precision: str | None = None
    backend: str | None = None
    centre_keys: bool = False


make_route = functools.cache(Route)  # equal routes are one object, so they compare by identity


class State(threading.local):
    """The class holds the route of the process. A thread that has pinned another holds that in the instance."""

    route: Route | None = None  # None leaves calls to torch


state = State()


@contextmanager
def pin(route: Route | None) -> Iterator[None]:
    """Gives this thread a route of its own for a block."""
    before = dict(vars(state))
    state.route = route
    try:
        yield
    finally:
        vars(state).clear()
        vars(state).update(before)
