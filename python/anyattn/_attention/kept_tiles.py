"""Keeps a `mask_mod`'s bit tiles on a GPU, where they must be made for every block.

Each call runs `mask_mod` on one score, and notes what it does. The tiles serve again if it does the same as before,
with the same numbers, and with the same tensors at the same versions.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyattn._attention.mask_mod import MaskMod, ScalarIndices
from anyattn._torch.private import assert_async, is_eager, version_of

_PLAIN = bool, int, float, str, type(None), type(...), torch.dtype, torch.device
_CHANGED = "anyattn: a tensor that mask_mod reads was changed behind its version counter; make the BlockMask again"

_Tiles = tuple[Tensor, Tensor]  # each row's first, and all of them


class _Kept(NamedTuple):
    steps: list[object]
    stream: object
    captured: list[Tensor]  # held, so that no other tensor takes their ids
    copies: list[Tensor]
    tiles: _Tiles


constant: "weakref.WeakSet[MaskMod]" = weakref.WeakSet()  # those that read nothing that anyone can change
_kept: "weakref.WeakKeyDictionary[MaskMod, _Kept]" = weakref.WeakKeyDictionary()
_in_graphs: set[Tensor] = set()  # nothing tells when a CUDA graph that reads them is gone


class Keeper:
    """For one call. `layout` is all that the tiles depend on, beside the mask's `mask_mod`."""

    def __init__(self, mask: Any, layout: object, device: torch.device) -> None:
        self._mask_mod = mask_mod = mask.mask_mod
        self._stream, self._capturing = _stream_state(device)
        record = _Record()
        self.can_keep = type(mask_mod).__weakrefoffset__ != 0 and type(mask_mod).__hash__ is not None
        if self.can_keep and mask_mod not in constant:
            record.run(mask_mod, device)
        self._captured = record.captured
        # Replays would not notice a change, and tensors of inference mode have no versions.
        can_watch = not self._capturing and assert_async is not None
        self.can_keep &= record.is_plain and all(
            can_watch and is_eager(x) and not x.is_inference() for x in self._captured
        )
        self._steps = [*record.steps, layout, device, torch.is_inference_mode_enabled(), _arithmetic(device)]
        for x in self._captured if self.can_keep else ():
            self._steps.append((weakref.ref(mask), id(x), version_of(x), x.data_ptr(), x.shape, x.stride()))

    def find(self) -> _Tiles | None:
        kept = _kept.get(self._mask_mod) if self.can_keep else None
        if kept is None or kept.steps != self._steps or not (self._capturing or kept.stream == self._stream):
            return None
        pairs = list(zip(map(_bytes, self._captured), kept.copies, strict=True))
        if not all(torch.equal(now, then) for now, then in pairs if now.is_cpu):
            return None
        for now, then in pairs:  # `.data` and collectives raise no version, and asking would wait
            assert_async((now == then).all(), _CHANGED)
        if self._capturing:
            _in_graphs.update(kept.tiles)
        return kept.tiles

    def keep(self, tiles: _Tiles) -> None:
        """Not where the copies would take more than a byte for each score."""
        if self.can_keep and not self._capturing and sum(x.nbytes for x in self._captured) <= 8 * tiles[1].nbytes:
            copies = [_bytes(x).clone() for x in self._captured]
            _kept[self._mask_mod] = _Kept(self._steps, self._stream, self._captured, copies, tiles)


class _Record(TorchFunctionMode):
    """The torch functions that a `mask_mod` calls, with their arguments. A tensor stands as its number."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[object] = []
        self.captured: list[Tensor] = []
        self.is_plain = True  # whether every other argument is a value that cannot change
        self._tensors: list[Tensor] = []

    def run(self, mask_mod: MaskMod, device: torch.device) -> None:
        self._tensors += torch.zeros(4, dtype=torch.int64, device=device).unbind()
        with ScalarIndices(), self:
            self._note(mask_mod(*self._tensors))

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.steps.append(func)
        self._note((args, tuple((kwargs or {}).items())))
        result = func(*args, **(kwargs or {}))
        self._tensors += [x for x in (result if isinstance(result, (tuple, list)) else [result]) if torch.is_tensor(x)]
        return result

    def _note(self, value: object) -> None:
        if isinstance(value, Tensor):
            place = next((place for place, known in enumerate(self._tensors) if known is value), None)
            if place is None:
                self._tensors.append(value)
                self.captured.append(value)
            self.steps.append(place)
        elif isinstance(value, (tuple, list, slice)):
            parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
            self.steps.append((type(value), len(parts)))
            for part in parts:
                self._note(part)
        else:
            self.is_plain &= isinstance(value, _PLAIN)
            self.steps.append((type(value), value))


def _stream_state(device: torch.device) -> tuple[object, bool]:
    with torch.cuda.device(device):
        return torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()


def _arithmetic(device: torch.device) -> object:
    return torch.get_default_dtype(), torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
