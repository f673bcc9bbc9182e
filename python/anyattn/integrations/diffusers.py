"""anyattn for diffusers: named attention back ends, and a switch for one model or pipeline."""

import fnmatch
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor, nn

from anyattn import attention
from anyattn._fusing import fuse_blocks
from anyattn._graphs import capture
from anyattn._native import PRECISIONS
from anyattn._scalars import read_flag
from anyattn._stats import say
from anyattn._switching.enable import install, open_block, read_settings
from anyattn._switching.hook import forced
from anyattn._switching.settings import Block, Settings, current

__all__ = ["register", "switch"]


@functools.cache
def register() -> None:
    """Adds "anyattn", "anyattn_int8" and "anyattn_int8_fp8" to the names that `set_attention_backend` takes."""
    has_parallelism = hasattr(_AttentionBackendRegistry, "_supports_context_parallel")
    traits = {"supports_context_parallel": True} if has_parallelism else {}
    for precision in PRECISIONS:
        member = _add_name("anyattn" if precision == "exact" else f"anyattn_{precision}")
        _AttentionBackendRegistry.register(member, **traits)(_backend(Settings(precision)))


def switch(
    target: Any,
    precision: str | Mapping[str, str] | None = None,
    *,
    backend: str | None = None,
    fuse: bool = False,
    graphs: bool = False,
) -> ExitStack:
    """Sends the SDPA calls inside one model, or inside all models of a pipeline, to anyattn. No others are affected.

    It takes effect at once. Closing the result, or the end of its `with` block, undoes it.

    Args:
        precision: For all layers, or by module: {"transformer": "int8", "*.transformer_blocks.0": "exact"}. A name or
            pattern covers the modules inside it too, the last match wins, and layers with no match are exact.
        backend: As for `anyattn.attention`.
        fuse: Runs the norms, rotations and modulation of the blocks with anyattn's row-wise operators. A
            block that has been changed in any way that they could miss runs as before, and says why.
        graphs: Replays the model, or a pipeline's denoisers, from CUDA graphs.
    """
    fuse, graphs = read_flag("fuse", fuse), read_flag("graphs", graphs)
    given = precision if isinstance(precision, Mapping) else {"*": precision}
    rules = {pattern: read_settings(choice or "exact", backend) for pattern, choice in given.items()}
    models = _models(target).items()
    modules = {name: module for prefix, model in models for name, module in model.named_modules(prefix=prefix)}
    for pattern in rules:
        if not any(_covers(pattern, name) for name in modules):
            raise ValueError(f"precision names {pattern!r}, which is no module of {type(target).__name__}")
    unmatched = read_settings("exact", backend)
    scope = {
        module: next((rule for pattern, rule in reversed(rules.items()) if _covers(pattern, name)), unmatched)
        for name, module in modules.items()
    }
    for encoder in modules.values():
        if hasattr(encoder, "set_attn_implementation"):
            scope |= dict.fromkeys(encoder.modules(), Settings("exact"))
    kinds = [type(getattr(module, "processor", None)).__name__ for module in modules.values()]
    if sliced := [kind for kind in kinds if kind.startswith("Sliced")]:
        message = f"{len(sliced)} layer(s) use {sliced[0]}, which never calls SDPA; turn attention slicing off"
        warnings.warn(message, stacklevel=2)

    _serve_context_parallelism()
    block = Block(None, scope)
    with open_block(block) as undo:
        if fuse:
            undo.enter_context(fuse_blocks(*_models(target).values()))
        for denoiser in _denoisers(target) if graphs else ():
            undo.enter_context(capture(denoiser))
        # It runs once: when the switch is closed, or else at exit.
        undo.callback(weakref.finalize(switch, _say_if_unused, block, type(target).__name__))
        return undo.pop_all()


def _say_if_unused(block: Block, name: str) -> None:
    if not block.was_used:
        say(f"no attention call arrived from the switched {name}. If it ran, its processors do not call torch's SDPA")


def _models(target: Any) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return {"": target}
    if not hasattr(target, "components"):
        raise TypeError(f"switch takes a model or a pipeline, not a {type(target).__name__}")
    return {name: part for name, part in target.components.items() if isinstance(part, nn.Module)}


def _denoisers(target: Any) -> list[nn.Module]:
    models = _models(target).items()
    if not (found := [model for name, model in models if not name or "unet" in name or "transformer" in name]):
        raise ValueError(f"{type(target).__name__} has no unet or transformer; give graphs=True the model itself")
    return found


def _covers(pattern: str, name: str) -> bool:
    name = name.replace("_orig_mod.", "")  # torch.compile's wrapper
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def _backend(settings: Settings) -> Callable[..., Any]:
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
        arguments = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_mask, dropout_p, is_causal
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        if _parallel_config is None and not return_lse and torch.overrides.has_torch_function(arguments[:3]):
            return _through_sdpa(settings, *arguments, **options).transpose(1, 2)
        run: Any = attention if _parallel_config is None else _across_ranks(_parallel_config.context_parallel_config)
        result = run(*arguments, return_lse=return_lse, **options, **settings.over(current()).options())
        return (result[0].transpose(1, 2), result[1].transpose(1, 2)) if return_lse else result.transpose(1, 2)

    install()
    return attend


def _through_sdpa(settings: Settings, *arguments: Any, **options: Any) -> Tensor:
    """Perturbed-attention guidance and others intercept torch's function with a mode."""
    if torch.compiler.is_compiling():
        return nn.functional.scaled_dot_product_attention(*arguments, **options)
    with forced(settings.over(current())):
        return nn.functional.scaled_dot_product_attention(*arguments, **options)


@functools.cache
def _serve_context_parallelism() -> None:
    """diffusers' default back end has no ring, and its Ulysses calls SDPA again in the backward, outside the model."""
    backends = _AttentionBackendRegistry._backends
    native, ours = backends[AttentionBackendName.NATIVE], _backend(Settings())

    @torch.compiler.disable  # type: ignore[misc, untyped-decorator, unused-ignore]
    def split(*arguments: Any, **options: Any) -> Any:
        return (native if current() is None else ours)(*arguments, **options)

    @functools.wraps(native)
    def attend(*arguments: Any, **options: Any) -> Any:
        config = options.get("_parallel_config")
        if config is None or (torch.compiler.is_compiling() and config.context_parallel_config.ring_degree == 1):
            return native(*arguments, **options)
        return split(*arguments, **options)

    backends[AttentionBackendName.NATIVE] = attend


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
