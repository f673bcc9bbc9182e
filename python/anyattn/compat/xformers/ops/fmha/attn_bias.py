"""`xformers.ops.fmha.attn_bias`: biases that are described, not stored."""

import copy
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from anyattn.compat._common import offsets_with_gaps

_Band = tuple[tuple[int, int] | None, bool]
_Device = torch.device | str
_Bias = TypeVar("_Bias", bound="AttentionBias")
_Packed = TypeVar("_Packed", bound="_Blocks")


class AttentionBias:
    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: _Device = "cpu") -> Tensor:
        """The bias as a tensor of 0 and -inf, whose last two axes are queries and keys."""
        hidden = ~self._visible(shape[-2], shape[-1], device)
        return torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill(hidden, -math.inf).expand(*shape)

    def to(self: _Bias, device: _Device) -> _Bias:
        return self

    def _band(self) -> _Band:
        """The window, and whether it lines the last query up with the last key."""
        raise NotImplementedError(f"attn_bias is a {type(self).__name__}; pass its materialize(...) instead")

    def _visible(self, queries: int, keys: int, device: _Device) -> Tensor:
        window, from_end = self._band()
        left, right = window or (-1, -1)
        shift = keys - queries if from_end else 0
        visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
        visible = visible if left == -1 else visible.triu(shift - left)
        return visible if right == -1 else visible.tril(shift + right)


def _last_keys(window_size: int) -> tuple[int, int]:
    if window_size < 1:
        raise ValueError(f"window_size is {window_size}; it must be at least 1")
    return window_size - 1, 0


