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


class _Process:
    def __init__(self) -> None:
        self.route: Route | None = None


class _Thread(threading.local):
    """Defaults in the class would be simpler, but torch.compile in torch 2.6 would read those in every thread."""

    def __init__(self) -> None:
        self.pinned = False
        self.route: Route | None = None


process, thread = _Process(), _Thread()


def current_route() -> Route | None:
    """None leaves calls to torch."""
    return thread.route if thread.pinned else process.route


@contextmanager
def pin(route: Route | None) -> Iterator[None]:
    """Gives this thread a route of its own for a block."""
    before = thread.pinned, thread.route
    thread.pinned, thread.route = True, route
    try:
        yield
    finally:
        thread.pinned, thread.route = before
