"""Runs and times a model's steps. This is the part that needs diffusers and peft."""

import dataclasses
import functools
import gc
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor

import anyattn
from anyattn import _graphs, _stats
from anyattn._measure.machine import is_out_of_memory
from anyattn._measure.memory import peak_bytes
from anyattn._measure.models import cells
from anyattn._measure.models.candidates import Entrant, sliceable
from anyattn._measure.models.cells import Candidate, Cell, Settings, Workload
from anyattn._measure.timing import median_seconds

_RANK = 16
_MOST_FIRST_STEPS = 8
_LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]
_SAMPLED_VALUES = 1 << 15
_LOSS_SCALE = 2.0**12  # keeps float16 gradients from underflowing
# A step that keeps the device this busy is not slowed by the profiler, so its wall time counts too.
_DEVICE_BOUND = 0.95


class _StepTimer:
    results: tuple[Tensor, ...] = ()  # the cell has checked them

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        clock()

    def sample(self) -> float:
        return self._clock()


class Bench:
    """Keeps the last model, which the following cells share."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._device = settings, torch.device(settings.device)
        self._built: Workload | None = None
        self._model: Any = None
        self._entrants: dict[Candidate, tuple[Entrant, Callable[[], list[Tensor]]]] = {}
        self._is_profiled = self._device.type == "cuda" and not settings.wall_only
        if settings.threads:
            torch.set_num_threads(settings.threads)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        if self._is_profiled:  # it leaves launches a little slower ever after, so every cell comes after its first use
            self._profile(lambda: torch.zeros(1, device=self._device))

    def measure(self, workload: Workload, candidate: Candidate) -> Cell:
        try:
            self._prepare(workload)
            if candidate.kind == cells.SLICING and not sliceable(self._model):
                return Cell(cells.SKIPPED, "diffusers has no attention slicing for this model")
            self._entrants.pop(candidate, None)
            entrant, step = self._enter(workload, candidate)
            with entrant.turn():
                return self._time(step, entrant)
        except RuntimeError as error:  # the traceback holds the step's tensors until this block ends
            if not is_out_of_memory(error):
                raise
        finally:
            if self._model is not None:
                self._model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        return Cell(cells.OUT_OF_MEMORY)

    def take_turns(self, workload: Workload, candidates: Sequence[Candidate]) -> dict[str, float]:
        """Each one's median wall time. The host's speed drifts by more than the candidates differ in a short step."""
        self._prepare(workload)

        def clock(candidate: Candidate) -> float:
            is_new = candidate not in self._entrants  # a crash has ended the process that measured it
            entrant, step = self._enter(workload, candidate)
            with entrant.turn():
                if is_new:
                    _warm_up(step, entrant)
                return self._clock(step)

        timers = {str(candidate): _StepTimer(functools.partial(clock, candidate)) for candidate in candidates}
        return median_seconds(timers, self._settings.steps)

    def _prepare(self, workload: Workload) -> None:
        if self._built == workload:
            return
        architecture, dtype = workload.architecture, getattr(torch, workload.dtype)
        plain = dataclasses.replace(workload, pass_name=cells.SAMPLING)
        while self._entrants:
            self._entrants.popitem()[1][0].close()
        if self._built != plain:
            self._built = self._model = None
            gc.collect()
            torch.cuda.empty_cache()
            torch.manual_seed(self._settings.seed)
            self._model, self._built = architecture.build(self._device, dtype).requires_grad_(False).eval(), plain
        if self._built != workload:
            self._built = None
            torch.manual_seed(self._settings.seed + 1)
            add_lora(self._model, architecture.checkpointing)
            self._built = workload

    def _enter(self, workload: Workload, candidate: Candidate) -> tuple[Entrant, Callable[[], list[Tensor]]]:
        if candidate not in self._entrants:
            entrant = Entrant(self._model, workload, candidate, self._settings)
            torch.manual_seed(self._settings.seed + 2)
            inputs = workload.architecture.inputs(self._device, getattr(torch, workload.dtype))
            make_step = training_step if workload.pass_name == cells.TRAINING else sampling_step
            self._entrants[candidate] = entrant, make_step(entrant.model, inputs)
        return self._entrants[candidate]

    def _time(self, step: Callable[[], list[Tensor]], entrant: Entrant) -> Cell:
        candidate, start = entrant.candidate, time.perf_counter()
        values, notes = _warm_up(step, entrant)
        cell = Cell(cells.OK, values=values, remark=entrant.remark)
        cell.first_seconds, calls = time.perf_counter() - start, anyattn.stats()
        cell.calls = {f"{backend} {precision}": count for (backend, precision), count in calls.items()}
        cell.features = {": ".join(filter(None, note)): count for note, count in notes.items()}
        if not all(map(math.isfinite, cell.values)):
            return Cell(cells.WRONG, "the result is not finite")
        if bool(calls) != candidate.is_ours:
            return Cell(cells.FAILS, f"anyattn served {calls.total()} calls")
        if candidate.precision != "exact" and all(precision == "exact" for _, precision in calls):
            return Cell(cells.SKIPPED, "8 bits would not be faster here, so every call was exact")
        refusals = [refusal for feature, _, refusal in notes if feature == "graphs" and refusal]
        if refusals and candidate.kind != cells.FAST:
            return Cell(cells.SKIPPED, f"no graph was replayed: {refusals[0]}")

        def timed_step() -> None:
            wall, cell.device_seconds = self._profile(step) if self._is_profiled else (self._clock(step), None)
            if not self._is_profiled or (cell.device_seconds or 0) > _DEVICE_BOUND * wall:
                cell.wall_seconds = wall

        self._model.zero_grad()
        cell.peak_bytes = peak_bytes(timed_step if self._device.type == "cuda" else step, self._device)
        cell.peak_bytes += _graphs.pool_bytes(entrant.model)
        cell.wall_seconds = cell.wall_seconds or self._clock(step)
        cell.weight_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        return cell

    def _clock(self, step: Callable[[], object]) -> float:
        wait: Callable[[], None] = torch.cuda.synchronize if self._device.type == "cuda" else lambda: None
        gc.disable()  # a full collection walks over all of the model's modules
        try:
            wait()
            start = time.perf_counter()
            step()
            wait()
            return time.perf_counter() - start
        finally:
            gc.enable()

    def _profile(self, step: Callable[[], object]) -> tuple[float, float | None]:
        """The wall time, and the time during which a kernel or a copy ran if the profiler can see them."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            wall = self._clock(step)
        profiler: Any = profile.profiler
        spans = [
            (event.start_ns(), event.start_ns() + event.duration_ns())
            for event in profiler.kineto_results.events()
            if event.device_type().name == "CUDA" and not event.is_user_annotation()
        ]
        return wall, covered(spans) / 1e9 or None


