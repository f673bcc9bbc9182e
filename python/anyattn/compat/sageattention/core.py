"""SageAttention's functions. Each allows 8 bits, unless `anyattn.enable` names a precision.

People assign `sageattn` over torch's attention, so SDPA's keywords work too. SageAttention itself discards them.
"""

from typing import Any

import torch
from torch import Tensor

from anyattn import attention

from .._common import BATCHED, PACKED, attend, check_flags, check_rank, enabled_options

# These tune how SageAttention's kernels round, and do not change the function computed. Our planner decides that.
_TUNING = frozenset(("pv_accum_dtype", "qk_quant_gran", "quantization_backend", "smooth_k", "smooth_v"))
_SDPA = frozenset(("dropout_p", "enable_gqa", "scale"))


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    """Attention over (B, H, L, D), or (B, L, H, D) with "NHD". ComfyUI looks for `attn_mask` by name.

    It allows FP8 values, which SageAttention's takes on every card that has them.
    """
    return _attend("int8_fp8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **options)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """As `sageattn`, without FP8."""
    return _attend("int8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **options)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """As `sageattn`, without FP8."""
    return _attend("int8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **options)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """As `sageattn`."""
    return _attend("int8_fp8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **options)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """As `sageattn`."""
    return _attend("int8_fp8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **options)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **options: Any,
) -> Tensor:
    """Sequences packed into (tokens, heads, D), as in `anyattn.attention_varlen`."""
    if options.pop("attn_mask", None) is not None:
        raise NotImplementedError("attn_mask is given, but packed sequences take no mask")
    check_rank(PACKED, q=q, k=k, v=v)
    options = _read_options(is_causal, sm_scale, options)
    return attend(q, k, v, starts=(cu_seqlens_q, cu_seqlens_k), precision="int8", **options)[0]


def get_cuda_arch_versions() -> list[str]:
    """Such as ["sm90"]: one for each GPU."""
    return ["sm{}{}".format(*torch.cuda.get_device_capability(index)) for index in range(torch.cuda.device_count())]


def _attend(
    precision: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str,
    is_causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    if not isinstance(layout, str) or layout not in ("HND", "NHD"):
        raise ValueError(f'tensor_layout is {layout!r}; it must be "HND" or "NHD". Pass attn_mask by keyword')
    options = _read_options(is_causal, sm_scale, options)
    check_flags(return_lse=return_lse)
    if layout == "NHD":
        check_rank(BATCHED, q=q, k=k, v=v)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    options.update(enabled_options(precision), return_lse=bool(return_lse), enable_gqa=True)
    result = attention(q, k, v, attn_mask, **options)
    output, lse = result if return_lse else (result, None)
    output = (output.transpose(1, 2) if layout == "NHD" else output).contiguous()
    return (output, lse) if return_lse else output


def _read_options(is_causal: bool, sm_scale: float | None, options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if name not in _SDPA and name not in _TUNING:
            raise TypeError(f"{name} is an argument of neither SageAttention nor scaled_dot_product_attention")
    check_flags(is_causal=is_causal)
    scale = options.get("scale")
    if scale is not None and sm_scale is not None and scale != sm_scale:
        raise ValueError(f"sm_scale is {sm_scale} but scale is {scale}; pass one of them")
    scale = sm_scale if scale is None else scale
    return {"dropout_p": options.get("dropout_p", 0.0), "is_causal": bool(is_causal), "scale": scale}
