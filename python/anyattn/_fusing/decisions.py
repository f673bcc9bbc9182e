"""A checkpoint's recomputation must save the same tensors as its forward, so it repeats that one's decisions."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch.nn import Module

from anyattn._switching import enable
from anyattn._torch.private import wrap_checkpoints

_Decisions = list[tuple[Module, bool]]


class _Scope(NamedTuple):
    """What a thread is inside: the forwards of some checkpoints, and perhaps around them one's recomputation."""

    recording: tuple[_Decisions, ...] = ()
    replaying: Iterator[tuple[Module, bool]] = iter(())


class _Thread(threading.local):
    scope = _Scope()


_thread = _Thread()


@functools.cache
def install() -> bool:
    """A program that may call `fuse_blocks` inside a checkpoint calls this before."""
    enable.install()
    return wrap_checkpoints(_begin)


def decided(module: Module, decide: Callable[..., bool], *arguments: Any) -> bool:
    """`decide(module, *arguments)`, or in a recomputation what that gave in the forward."""
    scope = _thread.scope
    recorded, decision = next(scope.replaying, (None, False))
    if recorded is not module:
        decision = decide(module, *arguments)
    for decisions in scope.recording:
        decisions.append((module, decision))
    return decision


def is_in_checkpoint() -> bool:
    return _thread.scope is not _Thread.scope


def _begin(_: bool) -> tuple[AbstractContextManager[None], Callable[..., Any]]:
    decisions: _Decisions = []
    scope = _Scope((*_thread.scope.recording, decisions), _thread.scope.replaying)
    return _inside(scope), functools.partial(_replay, decisions)


def _replay(decisions: _Decisions, recompute: Callable[..., Any], *arguments: Any) -> Any:
    with _inside(_Scope(replaying=iter(decisions))):
        return recompute(*arguments)


@contextmanager
def _inside(scope: _Scope) -> Iterator[None]:
    before, _thread.scope = _thread.scope, scope
    try:
        yield
    finally:
        _thread.scope = before