def _warm_up(step: Callable[[], list[Tensor]], entrant: Entrant) -> tuple[list[float], Counter[tuple[str, str, str]]]:
    """Steps until a graph is replayed or refused. Gives a sample of the last step's results, and its notes."""
    for _ in range(_MOST_FIRST_STEPS):
        anyattn.stats(reset=True)
        before = _stats.notes.copy()
        values, notes = _sample(step()), _stats.notes - before
        if not entrant.has_graphs or any(feature == "graphs" for feature, _, _ in notes):
            break
    return values, notes


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """The length of the spans' union. A kernel may start before the one ahead of it ends."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def add_lora(model: Any, checkpointing: bool) -> None:
    # Both factors are random, so that both have a gradient.
    config = LoraConfig(r=_RANK, lora_alpha=_RANK // 4, target_modules=_LORA_TARGETS, init_lora_weights=False)
    inject_adapter_in_model(config, model)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype == torch.float16:
            parameter.data = parameter.data.float()  # Adam's state underflows in float16
    if checkpointing:
        model.enable_gradient_checkpointing()
    model.train()


def training_step(model: Any, inputs: dict[str, Any]) -> Callable[[], list[Tensor]]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # With no learning rate it does all of its work, and every candidate meets the same weights.
    optimizer = torch.optim.AdamW(parameters, lr=0.0, fused=True)
    noise = torch.randn_like(next(iter(inputs.values())), dtype=torch.float32)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        (torch.nn.functional.mse_loss(_predict(model, inputs).float(), noise) * _LOSS_SCALE).backward()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # Adam would write a NaN into the weights even so, and spoil the cells that follow.
        optimizer.found_inf = 1 - torch.stack(torch._foreach_norm(gradients)).isfinite().all().float()  # type: ignore[attr-defined]
        optimizer.step()
        return gradients

    return step


def sampling_step(model: Any, inputs: dict[str, Any]) -> Callable[[], list[Tensor]]:
    return torch.no_grad()(lambda: [_predict(model, inputs)])


def _predict(model: Any, inputs: dict[str, Any]) -> Tensor:
    prediction: Tensor = model(**inputs, return_dict=False)[0]
    return prediction[:, : next(iter(inputs.values())).shape[1]]  # PixArt predicts a variance as well


def _sample(tensors: list[Tensor]) -> list[float]:
    values = torch.cat([tensor.flatten() for tensor in tensors])
    return values[:: len(values) // _SAMPLED_VALUES | 1].float().tolist()
