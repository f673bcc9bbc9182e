"""Flux.2, whose blocks are handed their modulation."""

from typing import Annotated, Any

from torch import Tensor

from anyattn._fusing import attention, recipe, streams
from anyattn._fusing.lora import projected
from anyattn._fusing.models.flux import joint_attention
from anyattn._fusing.recipe import LAYER_NORM, CosAndSin, NoOptions, OptionalTokens, Part, Recipe, Tokens
from anyattn._rowwise.api import activate

_Modulation = Annotated[Tensor, recipe.per_sample(2, 3)]


def _vectors(block: Any, modulation: Tensor, sets: int) -> list[Tensor]:
    return [vector for three in attention.home(block).Flux2Modulation.split(modulation, sets) for vector in three]


def _feed(feed_forward: Any, x: Tensor) -> Tensor:
    y: Tensor = feed_forward.linear_out(activate(feed_forward.linear_in(x), "silu", gate="first"))
    return y


def _double(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb_mod_img: _Modulation,
    temb_mod_txt: _Modulation,
    image_rotary_emb: CosAndSin = None,
    joint_attention_kwargs: NoOptions = None,
) -> tuple[Tensor, Tensor]:
    def attend(x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        c, x = joint_attention(block.attn, x, c, image_rotary_emb)
        c = attention.added_out(block.attn, c)
        return attention.projected_out(block.attn, x), c

    for_image, for_text = iter(_vectors(block, temb_mod_img, 2)), iter(_vectors(block, temb_mod_txt, 2))
    image = streams.Stream(hidden_states, block.norm1, block.norm2, block.ff, for_image, _feed)
    text = streams.Stream(
        encoder_hidden_states, block.norm1_context, block.norm2_context, block.ff_context, for_text, _feed
    )
    x, c = streams.two_streams(image, text, attend)
    return streams.clipped(c), x


def _single(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: OptionalTokens,
    temb_mod: _Modulation,
    image_rotary_emb: CosAndSin = None,
    joint_attention_kwargs: NoOptions = None,
    split_hidden_states: Annotated[bool, lambda value, _: not value] = False,
    text_seq_len: Any = None,
) -> Tensor:
    x = hidden_states if encoder_hidden_states is None else streams.joined(encoder_hidden_states, hidden_states)
    shift, scale, gate = _vectors(block, temb_mod, 1)
    x, hidden = streams.modulated(x, block.norm, shift, scale)
    hidden = _attention_and_mlp(block.attn, hidden, image_rotary_emb)
    return streams.clipped(streams.added(x, gate, projected(block.attn.to_out, hidden)))


def _attention_and_mlp(attn: Any, x: Tensor, rotary: Any) -> Tensor:
    x, mlp_width = projected(attn.to_qkv_mlp_proj, x), attn.mlp_hidden_dim * attn.mlp_mult_factor
    width = x.shape[2] * attn.inner_dim // (3 * attn.inner_dim + mlp_width)  # tensor parallelism leaves a share
    *qkv, hidden = x.split_with_sizes([width, width, width, x.shape[2] - 3 * width], 2)
    table = attention.doubled_table(rotary, x, attn.head_dim)
    attended = attention.dispatched(attn, attention.heads(attn, qkv, attn.head_dim, table))
    return streams.activated_behind(attended, hidden, "silu", "first")


_FEED = Part("Flux2FeedForward", act_fn=recipe.SWIGLU)
_JOINT = recipe.attention("Flux2Attention", "Flux2AttnProcessor", is_joint=True, added_kv_proj_dim=bool)
_PARALLEL = recipe.attention("Flux2ParallelSelfAttention", "Flux2ParallelSelfAttnProcessor", mlp_act_fn=recipe.SWIGLU)
_NORMS: dict[str, Any] = dict.fromkeys(("norm1", "norm1_context", "norm2", "norm2_context"), LAYER_NORM)
DOUBLE = Recipe(_double, Part("Flux2TransformerBlock", attn=_JOINT, ff=_FEED, ff_context=_FEED, **_NORMS))
SINGLE = Recipe(_single, Part("Flux2SingleTransformerBlock", attn=_PARALLEL, norm=LAYER_NORM))
