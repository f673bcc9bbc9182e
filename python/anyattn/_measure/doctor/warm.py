"""Compiles the kernels of the real models' shapes into the cache."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from anyattn._measure.cases import Case
from anyattn._measure.doctor.checks import quantised_jobs
from anyattn._measure.doctor.families import LAYERS, OTHER_LEVELS, checked_case
from anyattn._measure.precompile import Job, compile_all

# The tiles depend on how many of them a batch has.
_BATCH_SIZES = (1, 2, 4, 8)


def cases_to_warm(dtype: str) -> list[Case]:
    checked = [checked_case(layer.case, "cuda") for layer in LAYERS]
    if dtype == "float32":  # few train in it, so only the checks' kernels are compiled
        return checked
    real = [*(layer.case for layer in LAYERS), *OTHER_LEVELS]
    return checked + [replace(case, batch=batch) for case in real for batch in _BATCH_SIZES]


def warm(device: torch.device, dtypes: Sequence[str], architecture: int = 0) -> None:
    """A nonzero `architecture` compiles for a typical card of that kind, with `device` as a stand-in."""
    jobs = [Job(case, dtype) for dtype in dtypes for case in cases_to_warm(dtype)]
    for layer in LAYERS:
        for job in filter(None, quantised_jobs(layer, dtypes, device, architecture).values()):
            jobs += [job, replace(job, case=checked_case(layer.case, "cuda"))]
    jobs += [replace(job, additive_mask=True) for job in jobs if job.case.hidden]  # diffusers passes both kinds
    jobs += [replace(job, backward=False) for job in jobs]  # sampling has a forward of its own
    compile_all(jobs, device, architecture)
