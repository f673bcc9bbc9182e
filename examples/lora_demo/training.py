"""An ordinary diffusion training loop. Nothing here knows whose attention the model calls."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from diffusers.optimization import get_cosine_schedule_with_warmup
from torch import Tensor

from anyattn.benchmark import peak_bytes
from lora_demo.models import Model
from lora_demo.pictures import Pictures

# Step 0 compiles kernels and makes the optimiser's state, and step 1 has its memory measured.
UNTIMED_STEPS = 2
# In float16, a mean over a million values has gradients that underflow without it. The scaler halves it on overflow.
_LOSS_SCALE = 2.0**14
# The share of the picture, against noise, in each column of the preview.
_PREVIEW_SIGNALS = (0.4, 0.5, 0.8, 0.6)


@dataclass(frozen=True)
class Dataset:
    latents: Tensor
    captions: list[str]
    size: int
    conditions: dict[str, Tensor]
    """Empty if the text encoder is trained."""


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int
    learning_rate: float
    dtype: torch.dtype
    seed: int
    crop: int | None = None
    """Train on random squares of the latents with this side."""
    prior: Dataset | None = None
    """Prior preservation: each step also trains on as many of these pictures."""
    prior_weight: float = 1.0


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    """The most that a step holds beyond the weights, the data and the optimiser's state."""
    first_gradient: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds[UNTIMED_STEPS:])


def narrow_frozen_weights(model: Model, dtype: torch.dtype) -> None:
    """Saves memory, and a cast in every step. What is trained stays in float32."""
    for network in model.networks.values():
        for parameter in network.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)


@torch.no_grad()
def make_dataset(model: Model, pictures: Pictures) -> Dataset:
    latents = [model.encode(pixels.to(model.unet.device) / 127.5 - 1) for pixels in pictures.pixels.split(1)]
    size = pictures.pixels.shape[-1]
    conditions = {} if model.trains_text else model.condition(pictures.captions, size)
    return Dataset(torch.cat(latents).contiguous(), pictures.captions, size, conditions)


def train(model: Model, data: Dataset, recipe: Recipe, track: Callable[[range], Iterable[int]]) -> Run:
    """Trains the model's unfrozen parameters. The recipe's seed decides every batch and all noise."""
    device = data.latents.device
    parameters = [it for network in model.networks.values() for it in network.parameters() if it.requires_grad]
    optimizer = torch.optim.AdamW(parameters, recipe.learning_rate, betas=(0.9, 0.99), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, recipe.steps // 10, recipe.steps)
    scaler = torch.amp.GradScaler(device.type, init_scale=_LOSS_SCALE, enabled=recipe.dtype == torch.float16)
    generator = torch.Generator(device).manual_seed(recipe.seed)
    run = Run()
    overflowed = False

    def step() -> None:
        nonlocal overflowed
        loss = _loss(model, data, recipe, generator)
        scaler.scale(loss).backward()
        if recipe.prior:  # a pass of its own, so that it takes no more memory
            prior_loss = recipe.prior_weight * _loss(model, recipe.prior, recipe, generator)
            scaler.scale(prior_loss).backward()
            loss = loss + prior_loss
        scaler.unscale_(optimizer)
        # The scaler skips a step that overflows, so the weights are still the first ones in the next.
        if not run.losses or overflowed:
            # SDXL does not use its first text encoder's last layer, which so has no gradient.
            run.first_gradient = torch.cat([it.grad.flatten() for it in parameters if it.grad is not None]).cpu()
            overflowed = scaler.is_enabled() and not run.first_gradient.isfinite().all()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        run.losses.append(loss.item())  # waits for the device, so the clock sees the whole step

    for index in track(range(recipe.steps)):
        start = time.perf_counter()
        if index == UNTIMED_STEPS - 1:
            run.peak_bytes = peak_bytes(step, device)
        else:
            step()
        run.seconds.append(time.perf_counter() - start)
    return run


@torch.no_grad()
def preview(model: Model, data: Dataset, recipe: Recipe) -> tuple[Tensor, Tensor, Tensor]:
    """Some latents, the same under noise that training never saw, and the model's one-step estimate of the first."""
    device = data.latents.device
    rows = torch.arange(len(_PREVIEW_SIGNALS), device=device) % len(data.latents)
    signals = model.scheduler.alphas_cumprod.to(device)
    timesteps = torch.stack([(signals - signal).abs().argmin() for signal in _PREVIEW_SIGNALS])
    clean = data.latents[rows]
    noise = torch.randn(clean.shape, generator=torch.Generator(device).manual_seed(recipe.seed + 1), device=device)
    noisy = model.scheduler.add_noise(clean, noise, timesteps)
    predicted = _predict(model, data, rows, noisy, timesteps, recipe.dtype)
    signal = signals[timesteps].view(-1, 1, 1, 1)
    estimates = {
        "epsilon": (noisy - (1 - signal).sqrt() * predicted) / signal.sqrt(),
        "v_prediction": signal.sqrt() * noisy - (1 - signal).sqrt() * predicted,
        "sample": predicted,
    }
    return clean, noisy, estimates[model.scheduler.config.prediction_type]


def _loss(model: Model, data: Dataset, recipe: Recipe, generator: torch.Generator) -> Tensor:
    device, batch = data.latents.device, recipe.batch_size
    rows = torch.randint(len(data.latents), (batch,), generator=generator, device=device)
    clean = data.latents[rows]
    if recipe.crop:
        top, left = torch.randint(clean.shape[-1] - recipe.crop + 1, (2,), generator=generator, device=device).tolist()
        clean = clean[..., top : top + recipe.crop, left : left + recipe.crop]
    # One timestep from each equal part of the schedule: the loss then varies far less from step to step.
    parts = torch.arange(batch, device=device) + torch.rand(batch, generator=generator, device=device)
    timesteps = (parts / batch * (model.scheduler.config.num_train_timesteps - 1)).round().long()
    noise = torch.randn(clean.shape, generator=generator, device=device)
    targets = {"epsilon": noise, "v_prediction": model.scheduler.get_velocity(clean, noise, timesteps), "sample": clean}
    target = targets[model.scheduler.config.prediction_type]
    noisy = model.scheduler.add_noise(clean, noise, timesteps)
    return torch.nn.functional.mse_loss(_predict(model, data, rows, noisy, timesteps, recipe.dtype), target)


def _predict(model: Model, data: Dataset, rows: Tensor, noisy: Tensor, timesteps: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.autocast(noisy.device.type, dtype) if dtype != torch.float32 else contextlib.nullcontext():
        if model.trains_text:
            conditions = model.condition([data.captions[row] for row in rows.tolist()], data.size)
        else:
            conditions = {name: tensor[rows] for name, tensor in data.conditions.items()}
        context = conditions.pop("context")
        predicted: Tensor = model.unet(noisy, timesteps, context, added_cond_kwargs=conditions).sample
    return predicted.float()
