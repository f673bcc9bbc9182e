"""Lets a checkpoint remember the settings of its forward, as it remembers autocast and the generators' states."""

import functools
from collections.abc import Callable
from typing import Any

from anyattn._switching.settings import Stack, calling_marks, run_pinned, stack
from anyattn._torch.private import checkpoint_functions


def install() -> None:
    for owner, name in checkpoint_functions():
        setattr(owner, name, _remembering(name))


def _remembering(name: str) -> property:
    def store(owner: Any, function: Callable[..., Any]) -> None:
        vars(owner)[name] = functools.partial(run_pinned, stack(), calling_marks(), function)

    def load(owner: Any) -> Any:
        function = vars(owner)[name]
        is_ours = getattr(function, "func", None) is run_pinned  # else it is older than the first block
        return function if is_ours else functools.partial(run_pinned, Stack(), (), function)

    return property(load, store)
