"""Stable Diffusion 3 and 3.5. Some blocks have a second attention, and the last gives no text."""

from typing import Any

from torch import Tensor

from anyattn._fusing import attention, recipe, streams
from anyattn._fusing.recipe import LAYER_NORM, Embedding, NoOptions, Part, Recipe, Tokens


def _block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: Embedding,
    joint_attention_kwargs: NoOptions = None,
) -> tuple[Tensor | None, Tensor]:
    vectors, ada_norm = streams.vectors(block.norm1, temb, 9 if block.use_dual_attention else 6), block.norm1_context
    x, y = streams.modulated(hidden_states, block.norm1.norm, *vectors[:2])
    if block.context_pre_only:
        embedding = ada_norm.silu(temb).to(encoder_hidden_states.dtype)
        scale, shift = ada_norm.linear(embedding).unsqueeze(1).chunk(2, -1)
        c, c_y = streams.modulated(encoder_hidden_states, ada_norm.norm, shift, scale)
    else:
        text = streams.ada_stream(encoder_hidden_states, temb, ada_norm, block.norm2_context, block.ff_context)
        c, c_y = text.start()
    y, c_y = _joint_attention(block.attn, y, c_y)
    gate = vectors[2]
    if block.use_dual_attention:
        x, second = streams.modulated(x, block.norm1.norm, *vectors[6:8])
        x, y = streams.added(x, gate, y), second
        del second
        gate, y = vectors[8], attention.plain_attention(block.attn2, y)
    image = streams.Stream(hidden_states, block.norm1.norm, block.norm2, block.ff, iter((gate, *vectors[3:6])))
    x, y = image.add(x, y)
    if block.context_pre_only:
        return None, image.finish(x, y)
    c, c_y = text.add(c, c_y)
    return streams.finish_both(image, (x, y), text, (c, c_y))[::-1]


def _joint_attention(attn: Any, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    lengths = [x.shape[1], c.shape[1]]
    image, text = attention.projections(attn, x), attention.added_projections(attn, c)
    size = image[1].shape[2] // attn.heads
    qkv = attention.joint_heads(attn, image, text, size, [attention.NO_TABLE] * 2, is_text_first=False)
    x, c = attention.through_sdpa(attn, qkv).split_with_sizes(lengths, 1)
    c = c if attn.context_pre_only else attention.added_out(attn, c)
    return attention.projected_out(attn, x), c


_ADA_NORMS = "AdaLayerNormZero", "SD35AdaLayerNormZeroX", "AdaLayerNormContinuous"
_PARTS: dict[str, Any] = {
    "attn": recipe.attention("Attention", "JointAttnProcessor2_0", is_joint=True),
    "attn2": recipe.attention("Attention", "JointAttnProcessor2_0").or_none(),
    "norm1": Part(*_ADA_NORMS[:2], emb=None, norm=LAYER_NORM),
    "norm1_context": Part(*_ADA_NORMS[::2], emb=None, norm=LAYER_NORM),
    "norm2": LAYER_NORM,
    "norm2_context": LAYER_NORM.or_none(),
}
BLOCK = Recipe(_block, Part("JointTransformerBlock", _chunk_size=None, **_PARTS))
