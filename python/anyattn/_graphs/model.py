"""`capture`, and the choice for each call: to replay it, to capture it, or to run it eagerly."""

import functools
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from anyattn import _stats
from anyattn._graphs import device as devices
from anyattn._graphs.ambient import Ambient
from anyattn._graphs.device import Device, Pool
from anyattn._graphs.recording import Findings, Program, Recording, try_out
from anyattn._graphs.refusal import NO_ROOM, Refusal
from anyattn._graphs.replay import replay
from anyattn._graphs.snapshot import Snapshot
from anyattn._graphs.trees import flatten
from anyattn._torch import private

MOST_STATES = 4  # of a model, such as training and sampling, each with and without its adapter
MOST_GRAPHS = 128
_MOST_PLANS = 4096
_IDLE_CALLS = 1000  # after which a graph makes way for a new one
_TIMED_CALLS = 3
_REPAYING_REPLAYS = 16  # of a trial and a capture
_HOST_SHARE = 0.7  # of a forward's time, below which a graph is not tried
_WORTHWHILE = 0.95  # a replay's time over an eager forward's
_CHANGING = "its attributes or tensors change from call to call"
_DEVICE_BOUND = "the GPU is the limit, not the host"


def capture(model: nn.Module, *, only_if_host_bound: bool = False) -> ExitStack:
    """Replays the model's calls from CUDA graphs, until the result is closed. It holds no reference to the model."""
    undo = ExitStack()
    try:
        name = private.graphs().call_override
    except (ImportError, AttributeError) as error:
        _stats.note("graphs", type(model).__name__, f"torch {torch.__version__} lacks a function ({error})")
        return undo
    graphs = getattr(model, name)
    if not isinstance(graphs, Graphs):
        graphs = vars(model)[name] = Graphs(model, graphs)
    graphs.requests.append(only_if_host_bound)
    undo.callback(_withdraw, weakref.ref(graphs), only_if_host_bound)
    return undo


def pool_bytes(model: nn.Module) -> int:
    """The memory that the model's largest graphs need of a pool."""
    states = getattr(getattr(model, private.graphs().call_override), "states", ())
    plans = (plan for state in states for plan in state.plans.values())
    return max((recording.findings.size for plan in plans for recording in plan.recordings.values()), default=0)


def _withdraw(reference: "weakref.ref[Graphs]", request: bool) -> None:
    if (graphs := reference()) is None:
        return
    graphs.requests.remove(request)
    if not graphs.requests and (model := graphs.model()) is not None:
        graphs.states.clear()
        attributes, name = vars(model), private.graphs().call_override
        compiled = graphs.compiled
        if attributes.get(name) is graphs:
            del attributes[name]
            if compiled is not None:
                attributes[name] = compiled


class _Plan:
    """What is known of one kind of call, of a model in one state."""

    def __init__(self) -> None:
        self.eager_calls, self.last_call, self.refusal = 0, 0, ""
        self.seconds = self.host_seconds = math.inf  # of the quickest eager forward
        self.findings: Findings | None = None
        self.recordings: dict[Pool, Recording] = {}


class _State:
    def __init__(self, model: Any) -> None:
        self.snapshot = Snapshot(model)
        self.plans: dict[Hashable, _Plan] = {}
        self.captures = self.replays = 0


