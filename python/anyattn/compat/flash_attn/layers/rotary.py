"""`flash_attn.layers.rotary`."""

import torch
from torch import Tensor, nn

from anyattn.compat._common import check_rank, refuse
from anyattn.compat.flash_attn.ops.triton.rotary import apply_rotary, rotate


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    return rotate(x, cos, sin, interleaved).to(torch.result_type(x, cos))


class RotaryEmbedding(nn.Module):
    """Keeps the tables. transformers' ModernBERT derives from it, and uses the private names."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        refuse(scale_base=scale_base)
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self._cos_cached = self._sin_cached = torch.empty(0, 0, device="cpu")

    def _update_cos_sin_cache(self, seqlen: int, device: torch.device, dtype: torch.dtype) -> None:
        if seqlen > len(self._cos_cached) or (self._cos_cached.device, self._cos_cached.dtype) != (device, dtype):
            with torch.inference_mode(False):
                rates = self.base ** -(torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim)
                angles = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None] * rates
                self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int | Tensor = 0, max_seqlen: int | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates in place the queries and keys of (B, L, 3, H, D), or (B, L, H, D) and the keys of (B, L, 2, H, D)."""
        check_rank("batch, tokens, parts, heads, head size", **({"qkv": qkv} if kv is None else {"kv": kv}))
        self._update_cos_sin_cache(
            max_seqlen or qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max()), qkv.device, qkv.dtype
        )
        for x in (qkv[:, :, 0], qkv[:, :, 1]) if kv is None else (qkv, kv[:, :, 0]):
            apply_rotary_emb(x, self._cos_cached, self._sin_cached, self.interleaved, True, seqlen_offset)
        return qkv if kv is None else (qkv, kv)
