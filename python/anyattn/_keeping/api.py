"""`keep_attention`."""

import functools
import numbers
import weakref
from contextlib import ExitStack

from anyattn import _stats
from anyattn._keeping import scopes
from anyattn._torch.private import wrap_checkpoints


def keep_attention(budget: int | None = None) -> ExitStack:
    """Keeps the results of anyattn's calls inside torch's checkpoints, so that the backward does not run them again.

    It takes effect at once, in all threads. Closing the result, or the end of its `with` block, undoes it.

    Args:
        budget: The most bytes to hold on each device. By default, a share of what the steps so far have left free.
    """
    if budget is not None:
        if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
            raise TypeError(f"budget is {budget!r}; it must be a number of bytes, or None")
        if not 0 <= budget < 2**63:
            raise ValueError(f"budget is {budget!r}; it must be at least 0 and below 2^63")
    block, undo = scopes.Block(None if budget is None else int(budget)), ExitStack()
    if not _install():
        _stats.note("keep_attention", "attention", "this version of torch has changed its checkpoints")
        return undo
    scopes.blocks.append(block)
    undo.callback(scopes.blocks.remove, block)
    undo.callback(weakref.finalize(keep_attention, _say_if_unused, block))  # when it is closed, or else at exit
    return undo


@functools.cache
def _install() -> bool:
    return wrap_checkpoints(scopes.recording)


def _say_if_unused(block: scopes.Block) -> None:
    if block.saw_checkpoint and not block.was_used and _stats.reporter is None:  # `anyattn run` has its report
        _say_unused()


@functools.cache
def _say_unused() -> None:
    _stats.say("keep_attention kept nothing, as no call of anyattn's ran inside the checkpoints")