class Graphs:
    """It stands in front of the module's hooks and `forward`, and so of whatever has wrapped that."""

    def __init__(self, model: nn.Module, compiled: Callable[..., Any] | None) -> None:
        self.model, self.compiled, self.requests = weakref.ref(model), compiled, list[bool]()
        self._call = compiled or functools.partial(_call_weakly, self.model)  # a cycle would keep a deleted model
        self.states: list[_State] = []  # the last used first
        self._lock = threading.RLock()  # while parameters are replaced by stand-ins, no other thread may call
        self._wasted = 0  # trials that were refused, and captures that were dropped before they had paid
        self._calls = self._misses = self._pauses = self._paused_until = 0
        self._pause_reason = ""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        model, call = self.model(), self._call
        if torch.compiler.is_compiling():
            return getattr(model, private.MODULE_CALL)(*arguments, **keywords)
        caller = sys._getframe(1).f_locals.get("self")
        if caller is not model and type(caller) is type(model):  # DataParallel's replicas share attributes
            return getattr(caller, private.MODULE_CALL)(*arguments, **keywords)
        if _stats.is_taping():  # it is part of another model's graph
            return call(*arguments, **keywords)
        with self._lock:
            self._calls += 1
            try:
                run = self._choose(call, arguments, keywords)
            except Refusal as refusal:
                self._note(str(refusal))
            else:
                return run()
            return call(*arguments, **keywords)

    def give_up(self) -> None:
        for state in list(self.states):
            for plan in list(state.plans.values()):
                plan.recordings.clear()

    def _note(self, refusal: str = "") -> None:
        _stats.note("graphs", type(self.model()).__name__, refusal)

    def _choose(self, call: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Callable[[], Any]:
        ambient = Ambient()
        given, outline = flatten((arguments, keywords))
        device = _device_of(given)
        state = self._state()
        key = ambient.key, (outline, *((x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in given))
        if len(state.plans) >= _MOST_PLANS:
            state.plans = {key: plan for key, plan in state.plans.items() if plan.recordings}
        plan = state.plans.get(key) or state.plans.setdefault(key, _Plan())
        plan.last_call = self._calls
        if refusal := next((recording.refusal for recording in plan.recordings.values() if recording.refusal), ""):
            plan.refusal, plan.recordings = refusal, {}
        if plan.refusal:
            raise Refusal(plan.refusal)
        patience = max(_TIMED_CALLS if all(self.requests) else 1, 2 ** min(self._wasted // 4, 8))
        if plan.findings is None and plan.eager_calls < patience:
            return lambda: self._observe(state, key, device, lambda: call(*arguments, **keywords))
        with device.lock:
            pool = device.free_pool()
            if pool not in plan.recordings:
                self._record(plan, Program(call, state.snapshot, outline, device), given, pool)
                state.captures += 1
            state.replays += 1
            result = self._replay(plan.recordings[pool], given, ambient)
        return lambda: result

    def _state(self) -> _State:
        """A snapshot costs as much as a forward, so a model that keeps changing gets ever fewer."""
        self._check_pause(_CHANGING)
        state = next((state for state in self.states if state.snapshot.holds()), None)
        if state is None:
            self._misses += 1
            if self._misses > MOST_STATES:
                self._pause(_CHANGING, 2 ** min(self._misses - MOST_STATES, 10))
            state = _State(self.model())
            alive = set(map(id, state.snapshot.tensors))  # no state may keep a tensor that the model has let go of
            kept = [old for old in self.states if alive.issuperset(map(id, old.snapshot.tensors))][: MOST_STATES - 1]
            dropped = (old for old in self.states if old not in kept)
            self._wasted += sum(max(old.captures - old.replays // _REPAYING_REPLAYS, 0) for old in dropped)
            self.states = kept
        self.states = [state, *(old for old in self.states if old is not state)]
        if state.snapshot.refusal:
            raise Refusal(state.snapshot.refusal)
        return state

    def _pause(self, reason: str, calls: int) -> None:
        self._pause_reason, self._paused_until = reason, self._calls + calls

    def _check_pause(self, reason: str) -> None:
        if self._pause_reason == reason and self._calls < self._paused_until:
            raise Refusal(reason)

    def _observe(self, state: _State, key: tuple[Hashable, Hashable], device: Device, call: Callable[[], Any]) -> Any:
        """The caller's own eager call. Only one that leaves the model as it was may be tried again."""
        plan = state.plans[key]
        is_timed = all(self.requests) and plan.eager_calls < _TIMED_CALLS
        start = device.clock() if is_timed else 0.0
        result = call()
        if is_timed:
            plan.host_seconds = min(plan.host_seconds, time.perf_counter() - start)
            plan.seconds = min(plan.seconds, device.clock() - start)
        if state.snapshot.holds():
            plan.eager_calls += 1
        if plan.eager_calls == _TIMED_CALLS and plan.host_seconds < _HOST_SHARE * plan.seconds:
            plan.refusal = _DEVICE_BOUND
        with suppress(Refusal):  # a process's first SDPA call on a GPU changes the order of torch's kernels
            state.plans.setdefault((Ambient().key, key[1]), state.plans.pop(key, plan))
        return result

    def _record(self, plan: _Plan, program: Program, given: list[Tensor], pool: Pool) -> None:
        device = program.device
        self._check_pause(NO_ROOM)
        if device.ran_out:
            raise Refusal("the GPU has run out of memory")
        self._make_way()
        device.users.add(self)
        if not device.has_room(max(plan.findings.size - pool.size, 0) if plan.findings else 0):
            raise Refusal(NO_ROOM)
        is_tried = False
        try:
            plan.findings = try_out(program, given)
            if is_tried := device.has_room(max(plan.findings.size - pool.size, 0)):
                recording = Recording(program, given, plan.findings, pool)
        except Exception as error:  # the eager call raises whatever is the model's own
            plan.refusal = _explain(error)
        if plan.refusal and is_tried:  # the pool may be in any state
            device.give_up()
        elif is_tried and all(self.requests) and _replay_seconds(recording, given) > _WORTHWHILE * plan.seconds:
            plan.refusal = _DEVICE_BOUND
        if plan.refusal or not is_tried:
            self._wasted += 1
            raise Refusal(plan.refusal or NO_ROOM)
        plan.recordings[pool] = recording

    def _make_way(self) -> None:
        plans = [plan for state in self.states for plan in state.plans.values() if plan.recordings]
        if sum(len(plan.recordings) for plan in plans) >= MOST_GRAPHS:
            oldest = min(plans, key=lambda plan: plan.last_call)
            if self._calls - oldest.last_call < _IDLE_CALLS:
                raise Refusal(f"{MOST_GRAPHS} other kinds of call have graphs")
            oldest.recordings.clear()

    def _replay(self, recording: Recording, given: list[Tensor], ambient: Ambient) -> Any:
        result = replay(recording, given, ambient)
        self._misses = 0
        self._note()
        if not recording.program.device.has_room():  # the GPU works meanwhile
            recording.program.device.give_up()
            self._pauses += 1
            self._pause(NO_ROOM, 16 * 4**self._pauses)
        return result


def _call_weakly(model: "weakref.ref[nn.Module]", /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(model(), private.MODULE_CALL)(*arguments, **keywords)


def _device_of(given: list[Tensor]) -> Device:
    if any(type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested for x in given):
        raise Refusal("an argument is a sparse or nested tensor, or of a subclass")
    found = {tensor.device for tensor in given}
    device = devices.device_of(found.pop() if len(found) == 1 else torch.device("meta"))
    if device.is_busy_capturing():
        raise Refusal("the program is capturing a graph of its own")
    return device


def _explain(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return NO_ROOM
    while isinstance(error.__context__, Exception):  # ending a broken capture raises too
        error = error.__context__
    return "its capture failed: " + (str(error).partition("\n")[0] or type(error).__name__)


def _replay_seconds(recording: Recording, given: list[Tensor]) -> float:
    device = recording.program.device
    with device.in_turn(), device.drawing_from():
        start = device.clock()
        recording.launch(given)
        return device.clock() - start
