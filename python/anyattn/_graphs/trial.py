"""Watches an eager run, operator by operator, for what a graph would not repeat."""

import functools
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from anyattn._graphs.refusal import Refusal
from anyattn._torch import private

_WAITS = "it reads a result of the GPU on the host"
_COPIES = "it moves a tensor between the host and the GPU, or between GPUs"
_WRITES = "it writes to an argument, a parameter or a buffer"
_INDEXING = "index", "index_put", "index_put_", "_index_put_impl_"


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


@functools.cache
def _describe(operator: Any) -> tuple[str, list[str], list[str]]:
    """Its name, its arguments, and those that it writes to."""
    arguments = private.graphs().arguments_of(operator)
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    if torch.Tag.inplace_view in operator.tags:
        written = []
    return operator.overloadpacket.__name__, [argument.name for argument in arguments], written


class Trial:
    """Stops before an operator that would leave a trace. After other trouble, the forward still runs to its end."""

    def __init__(self, device: torch.device, known: Iterable[Tensor], untouchable: Iterable[Tensor]) -> None:
        self.device, self.refusal = device, ""
        self.read: set[int] = set()  # the addresses of known storages that have been read
        self._known = {address(tensor) for tensor in known if tensor.device == device}
        self._untouchable = set(map(id, untouchable))
        self._made = {0}

    def check(self) -> None:
        if self.refusal:
            raise Refusal(self.refusal)

    @contextmanager
    def watching(self) -> Iterator[None]:
        # The compiler gives up for good on code that it first meets under a mode.
        stance = getattr(torch.compiler, "set_stance", None) if "torch._dynamo" in sys.modules else None
        with stance("force_eager") if stance else nullcontext(), self._host_generators(), _mode()(self):
            yield
        self.check()

    @contextmanager
    def _host_generators(self) -> Iterator[None]:
        generators: list[tuple[Any, Any]] = [(random.getstate, random.setstate)]
        if self.device.type != "cpu":
            generators.append((torch.get_rng_state, torch.set_rng_state))
        if numpy := sys.modules.get("numpy.random"):
            generators.append((numpy.get_state, numpy.set_state))

        def plain(state: Any) -> object:
            return list(map(plain, state)) if type(state) is tuple else getattr(state, "tolist", lambda: state)()

        states = [get() for get, _ in generators]
        try:
            yield
        finally:
            for (get, restore), state in zip(generators, states, strict=True):
                if plain(get()) != plain(state):
                    restore(state)
                    self.refusal = self.refusal or "it draws random numbers on the host"

    def run(self, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name, names, written = _describe(operator)
        given = dict(zip(names, arguments, strict=False)) | keywords
        inputs = list(_tensors(given.values()))
        if name == "lift_fresh":  # torch.tensor has made it unseen
            self._made.add(address(inputs[0]))
            self.refusal = self.refusal or (_COPIES if inputs[0].is_cuda else "")
        if "batch_norm" in name and given.get("training", True) and "backward" not in name and "no_" not in name:
            written = [*written, "running_mean"]  # its schema does not say so
        if danger := self._danger(operator, given, inputs, written):
            self.refusal = danger
            self.check()
        result = operator(*arguments, **keywords)
        outputs = list(_tensors([result]))
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in outputs):
            self.refusal = "it makes a sparse or nested tensor"
            self.check()
        read = set(map(address, inputs))
        self.read |= read & self._known
        self.refusal = self.refusal or self._flaw(operator, name, given, inputs, outputs)
        self._made |= set(map(address, outputs)) - read
        return result

    def _danger(self, operator: Any, given: dict[str, Any], inputs: list[Tensor], written: list[str]) -> str:
        if "c10d" in operator.namespace:
            return "it communicates with other processes"
        if given.get("generator") is not None:
            return "it draws from a generator of its own"
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in inputs):
            return "it uses a sparse or nested tensor"
        if any(address(tensor) not in self._made for tensor in _tensors(map(given.get, written))):
            return _WRITES
        if any(id(tensor) in self._untouchable for tensor in inputs):
            return "it reaches a parameter other than through an attribute, a list or a dict"
        return ""

    def _flaw(
        self, operator: Any, name: str, given: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]
    ) -> str:
        devices = {tensor.device for tensor in (*inputs, *outputs) if tensor.ndim or name in ("_to_copy", "copy_")}
        if self.device in devices and len(devices - {torch.device("meta")}) > 1 and name in ("_to_copy", "copy_"):
            return _COPIES
        if len({tensor.device for tensor in inputs if tensor.ndim and tensor.numel() and not tensor.is_meta}) > 1:
            return _COPIES
        if any(device.type == self.device.type and device != self.device for device in devices):
            return _COPIES
        for tensor in inputs:
            is_generator_state = tensor.is_cpu and tensor.dtype == torch.uint8 and tensor.ndim == 1
            if address(tensor) not in self._made and address(tensor) not in self._known and not is_generator_state:
                is_here = tensor.device == self.device
                return "it reads a tensor that is " + (
                    "neither an argument nor in the model" if is_here else "offloaded"
                )
        if name in _INDEXING:
            masks = [index for index in _tensors([given["indices"]]) if index.dtype in (torch.bool, torch.uint8)]
            fills = name != "index" and given["values"].numel() == 1 and len(given["indices"]) == 1
            waits = bool(masks) and not fills
        else:
            waits = torch.Tag.data_dependent_output in operator.tags or (
                torch.Tag.dynamic_output_shape in operator.tags and given.get("output_size") is None
            )
        return _WAITS if waits and any(tensor.device == self.device for tensor in inputs) else ""


@functools.cache
def _mode() -> Any:
    class Mode(private.graphs().DispatchMode):  # type: ignore[misc]
        def __init__(self, trial: Trial) -> None:
            super().__init__()
            self.trial = trial

        def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
            return self.trial.run(operator, arguments, keywords or {})

    return Mode
