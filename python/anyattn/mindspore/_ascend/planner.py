"""Checks a call's sizes and chooses its layer: at each call, or once when a graph is compiled."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops
from mindspore._c_expression import MSContext

from ..._scalars import read_flag, read_number
from ..._self_check import Array, Trial, find_fault
from ..._stats import say
from .fused import Fused
from .layer import Empty, Layer
from .sliced import Problem, Sliced

BUDGET = 1 << 26  # scores in a slice, or elements of its mask

_CHIPS = ("ascend910b", "ascend910_9")  # Atlas A2 and A3
_EPS = {ms.float16: 2.0**-10, ms.bfloat16: 2.0**-7}
_LARGEST = (2000, 256, 512_000, 512)  # batch, heads, tokens and head size
_CHECKED_BUDGET = 25_000  # so that there are several slices


def chip() -> str:
    return str(MSContext.get_instance().get_ascend_soc_version())


@ops.constexpr(reuse_result=False)  # type: ignore[untyped-decorator]
def plan(tensors: tuple[tuple[tuple[int, ...], Any], ...], is_causal: object, scale: object) -> nn.Cell | None:
    """Takes what `read_arguments` has accepted. None unless the device target is Ascend."""
    if ms.get_context("device_target") != "Ascend":
        return None
    if any(size is None or size < 0 for shape, _ in tensors for size in shape):
        raise NotImplementedError(f"anyattn.mindspore takes no dynamic shapes in a graph, and got {tensors}")
    query, key, value, *mask = ((1, 1, 1, 1, *shape)[-4:] for shape, _ in tensors)
    dtype, key_dtype, value_dtype, *mask_dtype = (dtype for _, dtype in tensors)
    scale = 1 / math.sqrt(max(1, query[3])) if scale is None else read_number("scale", scale)
    masking = (mask[0], mask_dtype[0]) if mask else (None, None)
    problem = Problem(query, value, masking[0], dtype, masking[1], read_flag("is_causal", is_causal), scale)
    if not dtype == key_dtype == value_dtype:
        raise ValueError(f"query is {dtype}, key {key_dtype} and value {value_dtype}; they must have one dtype")
    _check(problem, key)
    return _layer(problem, BUDGET)


def _check(problem: Problem, key: tuple[int, ...]) -> None:
    query, value, mask = problem[:3]
    if query[0] != key[0] or query[3] != key[3] or key[:3] != value[:3] or (query[1] % key[1] if key[1] else query[1]):
        raise ValueError(
            f"query {query}, key {key} and value {value} do not match. They need one batch size; query and key one "
            "head size; key and value the same tokens and heads, which must divide the query's"
        )
    scores = (*query[:3], key[2])
    if mask is not None and any(size not in (1, wanted) for size, wanted in zip(mask, scores, strict=True)):
        raise ValueError(f"attn_mask has shape {mask}, which does not broadcast to {scores}")
    if problem.mask_dtype not in (None, ms.bool_, ms.float32, problem.dtype):
        raise ValueError(f"attn_mask is {problem.mask_dtype}; it must be bool, float32 or the query's dtype")
    if not math.isfinite(problem.scale):
        raise ValueError(f"scale is {problem.scale}; it must be finite")


@functools.lru_cache(1024)
def _layer(problem: Problem, budget: int) -> nn.Cell:
    if math.prod(problem.query[:3]) * math.prod(problem.value[2:]) == 0:
        return Empty()
    sizes = zip(problem.query, problem.value, _LARGEST, strict=True)
    serves = (
        chip().startswith(_CHIPS)
        and problem.dtype in _EPS
        and problem.mask_dtype != ms.float32  # it would be rounded
        and all(max(size, other) <= largest for size, other, largest in sizes)
        and problem.scale > 0
        and not _fault(problem.dtype, problem.query[3], problem.value[3])
    )
    return Layer((Fused if serves else Sliced)(problem, budget))


@functools.cache
def _fault(dtype: Any, head_size: int, value_size: int) -> str:
    """It takes no derivative and calls no cell, as it may run while a graph is being compiled."""

    def attend(kind: type[Sliced], trial: Trial) -> Sequence[Array]:
        query, key, value, grad_output = (Tensor(array).astype(dtype) for array in trial[1:5])
        mask = Tensor([[[[True]]]] if trial.mask is None else trial.mask)
        mask = mask if mask.dtype == ms.bool_ else mask.astype(dtype)
        shape, mask_dtype = (None, None) if trial.mask is None else (mask.shape, mask.dtype)
        problem = Problem(query.shape, value.shape, shape, dtype, mask_dtype, trial.is_causal, head_size**-0.5)
        passes = kind(problem, _CHECKED_BUDGET if kind is Fused else BUDGET)
        output, statistics = passes.forward(query, key, value, mask)
        gradients = passes.backward(query, key, value, mask, output, statistics, grad_output)
        return [tensor.astype(ms.float32).asnumpy() for tensor in (output, *gradients[:3])]

    try:
        fused, sliced = functools.partial(attend, Fused), functools.partial(attend, Sliced)
        fault = find_fault(fused, sliced, _EPS[dtype], head_size, value_size)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        fault = str(error).strip().partition("\n")[0] or type(error).__name__
    if fault:
        where = f"on {chip()} in {dtype} at head size {head_size}"
        say(f"flash_attention_score failed the self-check {where} ({fault}). Such calls run in slices")
    return fault
