"""Which objects a snapshot can look into, and which it need not."""

import collections
import functools
import sys
import threading
import types
from typing import Any

PATCHED = "diffusers", "transformers", "peft"  # programs replace functions beside the classes of these
# Their globals are not followed.
LIBRARIES = {
    *PATCHED, "torch", "accelerate", "anyattn", "numpy", "einops", "triton", "typing_extensions",
    *sys.stdlib_module_names,
}  # fmt: skip

# No forward's result depends on a change inside one of their objects.
_INERT_PACKAGES = {
    "_abc", "_io", "dataclasses", "datetime", "decimal", "fractions", "inspect", "logging", "operator", "pathlib", "re",
    "triton", "typing", "typing_extensions",
}  # fmt: skip
_INERT = (
    slice, range, type(...), type(NotImplemented), types.CodeType, types.GenericAlias, types.UnionType,
    types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType,
    types.ClassMethodDescriptorType, type(threading.Lock()), type(threading.RLock()),
    type(vars(collections.namedtuple("Record", "field"))["field"]),
)  # fmt: skip
# All that these hold beyond their attributes is either fixed, or items that a snapshot copies.
_OPEN = (
    object, int, float, complex, str, bytes, dict, list, tuple, set, frozenset, collections.OrderedDict,
    collections.defaultdict, types.SimpleNamespace, threading.local, type(functools.cache(int)),
)  # fmt: skip
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def package(value: Any) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def is_inert(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    constants = (numpy.number, numpy.bool_, numpy.dtype, numpy.ufunc) if numpy else ()
    return package(kind) in _INERT_PACKAGES or issubclass(kind, (*_INERT, *constants))


def is_opaque(kind: type) -> bool:
    """Whether it has state that only its C code can read. What a model does with torch's objects, the trial sees."""
    return any(
        base not in _OPEN and package(base) not in ("torch", "typing") and _is_native(base) for base in kind.__mro__
    )


def _is_native(kind: type) -> bool:
    is_pybind = kind.__name__ == "pybind11_object"  # the classes below it say whose it is
    return not is_pybind and (
        kind.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) != _HEAP_TYPE
        or type(vars(kind).get("__new__")) is types.BuiltinFunctionType
        or any(base.__name__ == "pybind11_object" for base in kind.__bases__)
    )
