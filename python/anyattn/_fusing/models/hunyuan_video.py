"""HunyuanVideo, whose text follows the video and is not rotated.

In image-to-video, the first frame has its own timestep.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
from torch import Tensor

from anyattn._fusing import attention, recipe, streams
from anyattn._fusing.models import flux
from anyattn._fusing.recipe import CosAndSin, Embedding, Part, Recipe, Tokens

_Embedding = Annotated[Any, recipe.optional(recipe.per_sample(2))]
_Length = Annotated[Any, recipe.optional(lambda length, x: type(length) is int and 0 <= length <= x.shape[1])]


def _vectors(ada_norm: Any, count: int, x: Tensor, temb: Tensor, first_temb: Tensor, first: int) -> Iterator[Tensor]:
    vectors = streams.vectors(ada_norm, temb, count)
    if "TokenReplace" not in type(ada_norm).__name__:
        return iter(vectors)
    both = zip(streams.vectors(ada_norm, first_temb, count), vectors, strict=True)
    return (torch.cat([a.expand(len(x), first, -1), b.expand(len(x), x.shape[1] - first, -1)], 1) for a, b in both)


def _double(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: Embedding,
    attention_mask: Any = None,
    freqs_cis: CosAndSin = None,
    token_replace_emb: _Embedding = None,
    num_tokens: _Length = None,
) -> tuple[Tensor, Tensor]:
    def attend(x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        attn, lengths = block.attn, [x.shape[1], c.shape[1]]
        video, text = attention.projections(attn, x), attention.added_projections(attn, c)
        size = video[0].shape[2] // attn.heads
        tables = attention.doubled_table(freqs_cis, x, size), attention.NO_TABLE
        qkv = attention.joint_heads(attn, video, text, size, tables, is_text_first=False)
        x, c = attention.dispatched(attn, qkv, attention_mask).split_with_sizes(lengths, 1)
        return attention.projected_out(attn, x), attention.added_out(attn, c)

    vectors = _vectors(block.norm1, 6, hidden_states, temb, token_replace_emb, num_tokens)
    video = streams.Stream(hidden_states, block.norm1.norm, block.norm2, block.ff, vectors)
    text = streams.ada_stream(encoder_hidden_states, temb, block.norm1_context, block.norm2_context, block.ff_context)
    return streams.two_streams(video, text, attend)


def _single(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: Embedding,
    attention_mask: Any = None,
    image_rotary_emb: CosAndSin = None,
    token_replace_emb: _Embedding = None,
    num_tokens: _Length = None,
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

    x = streams.joined(hidden_states, encoder_hidden_states)
    x = flux.parallel_block(block, x, _vectors(block.norm, 3, x, temb, token_replace_emb, num_tokens), attend)
    return streams.parted(x, lengths[0])


_PROCESSOR = "HunyuanVideoAttnProcessor2_0"
_JOINT = recipe.attention("Attention", _PROCESSOR, is_joint=True, add_q_proj=bool, to_out=bool, to_add_out=bool)
_ALONE = recipe.attention("Attention", _PROCESSOR, add_q_proj=None, to_out=None, to_add_out=None)
DOUBLE = Recipe(_double, Part("HunyuanVideoTransformerBlock", attn=_JOINT, **flux.DOUBLE_NORMS))
SINGLE = Recipe(_single, Part("HunyuanVideoSingleTransformerBlock", attn=_ALONE, **flux.PARALLEL_PARTS))

_REPLACE = "HunyuanVideoTokenReplace"
_NORMS = flux.DOUBLE_NORMS | {"norm1": Part(f"{_REPLACE}AdaLayerNormZero", norm=recipe.LAYER_NORM)}
_PARTS = flux.PARALLEL_PARTS | {"norm": Part(f"{_REPLACE}AdaLayerNormZeroSingle", norm=recipe.LAYER_NORM)}
REPLACING_DOUBLE = Recipe(_double, Part(f"{_REPLACE}TransformerBlock", attn=_JOINT, **_NORMS))
REPLACING_SINGLE = Recipe(_single, Part(f"{_REPLACE}SingleTransformerBlock", attn=_ALONE, **_PARTS))
