"""Compiles the GPU kernels of many calls at once, so that the calls themselves find them in the cache."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from anyattn import _native
from anyattn._attention.explain import Plan, compile_for, explain_for
from anyattn._measure.cases import Case
from anyattn._measure.masks import DENSE_MASKS

BACKENDS, PRECISIONS = _native.BACKENDS, _native.PRECISIONS
# Each compiler takes a few hundred megabytes.
_MOST_THREADS = 16


@dataclass(frozen=True)
class Job:
    """A call of `attention`, without its data."""

    case: Case
    dtype: str
    backward: bool = True
    backend: str | None = None
    precision: str | None = None
    centre_keys: bool | None = None
    deterministic: bool = False
    additive_mask: bool = False

    @property
    def options(self) -> dict[str, Any]:
        options = {"backend": self.backend, "precision": self.precision, "centre_keys": self.centre_keys}
        options["deterministic"] = self.deterministic or None
        return {name: value for name, value in options.items() if value is not None}

    def plan(self, device: torch.device, architecture: int = 0) -> Plan:
        return explain_for(
            architecture, *self._stand_ins(device), is_causal=self.case.causal, **self.case.options, **self.options
        )

    def compile(self, device: torch.device, architecture: int = 0) -> None:
        """Does nothing for a call that no fused back end takes."""
        try:
            fused = self.plan(device, architecture).backend not in ("sliced", "vendor")
        except NotImplementedError:
            return
        if fused:
            compile_for(
                architecture, *self._stand_ins(device), is_causal=self.case.causal, **self.case.options, **self.options
            )

    def _stand_ins(self, device: torch.device) -> tuple[Any, ...]:
        """Positional arguments of `attention` with the case's shapes. Only a dense mask takes memory."""
        case, dtype = self.case, getattr(torch, self.dtype)
        row = torch.empty(case.head_size, dtype=dtype, device=device, requires_grad=self.backward)
        query = row.expand(case.batch, case.heads, case.queries, -1)
        key = row.expand(case.batch, case.heads // case.group, case.keys, -1)
        mask_dtype = dtype if self.additive_mask else torch.bool
        mask = case.hidden and torch.empty(case.batch, 1, 1, case.keys, dtype=mask_dtype, device=device)
        if case.dense_mask is not None:
            mask = DENSE_MASKS[case.dense_mask](case.shape[:4], dtype, torch.Generator(device))
        return query, key, key, mask


def precompile(*arguments: Any, architecture: int = 0, **options: Any) -> str:
    """Compiles the GPU kernels of a call of `attention` into the cache, and gives the compiler's report.

    With an `architecture` (90 for sm_90) it needs no GPU, and the tensors may be on the CPU or meta.
    """
    return compile_for(architecture, *arguments, **options)


def compiler_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


def compile_all(jobs: Iterable[Job], device: torch.device, architecture: int = 0) -> None:
    """A nonzero `architecture` compiles for a typical card of that kind, with `device` as a stand-in."""
    # Calls that may share a kernel stay on one thread, where the later ones find it in the cache.
    groups: dict[Job, list[Job]] = {}
    for job in jobs:
        case = job.case
        kind = Case("", 0, 0, 0, 0, case.head_size, case.hidden and (0, 0), case.causal, dense_mask=case.dense_mask)
        groups.setdefault(replace(job, case=kind, backward=True, additive_mask=False), []).append(job)

    def compile_group(group: list[Job]) -> None:
        for job in group:
            job.compile(device, architecture)

    pool = ThreadPoolExecutor(compiler_threads())
    try:
        list(pool.map(compile_group, groups.values()))
    finally:
        pool.shutdown(cancel_futures=True)
