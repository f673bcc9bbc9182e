"""A checkpoint's forward lists its attention calls, and its recomputation is handed their results in that order."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, cast

from torch import Tensor

from anyattn import _stats
from anyattn._attention import passes
from anyattn._attention.call import Call
from anyattn._keeping.budget import Kept, store_of
from anyattn._keeping.inputs import Inputs
from anyattn._torch.private import is_graph_retained

_Calls = list[Kept | None]
_Results = tuple[Tensor, Tensor | None]  # the output and the state

_note = functools.partial(_stats.note, "keep_attention", "attention")


class Block:
    """One `keep_attention`."""

    def __init__(self, budget: int | None) -> None:
        self.budget, self.saw_checkpoint, self.was_used = budget, False, False


blocks: list[Block] = []  # the open ones; the last one's budget holds


class _Scope(NamedTuple):
    """What a thread is inside: the forwards of some checkpoints, and perhaps around them one's recomputation."""

    block: Block
    recording: tuple[_Calls, ...] = ()
    replaying: Iterator[Kept | None] | None = None
    is_reentrant: bool = False  # such a forward runs without gradients, so its calls do not know of their backward

    def __call__(self, call: Call) -> _Results:
        kept = results = None
        if self.replaying is not None:
            store_of(call.query.device).enter_backward(self.block.budget)
            if (kept := next(self.replaying, None)) is not None:
                results = _reuse(kept, call, is_last=kept.holders == 0 and not self.recording)
        if results is None:
            kept, results = self._keep(call) if self.recording else (None, passes.run_forward(call))
        for calls in self.recording:
            calls.append(kept)
            if kept is not None:
                kept.holders += 1
        output, state = results
        if state is None or call.options.needs_backward:
            return output, state
        return output, state[:2].clone() if call.options.return_lse else None

    def _keep(self, call: Call) -> tuple[Kept | None, _Results]:
        self.block.was_used, query, store = True, call.query, store_of(call.query.device)
        lacks_state = self.is_reentrant and not call.options.needs_backward
        if lacks_state and call.options.precision not in (None, "exact"):
            _note("in 8 bits, a reentrant checkpoint's forward and recomputation may take different plans")
            return None, passes.run_forward(call)
        if self.replaying is None:
            store.enter_forward()
        # The output, in 16 bits a byte more for each of its elements, and two floats for each row.
        channels, worth = call.value.shape[3], _worth(call)
        size = query.shape[:3].numel() * (query.itemsize * channels + (query.itemsize == 2) * (channels + 7 & -8) + 8)
        if not store.make_room(size, worth, self.block.budget):
            _note("some calls do not fit the budget")
            return None, passes.run_forward(call)
        call = call.with_options(needs_backward=True) if lacks_state else call
        output, state = passes.run_forward(call)
        # Programs write to the output, and compiled ones do it unseen.
        return Kept(store, size, worth, Inputs(call, store.steps), (output.clone(), state)), (output, state)


def _reuse(kept: Kept, call: Call, is_last: bool) -> _Results | None:
    if (results := kept.results) is None:
        return None
    if not kept.inputs.are_those_of(call):
        _note("a checkpoint's recomputation differs from its forward")
        return None
    _note()
    if is_last:
        kept.drop()
        return results
    return results[0].clone(), None if results[1] is None else results[1].clone()


def _worth(call: Call) -> float:
    """The work for each byte of the output, which goes with the keys that a query sees."""
    options, keys = call.options, call.key.shape[2]
    left, right = (keys if side < 0 else side for side in (options.window_left, options.window_right))
    seen = min(keys / 2, left + 1) if options.is_causal else min(keys, left + right + 1)
    sequences = 1 if call.key_starts is None else max(len(call.key_starts) - 1, 1)
    return seen / sequences * (1 + call.key.shape[3] / max(call.value.shape[3], 1)) / call.query.itemsize


def recording(is_reentrant: bool) -> tuple[AbstractContextManager[None], Callable[..., Any]] | None:
    """The context of a checkpoint's forward, and a function that takes its recomputation and that one's arguments."""
    outer = passes.thread.keeper or next(map(_Scope, blocks[-1:]), None)
    if not isinstance(outer, _Scope):
        return None
    outer.block.saw_checkpoint = True
    calls: _Calls = []
    scope = outer._replace(recording=(*outer.recording, calls), is_reentrant=is_reentrant or outer.is_reentrant)
    return _inside(scope), functools.partial(_replay, scope.block, calls)


def _replay(block: Block, calls: _Calls, recompute: Callable[..., Any], *arguments: Any) -> Any:
    replaying = iter(calls) if is_graph_retained() else _giving_up(calls)
    try:
        with _inside(_Scope(block, replaying=replaying)):
            return recompute(*arguments)
    finally:
        list(replaying)  # a recomputation may stop early


def _giving_up(calls: _Calls) -> Iterator[Kept | None]:
    """A reentrant checkpoint lives as long as the loss, which programs hold far into the next step."""
    for index, kept in enumerate(calls):
        if kept is not None:
            calls[index], kept.holders = None, kept.holders - 1
        yield kept


@contextmanager
def _inside(scope: _Scope) -> Iterator[None]:
    before, passes.thread.keeper = passes.thread.keeper, cast(Any, scope)
    try:
        yield
    finally:
        passes.thread.keeper = before
