"""Ring attention: the queries stay, and each rank's keys and values pass from rank to rank."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn._attention import Call, Options, add_to_lse, empty_in_order, merge_parts, plan, scale_of

from ._block import attend, differentiate, has_scores, make_call
from ._centres import find_centres
from ._transfer import Parcel, Transfer

KEPT_BLOCKS = 2  # whose results are saved. All would make a rank's memory grow with the ring.


class Ring:
    """A `Method` for one call. At step s a rank works on the block of the rank s places before it."""

    def __init__(self, group: dist.ProcessGroup, keys: Sequence[int], options: Options) -> None:
        self._group, self._keys, self._options = group, keys, options
        self._size, self._rank = group.size(), group.rank()
        self._kept: list[int] = []  # steps
        self._centres: list[Tensor] = []  # of key and of value, if they have them

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        query, *own = inputs
        own = self._centre(own)
        output = _float_zeros(query, own[1].shape[3])
        lse = add_to_lse(output.new_full(query.shape[:3], -math.inf), output.new_zeros(()))
        kept: list[Tensor] = []
        for step, block in enumerate(self._blocks(own, own_first=True)):
            if has_scores(query, block[0]):
                call = make_call((query, *block), self._options)
                part, part_lse, state = attend(call)
                output, lse = merge_parts((output, part), *torch.stack((lse, part_lse)).unbind(-1))
                if self._options.needs_backward and len(self._kept) < KEPT_BLOCKS and _needs_own_results(call):
                    self._kept.append(step)
                    kept += part, part_lse, state
        saved = [output, lse, *kept, query, *own]
        if self._centres:
            key_centre, value_centre = self._centres_by_query_head(query)
            output = output + value_centre.where(lse[..., :1] != -math.inf, 0)
            lse = add_to_lse(lse[..., 0], lse[..., 1] + (query * key_centre).sum(3))
        return [output.to(query.dtype), lse], saved

    def backward(self, saved: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        """The float32 sums of a block's gradients follow it one step behind, and reach its owner, who adds last."""
        output, lse, *others = saved
        kept = {step: others[3 * index : 3 * index + 3] for index, step in enumerate(self._kept)}
        query, *own = others[3 * len(kept) :]
        grad_output, grad_lse = gradients[0], gradients[1][..., :1].where(lse[..., :1] != -math.inf, 0)
        grad_query = _float_zeros(query, query.shape[3])
        differentiable = len(own) if self._options.mask_gradient else 2
        sums = None
        for step, block in enumerate(self._blocks(own, own_first=False), 1):
            finished, sums = sums, self._room(own[:differentiable], step, torch.float32)
            if finished is None:
                sums.buffer.zero_()
            transfer = self._pass_on(finished, sums)
            del finished
            parts = []
            if has_scores(query, block[0]):
                call = make_call((query, *block), self._options)
                parts = _differentiate_block(call, kept.get(step % self._size), output, lse, grad_output, grad_lse)
            transfer.wait()
            for total in (grad_query, *sums.tensors)[: len(parts)]:
                total.add_(parts.pop(0))
        assert sums is not None
        if self._centres:
            grad_query.addcmul_(grad_lse, self._centres_by_query_head(query)[0])
        totals = grad_query, *sums.tensors
        return [total.to(tensor.dtype) for total, tensor in zip(totals, (query, *own), strict=False)]

    def _centre(self, own: list[Tensor]) -> list[Tensor]:
        key, value, *mask = own
        if not self._options.needs_backward or not _centres(self._options, key) or 0 in key.shape[:2]:
            return own
        self._centres = find_centres(self._group, *own)
        if self._options.softcap:  # it sees the scores' offset
            self._centres[0].zero_()
        return [key - self._centres[0], value - self._centres[1], *mask]

    def _centres_by_query_head(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """In float32, and that of the keys times the scale."""
        key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in self._centres)
        return key * scale_of(query, self._options), value

    def _blocks(self, own: Sequence[Tensor], *, own_first: bool) -> Iterator[Sequence[Tensor]]:
        """Gives every rank's block, each while the next is on its way."""
        held = Parcel.of(own)
        for step in range(1, self._size):
            coming = self._room(own, step)
            transfer = self._pass_on(held, coming)
            if step > 1:
                yield held.tensors
            elif own_first:
                yield own
            transfer.wait()
            held = coming
        yield held.tensors
        if not own_first:
            yield own

    def _room(self, like: Sequence[Tensor], step: int, dtype: torch.dtype | None = None) -> Parcel:
        keys = self._keys[(self._rank - step) % self._size]
        forms = [((*tensor.shape[:2], keys, tensor.shape[3]), dtype or tensor.dtype) for tensor in like]
        return Parcel(forms, like[0].device)

    def _pass_on(self, going: Parcel | None, coming: Parcel) -> Transfer:
        if going is None:
            return Transfer(self._group, [], [])
        after, before = (self._rank + 1) % self._size, (self._rank - 1) % self._size
        return Transfer(self._group, [(after, going)], [(before, coming)])


def _centres(options: Options, key: Tensor) -> bool:
    if options.centre_keys is False:
        return options.precision not in (None, "exact")
    return options.centre_keys or key.itemsize == 2


def _needs_own_results(call: Call) -> bool:
    """Centring, 8 bits and the mask's gradient count on a row of dS summing to dlse. Slices normalise by themselves."""
    if _centres(call.options, call.key) or call.options.mask_gradient:
        return True
    backend, precision, _ = plan(call)
    return backend in ("sliced", "vendor") or precision != "exact"


def _differentiate_block(
    call: Call, kept: Sequence[Tensor] | None, output: Tensor, lse: Tensor, grad_output: Tensor, grad_lse: Tensor
) -> list[Tensor]:
    """With O and lse the merged results, block b has the weight w = exp(lse_b - lse) in O.

    The gradients of its own results are dO_b = w dO and dlse_b = w (dO . (O_b - O) + dlse).
    """
    dtype = call.query.dtype
    if kept is None and not _needs_own_results(call):
        state = lse.movedim(-1, 0).contiguous().view(torch.int32)
        return differentiate(call.with_options(centre_keys=False), output.to(dtype), state, grad_output, grad_lse)
    part, part_lse, state = kept or attend(call, counted=False)
    weight = (part_lse - lse).sum(3, keepdim=True).exp().masked_fill(lse[..., :1] == -math.inf, 0)
    grad_lse = weight * ((part - output).mul_(grad_output).sum(3, keepdim=True) + grad_lse)
    return differentiate(call, part, state, (weight * grad_output).to(dtype), grad_lse)


def _float_zeros(query: Tensor, channels: int) -> Tensor:
    """In the query's memory order."""
    return torch.zeros_like(empty_in_order(query.to("meta"), channels), dtype=torch.float32, device=query.device)
