"""Decides at each call of a block whether it runs fused.

The block's class gets a `__call__`, and the block a mark. Its `forward` stays diffusers' own, so whatever wraps,
copies, pickles or compiles the block finds what it expects.
"""

import functools
import uuid
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module

from anyattn import _stats
from anyattn._fusing.decisions import decided, install
from anyattn._fusing.models import RECIPES
from anyattn._fusing.recipe import Recipe
from anyattn._switching import enable, settings

_MARKS = "_anyattn_fused"  # an attribute of a block, which its copies get too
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
        if not is_compiling() and decided(self, _is_fused, recipe, arguments, keywords):
            return recipe.run(self, *arguments, **keywords)
        return super(kind, self).__call__(*arguments, **keywords)

    # torch.compile(block) starts here, and limits the recompilations of each code object.
    __call__.__code__ = __call__.__code__.replace()
    kind.__call__ = __call__


def _is_fused(block: Module, recipe: Recipe, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    open_blocks = settings.stack().blocks
    if not any(_switches.get(mark) in open_blocks for mark in vars(block).get(_MARKS, ())):
        return False
    refusal = recipe.refusal(block, arguments, keywords)
    _stats.note("fuse", type(block).__name__, refusal)
    return not refusal
