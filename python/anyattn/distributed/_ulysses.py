"""Ulysses attention: the ranks trade some tokens of all heads for all tokens of some heads, and trade back."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn._attention import empty_in_order

from ._block import Method
from ._transfer import Parcel, Transfer

# A rank takes its heads in rounds, so that one travels while another is computed. Each must still fill a GPU.
MOST_ROUNDS = 4
ROWS_OF_A_ROUND = 32_000  # batch x heads x queries: two waves of tiles on an H100


def key_head_copies(heads: int, key_heads: int, ranks: int) -> int:
    """A key head stays with its query heads. Gives the fewest copies of each that spread those most evenly."""
    group = heads // key_heads if key_heads else 1
    divisors = [copies for copies in range(1, group + 1) if group % copies == 0]
    return min(divisors, key=lambda copies: math.ceil(key_heads * copies / ranks) * (group // copies), default=1)


def count_rounds(query: Tensor, key_heads: int, queries: Sequence[int]) -> int:
    ranks = len(queries)
    rows = query.shape[0] * query.shape[1] * sum(queries) // ranks
    return max(1, min(MOST_ROUNDS, key_heads // ranks, rows // ROWS_OF_A_ROUND))


class Ulysses:
    """A `Method` for one call, which runs `inner` on this rank's heads."""

    def __init__(
        self, group: dist.ProcessGroup, queries: Sequence[int], keys: Sequence[int], rounds: int, inner: Method
    ) -> None:
        self._group, self._rounds, self._inner = group, rounds, inner
        self._size, self._rank = group.size(), group.rank()
        self._input_lengths, self._result_lengths = [queries, keys, keys, keys], [queries, queries]
        self._key_heads = 0
        self._gradients_like: list[Tensor] = []

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        query, key, value, *mask = inputs
        self._key_heads = key.shape[1]
        differentiable = inputs if mask and mask[0].requires_grad else inputs[:3]
        self._gradients_like = [empty_in_order(tensor.to("meta"), tensor.shape[3]) for tensor in differentiable]
        results = [empty_in_order(query, value.shape[3]), query.new_empty((*query.shape[:3], 2), dtype=torch.float32)]
        saved: list[Tensor] = []

        def compute(_: int, whole: list[Tensor]) -> list[Tensor]:
            parts, to_save = self._inner.forward(whole)
            saved.extend(to_save)
            return parts

        self._run(compute, inputs, self._input_lengths, results, self._result_lengths)
        return results, saved

    def backward(self, saved: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        results = [torch.empty_like(like, device=gradients[0].device) for like in self._gradients_like]
        each = len(saved) // self._rounds

        def compute(turn: int, whole: list[Tensor]) -> list[Tensor]:
            return self._inner.backward(saved[turn * each : (turn + 1) * each], whole)

        self._run(compute, gradients, self._result_lengths, results, self._input_lengths)
        return results

    def _run(
        self,
        compute: Callable[[int, list[Tensor]], list[Tensor]],
        given: Sequence[Tensor],
        given_lengths: Sequence[Sequence[int]],
        results: Sequence[Tensor],
        result_lengths: Sequence[Sequence[int]],
    ) -> None:
        """While a round is computed, the inputs of the next and the results of the last are on their way."""

        def fetch(turn: int) -> tuple[list[Tensor], _Exchange]:
            heads = self._by_heads(given, turn)
            whole = [
                part.new_empty((*part.shape[:2], sum(lengths), part.shape[3]))
                for part, lengths in zip(heads[self._rank], given_lengths, strict=False)
            ]
            return whole, _Exchange(self._group, heads, _by_tokens(whole, given_lengths))

        coming, arrival = fetch(0)
        departure = None
        for turn in range(self._rounds):
            arrival.finish()
            whole = coming
            if turn + 1 < self._rounds:
                coming, arrival = fetch(turn + 1)
            parts = compute(turn, whole)
            if departure is not None:
                departure.finish()
            departure = _Exchange(self._group, _by_tokens(parts, result_lengths), self._by_heads(results, turn))
        assert departure is not None
        departure.finish()

    def _by_heads(self, tensors: Sequence[Tensor], turn: int) -> list[list[Tensor]]:
        """For each rank, the heads that it takes in this round."""

        def share(tensor: Tensor, slot: int) -> Tensor:
            group = tensor.shape[1] // max(1, self._key_heads)
            first, end = (edge * self._key_heads // (self._size * self._rounds) * group for edge in (slot, slot + 1))
            return tensor[:, first:end]

        return [[share(tensor, rank * self._rounds + turn) for tensor in tensors] for rank in range(self._size)]


def _by_tokens(tensors: Sequence[Tensor], lengths: Sequence[Sequence[int]]) -> list[list[Tensor]]:
    """For each rank, its tokens."""
    splits = (tensor.split(list(sizes), 2) for tensor, sizes in zip(tensors, lengths, strict=False))
    return [list(parts) for parts in zip(*splits, strict=True)]


class _Exchange:
    """Starts to send `parts[rank]` to each rank, and to fill `places[rank]` with what that sends."""

    def __init__(self, group: dist.ProcessGroup, parts: list[list[Tensor]], places: list[list[Tensor]]) -> None:
        own, device = group.rank(), parts[0][0].device
        peers = [rank for rank in range(group.size()) if rank != own]
        rooms = {peer: Parcel([(place.shape, place.dtype) for place in places[peer]], device) for peer in peers}
        self._transfer = Transfer(group, [(peer, Parcel.of(parts[peer])) for peer in peers], list(rooms.items()))
        sources = (parts[own] if rank == own else rooms[rank].tensors for rank in range(group.size()))
        self._copies = list(zip(itertools.chain(*places), itertools.chain(*sources), strict=True))

    def finish(self) -> None:
        self._transfer.wait()
        while self._copies:
            place, source = self._copies.pop()
            place.copy_(source)
