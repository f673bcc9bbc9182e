"""`enable` and `disable`: sends torch's scaled_dot_product_attention (SDPA) here.

Most calls look SDPA up in torch.nn.functional, and reach `function` at no further cost. `dispatcher` catches the others
in eager code and `compiler` under torch.compile. `checkpoints` keeps a recomputation on the route of its forward.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import functional

from anyattn._attention.call import read_backend, read_precision
from anyattn._imports import after_import
from anyattn._switching import checkpoints, compiler, dispatcher, function
from anyattn._switching.function import torch_attention
from anyattn._switching.route import Route, current_route, make_route, pin, process, thread

__all__ = ["disable", "enable", "torch_attention"]

_lock = threading.RLock()
_hooks: ExitStack | None = None  # closing it takes them out of torch again
_recomputations = 0  # those that need the hooks whether routing is on or not


def enable(precision: str | None = None, *, backend: str | None = None, centre_keys: bool = False) -> ExitStack:
    """Sends every call of torch's scaled_dot_product_attention to `attention` with these options, in all threads.

    It takes effect at once. Used in a `with` statement, it puts back the earlier state at the end of the block.
    """
    read_precision(precision)
    read_backend(backend)
    undo = ExitStack()
    undo.callback(_set_route, current_route())
    _set_route(make_route(precision, backend, bool(centre_keys)))
    return undo


def disable() -> None:
    """Leaves every call to torch again."""
    _set_route(None)


def _set_route(route: Route | None) -> None:
    with _lock:
        if thread.pinned:  # the code being recomputed switches, as it did in its forward
            thread.route = route
        else:
            process.route = route
            _update_hooks()


def _update_hooks() -> None:
    global _hooks
    needed = process.route is not None or _recomputations > 0
    if needed and _hooks is None:
        _hooks = _install_hooks()
    elif not needed and _hooks is not None:
        _hooks.close()
        _hooks = None


def _install_hooks() -> ExitStack:
    _prepare()
    with ExitStack() as undo:
        name = "scaled_dot_product_attention"
        undo.callback(setattr, functional, name, getattr(functional, name))
        setattr(functional, name, function.scaled_dot_product_attention)
        # In inference, nn.MultiheadAttention and nn.TransformerEncoder have a kernel of their own that skips SDPA.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        dispatcher.install(undo)
        checkpoints.install(undo, _recompute)
        return undo.pop_all()


@functools.cache
def _prepare() -> None:
    """These stay, and change no result while routing is off."""
    _try(function.teach_torchscript, "TorchScript")
    after_import("torch.nn.attention.bias", lambda: _try(function.teach_causal_bias, "CausalBias"))
    after_import("torch._dynamo", lambda: _try(compiler.teach_dynamo, "torch.compile"))


def _try(teach: Callable[[], None], part: str) -> None:
    """These hooks use private names of torch. Losing one in an upgrade must not stop a program that never needs it."""
    try:
        teach()
    except (ImportError, AttributeError) as error:
        warnings.warn(
            f"anyattn cannot hook into {part} in torch {torch.__version__} ({error}). With it, call anyattn.attention "
            "or torch.nn.functional.scaled_dot_product_attention, and no reference to that bound earlier",
            RuntimeWarning,
            stacklevel=1,
        )


def _recompute(route: Route | None, run: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `run` on `route`, without changing that of other threads."""
    if current_route() is route:
        return run(*arguments)
    _count_recomputation(1)
    try:
        with pin(route):
            return run(*arguments)
    finally:
        _count_recomputation(-1)


def _count_recomputation(change: int) -> None:
    global _recomputations
    with _lock:
        _recomputations += change
        _update_hooks()
