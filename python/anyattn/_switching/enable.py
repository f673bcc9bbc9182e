"""`enable` and `disable`."""

import functools
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack

import torch

from anyattn._attention.arguments import read_backend, read_precision
from anyattn._attention.blocks import FLEX
from anyattn._imports import after_import
from anyattn._scalars import read_flag
from anyattn._switching import checkpoints, compiler, flex, hook, settings
from anyattn._switching.settings import Block, Settings

_lock = threading.RLock()


def enable(precision: str | None = None, *, backend: str | None = None, centre_keys: bool | None = None) -> ExitStack:
    """Sends every call of torch's scaled_dot_product_attention to `attention` with these options, in all threads.

    Calls of flex_attention go there too, if they have no score_mod and there is a kernel for them.

    It takes effect at once. Options that it does not name are inherited from the calls of `enable` still in force.
    Closing the result, or the end of its `with` block, undoes this call alone.
    """
    return open_block(Block(read_settings(precision, backend, centre_keys)))


def disable() -> None:
    """Undoes every `enable`."""
    settings.change(remove=[block for block in settings.stack().blocks if block.everywhere is not None])


def read_settings(precision: str | None, backend: str | None, centre_keys: bool | None = None) -> Settings:
    centre_keys = None if centre_keys is None else read_flag("centre_keys", centre_keys)
    return Settings(read_precision(precision), read_backend(backend), centre_keys)


def open_block(block: Block) -> ExitStack:
    install()
    settings.change(add=[block])
    undo = ExitStack()
    undo.callback(settings.change, remove=[block])
    return undo


def without_hook() -> ExitStack:
    """For timing torch alone, in a program with one thread: an idle hook still costs each call microseconds."""
    install()
    hook.remove()
    undo = ExitStack()
    undo.callback(hook.install)
    return undo


def install() -> None:
    with _lock:
        _install()


@functools.cache
def _install() -> None:
    """These stay, as other threads may be inside them, and change no result while no block is open."""
    hook.install()
    _try(checkpoints.install, "checkpointing", "Keep the same settings from a forward until its backward")
    after_import("torch._dynamo", lambda: _try(compiler.install, "torch.compile", "There, call anyattn.attention"))
    after_import(FLEX, lambda: _try(flex.install, "FlexAttention", "Pass its BlockMask to anyattn.attention"))


def _try(install: Callable[[], None], part: str, advice: str) -> None:
    """Losing a private name of torch in an upgrade must not stop a program that never needs it."""
    try:
        install()
    except (ImportError, AttributeError) as error:
        message = f"anyattn cannot hook into {part} in torch {torch.__version__} ({error}). {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
