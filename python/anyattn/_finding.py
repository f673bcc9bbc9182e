"""For `anyattn run`: finds a program's diffusers models at their first call, when it has finished setting them up."""

import sys
import weakref
from typing import Any

import torch
from torch import nn

from anyattn._fusing import fuse_blocks, install
from anyattn._graphs import capture
from anyattn._torch.private import COMPILED_MODULE, passed_over

_DENOISERS = tuple(f"diffusers.models.{folder}." for folder in ("unets", "transformers", "controlnets"))


def watch(*, fuse: bool, graphs: bool, only_if_host_bound: bool) -> None:
    """A hook on all modules would slow each of them, and keep every block from being fused."""
    base, seen = sys.modules["diffusers.models.modeling_utils"].ModelMixin, weakref.WeakSet[nn.Module]()

    if fuse:
        install()  # a model's first call may be inside a checkpoint

    def prepare(model: nn.Module) -> None:
        if any(kind.__module__.startswith(_DENOISERS) for kind in type(model).__mro__):
            seen.update(model.modules())  # a UNet has transformers inside it
            if fuse:
                weakref.finalize(model, fuse_blocks(model).close).atexit = False
            if graphs:
                capture(model, only_if_host_bound=only_if_host_bound)
        seen.add(model)

    def leave_compiled(_: nn.Module, name: str, child: nn.Module | None) -> None:
        """Preparing it at an eager call would make torch compile it again."""
        if name == COMPILED_MODULE and child is not None:
            seen.update(child.modules())

    @passed_over
    def call(model: nn.Module, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling() and model not in seen:
            prepare(model)
        return super(base, model).__call__(*arguments, **options)

    nn.modules.module.register_module_module_registration_hook(leave_compiled)
    base.__call__ = call
