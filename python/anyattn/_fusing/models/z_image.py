"""Z-Image, which has an RMS norm before and after each branch."""

from collections.abc import Iterator
from itertools import repeat
from typing import Annotated, Any

import torch
from torch import Tensor

from anyattn._fusing import attention, recipe, streams
from anyattn._fusing.recipe import Part, Recipe, Tokens, optional
from anyattn._rowwise.api import add_modulate, modulate

_Rows = Annotated[Tensor | None, optional(recipe.per_sample(2))]
_Table = Annotated[Tensor | None, optional(lambda table, _: recipe.is_tensor(table, 3) and table.is_complex())]


def _block(
    block: Any,
    x: Tokens,
    attn_mask: Any,
    freqs_cis: _Table,
    adaln_input: _Rows = None,
    noise_mask: _Rows = None,
    adaln_noisy: _Rows = None,
    adaln_clean: _Rows = None,
) -> Tensor:
    vectors: Iterator[Tensor | None] = repeat(None)
    if block.modulation and noise_mask is None:
        vectors = _vectors(block, adaln_input)
    elif block.modulation and noise_mask is not None:
        both = zip(_vectors(block, adaln_noisy), _vectors(block, adaln_clean), strict=True)
        vectors = (torch.where(noise_mask.unsqueeze(-1) == 1, *pair) for pair in both)

    x, y = add_modulate(x, None, None, next(vectors), None, **_options(block.attention_norm1))
    y = modulate(_attend(block.attention, y, attn_mask, freqs_cis), None, None, **_options(block.attention_norm2))
    gate = next(vectors)
    x, y = add_modulate(streams.widened(x, gate, y), gate, y, next(vectors), None, **_options(block.ffn_norm1))
    y = modulate(block.feed_forward(y), None, None, **_options(block.ffn_norm2))
    return streams.added(x, next(vectors), y)


def _vectors(block: Any, embedding: Tensor | None) -> Iterator[Tensor]:
    """Scale and gate, twice."""
    scale1, gate1, scale2, gate2 = block.adaLN_modulation(embedding).unsqueeze(1).chunk(4, 2)
    return iter((scale1, gate1.tanh(), scale2, gate2.tanh()))


def _options(norm: Any) -> dict[str, Any]:
    weight = norm.weight
    return {"norm": "rms", "eps": norm.eps, "weight": weight, "dtype": None if weight is None else weight.dtype}


def _attend(attn: Any, x: Tensor, mask: Tensor | None, table: Tensor | None) -> Tensor:
    qkv = attention.projections(attn, x)
    size = qkv[0].shape[2] // attn.heads
    qkv = attention.heads(attn, qkv, size, attention.complex_table(table, size))
    mask = mask[:, None, None] if mask is not None and mask.ndim == 2 else mask
    return attention.projected_out(attn, attention.dispatched(attn, qkv, mask))


_ATTENTION = recipe.attention("Attention", "ZSingleStreamAttnProcessor")
_NORMS: dict[str, Any] = dict.fromkeys(
    ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"), recipe.RMS_NORM
)
BLOCK = Recipe(_block, Part("ZImageTransformerBlock", attention=_ATTENTION, **_NORMS))
