"""anyattn for diffusers: named attention back ends, and a switch for one model or pipeline."""

import copy
import fnmatch
import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor, nn

from anyattn._attention.api import attention
from anyattn._attention.call import read_backend, read_precision
from anyattn._native import PRECISIONS
from anyattn.integrations._redirect import calls_sdpa, redirected

__all__ = ["register", "switch"]


def register() -> None:
    """Adds "anyattn", "anyattn_int8" and "anyattn_int8_fp8" to the names that `set_attention_backend` takes."""
    for precision in PRECISIONS:
        _named_backend(precision, None)


def switch(target: Any, precision: str | Mapping[str, str] | None = None, *, backend: str | None = None) -> ExitStack:
    """Sends the attention of one model, or of all models of a pipeline, to anyattn. Nothing else is affected.

    It takes effect at once. Closing the result, or the end of its `with` block, puts everything back.

    Args:
        precision: For all layers, or by module: {"transformer": "int8", "*.transformer_blocks.0": "exact"}. A name or
            pattern covers the modules inside it too, the last match wins, and layers with no match are exact.
        backend: As for `anyattn.attention`.
    """
    rules = dict(precision) if isinstance(precision, Mapping) else {"*": precision or "exact"}
    read_backend(backend)
    modules = _named_modules(target)
    layers = {name: module for name, module in modules.items() if _can_switch(module)}
    encoders = {name: module for name, module in modules.items() if hasattr(module, "set_attn_implementation")}
    left = {name: module for name, module in modules.items() if _processor(module) is not None and name not in layers}
    kinds = ", ".join(sorted({type(module.processor).__name__ for module in left.values()}))
    advice = f"{len(left)} layer(s) use {kinds}, which anyattn cannot serve; turn attention slicing or xformers off"
    if not layers and not encoders:
        raise ValueError(advice if left else f"{type(target).__name__} has no attention layer")
    for pattern, choice in rules.items():
        read_precision(choice)
        if not any(_covers(pattern, name) for name in (*layers, *encoders)):
            example = next(iter(layers or encoders))
            raise ValueError(f"precision names {pattern!r}, which has no attention layer; one is {example!r}")
    if left:
        warnings.warn(advice, stacklevel=2)

    with ExitStack() as undo:
        for name, layer in layers.items():
            choices = [choice for pattern, choice in rules.items() if _covers(pattern, name)]
            _switch_layer(layer, choices[-1] if choices else "exact", backend, undo)
        for encoder in encoders.values():
            _switch_encoder(encoder, undo)
        return undo.pop_all()


def _named_modules(target: Any) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return dict(target.named_modules())
    if not hasattr(target, "components"):
        raise TypeError(f"switch takes a model or a pipeline, not a {type(target).__name__}")
    models = {name: part for name, part in target.components.items() if isinstance(part, nn.Module)}
    return {name: module for prefix, model in models.items() for name, module in model.named_modules(prefix=prefix)}


def _covers(pattern: str, name: str) -> bool:
    name = name.replace("_orig_mod.", "")  # torch.compile's wrapper
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def _processor(module: nn.Module) -> Any:
    return getattr(module, "processor", None) if hasattr(module, "set_processor") else None


def _uses_dispatcher(processor: Any) -> bool:
    """A processor that is written for flex attention passes block masks, which only that takes."""
    return hasattr(processor, "_attention_backend") and getattr(type(processor), "_attention_backend", None) != "flex"


def _can_switch(module: nn.Module) -> bool:
    if (processor := _processor(module)) is not None:
        return _uses_dispatcher(processor) or calls_sdpa(type(processor))
    # A processor that is a module itself, as IP-Adapter's are, is switched with its layer.
    return calls_sdpa(type(module)) and type(module).__call__ is nn.Module.__call__


def _switch_layer(layer: Any, precision: str, backend: str | None, undo: ExitStack) -> None:
    if (processor := _processor(layer)) is None:
        undo.callback(setattr, layer, "__class__", type(layer))
        layer.__class__ = redirected(type(layer), _sdpa(precision, backend))
        return
    ours = copy.copy(processor)  # layers may share one
    if _uses_dispatcher(processor):
        ours._attention_backend = _named_backend(precision, backend)
    if calls_sdpa(type(processor)):
        ours.__class__ = redirected(type(processor), _sdpa(precision, backend))

    def restore() -> None:
        if layer.processor is ours:  # else the user has set another since
            layer.processor = processor
            if hasattr(ours, "_parallel_config"):  # a model that has been split between ranks since stays so
                processor._parallel_config = ours._parallel_config

    layer.processor = ours
    undo.callback(restore)


def _switch_encoder(encoder: Any, undo: ExitStack) -> None:
    from anyattn.integrations import transformers  # diffusers works without that library

    transformers.register()
    undo.callback(encoder.set_attn_implementation, encoder.config._attn_implementation)
    encoder.set_attn_implementation(transformers.NAME)


@functools.cache
def _sdpa(precision: str, backend: str | None) -> Callable[..., Tensor]:
    def attend(*arguments: Any, **options: Any) -> Tensor:
        output: Tensor = attention(*arguments, **options, precision=precision, backend=backend)
        return output

    return attend


@functools.cache
def _named_backend(precision: str, backend: str | None) -> Any:
    # The dispatcher drops every argument that this signature does not name.
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
            attn_mask = attn_mask[:, None, None]  # key padding, as diffusers' own back end reads it
        tensors = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa, "precision": precision, "backend": backend}
        run = attention if _parallel_config is None else _across_ranks(_parallel_config.context_parallel_config)
        if not return_lse:
            output: Tensor = run(*tensors, attn_mask, dropout_p, is_causal, **options)
            return output.transpose(1, 2)
        output, lse = run(*tensors, attn_mask, dropout_p, is_causal, return_lse=True, **options)
        return output.transpose(1, 2), lse.transpose(1, 2)

    member = _add_name("_".join(part for part in ("anyattn", precision, backend) if part not in ("exact", None)))
    has_parallelism = hasattr(_AttentionBackendRegistry, "_supports_context_parallel")
    traits = {"supports_context_parallel": True} if has_parallelism else {}
    _AttentionBackendRegistry.register(member, **traits)(attend)
    return member


def _across_ranks(config: Any) -> Callable[..., Any]:
    """diffusers splits the tokens and makes the groups. Its own ring would not pass a mask on with its keys."""
    from anyattn import distributed  # some builds of torch have no torch.distributed

    groups = {"ring": config._ring_mesh.get_group(), "ulysses": config._ulysses_mesh.get_group()}
    return functools.partial(distributed.attention, **groups)


def _add_name(value: str) -> Any:
    """diffusers keeps the names in an enumeration, and has no public way to add one."""
    name = value.upper()
    member: Any = str.__new__(AttentionBackendName, value)
    member._name_, member._value_ = name, value
    setattr(AttentionBackendName, name, member)
    AttentionBackendName._member_map_[name] = AttentionBackendName._value2member_map_[value] = member
    AttentionBackendName._member_names_.append(name)
    return member
