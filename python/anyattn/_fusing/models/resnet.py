"""The convolutional block of the UNets and of their autoencoders."""

from typing import Annotated, Any

from torch import Tensor

from anyattn._fusing import recipe
from anyattn._fusing.recipe import Part, Recipe
from anyattn._rowwise.api import group_norm


def _block(
    block: Any,
    input_tensor: Annotated[Tensor, lambda x, _: x.is_contiguous()],
    temb: Annotated[Tensor | None, recipe.optional(recipe.per_sample(2))],
) -> Tensor:
    y = block.conv1(_activated(input_tensor, block.norm1, None))
    if block.time_emb_proj is not None:
        offset = block.time_emb_proj(temb if block.skip_time_act else block.nonlinearity(temb)).expand(len(y), -1)
    else:
        y, offset = y if temb is None else y + temb, None
    y = _activated(y.contiguous(), block.norm2, offset)
    y = block.conv2(block.dropout(y))
    total: Tensor = (input_tensor if block.conv_shortcut is None else block.conv_shortcut(input_tensor)) + y
    return total if block.output_scale_factor == 1 else total / block.output_scale_factor


def _activated(x: Tensor, norm: Any, offset: Tensor | None) -> Tensor:
    return group_norm(x, norm.num_groups, norm.weight, norm.bias, eps=norm.eps, offset=offset, activation="silu")


_NORM = Part("nn.GroupNorm", weight=recipe.is_vector, bias=recipe.is_vector)
_PLAIN = {"upsample": None, "downsample": None, "time_embedding_norm": "default"}
BLOCK = Recipe(_block, Part("ResnetBlock2D", norm1=_NORM, norm2=_NORM, nonlinearity=Part("nn.SiLU"), **_PLAIN), axes=4)
