"""Lets a checkpoint remember the route of its forward, as it remembers autocast and the generators' states."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils import checkpoint

_Function = Callable[..., Any]


def install(undo: ExitStack, bind: Callable[[_Function], _Function]) -> None:
    """Each new checkpoint recomputes `bind(function)` in place of `function`."""

    def wrap(original: _Function) -> _Function:
        return lambda owner, function, *arguments, **options: original(owner, bind(function), *arguments, **options)

    reentrant: Any = checkpoint.CheckpointFunction
    undo.callback(setattr, reentrant, "forward", vars(reentrant)["forward"])
    reentrant.forward = staticmethod(wrap(reentrant.forward))

    frame: Any = getattr(checkpoint, "_CheckpointFrame", None)
    if frame is not None:  # without it, recomputing on another route raises CheckpointError
        undo.callback(setattr, frame, "__init__", frame.__init__)
        frame.__init__ = wrap(frame.__init__)
