"""The transformer block of the UNets and of PixArt."""

from typing import Annotated, Any

from torch import Tensor

from anyattn._fusing import attention, recipe, streams
from anyattn._fusing.recipe import LAYER_NORM, NoOptions, OptionalTokens, Part, Recipe, Tokens
from anyattn._rowwise.api import activate

_Mask = Annotated[Tensor | None, recipe.optional(lambda mask, _: recipe.is_tensor(mask, 3))]


def _block(
    block: Any,
    hidden_states: Tokens,
    attention_mask: _Mask = None,
    encoder_hidden_states: OptionalTokens = None,
    encoder_attention_mask: _Mask = None,
    timestep: Any = None,
    cross_attention_kwargs: NoOptions = None,
    class_labels: Any = None,
    added_cond_kwargs: Any = None,
) -> Tensor:
    is_pixart = block.norm_type == "ada_norm_single"
    vectors: Any = (None,) * 6
    if is_pixart:
        vectors = (block.scale_shift_table + timestep.reshape(len(hidden_states), 6, -1)).chunk(6, 1)
    x, y = streams.modulated(hidden_states, block.norm1, *vectors[:2])
    y = _attend(block.attn1, y, encoder_hidden_states if block.only_cross_attention else None, attention_mask)
    gate = vectors[2]
    if block.attn2 is not None:
        x, y = (streams.added(x, gate, y),) * 2 if is_pixart else streams.modulated(x, block.norm2, y=y)
        gate, y = None, _attend(block.attn2, y, encoder_hidden_states, encoder_attention_mask)
    x, y = streams.modulated(x, block.norm2 if is_pixart else block.norm3, *vectors[3:5], gate=gate, y=y)
    first, *layers = block.ff.net
    y = activate(first.proj(y), "gelu", gate="second") if type(first).__name__ == "GEGLU" else first(y)
    for layer in layers:
        y = layer(y)
    return streams.added(x, vectors[5], y)


def _attend(attn: Any, x: Tensor, context: Tensor | None, mask: Tensor | None) -> Tensor:
    batch, keys, _ = (x if context is None else context).shape
    if mask is not None and mask.shape[::2] == (batch, keys):
        mask = mask.unsqueeze(1)  # diffusers would copy it for each head
    elif mask is not None:
        mask = attn.prepare_attention_mask(mask, keys, batch).unflatten(0, (batch, attn.heads))
    return attention.plain_attention(attn, x, context, mask)


_ABSENT: dict[str, Any] = dict.fromkeys(("spatial_norm", "group_norm", "norm_cross"))
_ATTENTION = recipe.attention(
    "Attention", "AttnProcessor2_0", residual_connection=False, rescale_output_factor=1, **_ABSENT
)
_FIRST_LAYER: dict[str, Any] = {"0": Part("GEGLU", "GELU")}
_PARTS: dict[str, Any] = {
    "norm_type": ("layer_norm", "ada_norm_single").__contains__,
    "attn1": _ATTENTION,
    "attn2": _ATTENTION.or_none(),
    "ff": Part("FeedForward", net=Part("nn.ModuleList", **_FIRST_LAYER)),
    "norm1": LAYER_NORM,
    "norm2": LAYER_NORM.or_none(),
    "norm3": LAYER_NORM.or_none(),
}
BLOCK = Recipe(_block, Part("BasicTransformerBlock", pos_embed=None, _chunk_size=None, **_PARTS))
