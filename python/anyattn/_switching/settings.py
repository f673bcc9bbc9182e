"""The one stack of settings, which `enable` and `switch` write and everything else reads."""

import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from anyattn._torch.private import MODULE_CALL

_MARKS = "_anyattn_marks"  # an attribute of a switched module, which its copies get too


class Settings(NamedTuple):
    """Keywords of `attention`. None is inherited from the blocks below, or else is the default."""

    precision: str | None = None
    backend: str | None = None
    centre_keys: bool | None = None

    def options(self) -> dict[str, Any]:
        return {"precision": self.precision, "backend": self.backend, "centre_keys": self.centre_keys}

    def over(self, below: "Settings | None") -> "Settings":
        if below is None:
            return self
        centre_keys = below.centre_keys if self.centre_keys is None else self.centre_keys
        return Settings(self.precision or below.precision, self.backend or below.backend, centre_keys)


class Block:
    """What one `enable` says of the whole process, or one `switch` of each of its modules."""

    def __init__(self, everywhere: Settings | None, modules: Mapping[Module, Settings] | None = None) -> None:
        self.everywhere, self.was_used = everywhere, False
        marks = {settings: uuid.uuid4().hex for settings in set((modules or {}).values())}
        self.by_mark = {mark: settings for settings, mark in marks.items()}
        for module, settings in (modules or {}).items():
            vars(module)[_MARKS] = (*marks_of(module), marks[settings])
        if modules:  # a checkpoint may need the marks after the block is closed
            weakref.finalize(self, _unmark, weakref.WeakSet(modules), set(self.by_mark)).atexit = False


class Stack:
    """The open blocks, oldest first. It never changes, so threads and checkpoints can hold on to one."""

    def __init__(self, blocks: Iterable[Block] = ()) -> None:
        self.blocks = tuple(blocks)
        self.everywhere: Settings | None = None
        for block in self.blocks:
            if block.everywhere is not None:
                self.everywhere = block.everywhere.over(self.everywhere)
        self.by_mark = {mark: block for block in self.blocks for mark in block.by_mark}
        self.for_every_call = None if self.by_mark else self.everywhere

    def open_marks(self, module: object) -> tuple[str, ...]:
        return tuple(filter(self.by_mark.__contains__, marks_of(module)))

    def settings(self, marks: Iterable[str]) -> Settings | None:
        settings = self.everywhere
        for mark in marks:
            if (block := self.by_mark.get(mark)) is not None:
                settings, block.was_used = block.by_mark[mark].over(settings), True
        return settings


class _Process:
    stack = Stack()


class _Thread(threading.local):
    """Defaults in the class would be simpler, but torch.compile in torch 2.6 would read those in every thread."""

    def __init__(self) -> None:
        self.stack: Stack | None = None  # one of its own, in place of the process's
        self.marks: tuple[str, ...] = ()  # for calls outside any switched module


process, thread = _Process(), _Thread()
_lock = threading.RLock()


def stack() -> Stack:
    return process.stack if thread.stack is None else thread.stack


def current() -> Settings | None:
    """The settings of a call made here and now. None leaves it to torch."""
    blocks = stack()
    if is_dynamo_compiling() or not blocks.by_mark:
        return blocks.everywhere
    return blocks.settings(calling_marks())


def calling_marks() -> tuple[str, ...]:
    """Those of the innermost switched module that is running.

    The call stack tells which that is. Hooks would slow every module, and be out of step after an interrupt.
    """
    blocks = stack()
    frame: FrameType | None = sys._getframe(1) if blocks.by_mark else None
    while frame is not None:
        code = frame.f_code
        # Before Python 3.13, reading a frame's locals keeps them alive, so `forward` is read only if called directly.
        is_direct = code.co_name == "forward" and frame.f_back and frame.f_back.f_code.co_name != MODULE_CALL
        if (code.co_name == MODULE_CALL or is_direct) and (marks := blocks.open_marks(frame.f_locals.get("self"))):
            return marks
        frame = frame.f_back
    return thread.marks


def marks_of(module: object) -> tuple[str, ...]:
    marks: tuple[str, ...] = vars(module).get(_MARKS, ()) if isinstance(module, Module) else ()
    return marks


def change(add: Iterable[Block] = (), remove: Iterable[Block] = ()) -> None:
    removed = set(remove)
    with _lock:
        # Code that is being recomputed switches only its own thread.
        holder = process if thread.stack is None else thread
        holder.stack = Stack([*(block for block in stack().blocks if block not in removed), *add])


def run_pinned(blocks: Stack, marks: tuple[str, ...], run: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `run` with a stack of this thread's own."""
    before = thread.stack, thread.marks
    thread.stack, thread.marks = blocks, marks
    try:
        return run(*arguments)
    finally:
        thread.stack, thread.marks = before


def _unmark(modules: Iterable[Module], marks: set[str]) -> None:
    for module in modules:
        vars(module)[_MARKS] = tuple(mark for mark in marks_of(module) if mark not in marks)
        if not marks_of(module):
            del vars(module)[_MARKS]