class LowerTriangularMask(AttentionBias):
    """Query i sees the keys j <= i."""

    def __init__(self, device: _Device | None = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)

    def _band(self) -> _Band:
        return (-1, 0), False


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: _Device = "cpu") -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def to(self, device: _Device) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Query i sees the keys j <= i + S - L."""

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)

    def _band(self) -> _Band:
        return (-1, 0), True


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def _band(self) -> _Band:
        return _last_keys(self._window_size), True


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def _band(self) -> _Band:
        if self.window_left < 0 or self.window_right < 0:
            raise ValueError(f"the window is ({self.window_left}, {self.window_right}); neither side may be negative")
        return (self.window_left, self.window_right), True


@dataclass
class _SeqLenInfo:
    """How an axis of tokens divides into sequences."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: _Device | None = None) -> "_SeqLenInfo":
        lengths = [operator.index(length) for length in seqlens]
        if min(lengths, default=-1) < 0:
            raise ValueError(f"the lengths are {lengths}; there must be at least one, and none may be negative")
        starts = [0, *itertools.accumulate(lengths)]
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        return cls(torch.tensor(starts, dtype=torch.int32, device=device), max(lengths), min(lengths), starts)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self.seqstart_py)

    def to(self, device: _Device) -> "_SeqLenInfo":
        return replace(self, seqstart=self.seqstart.to(device))

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        self._check("the tensor", x)
        sizes = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        bounds = itertools.pairwise(self.seqstart_py[index] for index in (0, *itertools.accumulate(sizes)))
        parts = x[0].split([stop - start for start, stop in bounds])
        return [part.unflatten(0, (size, len(part) // size)) for size, part in zip(sizes, parts, strict=True)]

    def _check(self, name: str, tensor: Tensor) -> None:
        if tensor.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(
                f"{name} has batch size {tensor.shape[0]} and {tensor.shape[1]} tokens, but a block-diagonal bias "
                f"needs batch size 1 and the {self.seqstart_py[-1]} tokens of its sequences"
            )


@dataclass
class _PaddedSeqLenInfo(_SeqLenInfo):
    """Sequences that each fill the start of their room."""

    seqlen: Tensor
    seqlen_py: list[int]
    padding: int

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def to(self, device: _Device) -> "_PaddedSeqLenInfo":
        return replace(self, seqstart=self.seqstart.to(device), seqlen=self.seqlen.to(device))


@dataclass
class _Blocks(AttentionBias):
    """Sequences packed into a batch of one, each of which sees only itself."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo

    def to(self: _Packed, device: _Device) -> _Packed:
        moved = copy.copy(self)
        moved.q_seqinfo = self.q_seqinfo.to(device)
        moved.k_seqinfo = moved.q_seqinfo if self.k_seqinfo is self.q_seqinfo else self.k_seqinfo.to(device)
        return moved

    def _starts(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        self.q_seqinfo._check("query", query)
        self.k_seqinfo._check("key", key)
        return self.q_seqinfo.seqstart.to(query.device), self.k_seqinfo.seqstart.to(query.device)

    def _band(self) -> _Band:
        return None, False

    def _visible(self, queries: int, keys: int, device: _Device) -> Tensor:
        totals = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if (queries, keys) != totals:
            raise ValueError(f"shape ends in {(queries, keys)}, but the sequences' queries and keys add up to {totals}")
        visible = torch.zeros(totals, dtype=torch.bool, device=device)
        for (top, bottom), (left, right) in zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True):
            visible[top:bottom, left:right] = super()._visible(bottom - top, right - left, device)
        return visible


@dataclass
class BlockDiagonalMask(_Blocks):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: _Device | None = None
    ) -> "BlockDiagonalMask":
        queries = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
        if kv_seqlen is None or list(kv_seqlen) == list(q_seqlen):
            return cls(queries, queries)
        if len(kv_seqlen) != len(q_seqlen):
            raise ValueError(f"q_seqlen has {len(q_seqlen)} lengths and kv_seqlen {len(kv_seqlen)}; they must pair up")
        return cls(queries, _SeqLenInfo.from_seqlens(kv_seqlen, device=device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        """Packs tensors shaped (batch, tokens, ...). `split` undoes it."""
        return cls._from_tensors(tensors, tensors), _pack(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple["BlockDiagonalMask", Tensor, Tensor, Tensor | None]:
        values = None if tensors_v is None else _pack(tensors_v)
        return cls._from_tensors(tensors_q, tensors_k), _pack(tensors_q), _pack(tensors_k), values

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ValueError("queries and keys differ in length, so use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(*self._blocks())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(*self._blocks())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(*self._blocks(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._blocks(), window_size)

    @classmethod
    def _from_tensors(cls, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> "BlockDiagonalMask":
        lengths = ([part.shape[1] for part in parts for _ in range(len(part))] for parts in (queries, keys))
        bias = cls.from_seqlens(*lengths, device=queries[0].device)
        bias._batch_sizes = [len(part) for part in queries]
        return bias

    def _blocks(self) -> tuple[_SeqLenInfo, _SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors]).unsqueeze(0)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    def _band(self) -> _Band:
        return (-1, 0), False


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def _band(self) -> _Band:
        return (-1, 0), True


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def _band(self) -> _Band:
        return _last_keys(self._window_size), False


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def _band(self) -> _Band:
        return _last_keys(self._window_size), True


@dataclass
class BlockDiagonalPaddedKeysMask(_Blocks):
    """Each sequence's keys have `kv_padding` places, of which the first `kv_seqlen` are used."""

    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: None = None,
        *,
        device: _Device | None = None,
    ) -> "BlockDiagonalPaddedKeysMask":
        used = _SeqLenInfo.from_seqlens(kv_seqlen, device=device)
        if len(kv_seqlen) != len(q_seqlen) or used.max_seqlen > kv_padding:
            raise ValueError(f"kv_seqlen is {kv_seqlen}; it must be {len(q_seqlen)} lengths of at most {kv_padding}")
        rooms = _SeqLenInfo.from_seqlens([kv_padding] * len(kv_seqlen), device=device)
        keys = _PaddedSeqLenInfo(
            rooms.seqstart, used.max_seqlen, used.min_seqlen, rooms.seqstart_py,
            used.seqstart.diff(), [int(length) for length in kv_seqlen], kv_padding,
        )  # fmt: skip
        return cls(_SeqLenInfo.from_seqlens(q_seqlen, device=device), keys)

    def _starts(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        self.q_seqinfo._check("query", query)
        needed = max((stop for start, stop in self.k_seqinfo.intervals() if stop > start), default=0)
        if len(key) != 1 or key.shape[1] < needed:  # programs leave out unused room at the end
            raise ValueError(f"key has shape {tuple(key.shape)}, but the bias needs batch size 1 and {needed} tokens")
        queries, keys = self.q_seqinfo.seqstart.to(query.device), self.k_seqinfo.to(query.device)
        begins = keys.seqstart[:-1].clamp_max(key.shape[1])
        return offsets_with_gaps((queries[:-1], queries[1:]), (begins, begins + keys.seqlen))


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    def _band(self) -> _Band:
        return (-1, 0), True
