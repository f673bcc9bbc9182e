"""HunyuanVideo, whose text follows the video and is not rotated."""

from typing import Any

from torch import Tensor

from anyattn._fusing import attention, recipe, streams
from anyattn._fusing.models import flux
from anyattn._fusing.recipe import CosAndSin, Embedding, Part, Recipe, Tokens


def _double(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: Embedding,
    attention_mask: Any = None,
    freqs_cis: CosAndSin = None,
    unused_embedding: Any = None,
    unused_length: Any = None,
) -> tuple[Tensor, Tensor]:
    def attend(x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        attn, lengths = block.attn, [x.shape[1], c.shape[1]]
        video, text = attention.projections(attn, x), attention.added_projections(attn, c)
        size = video[0].shape[2] // attn.heads
        tables = attention.doubled_table(freqs_cis, x, size), attention.NO_TABLE
        qkv = attention.joint_heads(attn, video, text, size, tables, is_text_first=False)
        x, c = attention.dispatched(attn, qkv, attention_mask).split_with_sizes(lengths, 1)
        return attention.projected_out(attn, x), attn.to_add_out(c.contiguous())

    video = streams.ada_stream(hidden_states, temb, block.norm1, block.norm2, block.ff)
    text = streams.ada_stream(encoder_hidden_states, temb, block.norm1_context, block.norm2_context, block.ff_context)
    return streams.two_streams(video, text, attend)


def _single(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: Embedding,
    attention_mask: Any = None,
    image_rotary_emb: CosAndSin = None,
    unused_embedding: Any = None,
    unused_length: Any = None,
) -> tuple[Tensor, Tensor]:
    attn, lengths = block.attn, [hidden_states.shape[1], encoder_hidden_states.shape[1]]

    def rotated(x: Tensor, norm: Any, size: int) -> Tensor:
        video, text = x.split_with_sizes(lengths, 1)
        table = attention.doubled_table(image_rotary_emb, x, size)
        return attention.rotated(size, (video, norm, table), (text, norm, attention.NO_TABLE))

    def attend(x: Tensor) -> Tensor:
        query, key, value = attention.projections(attn, x)
        size = query.shape[2] // attn.heads
        query = rotated(query, attn.norm_q, size)
        key = rotated(key, attn.norm_k, size)
        return attention.dispatched(attn, (query, key, value.unflatten(2, (-1, size))), attention_mask)

    x = flux.parallel_block(block, streams.joined(hidden_states, encoder_hidden_states), temb, attend)
    return streams.parted(x, lengths[0])


_PROCESSOR = "HunyuanVideoAttnProcessor2_0"
_JOINT = recipe.attention("Attention", _PROCESSOR, is_joint=True, add_q_proj=bool, to_out=bool, to_add_out=bool)
_ALONE = recipe.attention("Attention", _PROCESSOR, add_q_proj=None, to_out=None, to_add_out=None)
DOUBLE = Recipe(_double, Part("HunyuanVideoTransformerBlock", attn=_JOINT, **flux.DOUBLE_NORMS))
SINGLE = Recipe(_single, Part("HunyuanVideoSingleTransformerBlock", attn=_ALONE, **flux.PARALLEL_PARTS))
