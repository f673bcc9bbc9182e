"""Keys torch.compile's graphs by the settings.

A graph that calls SDPA would be the same whatever the settings, and so would its guards and its key in the disk cache.
Here it gets guards on them, and calls SDPA through a function whose label spells them out.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from anyattn import _native, _stats
from anyattn._switching import flex, hook
from anyattn._switching.settings import Settings, current, stack
from anyattn._torch.dynamo import Record, Site, fold, intercept
from anyattn._torch.private import BUILTIN_SDPA

_SDPA, _MULTI_HEAD = hook.SDPA.overloadpacket, torch.nn.functional.multi_head_attention_forward
_by_label: dict[str, Settings] = {}


def install() -> None:
    intercept((BUILTIN_SDPA, hook.SDPA, _SDPA, _MULTI_HEAD), _record)
    fold(flex.choose, lambda site, *call: flex.decide(_guarded_settings(site), site.before_each_run, *call))


def _attention(query: torch.Tensor, *arguments: Any, label: str, **options: Any) -> Any:
    # Where autograd is skipped, as in inference mode or a nested region, the compiler would take the operator apart.
    is_direct = query.is_cpu or query.is_cuda
    with hook.forced(_by_label[label]):
        return (hook.kernel_before_autocast if is_direct else _SDPA)(query, *arguments, **options)


def _multi_head_attention(*arguments: Any, label: str, **options: Any) -> Any:
    with hook.forced(_by_label[label]):
        return _MULTI_HEAD(*arguments, **options)


def _record(site: Site, function: Callable[..., Any], record: Record) -> Any:
    settings = _guarded_settings(site)
    if settings is None:
        return record(function)
    label = f"anyattn {_native.version()}, {settings}"
    _by_label[label], hook.thread.left_to_torch = settings, ""
    result = record(_multi_head_attention if function is _MULTI_HEAD else _attention, label=label)
    if reason := hook.thread.left_to_torch:  # recording has run the hook
        site.before_each_run(functools.partial(_stats.count, "torch", "exact", reason))
    return result


def _guarded_settings(site: Site) -> Settings | None:
    for module, source in site.modules():
        settings = _of_module(module)
        if source is not None:
            site.guard(functools.partial(_holds, _of_module, settings), f"anyattn: {settings} for a module", source)
        if settings is not None:
            return settings
    settings = current()
    site.guard(functools.partial(_holds, lambda _: current(), settings), f"anyattn: {settings}")
    return settings


def _of_module(module: object) -> Settings | None:
    blocks = stack()
    marks = blocks.open_marks(module)
    return blocks.settings(marks) if marks else None


def _holds(read: Callable[[object], Settings | None], settings: Settings | None, value: object) -> bool:
    return read(value) == settings
