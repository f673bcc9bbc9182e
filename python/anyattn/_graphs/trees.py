"""Takes a call's arguments or results apart, into their tensors and a hashable outline of all the rest."""

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._graphs.refusal import Refusal

VALUES = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})


def flatten(tree: object) -> tuple[list[Tensor], Hashable]:
    """A tensor that appears twice is listed once."""
    found: dict[int, tuple[int, Tensor]] = {}
    outline = _outline(tree, found, 0)
    return [tensor for _, tensor in found.values()], outline


def _outline(node: Any, found: dict[int, tuple[int, Tensor]], depth: int) -> Any:
    kind = type(node)
    if kind in VALUES or isinstance(node, enum.Enum):
        return None, node, kind, repr(node) if kind in (float, complex) else ""  # 0.0 equals -0.0
    if isinstance(node, Tensor):
        return Tensor, found.setdefault(id(node), (len(found), node))[0]
    items = None
    if kind in (tuple, list) or (isinstance(node, tuple) and hasattr(node, "_fields")):
        items = node
    elif kind in (dict, OrderedDict) or (dataclasses.is_dataclass(kind) and hasattr(node, "__dict__")):
        items = (node if isinstance(node, dict) else vars(node)).items()
    if items is None or depth > 32:
        raise Refusal(f"it takes or returns an object of type {kind.__name__}, which a graph cannot follow")
    return kind, tuple(_outline(item, found, depth + 1) for item in items)


def unflatten(tensors: Sequence[Tensor], outline: Any) -> Any:
    kind, content = outline[:2]
    if kind is None:
        return content
    if kind is Tensor:
        return tensors[content]
    items = [unflatten(tensors, item) for item in content]
    if kind in (tuple, list, dict, OrderedDict):
        return kind(items)
    if issubclass(kind, tuple):
        return kind(*items)
    if issubclass(kind, dict):  # as are the outputs of diffusers and transformers
        return kind(**dict(items))
    record = object.__new__(kind)
    vars(record).update(items)
    return record
