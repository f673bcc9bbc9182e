"""What fused blocks do between their projections: the norms and rotations of queries and keys, and attention."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from anyattn._fusing.decisions import decided
from anyattn._fusing.lora import projected
from anyattn._fusing.remaking import can_remake, made_by, remaking
from anyattn._rowwise.api import norm_rope

Table = tuple[Tensor | None, Tensor | None]  # cos and sin, as `norm_rope` takes them
NO_TABLE: Table = None, None


def home(thing: object) -> Any:
    """Its class's module. What is looked up there at each call may have been replaced, for us as for diffusers."""
    return sys.modules[type(thing).__module__]


def projections(attn: Any, x: Tensor, context: Tensor | None = None) -> list[Tensor]:
    context = x if context is None else context
    return [projected(attn.to_q, x), projected(attn.to_k, context), projected(attn.to_v, context)]


def added_projections(attn: Any, text: Tensor) -> list[Tensor]:
    return [projected(layer, text) for layer in (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)]


def joined_projections(attn: Any, x: Tensor, other: Tensor | None) -> list[Tensor]:
    """Those of a module that has `fused_projections`."""
    return [it for it in home(attn.processor)._get_qkv_projections(attn, x, other) if torch.is_tensor(it)]


def projected_out(attn: Any, x: Tensor) -> Tensor:
    layers = attn.to_out
    y = projected(layers[0], x.contiguous())
    return layers[1](y) if len(layers) > 1 else y


def added_out(attn: Any, text: Tensor) -> Tensor:
    return projected(attn.to_add_out, text.contiguous())


def doubled_table(tables: Sequence[Tensor] | None, x: Tensor, size: int) -> Table:
    """Of (tokens, channels) tables, which have a value for each channel."""
    if tables is None:
        return NO_TABLE
    cos, sin = (_covering(table, size).to(x.device).unsqueeze(1) for table in tables)
    return cos, sin


def pair_table(cos: Tensor, sin: Tensor, size: int) -> Table:
    return _covering(cos, size // 2), _covering(sin, size // 2)


def complex_table(table: Tensor | None, size: int) -> Table:
    if table is None:
        return NO_TABLE
    cos, sin = torch.view_as_real(table.resolve_conj().unsqueeze(-2)).unbind(-1)
    return pair_table(cos, sin, size)


def _covering(table: Tensor, width: int) -> Tensor:
    """`norm_rope` would rotate only a part of each head by a narrower one."""
    return table if table.shape[-1] == width else table.expand(*table.shape[:-1], width)


def split_table(table: Table, lengths: list[int]) -> list[Table]:
    cos, sin = table
    if cos is None or sin is None or len(cos) == 1:
        return [table] * len(lengths)
    return list(zip(cos.split_with_sizes(lengths), sin.split_with_sizes(lengths), strict=True))


def rotated(size: int, *parts: tuple[Tensor, Any, Table], across: str = "head") -> Tensor:
    """Each part is a projection, its RMS norm or None, and its table. They are joined, in heads of this size."""
    xs, norms, tables = zip(*parts, strict=True)
    xs = tuple(x.unflatten(-1, (-1, size)) for x in xs)
    kinds = {(None if norm is None else norm.eps, x.dtype) for x, norm in zip(xs, norms, strict=True)}
    if len(kinds) > 1:
        return torch.cat([rotated(size, part, across=across) for part in parts], 1)
    weights, (eps, _) = [None if norm is None else norm.weight for norm in norms], kinds.pop()
    options: dict[str, Any] = {"norm": None} if eps is None else {"norm": across, "eps": eps}
    cos, sin = zip(*tables, strict=True)
    if eps is None and all(table is None for table in cos):
        return torch.cat(xs, 1) if len(xs) > 1 else xs[0]
    if len(xs) == 1:
        return made_by(lambda x: norm_rope(x, weights[0], cos[0], sin[0], **options), *xs)
    return made_by(lambda *xs: norm_rope(xs, weights, cos, sin, **options), *xs)


def heads(attn: Any, qkv: list[Tensor], size: int, table: Table = NO_TABLE, across: str = "head") -> list[Tensor]:
    """The query, key and value as (batch, tokens, heads, size). It empties the list, which frees what it replaces."""
    query = rotated(size, (qkv.pop(0), attn.norm_q, table), across=across)
    key = rotated(size, (qkv.pop(0), attn.norm_k, table), across=across)
    return [query, key, qkv.pop().unflatten(-1, (-1, size))]


def joint_heads(
    attn: Any, image: list[Tensor], text: list[Tensor], size: int, tables: Sequence[Table], *, is_text_first: bool
) -> list[Tensor]:
    """`heads` of both streams, joined. The tables are in the joined order."""
    order, results = -1 if is_text_first else 1, []
    for norms in (attn.norm_q, attn.norm_added_q), (attn.norm_k, attn.norm_added_k):
        results.append(rotated(size, *zip((image.pop(0), text.pop(0))[::order], norms[::order], tables, strict=True)))
    return [*results, torch.cat((image.pop(), text.pop())[::order], 1).unflatten(-1, (-1, size))]


def dispatched(attn: Any, qkv: Sequence[Tensor], mask: Any = None, *, is_split: bool = True) -> Tensor:
    """Attention by the processor's back end, as (batch, tokens, channels)."""
    processor = attn.processor
    options = {"attn_mask": mask, "backend": processor._attention_backend}
    options["parallel_config"] = processor._parallel_config if is_split else None
    with _saving_less(attn, qkv):
        return forward(attn, home(processor).dispatch_attention_fn, *qkv, **options).flatten(2).to(qkv[0].dtype)


def through_sdpa(attn: Any, qkv: Sequence[Tensor], mask: Tensor | None = None) -> Tensor:
    sdpa = home(attn.processor).F.scaled_dot_product_attention
    with _saving_less(attn, qkv):
        output = forward(attn, sdpa, *(x.transpose(1, 2) for x in qkv), attn_mask=mask, dropout_p=0.0, is_causal=False)
    return output.transpose(1, 2).flatten(2).to(qkv[0].dtype)


def _saving_less(attn: Any, qkv: Sequence[Tensor]) -> AbstractContextManager[None]:
    return remaking(qkv) if decided(attn, can_remake, qkv) else nullcontext()


def plain_attention(attn: Any, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
    qkv = projections(attn, x, context)
    qkv = heads(attn, qkv, qkv[1].shape[2] // attn.heads)
    return projected_out(attn, through_sdpa(attn, qkv, mask))


def forward(self: Any, attend: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """By this frame's name and its `self`, `switch` knows which module's precision holds."""
    return attend(*arguments, **options)
