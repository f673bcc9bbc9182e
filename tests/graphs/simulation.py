"""A stand-in for the GPU, whose graphs repeat the recorded operators on the recorded memory, and run no Python."""

import time
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from anyattn import _stats
from anyattn._graphs.device import Device


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        if not operator.is_view and "empty" not in operator.name() and torch.Tag.inplace_view not in operator.tags:
            step = tree_map_only(torch.Tensor, _memory, (arguments, keywords or {}, tree_leaves(result)))
            self.steps.append((operator, *step))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _stats.taping():
            for operator, arguments, keywords, results in self.steps:
                for kept, new in zip(results, tree_leaves(operator(*arguments, **keywords)), strict=True):
                    if isinstance(kept, torch.Tensor):
                        kept.copy_(new)


def _memory(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


class SimulatedDevice(Device):
    room = True

    def _start(self):
        self.generator = torch.default_generator

    def new_pool(self):
        return None

    def has_room(self, more=0):
        return self.room

    def reserved(self, trim=False):
        return 0

    def clock(self):
        return time.perf_counter()

    def is_busy_capturing(self):
        return False

    def in_turn(self):
        return self.lock

    aside = in_turn

    def forget_workspaces(self):
        pass

    @contextmanager
    def capture(self, pool):
        with Graph() as graph:
            yield graph

    def borrow(self, tensor):
        return tensor.detach()
