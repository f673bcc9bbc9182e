"""Wan 2.1 and 2.2. The modulation is in float32, and the residual stream keeps its dtype."""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
from torch import Tensor

from anyattn._fusing import attention, recipe, streams
from anyattn._fusing.recipe import LAYER_NORM, Part, Recipe, Tokens
from anyattn._rowwise.api import gated_add

_TEXT_TOKENS = 512  # in image-to-video, the picture's tokens come before these
_Tables = Annotated[Any, recipe.optional(recipe.pair_of(lambda table: recipe.is_tensor(table, 4)))]


def _block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: Annotated[Tensor, recipe.per_sample(3, 4)],
    rotary_emb: _Tables,
) -> Tensor:
    vectors = _vectors(block.scale_shift_table.float(), temb)
    x, y = streams.modulated(hidden_states, block.norm1, next(vectors), next(vectors), widens=False)
    y = _attend(block.attn1, y, None, rotary_emb)
    if isinstance(block.norm2, torch.nn.Identity):
        x = y = gated_add(x, next(vectors), y)
    else:
        x, y = streams.modulated(x, block.norm2, gate=next(vectors), y=y, widens=False)
    y = _attend(block.attn2, y, encoder_hidden_states, None)
    x, y = streams.modulated(streams.widened(x, y), block.norm3, next(vectors), next(vectors), y=y, widens=False)
    y = block.ffn(y)
    return gated_add(x, next(vectors), y)


def _vectors(table: Tensor, temb: Tensor) -> Iterator[Tensor]:
    """Shift, scale and gate, twice. With a timestep for each token they are large, and made as they are needed."""
    if temb.dim() == 3:
        return iter((table + temb).chunk(6, 1))
    return map(torch.add, table.unbind(1), temb.unbind(2))


def _attend(attn: Any, x: Tensor, context: Tensor | None, rotary: Any) -> Tensor:
    picture, table = None, attention.NO_TABLE
    if context is not None and attn.add_k_proj is not None:
        start = context.shape[1] - _TEXT_TOKENS
        picture, context = context[:, :start], context[:, start:]
    qkv = (attention.joined_projections if attn.fused_projections else attention.projections)(attn, x, context)
    size = qkv[0].shape[2] // attn.heads
    if rotary is not None:
        table = attention.pair_table(rotary[0][..., ::2], rotary[1][..., 1::2], size)
    qkv = attention.heads(attn, qkv, size, table, "token")
    if picture is None:
        return attention.projected_out(attn, attention.dispatched(attn, qkv, is_split=context is None))
    key, value = attention.home(attn.processor)._get_added_kv_projections(attn, picture)
    key = attention.rotated(size, (key, attn.norm_added_k, attention.NO_TABLE), across="token")
    y = attention.dispatched(attn, (qkv[0], key, value.unflatten(2, (-1, size))), is_split=False)
    return attention.projected_out(attn, attention.dispatched(attn, qkv, is_split=False) + y)


_SELF = recipe.attention("WanAttention", "WanAttnProcessor", add_k_proj=None)
_CROSS = recipe.attention("WanAttention", "WanAttnProcessor", norm_added_k=recipe.RMS_NORM.or_none())
_NORM2 = Part("FP32LayerNorm", "nn.LayerNorm", "nn.Identity", **LAYER_NORM.attributes)
BLOCK = Recipe(
    _block, Part("WanTransformerBlock", attn1=_SELF, attn2=_CROSS, norm1=LAYER_NORM, norm2=_NORM2, norm3=LAYER_NORM)
)
