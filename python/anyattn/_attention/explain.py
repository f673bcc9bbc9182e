"""`explain`, and private views of the planner and the compiler."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyattn import _native
from anyattn._attention import passes
from anyattn._attention.arguments import first_call
from anyattn._torch.libraries import locate_nvrtc


@dataclass(frozen=True)
class Plan:
    """Where a call would run, and why."""

    backend: str
    precision: str
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return "\n  ".join((f"{self.backend}, {self.precision}", *self.reasons))


def explain(*arguments: Any, **options: Any) -> Plan:
    """Takes the arguments of `attention` and gives that call's plan without running it, or raises as it would."""
    return explain_for(0, *arguments, **options)


def explain_for(architecture: int, *arguments: Any, **options: Any) -> Plan:
    """`explain` for a kind of card (90 for sm_90; 0 for the tensors' own), with CPU or meta tensors as stand-ins."""
    backend, precision, reasons = passes.explain(first_call(*arguments, **options), architecture)
    return Plan(backend, precision, tuple(reasons))


def compile_for(architecture: int, *arguments: Any, **options: Any) -> str:
    """Compiles the kernels that `explain_for` plans (the backward's if an input requires grad); gives the report."""
    locate_nvrtc()
    return _native.compile(first_call(*arguments, **options), architecture)


@functools.cache
def tuning_file(device_index: int) -> tuple[Path | None, int]:
    """Where `anyattn tune` stores a GPU's results, and how many calls this process has read from there."""
    path, calls = _native.tuning_file(device_index)
    return Path(path) if path else None, calls


def cpu_targets() -> list[str]:
    """The instruction sets that the `cpu` back end can use on this machine, best first."""
    return _native.cpu_targets().split()
