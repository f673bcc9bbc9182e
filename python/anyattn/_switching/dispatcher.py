"""Catches SDPA in torch's dispatcher: references bound earlier, torch._C._nn, torch.ops.aten and callers in C++."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from anyattn._switching.function import belongs_to_torch, scaled_dot_product_attention
from anyattn._switching.route import current_route

OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
# Torch's own kernel is a composite one. These keys go before it, and leave it in reach.
_KEYS = [prefix + device for device in ("CPU", "CUDA", "MPS", "XPU") for prefix in ("", "Autograd")]


def install(undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(OPERATOR._dispatch_cache.clear)
    undo.callback(library._destroy)
    for key in _KEYS:
        # An entry here is another library's kernel, which torch would warn about and we could not call.
        if not torch._C._dispatch_has_kernel_for_dispatch_key(OPERATOR.name(), key):
            library.impl(OPERATOR, _kernel, key)
    OPERATOR._dispatch_cache.clear()


def _kernel(query: Tensor, *arguments: Any, **options: Any) -> Any:
    # A graph traced with fake tensors may be cached on disk under a key that knows nothing of the route.
    tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None or hasattr(
        query, "fake_mode"
    )
    if current_route() is None or tracing or belongs_to_torch(query):
        return OPERATOR._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, query, *arguments, **options)
    return scaled_dot_product_attention(query, *arguments, **options)
