"""All that a model's forward can read of the model, and whether that is still the same."""

import collections
import contextvars
import functools
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from anyattn._graphs.kinds import LIBRARIES, PATCHED, is_inert, is_opaque, package
from anyattn._graphs.trees import VALUES
from anyattn._native import is_unchanged
from anyattn._torch import private

_EMPTY: dict[object, object] = {}
_FACTS: list[Any] = [Tensor.data_ptr, Tensor.stride, *map(operator.attrgetter, ("shape", "dtype", "requires_grad"))]
_FEW_VALUES = 4096


def _read_cell(cell: types.CellType) -> object:
    with suppress(ValueError):
        return cell.cell_contents
    return None


def _referent(reference: Any) -> object:
    with suppress(ReferenceError):
        return reference() if issubclass(type(reference), weakref.ref) else reference.__getattribute__.__self__
    return None


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if type(inner) is types.CodeType))


class Snapshot:
    """It follows attributes, containers, methods and closures from the model, and the globals that users' code names.

    Of tensors it holds no values: a graph reads those from their addresses. The model holds its snapshots, so they
    hold it only weakly.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.refusal = weakref.ref(model), ""
        self.tensors: list[Tensor] = []
        self._places: list[tuple[Any, Any, Tensor]] = []  # where the tensors that need gradients are kept
        self._objects: list[object] = []
        self._attributes: list[object] = []
        self._readers: list[Callable[[], object]] = []  # of what is not in an object's __dict__
        self._readings: list[object] = []
        self._seen: dict[int, object] = {id(model): model}
        self._queue: list[Any] = [model]
        self._names = private.graphs()
        self._named: set[str] = set()  # by users' code
        self._modules: dict[types.ModuleType, set[str]] = {}  # users' own, with their names that are watched
        self._patched = {nn.functional.__name__}
        if dispatch := sys.modules.get("diffusers.models.attention_dispatch"):
            self._copy(getattr(dispatch, "_AttentionBackendRegistry", None))
        while self._queue:
            self._visit(self._queue.pop())
            if not self._queue:
                self._visit_modules()
        if any(tensor.is_cuda for tensor in self.tensors) and not self.refusal:  # `tolist` passes the trial unseen
            for tensor in self.tensors:
                if tensor.is_cpu and tensor.numel() <= _FEW_VALUES:
                    self._watch(tensor.tolist)
        self._seen.clear()
        for module in filter(None, map(sys.modules.get, self._patched)):
            self._watch(functools.partial(vars, module), follow=False)
        self._types = list(map(type, self._objects))
        del self._objects[0]  # the model
        self._places = [(None if place is vars(model) else place, key, x) for place, key, x in self._places]
        self._facts = [] if self.refusal else self._tensor_facts()
        self.trainable = [tensor for tensor in self.tensors if tensor.requires_grad]

    def holds(self) -> bool:
        objects = [self.model(), *self._objects]
        return (
            list(map(type, objects)) == self._types
            and is_unchanged(list(map(vars, objects)), self._attributes)
            and is_unchanged([read() for read in self._readers], self._readings)
            and (bool(self.refusal) or self._tensor_facts() == self._facts)
        )

    @contextmanager
    def replacing(self, stand_ins: Sequence[Tensor]) -> Iterator[None]:
        """Puts these in the places of `trainable`."""
        by_id = dict(zip(map(id, self.trainable), stand_ins, strict=True))
        places = [(vars(self.model()) if place is None else place, key, x) for place, key, x in self._places]
        try:
            for container, key, tensor in places:
                container[key] = by_id[id(tensor)]
            yield
        finally:
            for container, key, tensor in places:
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
        if kind in (set, frozenset):
            self._copy(list(value))
            return kind(value)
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
            if type(key) not in VALUES:
                self._copy(key)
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
        elif kind is types.MappingProxyType:
            self._watch(functools.partial(dict, value))
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            self._watch(lambda: value.__self__)
        elif issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):
            model = self.model
            self._watch(lambda: None if (referent := _referent(value)) is model() else referent)
        elif issubclass(kind, types.ModuleType):
            if package(value) not in LIBRARIES:
                self._modules[value] = set()
        elif kind.__name__ == "ndarray":
            self._watch(value.tobytes)
        elif is_inert(kind):
            pass
        elif is_opaque(kind):
            self.refusal = f"it holds an object of type {kind.__name__}, whose changes cannot be seen"
        else:
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict | list | tuple):
            self._readers.append(lambda: value)
            self._readings.append(self._copy_items(value, ()))
        elif issubclass(kind, set | frozenset):
            self._watch(functools.partial(set, value))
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
            if names:
                self._watch(lambda: [getattr(value, name, None) for name in names])

    def _visit_tensor(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            self.refusal = f"it holds a sparse or nested tensor, or one of type {type(tensor).__name__}"
        self.tensors.append(tensor)
        self._objects.append(tensor)
        self._attributes.append(self._copy_items(vars(tensor), ()))

    def _visit_class(self, kind: type) -> None:
        if package(kind) not in sys.stdlib_module_names:
            self._copy(kind.__bases__)
            self._watch(lambda: vars(kind).copy(), follow=package(kind) not in LIBRARIES)
            self._copy(vars(kind).get("forward"))  # it may have been replaced
        if package(kind) in PATCHED:
            self._patched.add(kind.__module__)

    def _visit_function(self, function: types.FunctionType) -> None:
        cells, scope = function.__closure__ or (), function.__globals__
        if cells:
            self._watch(lambda: list(map(_read_cell, cells)))
        if str(scope.get("__name__")).partition(".")[0] in LIBRARIES:
            return
        self._watch(lambda: (function.__defaults__, function.__kwdefaults__, vars(function)))
        names = sorted(_names(function.__code__))
        self._watch(_reader(scope, names))
        self._named.update(names)
        self._copy(list(map(sys.modules.get, names)))  # it may import them itself

    def _visit_modules(self) -> None:
        """Watches those of their globals that any code has named since the last time."""
        for module, watched in list(self._modules.items()):
            if names := sorted(self._named.intersection(vars(module)) - watched):
                watched.update(names)
                self._watch(_reader(vars(module), names))


def _reader(scope: dict[str, object], names: list[str]) -> Callable[[], object]:
    return lambda: list(map(scope.get, names))
