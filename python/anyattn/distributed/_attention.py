"""`attention`, which sets up a ring, Ulysses or both for one call, and records it for autograd."""

from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from anyattn._attention import Call, has_storage, is_bias, public_lse

from ._agreement import Lengths, agree
from ._block import Method, WholeKeys
from ._ring import Ring
from ._ulysses import Ulysses, count_rounds, key_head_copies


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *arguments: Any, return_lse: Literal[False] = ..., **options: Any
) -> Tensor: ...


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *arguments: Any, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...


@torch.compiler.disable  # type: ignore[misc, untyped-decorator, unused-ignore]
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    ring: dist.ProcessGroup | None = None,
    ulysses: dist.ProcessGroup | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of this rank's queries to the keys of all ranks. Every rank must call it, and run its backward.

    The tensors are (batch, heads, this rank's tokens, head size), and the ranks may hold any numbers of tokens. The
    other arguments are those of `anyattn.attention`. If one rank's are bad, every rank raises.

    Args:
        attn_mask: For this rank's keys, and the same for all queries.
        ring: The group around which keys and values pass.
        ulysses: The group that trades tokens for heads. With both, they are the two axes of one mesh.
    """
    if ring is None and ulysses is None:
        when = "" if dist.is_initialized() else ", which is None until dist.init_process_group has run"
        raise ValueError(f"neither ring nor ulysses is given; pass a process group, as in ring=dist.group.WORLD{when}")
    ring, ulysses = _read_group("ring", ring), _read_group("ulysses", ulysses)
    call, lengths = agree(ring, ulysses, query, key, value, attn_mask, dropout_p, is_causal, **options)
    if ulysses is not None and (copies := key_head_copies(call.query.shape[1], call.key.shape[1], ulysses.size())) > 1:
        call = call._replace(key=_copy_heads(call.key, copies), value=_copy_heads(call.value, copies))
    mask = () if call.mask is None else (call.mask.mT,)
    output, lse = _Attention.apply(_method(call, lengths, ring, ulysses), call.query, call.key, call.value, *mask)
    return (output, public_lse(lse, biased=is_bias(attn_mask))) if return_lse else output


def _read_group(name: str, group: object) -> dist.ProcessGroup | None:
    """A group of one rank is as good as none."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} is {group!r}; it must be a process group of this rank, such as mesh.get_group(name)")
    return group if group is not None and group.size() > 1 else None


def _copy_heads(tensor: Tensor, copies: int) -> Tensor:
    return tensor[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2)


def _method(call: Call, lengths: Lengths, ring: dist.ProcessGroup | None, ulysses: dist.ProcessGroup | None) -> Method:
    inner = WholeKeys(call.options) if ring is None else Ring(ring, [sum(row) for row in lengths.keys], call.options)
    if ulysses is None:
        return inner
    row = 0 if ring is None else ring.rank()
    # With a ring there is one round: transfers of two NCCL groups at the same time can wait for each other for ever.
    rounds = count_rounds(call.query, call.key.shape[1], lengths.queries[row]) if ring is None else 1
    return Ulysses(ulysses, lengths.queries[row], lengths.keys[row], rounds, inner)


class _Attention(torch.autograd.Function):
    """One node for the whole call, so that all ranks make the backward's transfers in one order."""

    @staticmethod
    def forward(ctx: Any, method: Method, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, saved = method.forward(inputs)
        ctx.save_for_backward(*saved)
        ctx.method = method
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not all(has_storage(x) and unpack_dual(x).tangent is None for x in gradients):
            raise NotImplementedError(
                "attention across ranks has no second derivative, and its backward takes no batched gradients "
                "and no forward-mode AD"
            )
        return (None, *ctx.method.backward(ctx.saved_tensors, gradients), None)[: len(ctx.needs_input_grad)]
