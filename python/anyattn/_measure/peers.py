"""The attention that anyattn is timed beside: PyTorch's back ends, each on its own, and other packages."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyattn._measure.cases import Attention, Case
from anyattn._measure.packages import PACKAGES

PEERS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
TORCH_DEFAULT = "torch"
DEFAULT_PEERS = {"cuda": ("cudnn", "flash", "efficient"), "cpu": ("flash", "math")}

# On a CPU, running out of memory kills the process instead of raising, so the math back end gets a fixed allowance.
_CPU_MATH_BYTES = 4 << 30


class RefusedError(RuntimeError):
    """The back end does not take this call."""


def peer_attention(name: str) -> Attention:
    """One of PACKAGES, or torch's scaled_dot_product_attention, held to one back end unless `name` is TORCH_DEFAULT."""
    if name in PACKAGES:
        return _package_attention(name)
    if name == TORCH_DEFAULT:
        return torch.nn.functional.scaled_dot_product_attention
    if name not in PEERS:
        raise ValueError(f"no peer is named {name!r}; there are {', '.join([TORCH_DEFAULT, *PEERS, *PACKAGES])}")

    def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        with sdpa_kernel(PEERS[name]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a refusal comes with a warning for each back end that is switched off
            try:
                return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)
            except RuntimeError as error:
                if "No available kernel" in str(error) or "No viable backend" in str(error):
                    raise RefusedError(str(error)) from None
                raise

    return attention


def _package_attention(name: str) -> Attention:
    load = functools.cache(PACKAGES[name])

    def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        mask = options.get("attn_mask")
        if options.keys() - {"attn_mask", "is_causal"} or (mask is not None and mask.shape[1:3] != (1, 1)):
            raise RefusedError("it is not timed with a dense mask, grouped heads or dropout")
        try:
            return load()(query, key, value, **options)
        except ImportError as error:
            raise RuntimeError(f"it is not installed: {error}") from None
        except (AssertionError, NotImplementedError) as error:
            raise RefusedError(str(error)) from None

    return attention


def fits(name: str, case: Case, device: torch.device) -> bool:
    """The math back end holds about five float32 arrays of all the scores."""
    if name != "math":
        return True
    room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _CPU_MATH_BYTES
    return 5 * 4 * case.batch * case.heads * case.queries * case.keys <= room
