"""Fused attention, forward and backward, for training diffusion models."""

import importlib
from typing import TYPE_CHECKING

from . import _native
from ._stats import stats

__version__ = _native.version()
__all__ = ["Audit", "Plan", "attention", "attention_varlen", "audit", "disable", "enable", "explain", "merge", "stats"]

if TYPE_CHECKING:
    from ._attention import attention
    from ._audit import Audit, audit
    from ._explain import Plan, explain
    from ._merge import merge
    from ._routing import disable, enable
    from ._varlen import attention_varlen
else:
    # These need torch, which is imported only when one of them is first used.
    _MODULES = {
        "attention": "_attention",
        "attention_varlen": "_varlen",
        "Audit": "_audit",
        "audit": "_audit",
        "merge": "_merge",
        "Plan": "_explain",
        "explain": "_explain",
        "disable": "_routing",
        "enable": "_routing",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
