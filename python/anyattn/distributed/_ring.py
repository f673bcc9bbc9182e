"""Ring attention: the queries stay, and each rank's keys and values pass from rank to rank."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn._attention.call import Options
from anyattn._native import MASK_GRADIENT

from ._block import make_call
from ._merging import Differentiator, Merger, takes_merged_results
from ._transfer import Parcel, Transfer


class Ring:
    """A `Method` for one call. At step s a rank works on the block of the rank s places before it."""

    def __init__(self, group: dist.ProcessGroup, keys: Sequence[int], options: Options) -> None:
        self._group, self._keys, self._options = group, keys, options
        self._size, self._rank = group.size(), group.rank()
        self._recompute = False

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        query, *own = inputs
        merger = Merger(query, own[1].shape[3])
        for block in self._blocks(own, own_first=True):
            if _has_scores(query, block):
                call = make_call((query, *block), self._options)
                self._recompute |= not takes_merged_results(call)
                merger.add(call)
        output, lse = merger.output.to(query.dtype), merger.lse()
        return [output, lse[0, ..., None].clone()], [output, lse, *inputs]

    def backward(self, saved: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        """The float32 sums of a block's gradients follow it one step behind, and reach its owner, who adds last."""
        output, lse, query, *own = saved
        differentiator = Differentiator(query, output, lse, *gradients, recompute=self._recompute)
        differentiable = len(own) if self._options.flags & MASK_GRADIENT else 2
        sums = None
        for step, block in enumerate(self._blocks(own, own_first=False), 1):
            finished, sums = sums, self._room(own[:differentiable], step, torch.float32)
            if finished is None:
                sums.buffer.zero_()
            transfer = self._pass_on(finished, sums)
            del finished
            parts = differentiator.add(make_call((query, *block), self._options)) if _has_scores(query, block) else []
            transfer.wait()
            for total in sums.tensors[: len(parts)]:
                total.add_(parts.pop(0))
        assert sums is not None
        totals = differentiator.grad_query(), *sums.tensors
        return [total.to(tensor.dtype) for total, tensor in zip(totals, (query, *own), strict=False)]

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


def _has_scores(query: Tensor, block: Sequence[Tensor]) -> bool:
    return math.prod(query.shape[:3]) * block[0].shape[2] > 0
