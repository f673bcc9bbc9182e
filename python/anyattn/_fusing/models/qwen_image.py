"""Qwen-Image, and the editing models whose reference tokens have a timestep of their own."""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
from torch import Tensor

from anyattn._fusing import attention, recipe, streams
from anyattn._fusing.recipe import LAYER_NORM, NoOptions, Part, Recipe, Tokens, is_tensor, optional

_ForEachToken = Annotated[Tensor | None, optional(recipe.per_sample(2))]
_Tables = Annotated[Any, optional(recipe.pair_of(lambda table: is_tensor(table, 2) and table.is_complex()))]


def _block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    encoder_hidden_states_mask: Annotated[_ForEachToken, optional(lambda mask, _: mask.dtype == torch.bool)],
    temb: Annotated[Tensor, lambda value, x: is_tensor(value, 2) and len(value) in (1, len(x), 2 * len(x))],
    image_rotary_emb: _Tables = None,
    joint_attention_kwargs: NoOptions = None,
    modulate_index: _ForEachToken = None,
) -> tuple[Tensor, Tensor]:
    def attend(x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        attn, lengths, mask = block.attn, [c.shape[1], x.shape[1]], encoder_hidden_states_mask
        if mask is not None:
            mask = torch.nn.functional.pad(mask, (0, lengths[1]), value=True)[:, None, None]
        size = attn.inner_dim // attn.heads
        tables = [attention.complex_table(table, size) for table in reversed(image_rotary_emb or (None, None))]
        image, text = attention.projections(attn, x), attention.added_projections(attn, c)
        qkv = attention.joint_heads(attn, image, text, size, tables, is_text_first=True)
        c, x = attention.dispatched(attn, qkv, mask).split_with_sizes(lengths, 1)
        return attention.projected_out(attn, x), attention.added_out(attn, c)

    for_image = _vectors(block.img_mod(temb), modulate_index)
    for_text = _vectors(block.txt_mod(temb.chunk(2)[0] if block.zero_cond_t else temb), None)
    image = streams.Stream(hidden_states, block.img_norm1, block.img_norm2, block.img_mlp, for_image)
    text = streams.Stream(encoder_hidden_states, block.txt_norm1, block.txt_norm2, block.txt_mlp, for_text)
    x, c = streams.two_streams(image, text, attend)
    return streams.clipped(c), streams.clipped(x)


def _vectors(modulation: Tensor, index: Tensor | None) -> Iterator[Tensor]:
    vectors = modulation.unsqueeze(1).chunk(6, -1)
    if index is None:
        return iter(vectors)
    is_target = index.unsqueeze(-1) == 0
    return (torch.where(is_target, target, other) for target, other in (it.chunk(2) for it in vectors))


_JOINT = recipe.attention("Attention", "QwenDoubleStreamAttnProcessor2_0", is_joint=True)
_NORMS: dict[str, Any] = dict.fromkeys(("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"), LAYER_NORM)
BLOCK = Recipe(_block, Part("QwenImageTransformerBlock", attn=_JOINT, **_NORMS))
