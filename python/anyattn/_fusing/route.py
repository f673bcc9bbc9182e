"""Decides at each call of a block whether it runs fused. A checkpoint's recomputation repeats its forward's decisions.

The block's class gets a `__call__`, and the block a mark. Its `forward` stays diffusers' own, so whatever wraps,
copies, pickles or compiles the block finds what it expects.
"""

import functools
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from torch.compiler import is_compiling
from torch.nn import Module

from anyattn import _stats
from anyattn._fusing.models import RECIPES
from anyattn._fusing.recipe import Recipe
from anyattn._switching import enable, settings
from anyattn._torch.private import wrap_checkpoints

_MARKS = "_anyattn_fused"  # an attribute of a block, which its copies get too
_Decisions = list[tuple[Module, bool]]


class _Scope(NamedTuple):
    """What a thread is inside: the forwards of some checkpoints, and perhaps around them one's recomputation."""

    recording: tuple[_Decisions, ...] = ()
    replaying: Iterator[tuple[Module, bool]] = iter(())


class _Thread(threading.local):
    scope = _Scope()


_thread = _Thread()
_switches: dict[str, settings.Block] = {}  # the open ones, by their marks


def fuse_blocks(*models: Module) -> ExitStack:
    """Fuses the blocks of these models, until the result is closed."""
    undo, subject = ExitStack(), ", ".join(type(model).__name__ for model in models)
    found = {module: kind for model in models for module in model.modules() if (kind := _known_class(type(module)))}
    if not found or not install():
        reason = "this version of torch has changed its checkpoints" if found else "none of its blocks has a fused form"
        _stats.note("fuse", subject, reason)
        return undo
    # It sets nothing, but a checkpoint that began before it does not find it in the stack of settings.
    mark, switch = uuid.uuid4().hex, settings.Block(None)
    for block, kind in found.items():
        _intercept(kind)
        vars(block)[_MARKS] = (*vars(block).get(_MARKS, ()), mark)
    _switches[mark] = switch
    undo.callback(_unmark, weakref.WeakSet(found), mark)
    undo.enter_context(enable.open_block(switch))
    return undo


@functools.cache
def install() -> bool:
    """A program that may call `fuse_blocks` inside a checkpoint calls this before."""
    enable.install()
    return wrap_checkpoints(_begin_checkpoint)


def _known_class(kind: type) -> type | None:
    return next((it for it in kind.__mro__ if it.__name__ in RECIPES and it.__module__.startswith("diffusers.")), None)


def _unmark(blocks: Iterable[Module], mark: str) -> None:
    del _switches[mark]
    for block in blocks:
        if others := tuple(other for other in vars(block).pop(_MARKS, ()) if other != mark):
            vars(block)[_MARKS] = others


@functools.cache
def _intercept(kind: Any) -> None:
    """This stays, as a recomputation may need it after the switch is closed."""
    recipe, foreign = RECIPES[kind.__name__], vars(kind).get("__call__")
    if foreign is not None:
        _stats.note("fuse", kind.__name__, "its class has been given a __call__")
        return

    def __call__(self: Module, *arguments: Any, **keywords: Any) -> Any:
        if not is_compiling() and _is_fused(self, recipe, arguments, keywords):
            return recipe.run(self, *arguments, **keywords)
        return super(kind, self).__call__(*arguments, **keywords)

    kind.__call__ = __call__


def _is_fused(block: Module, recipe: Recipe, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    scope = _thread.scope
    recorded, is_fused = next(scope.replaying, (None, False))
    if recorded is not block:
        is_fused, open_blocks = False, settings.stack().blocks
        if any(_switches.get(mark) in open_blocks for mark in vars(block).get(_MARKS, ())):
            refusal = recipe.refusal(block, arguments, keywords)
            _stats.note("fuse", type(block).__name__, refusal)
            is_fused = not refusal
    for decisions in scope.recording:
        decisions.append((block, is_fused))
    return is_fused


def _begin_checkpoint(_: bool) -> tuple[AbstractContextManager[None], Callable[..., Any]]:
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
