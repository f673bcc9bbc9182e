"""Keeps a `mask_mod`'s bit tiles on a GPU, where they must be made for every block.

Each call runs `mask_mod` on one score, and notes what it does. The tiles serve again if it does the same as before,
with the same numbers, and with the same tensors at the same versions.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyattn._attention.mask_mod import MaskMod
from anyattn._torch.private import is_eager, probe, version_of

_PLAIN = bool, int, float, str, type(None), type(...), torch.dtype, torch.device
_CHANGED = "anyattn: a tensor that mask_mod reads was changed behind its version counter; make the BlockMask again"
_assert_async = probe("._assert_async")


class _Kept(NamedTuple):
    steps: list[object]
    stream: object
    captured: list[Tensor]  # held, so that no other tensor takes their ids
    copies: list[Tensor]
    tiles: Tensor


constant: "weakref.WeakSet[MaskMod]" = weakref.WeakSet()  # those whose tensors nobody else can reach
_kept: "weakref.WeakKeyDictionary[MaskMod, _Kept]" = weakref.WeakKeyDictionary()
_in_graphs: set[Tensor] = set()  # nothing tells when a CUDA graph that reads them is gone


class Recorder(TorchFunctionMode):
    """Stands in for a `mask_mod`, for one call."""

    def __init__(self, mask_mod: MaskMod) -> None:
        super().__init__()
        self._mask_mod = mask_mod
        self._steps: list[object] = []
        self._tensors: list[Tensor] = []
        self._captured: list[Tensor] = []
        self._is_known = type(mask_mod).__weakrefoffset__ != 0 and type(mask_mod).__hash__ is not None

    def run(self, *positions: Tensor) -> Tensor:
        self._tensors += positions
        with self:
            result = self._mask_mod(*positions)
        self._note(result)
        return result

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._steps.append(func)
        self._note((args, tuple((kwargs or {}).items())))
        result = func(*args, **(kwargs or {}))
        self._tensors += [x for x in (result if isinstance(result, (tuple, list)) else [result]) if torch.is_tensor(x)]
        return result

    def _note(self, value: object) -> None:
        if isinstance(value, Tensor):
            place = next((place for place, known in enumerate(self._tensors) if known is value), None)
            if place is None:
                self._tensors.append(value)
                self._captured.append(value)
            self._steps.append(place)
        elif isinstance(value, (tuple, list, slice)):
            parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
            self._steps.append((type(value), len(parts)))
            for part in parts:
                self._note(part)
        else:
            self._is_known &= isinstance(value, _PLAIN)
            self._steps.append((type(value), value))

    def tiles(self, mask: object, layout: object, device: torch.device, evaluate: Callable[[], Tensor]) -> Tensor:
        """After `run`. `layout` is all else that `evaluate` depends on."""
        if not self._is_known:
            return evaluate()
        captured = [] if self._mask_mod in constant else self._captured
        stream, capturing = _stream_state(device)
        # Replays would not notice a change, and tensors of inference mode have no versions.
        if captured and (capturing or not _assert_async or any(not is_eager(x) or x.is_inference() for x in captured)):
            return evaluate()
        steps = [*self._steps, layout, device, torch.is_inference_mode_enabled(), _arithmetic(device)]
        steps += [(weakref.ref(mask), id(x), version_of(x), x.data_ptr(), x.shape, x.stride()) for x in captured]
        kept = _kept.get(self._mask_mod)
        if kept is not None and kept.steps == steps and (capturing or kept.stream == stream):
            pairs = list(zip(map(_bytes, captured), kept.copies, strict=True))
            if all(torch.equal(now, then) for now, then in pairs if now.is_cpu):
                for now, then in pairs:  # `.data` and collectives raise no version, and asking would wait
                    _assert_async((now == then).all(), _CHANGED)
                _in_graphs.update([kept.tiles] if capturing else [])
                return kept.tiles
        del kept
        _kept.pop(self._mask_mod, None)
        tiles = evaluate()
        if not capturing and sum(x.numel() * x.element_size() for x in captured) <= 32 * tiles.numel():
            _kept[self._mask_mod] = _Kept(steps, stream, captured, [_bytes(x).clone() for x in captured], tiles)
        return tiles


def _stream_state(device: torch.device) -> tuple[object, bool]:
    with torch.cuda.device(device):
        return torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()


def _arithmetic(device: torch.device) -> object:
    return torch.get_default_dtype(), torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
