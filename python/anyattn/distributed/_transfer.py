"""Moves tensors between the ranks of a group while the caller computes."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_ALIGNMENT = 128  # bytes

Form = tuple[Sequence[int], torch.dtype]


class Parcel:
    """Dense tensors in one buffer, which travels as one message."""

    def __init__(self, forms: Sequence[Form], device: torch.device) -> None:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
        # No buffer is empty, so no rank sits a transfer out. NCCL needs them all in a group's first.
        *starts, end = itertools.accumulate(((size // _ALIGNMENT + 1) * _ALIGNMENT for size in sizes), initial=0)
        self.buffer = torch.empty(end, dtype=torch.uint8, device=device)
        self.tensors = [
            self.buffer[start : start + size].view(dtype).view(shape)
            for start, size, (shape, dtype) in zip(starts, sizes, forms, strict=True)
        ]

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Parcel":
        parcel = cls([(tensor.shape, tensor.dtype) for tensor in tensors], tensors[0].device)
        for place, tensor in zip(parcel.tensors, tensors, strict=True):
            place.copy_(tensor)
        return parcel


class Transfer:
    """Starts to send and to receive parcels, each given with its peer's rank in the group.

    Messages between two ranks pair up in order. NCCL starts after the work that is on the current stream, and `wait`
    makes that stream wait in turn. The buffers are held until then, so the allocator cannot hand them out too early.
    """

    def __init__(
        self, group: dist.ProcessGroup, sends: Sequence[tuple[int, Parcel]], receives: Sequence[tuple[int, Parcel]]
    ) -> None:
        self._operations: list[dist.P2POp] = []
        self._staged: list[tuple[Tensor, Tensor]] = []
        for peer, parcel in sends:
            buffer = parcel.buffer.to(_carrier(group, parcel.buffer.device))
            self._operations.append(dist.P2POp(dist.isend, buffer, dist.get_global_rank(group, peer), group))
        for peer, parcel in receives:
            buffer = parcel.buffer
            if (carrier := _carrier(group, buffer.device)) != buffer.device:
                buffer = torch.empty_like(buffer, device=carrier)
                self._staged.append((parcel.buffer, buffer))
            self._operations.append(dist.P2POp(dist.irecv, buffer, dist.get_global_rank(group, peer), group))
        self._requests = dist.batch_isend_irecv(self._operations) if self._operations else []

    def wait(self) -> None:
        for request in self._requests:
            request.wait()
        for place, arrived in self._staged:
            place.copy_(arrived)
        self._operations, self._staged, self._requests = [], [], []


def _carrier(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """gloo sends only from the host's memory."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return torch.device("cpu") if backends.get(device.type, "gloo") == "gloo" else device
