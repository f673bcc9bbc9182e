"""Lets a checkpoint remember the route of its forward, as it remembers autocast and the generators' states."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils import checkpoint

from anyattn._switching.route import current_route

_Function = Callable[..., Any]


def install(undo: ExitStack, run_on: _Function) -> None:
    """Each checkpoint then recomputes through `run_on(route, function, *arguments)`."""
    reentrant, frame = checkpoint.CheckpointFunction._backward_cls, getattr(checkpoint, "_CheckpointFrame", None)
    for owner, name in (reentrant, "run_function"), (frame, "recompute_fn"):
        if owner is not None:
            setattr(owner, name, _bound_to_route(name, run_on))
            undo.callback(delattr, owner, name)


def _bound_to_route(name: str, run_on: _Function) -> property:
    """The function is stored under the property's own name, so it stays bound when the property has gone."""

    def store(owner: Any, function: _Function) -> None:
        vars(owner)[name] = functools.partial(run_on, current_route(), function)

    def load(owner: Any) -> Any:
        function = vars(owner)[name]
        # One that is not bound was stored while routing was off.
        return function if getattr(function, "func", None) is run_on else functools.partial(run_on, None, function)

    return property(load, store)
