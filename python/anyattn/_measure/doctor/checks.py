"""Checks a layer's forward and backward against float64."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

import anyattn
from anyattn._attention.vendor import lacks_kernels
from anyattn._measure.cases import make_call, make_inputs
from anyattn._measure.check import Checker
from anyattn._measure.criterion import EIGHT_BIT_LIMITS, OFFSET_LIMITS
from anyattn._measure.doctor.families import Layer, checked_case
from anyattn._measure.doctor.findings import Finding
from anyattn._measure.precompile import Job

EIGHT_BITS = tuple(EIGHT_BIT_LIMITS)
_ALWAYS_IN_8_BITS = "flux"


@dataclass(frozen=True)
class Outcome:
    layer: Layer
    column: str
    """The dtype, or the 8-bit precision."""
    status: Literal["ok", "wrong", "fails", "no memory"]
    backend: str = "-"
    detail: str = ""
    """The error, or why no fused back end served a right result."""

    @property
    def label(self) -> str:
        return f"{self.layer.family} {self.layer.kind} {self.layer.case.head_size} {self.column}"


def quantised_jobs(
    layer: Layer, dtypes: Sequence[str], device: torch.device, architecture: int = 0
) -> dict[str, Job | None]:
    """For each 8-bit precision, a call that forces it, if the planner would pick it for this layer at full size.

    One layer is checked wherever its back end has the precision, as naming that back end forces it.
    """
    dtype = next((dtype for dtype in dtypes if dtype != "float32"), dtypes[0])

    def forced(precision: str) -> Job | None:
        if layer.case.offsets:  # the 8-bit limits are for normal inputs
            return None
        try:
            plan = Job(layer.case, dtype, precision=precision).plan(device, architecture)
            job = Job(layer.case, dtype, True, plan.backend, precision)
            if layer.case.name == _ALWAYS_IN_8_BITS:
                plan = job.plan(device, architecture)
        except (RuntimeError, ValueError):  # a refusal, or a fault that the exact checks report
            return None
        return job if plan.precision == precision else None

    return {precision: forced(precision) for precision in EIGHT_BITS}


def check_layer(layer: Layer, dtypes: Sequence[str], device: torch.device, seed: int) -> list[Outcome]:
    """Checks each dtype, and then each 8-bit precision that the layer would run in."""
    if lacks_kernels(device):
        return [_check(layer, Job(layer.case, dtype, backend="vendor"), device, seed) for dtype in dtypes]
    jobs = [*(Job(layer.case, dtype) for dtype in dtypes), *quantised_jobs(layer, dtypes, device).values()]
    return [_check(layer, job, device, seed) for job in jobs if job is not None]


def _check(layer: Layer, job: Job, device: torch.device, seed: int) -> Outcome:
    column = job.precision or job.dtype
    home = torch.device("cpu") if job.backend == "vendor" else device  # MPS and some XPUs have no float64

    def attend(*tensors: Tensor, attn_mask: Tensor | None, is_causal: bool) -> Tensor:
        query, key, value = (tensor.to(device) for tensor in tensors)
        mask = None if attn_mask is None else attn_mask.to(device)
        output: Tensor = anyattn.attention(query, key, value, attn_mask=mask, is_causal=is_causal, **job.options)
        return output.to(home)

    try:
        inputs = make_inputs(checked_case(layer.case, home.type), getattr(torch, job.dtype), home, seed)
        before = anyattn.stats()
        results = make_call(attend, inputs, backward=True)()
        backend = "+".join(name for name, _ in anyattn.stats() - before) or "-"
        checker = Checker(inputs, seed, most_heads=2)  # gaming cards are slow in float64
        verdict = checker.within(results, OFFSET_LIMITS) if layer.case.offsets else checker(results, job.precision)
    except torch.OutOfMemoryError:
        return Outcome(layer, column, "no memory")
    except (RuntimeError, ValueError) as error:
        return Outcome(layer, column, "fails", detail=str(error))
    if not verdict.ok:
        return Outcome(layer, column, "wrong", backend, str(verdict))
    if backend != "sliced":
        return Outcome(layer, column, "ok", backend)
    plan = anyattn.explain(inputs.query.requires_grad_(), inputs.key, inputs.value, inputs.mask)
    return Outcome(layer, column, "ok", backend, "; ".join(plan.reasons))


def judge(device: torch.device, outcomes: list[Outcome], seed: int) -> list[Finding]:
    """One finding for each cause, however many checks it spoiled."""
    findings = []
    if wrong := [outcome for outcome in outcomes if outcome.status == "wrong"]:
        detour = "another ANYATTN_CPU_TARGET" if device.type == "cpu" else "an empty ANYATTN_CACHE_DIR"
        cases = "".join(f"\n  {outcome.label}, in {outcome.backend}: {outcome.detail}" for outcome in wrong)
        findings.append(
            Finding(
                f"{device} gave wrong results, so do not train on it through anyattn. Unset the ANYATTN_ variables "
                f"and try {detour}; `anyattn doctor --seed {seed}` repeats these inputs. If they stay wrong, report "
                f"this output, and use PyTorch's attention meanwhile.{cases}"
            )
        )
    if any(outcome.status == "no memory" for outcome in outcomes):
        findings.append(Finding(f"{device} ran out of memory, so some checks did not run. Free 2 GiB on it."))
    for detail, where in _by_detail([outcome for outcome in outcomes if outcome.status == "fails"]).items():
        findings.append(Finding(f"{device}, {where}: {detail}"))
    unfused = [outcome for outcome in outcomes if outcome.status == "ok" and outcome.backend == "sliced"]
    if len(unfused) == len(outcomes):
        text = f"{device} has no fused kernels ({unfused[0].detail}). PyTorch's attention will be faster on it."
        return [*findings, Finding(text)]
    for detail, where in _by_detail(unfused).items():
        findings.append(Finding(f"{device}, {where}: right but slow ({detail}).", fatal=False))
    return findings


def _by_detail(outcomes: list[Outcome]) -> dict[str, str]:
    labels: dict[str, list[str]] = {}
    for outcome in outcomes:
        labels.setdefault(outcome.detail, []).append(outcome.label)
    return {detail: f"{first} and {len(rest)} more" if rest else first for detail, (first, *rest) in labels.items()}
