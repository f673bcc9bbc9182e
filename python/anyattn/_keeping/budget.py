"""How much may be kept on each device, and what is given up first."""

import functools
import math
import weakref

import torch
from torch import Tensor

from anyattn._keeping.inputs import Inputs, is_capturing
from anyattn._torch.private import before_out_of_memory

_ON_CPU = 512 << 20
_NEVER_TAKEN = 512 << 20  # of a GPU's memory
# Shares of what the highest use so far leaves free: in a step like an earlier one, and in a larger one.
_SHARE, _FIRST_SHARE = 1 / 4, 1 / 32
_LARGER = 1.02  # than any earlier step


class Kept:
    """One call's output and state, until the store needs their room or the last checkpoint lets go of them."""

    def __init__(
        self, store: "Store", size: int, worth: float, inputs: Inputs, results: tuple[Tensor, Tensor | None]
    ) -> None:
        self.store, self.size, self.worth, self.inputs = store, size, worth, inputs
        self.results: tuple[Tensor, Tensor | None] | None = results
        self.holders = 0  # the checkpoints that may still ask for it
        store.sizes[id(self)], store.kept[id(self)] = size, self

    def drop(self) -> None:
        self.results = None
        self.store.sizes.pop(id(self), None)

    __del__ = drop


class Store:
    def __init__(self, device: torch.device) -> None:
        self.kept: weakref.WeakValueDictionary[int, Kept] = weakref.WeakValueDictionary()
        self.sizes: dict[int, int] = {}
        self.steps = 0
        self._device, self._is_in_forward, self._is_larger = device, False, True
        self._capacity = self._peak = self._most_in_use = self._largest_call = 0
        self._has_run_out = self._is_default = False
        if device.type == "cuda":
            before_out_of_memory(lambda index, *_: self._run_out() if index == device.index else None)

    def enter_forward(self) -> None:
        if not self._is_in_forward:
            self.steps, self._is_in_forward, self._is_larger = self.steps + 1, True, False
            if self._device.type == "cuda" and not is_capturing(self._device):
                self._capacity = _capacity(self._device)

    def enter_backward(self, budget: int | None) -> None:
        """Its working memory comes on top of all that is kept."""
        self._is_in_forward = False
        self._drop(self._excess(budget, 0))

    def make_room(self, size: int, worth: float, budget: int | None) -> bool:
        """Drops results of less worth, if that lets `size` bytes fit."""
        excess = self._excess(budget, size)
        needed = excess + size
        fits = needed <= 0 or needed <= sum(kept.size for kept in self._least_first() if kept.worth < worth)
        self._drop(needed if fits else excess)
        return fits

    def _run_out(self) -> None:
        """Torch raises its error all the same, but a program that tries again then has all the memory."""
        if self.sizes and self._is_default:
            self._has_run_out = True
            self._drop(math.inf)

    def _excess(self, budget: int | None, size: int) -> float:
        held, self._is_default = sum(self.sizes.values()), budget is None
        if budget is not None or self._device.type != "cuda":
            return held - (_ON_CPU * (self._device.type == "cpu") if budget is None else budget)
        if self._has_run_out:
            return held
        in_use, peak = _use(self._device)
        self._peak = max(self._peak, peak)  # programs reset torch's record
        if self._is_in_forward and (in_use - held > self._most_in_use * _LARGER or size > self._largest_call * _LARGER):
            self._is_larger = True
            self._most_in_use, self._largest_call = max(self._most_in_use, in_use - held), max(self._largest_call, size)
        return held - (self._capacity - self._peak - _NEVER_TAKEN) * (_FIRST_SHARE if self._is_larger else _SHARE)

    def _least_first(self) -> list[Kept]:
        return sorted((kept for kept in list(self.kept.values()) if kept.results), key=lambda kept: kept.worth)

    def _drop(self, excess: float) -> None:
        for kept in self._least_first() if excess > 0 else ():
            if excess > 0:
                excess -= kept.size
                kept.drop()


store_of = functools.cache(Store)


def _capacity(device: torch.device) -> int:
    """What torch's allocator has, and could still get."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = math.floor(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed)


def _use(device: torch.device) -> tuple[int, int]:
    """Now, and at most."""
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return allocated["current"], allocated["peak"]
