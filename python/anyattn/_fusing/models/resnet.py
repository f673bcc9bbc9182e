"""The convolutional block of the UNets and of their autoencoders."""

from typing import Annotated, Any

from torch import Tensor

from anyattn._fusing import recipe
from anyattn._fusing.recipe import Part, Recipe
from anyattn._rowwise.api import group_norm


def _block(block: Any, input_tensor: Tensor, temb: Annotated[Any, recipe.optional(recipe.per_sample(2))]) -> Tensor:
    y, offset = block.conv1(_activated(input_tensor, block.norm1, None)), None
    adds_time = block.time_embedding_norm == "default" and temb is not None
    if block.time_emb_proj is not None:
        temb = block.time_emb_proj(temb if block.skip_time_act else block.nonlinearity(temb))
        offset = temb.expand(len(y), -1) if adds_time else None
    elif adds_time:
        y = y + temb
    y = _activated(y, block.norm2, offset)
    y = block.conv2(block.dropout(y))
    total: Tensor = (input_tensor if block.conv_shortcut is None else block.conv_shortcut(input_tensor)) + y
    return total if block.output_scale_factor == 1 else total / block.output_scale_factor


def _activated(x: Tensor, norm: Any, offset: Tensor | None) -> Tensor:
    x = x.contiguous() if x.is_cuda else x  # the kernel takes no other layout
    return group_norm(x, norm.num_groups, norm.weight, norm.bias, eps=norm.eps, offset=offset, activation="silu")


_NORM = Part("nn.GroupNorm", weight=recipe.is_vector, bias=recipe.is_vector)
_PLAIN = {"upsample": None, "downsample": None, "time_embedding_norm": ("default", "group").__contains__}
BLOCK = Recipe(_block, Part("ResnetBlock2D", norm1=_NORM, norm2=_NORM, nonlinearity=Part("nn.SiLU"), **_PLAIN), axes=4)
