"""Flux.1."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from anyattn._fusing import attention, recipe, streams
from anyattn._fusing.recipe import CosAndSin, Embedding, NoOptions, Part, Recipe, Tokens


def _double(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: Embedding,
    image_rotary_emb: CosAndSin = None,
    joint_attention_kwargs: NoOptions = None,
) -> tuple[Tensor, Tensor]:
    def attend(x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        c, x = joint_attention(block.attn, x, c, image_rotary_emb)
        return attention.projected_out(block.attn, x), attention.added_out(block.attn, c)

    image = streams.ada_stream(hidden_states, temb, block.norm1, block.norm2, block.ff)
    text = streams.ada_stream(encoder_hidden_states, temb, block.norm1_context, block.norm2_context, block.ff_context)
    x, c = streams.two_streams(image, text, attend)
    return streams.clipped(c), x


def joint_attention(attn: Any, x: Tensor, c: Tensor, rotary: Any) -> Sequence[Tensor]:
    """The text's result and the image's, before their projections."""
    lengths, size = [c.shape[1], x.shape[1]], attn.head_dim
    tables = attention.split_table(attention.doubled_table(rotary, x, size), lengths)
    if attn.fused_projections:
        text = attention.joined_projections(attn, x, c)
        image = [text.pop(0) for _ in range(3)]
    else:
        image, text = attention.projections(attn, x), attention.added_projections(attn, c)
    qkv = attention.joint_heads(attn, image, text, size, tables, is_text_first=True)
    return attention.dispatched(attn, qkv).split_with_sizes(lengths, 1)


def _single(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: Embedding,
    image_rotary_emb: CosAndSin = None,
    joint_attention_kwargs: NoOptions = None,
) -> tuple[Tensor, Tensor]:
    def attend(x: Tensor) -> Tensor:
        attn = block.attn
        qkv = (attention.joined_projections if attn.fused_projections else attention.projections)(attn, x, None)
        table = attention.doubled_table(image_rotary_emb, x, attn.head_dim)
        return attention.dispatched(attn, attention.heads(attn, qkv, attn.head_dim, table))

    x = streams.joined(encoder_hidden_states, hidden_states)
    x = parallel_block(block, x, iter(streams.vectors(block.norm, temb, 3)), attend)
    return streams.parted(streams.clipped(x), encoder_hidden_states.shape[1])


def parallel_block(block: Any, x: Tensor, vectors: Iterator[Tensor], attend: Callable[[Tensor], Tensor]) -> Tensor:
    """Attention beside the MLP, with one projection after both."""
    x, normed = streams.modulated(x, block.norm.norm, next(vectors), next(vectors))
    if streams.may_move(block.proj_mlp):  # its large gradient is then freed before attention's backward
        hidden = streams.activated_behind(attend(normed), block.proj_mlp(normed), "gelu_tanh")
    else:
        hidden = block.proj_mlp(normed)
        hidden = streams.activated_behind(attend(normed), hidden, "gelu_tanh")
    hidden = block.proj_out(hidden)
    return streams.added(x, next(vectors), hidden)


DOUBLE_NORMS: dict[str, Any] = {
    "norm1": recipe.ADA_NORM, "norm1_context": recipe.ADA_NORM,
    "norm2": recipe.LAYER_NORM, "norm2_context": recipe.LAYER_NORM,
}  # fmt: skip
PARALLEL_PARTS: dict[str, Any] = {
    "norm": Part("AdaLayerNormZeroSingle", norm=recipe.LAYER_NORM),
    "act_mlp": Part("nn.GELU", approximate="tanh"),
}
_JOINT = recipe.attention("FluxAttention", "FluxAttnProcessor", is_joint=True, added_kv_proj_dim=bool)
_ALONE = recipe.attention("FluxAttention", "FluxAttnProcessor", added_kv_proj_dim=None)
DOUBLE = Recipe(_double, Part("FluxTransformerBlock", attn=_JOINT, **DOUBLE_NORMS))
SINGLE = Recipe(_single, Part("FluxSingleTransformerBlock", attn=_ALONE, **PARALLEL_PARTS))
