"""Fused attention, forward and backward, for training diffusion models."""

import importlib
from typing import TYPE_CHECKING

from . import _native
from ._imports import require_torch as _require_torch
from ._stats import stats

__version__ = _native.version()
__all__ = [
    "Audit",
    "Plan",
    "activate",
    "add_modulate",
    "attention",
    "attention_varlen",
    "audit",
    "disable",
    "enable",
    "explain",
    "gated_add",
    "group_norm",
    "keep_attention",
    "merge",
    "modulate",
    "norm_rope",
    "stats",
]

if TYPE_CHECKING:
    from anyattn._attention.api import attention
    from anyattn._attention.explain import Plan, explain
    from anyattn._attention.merge import merge
    from anyattn._attention.varlen import attention_varlen
    from anyattn._audit.watch import Audit, audit
    from anyattn._keeping.api import keep_attention
    from anyattn._rowwise.api import activate, add_modulate, gated_add, group_norm, modulate, norm_rope
    from anyattn._switching.enable import disable, enable
else:
    # These need torch, which is imported only when one of them is first used.
    _MODULES = {
        "attention": "_attention.api",
        "attention_varlen": "_attention.varlen",
        "Audit": "_audit.watch",
        "audit": "_audit.watch",
        "merge": "_attention.merge",
        "Plan": "_attention.explain",
        "explain": "_attention.explain",
        "activate": "_rowwise.api",
        "add_modulate": "_rowwise.api",
        "gated_add": "_rowwise.api",
        "group_norm": "_rowwise.api",
        "modulate": "_rowwise.api",
        "norm_rope": "_rowwise.api",
        "keep_attention": "_keeping.api",
        "disable": "_switching.enable",
        "enable": "_switching.enable",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _require_torch()
        globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
