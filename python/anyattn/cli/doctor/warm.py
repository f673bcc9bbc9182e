"""Compiles the kernels of the real models' shapes into the cache."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from anyattn._explain import compile_for, explain_for
from anyattn.cli.bench.cases import Case
from anyattn.cli.doctor.families import LAYERS, OTHER_LEVELS, checked_case

# The tiles depend on how many of them a batch has.
_BATCH_SIZES = (1, 2, 4, 8)
# Each compiler takes a few hundred megabytes.
_MOST_THREADS = 16


def cases_to_warm(dtype: str) -> list[Case]:
    checked = [checked_case(layer.case, "cuda") for layer in LAYERS]
    if dtype == "float32":  # few train in it, so only the checks' kernels are compiled
        return checked
    real = [*(layer.case for layer in LAYERS), *OTHER_LEVELS]
    return checked + [replace(case, batch=batch) for case in real for batch in _BATCH_SIZES]


def warm(device: torch.device, dtypes: Sequence[str], architecture: int = 0) -> None:
    """A nonzero `architecture` compiles for a typical card of that kind, with `device` as a stand-in."""
    # Calls that may share a kernel stay on one thread, where the later ones find it in the cache.
    groups: dict[tuple[int, bool, str], list[Case]] = {}
    for dtype in dtypes:
        for case in cases_to_warm(dtype):
            groups.setdefault((case.head_size, case.hidden is not None, dtype), []).append(case)

    def compile_group(group: tuple[int, bool, str]) -> None:
        for case in groups[group]:
            for tensors in _stand_ins(case, getattr(torch, group[2]), device):
                if explain_for(architecture, *tensors).backend != "sliced":
                    compile_for(architecture, *tensors)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, _MOST_THREADS))
    try:
        list(pool.map(compile_group, groups))
    finally:
        pool.shutdown(cancel_futures=True)


def _stand_ins(case: Case, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    """Arguments of `attention` with the case's shapes, and next to no memory."""
    row = torch.empty(case.head_size, dtype=dtype, device=device, requires_grad=True)
    tensors = tuple(row.expand(case.batch, case.heads, tokens, -1) for tokens in (case.queries, case.keys, case.keys))
    if case.hidden is None:
        yield tensors
        return
    for mask_dtype in (torch.bool, dtype):  # diffusers passes both kinds
        yield (*tensors, torch.empty(case.batch, 1, 1, case.keys, dtype=mask_dtype, device=device))
