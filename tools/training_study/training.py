"""One run of the study: training, held-out losses and samples."""

import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

import anyattn
from training_study.data import Batch, Photographs
from training_study.model import HEAD_SIZE, Attention, Transformer

MODES = ("exact", "int8", "no gradient")
_LEARNING_RATE = 1.5e-3
_EVALUATIONS = 10
_SAMPLING_STEPS = 20
_EAGER_STEPS = 3


@dataclass(frozen=True)
class Settings:
    steps: int = field(default=500, metadata={"help": "of each run", "most": 10**7})
    seeds: int = field(default=3, metadata={"help": "runs of each kind", "most": 1000})
    side: int = field(default=32, metadata={"help": "of a crop, which has a token for each pixel", "most": 256})
    batch: int = field(default=16, metadata={"help": "crops in a step, and samples of a run", "most": 4096})
    heads: int = field(default=2, metadata={"help": f"of size {HEAD_SIZE}", "most": 64})
    depth: int = field(default=3, metadata={"help": "transformer blocks", "most": 64})
    held_out: int = field(default=128, metadata={"help": "crops that the loss is measured on", "most": 65536})


@dataclass(frozen=True)
class Run:
    mode: str
    seed: int
    losses: dict[int, float]
    """Held out, by step."""
    calls: dict[str, int]
    """What anyattn.stats() counted in the training steps. It does not see a CUDA graph's replays."""
    seconds: float
    samples: Tensor

    @property
    def final_loss(self) -> float:
        return self.losses[max(self.losses)]


def choose_backend(settings: Settings, device: torch.device) -> str:
    """The back end for all runs. Raises NotImplementedError if it has no int8."""
    row = torch.empty(HEAD_SIZE, dtype=torch.bfloat16, device=device, requires_grad=True)
    tensors = [row.expand(settings.batch, settings.heads, settings.side**2, -1)] * 3
    return anyattn.explain(*tensors, backend=anyattn.explain(*tensors).backend, precision="int8").backend


def train(mode: str, seed: int, backend: str, photographs: Photographs, settings: Settings) -> Run:
    start, device = time.perf_counter(), photographs.device
    precision = "int8" if mode == "int8" else "exact"
    exact: Attention = functools.partial(anyattn.attention, backend=backend)
    attention: Attention = functools.partial(anyattn.attention, backend=backend, precision=precision)
    if mode == "no gradient":
        attention = _without_gradient(exact)
    torch.manual_seed(seed)
    model = Transformer(settings.side, settings.heads, settings.depth).to(device)
    rate = torch.tensor(_LEARNING_RATE, device=device)
    optimiser = torch.optim.Adam(model.parameters(), rate, (0.9, 0.95), fused=True, capturable=device.type == "cuda")

    def eager_step() -> None:
        optimiser.zero_grad()
        _squared_errors(model, photographs.training_batch(settings.batch), attention).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    step = _GraphedStep(eager_step) if device.type == "cuda" else eager_step
    held_out = photographs.held_out(settings.held_out)
    checkpoints = {-(-settings.steps * part // _EVALUATIONS) for part in range(1, _EVALUATIONS + 1)}
    losses: dict[int, float] = {}
    calls: Counter[tuple[str, str]] = Counter()
    for done in range(settings.steps):
        # The rate climbs for a tenth of the run, and falls to 0 at its end.
        optimiser.param_groups[0]["lr"].fill_(
            _LEARNING_RATE * min(10 * (done + 1) / settings.steps, 1 - done / settings.steps)
        )
        before = anyattn.stats()
        step()
        calls += anyattn.stats() - before
        if done + 1 in checkpoints:
            losses[done + 1] = _held_out_loss(model, held_out, settings.batch, exact)
    del step  # left to the garbage collector, its graph might be freed during the next run's capture
    if set(calls) != {(backend, precision)}:
        raise RuntimeError(f"the {mode} run should use {backend} in {precision} alone, but it used {dict(calls)}")
    samples = _sample(model, held_out.noise[: settings.batch], exact).cpu()
    named_calls = {" ".join(kind): count for kind, count in calls.items()}
    return Run(mode, seed, losses, named_calls, time.perf_counter() - start, samples)


class _GraphedStep:
    """Runs the first steps eagerly, which loads the kernels and makes the optimiser's state, and replays the rest."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step, self._calls = step, 0
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self) -> None:
        self._calls += 1
        if self._calls <= _EAGER_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._step()
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if self._calls == _EAGER_STEPS + 1:
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._step()
        self._graph.replay()


def _without_gradient(attention: Attention) -> Attention:
    return lambda query, key, value: attention(query.detach(), key.detach(), value.detach())


def _squared_errors(model: Transformer, batch: Batch, attention: Attention) -> Tensor:
    mixed = batch.pictures.lerp(batch.noise, batch.times[:, None, None, None])
    errors: Tensor = model(mixed, batch.times, attention) - (batch.noise - batch.pictures)
    return errors.square()


@torch.no_grad()
def _held_out_loss(model: Transformer, held_out: Batch, batch_size: int, attention: Attention) -> float:
    batches = zip(*(tensor.split(batch_size) for tensor in held_out), strict=True)
    return torch.cat([_squared_errors(model, Batch(*batch), attention) for batch in batches]).mean().item()


@torch.no_grad()
def _sample(model: Transformer, noise: Tensor, attention: Attention) -> Tensor:
    pictures = noise
    for remaining in range(_SAMPLING_STEPS, 0, -1):
        times = noise.new_full(noise.shape[:1], remaining / _SAMPLING_STEPS)
        pictures = pictures - model(pictures, times, attention) / _SAMPLING_STEPS
    return pictures
