"""All that a model's forward can read of the model, and whether that is still the same."""

import argparse
import collections
import contextvars
import functools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from anyattn._graphs.trees import VALUES
from anyattn._native import is_unchanged
from anyattn._torch import private

_PATCHED = "diffusers", "transformers", "peft"  # programs replace functions beside the classes of these
# Their globals are not followed.
_LIBRARIES = {*_PATCHED, "torch", "accelerate", "anyattn", "numpy", *sys.stdlib_module_names}
_RECORDS = types.SimpleNamespace, argparse.Namespace, threading.local, collections.OrderedDict, collections.UserDict
_EMPTY: dict[object, object] = {}
_FACTS: list[Any] = [Tensor.data_ptr, Tensor.stride, *map(operator.attrgetter, ("shape", "dtype", "requires_grad"))]
_FEW_VALUES = 4096


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _read_cell(cell: types.CellType) -> object:
    with suppress(ValueError):
        return cell.cell_contents
    return None


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if type(inner) is types.CodeType))


class Snapshot:
    """It follows attributes, containers, methods and closures from the model, and the globals that users' code names.

    Of tensors it holds no values: a graph reads those from their addresses.
    """

    def __init__(self, model: nn.Module) -> None:
        self.refusal = ""
        self.tensors: list[Tensor] = []
        self._places: list[tuple[Any, Any, Tensor]] = []  # where the tensors that need gradients are kept
        self._objects: list[object] = []
        self._attributes: list[object] = []
        self._readers: list[Callable[[], object]] = []  # of what is not in an object's __dict__
        self._readings: list[object] = []
        self._seen: dict[int, object] = {id(model): model}
        self._queue: list[Any] = [model]
        self._names = private.graphs()
        self._patched = {nn.functional.__name__}
        if dispatch := sys.modules.get("diffusers.models.attention_dispatch"):
            self._copy(getattr(dispatch, "_AttentionBackendRegistry", None))
        while self._queue:
            self._visit(self._queue.pop())
        if any(tensor.is_cuda for tensor in self.tensors) and not self.refusal:  # `tolist` passes the trial unseen
            for tensor in self.tensors:
                if tensor.is_cpu and tensor.numel() <= _FEW_VALUES:
                    self._watch(tensor.tolist)
        self._seen.clear()
        for module in filter(None, map(sys.modules.get, self._patched)):
            self._watch(functools.partial(vars, module), follow=False)
        self._types = list(map(type, self._objects))
        self._facts = [] if self.refusal else self._tensor_facts()
        self.trainable = [tensor for tensor in self.tensors if tensor.requires_grad]

    def holds(self) -> bool:
        return (
            list(map(type, self._objects)) == self._types
            and is_unchanged(list(map(vars, self._objects)), self._attributes)
            and is_unchanged([read() for read in self._readers], self._readings)
            and (bool(self.refusal) or self._tensor_facts() == self._facts)
        )

    @contextmanager
    def replacing(self, stand_ins: Sequence[Tensor]) -> Iterator[None]:
        """Puts these in the places of `trainable`."""
        by_id = dict(zip(map(id, self.trainable), stand_ins, strict=True))
        try:
            for container, key, tensor in self._places:
                container[key] = by_id[id(tensor)]
            yield
        finally:
            for container, key, tensor in self._places:
                container[key] = tensor

    def _tensor_facts(self) -> list[list[object]]:
        return [list(map(fact, self.tensors)) for fact in _FACTS]

    def _copy(self, value: Any, parents: tuple[int, ...] = ()) -> object:
        """Copies built-in containers, and queues every other object."""
        kind = type(value)
        if kind in VALUES or id(value) in parents:
            return value
        if kind is collections.OrderedDict or kind in (dict, list, tuple):
            return self._copy_items(value, (*parents, id(value)))
        if kind is set:
            return set(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            self._queue.append(value)
        return value

    def _copy_items(self, container: Any, parents: tuple[int, ...], idle: frozenset[str] = frozenset()) -> object:
        is_dict = isinstance(container, dict)
        if is_dict and not container:
            return _EMPTY
        copies = {}
        for key, item in list(dict.items(container) if is_dict else enumerate(container)):
            if key in idle or type(item) in VALUES:
                copies[key] = NotImplemented if key in idle else item
                continue
            copies[key] = self._copy(item, parents)
            if issubclass(type(item), Tensor) and item.requires_grad and type(container) in (dict, list):
                self._places.append((container, key, item))
        return copies if is_dict else (list if isinstance(container, list) else tuple)(copies.values())

    def _watch(self, read: Callable[[], Any], follow: bool = True) -> None:
        self._readers.append(read)
        self._readings.append(self._copy(read()) if follow else dict(read()))

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._visit_tensor(value)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is types.MethodType:
            self._copy((value.__self__, value.__func__))
        elif kind in (staticmethod, classmethod, property):
            self._copy(value.fget if kind is property else value.__func__)
        elif issubclass(kind, functools.partial):
            self._watch(lambda: (value.func, value.args, value.keywords))
        elif kind is contextvars.ContextVar:
            self._watch(functools.partial(value.get, None))
        elif kind is collections.deque:
            self._watch(functools.partial(list, value))
        elif kind.__name__ == "ndarray":
            self._watch(value.tobytes)
        else:
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict | list | tuple):
            self._readers.append(lambda: value)
            self._readings.append(self._copy_items(value, ()))
        is_standard = _package(kind) in sys.stdlib_module_names and not issubclass(kind, _RECORDS)
        if is_standard or issubclass(kind, types.ModuleType):
            return
        self._copy(kind)
        is_module = issubclass(kind, nn.Module)
        if is_module and any(map(vars(value).get, self._names.hooks)):
            self.refusal = f"a module of type {kind.__name__} has a hook"
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            self._objects.append(value)
            self._attributes.append(self._copy_items(vars(value), (), self._names.idle if is_module else frozenset()))
        if hasattr(kind, "__slots__"):
            members = (member for base in kind.__mro__ for member in vars(base).values())
            names = [member.__name__ for member in members if type(member) is types.MemberDescriptorType]
            self._watch(lambda: [getattr(value, name, None) for name in names])

    def _visit_tensor(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            self.refusal = f"it holds a sparse or nested tensor, or one of type {type(tensor).__name__}"
        self.tensors.append(tensor)

    def _visit_class(self, kind: type) -> None:
        if _package(kind) not in sys.stdlib_module_names:
            self._copy(kind.__bases__)
            self._watch(lambda: vars(kind).copy(), follow=_package(kind) not in _LIBRARIES)
            self._copy(vars(kind).get("forward"))  # it may have been replaced
        if _package(kind) in _PATCHED:
            self._patched.add(kind.__module__)

    def _visit_function(self, function: types.FunctionType) -> None:
        cells, scope = function.__closure__ or (), function.__globals__
        if cells:
            self._watch(lambda: list(map(_read_cell, cells)))
        if str(scope.get("__name__")).partition(".")[0] in _LIBRARIES:
            return
        self._watch(lambda: (function.__defaults__, function.__kwdefaults__, vars(function)))
        names = sorted(_names(function.__code__))
        imported = (value for value in map(scope.get, names) if type(value) is types.ModuleType)
        for place in scope, *(vars(module) for module in imported if _package(module) not in _LIBRARIES):
            self._watch(_reader(place, names))


def _reader(scope: dict[str, object], names: list[str]) -> Callable[[], object]:
    return lambda: list(map(scope.get, names))
