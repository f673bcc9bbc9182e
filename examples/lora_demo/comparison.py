"""Judges the two runs: did they take the same path, and did ours stay in fused kernels?"""

from collections import Counter
from dataclasses import dataclass

import torch
from diffusers.models.attention_processor import Attention
from transformers.models.clip.modeling_clip import CLIPAttention

from lora_demo.options import UNFUSED
from lora_demo.training import Run

# Rounding alone separates the runs. The loss is a blunt test, since a model learns something even from a wrong
# gradient, so the first step's gradient is compared too. There the weights are still equal, and a wrong one is off by
# about its own size. The float32 limit leaves room for TF32 convolutions, which torch uses on a GPU by default.
_LOSS_LIMIT = {torch.float32: 0.01, torch.float16: 0.03, torch.bfloat16: 0.03}
_GRADIENT_LIMIT = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.2}


@dataclass(frozen=True)
class Comparison:
    loss_gap: float
    """The mean distance between the loss curves, as a share of the mean loss."""
    gradient_gap: float
    """The distance between the first step's gradients, as a share of their norm."""
    dtype: torch.dtype

    @classmethod
    def of(cls, ours: Run, theirs: Run, dtype: torch.dtype) -> "Comparison":
        losses, reference = (torch.tensor(run.losses, dtype=torch.float64) for run in (ours, theirs))
        gradient_gap = (ours.first_gradient - theirs.first_gradient).norm() / theirs.first_gradient.norm()
        return cls(((losses - reference).abs().mean() / reference.mean()).item(), gradient_gap.item(), dtype)

    @property
    def agree(self) -> bool:
        return self.loss_gap <= _LOSS_LIMIT[self.dtype] and self.gradient_gap <= _GRADIENT_LIMIT[self.dtype]

    def __str__(self) -> str:
        return (
            f"The runs {'agree' if self.agree else 'DISAGREE'}: "
            f"the losses differ by {self.loss_gap:.1e} of their mean (limit {_LOSS_LIMIT[self.dtype]}), "
            f"and the first gradients by {self.gradient_gap:.1e} of their norm (limit {_GRADIENT_LIMIT[self.dtype]})."
        )


class LayerCalls:
    """Inside a `with` block, counts the calls of the models' attention layers, whichever function serves them."""

    def __init__(self, *models: torch.nn.Module) -> None:
        self.count = 0
        self._layers = [it for model in models for it in model.modules() if isinstance(it, (Attention, CLIPAttention))]

    def __enter__(self) -> "LayerCalls":
        self._hooks = [layer.register_forward_pre_hook(self._add) for layer in self._layers]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _add(self, *_: object) -> None:
        self.count += 1


@dataclass(frozen=True)
class Routing:
    """What `anyattn.stats()` counted, beside the number of calls that the model's attention layers made."""

    calls: Counter[tuple[str, str]]
    expected: int

    @property
    def all_fused(self) -> bool:
        return self.calls.total() == self.expected and not any(backend in UNFUSED for backend, _ in self.calls)

    def __str__(self) -> str:
        verdict = "Every attention call was fused" if self.all_fused else "NOT every attention call was fused"
        return (
            f"{verdict}: the model made {self.expected} under anyattn.enable(), "
            f"and anyattn.stats() counts {describe_calls(self.calls)}."
        )


def describe_calls(calls: Counter[tuple[str, str]]) -> str:
    return ", ".join(f"{count} in {backend} ({precision})" for (backend, precision), count in calls.items()) or "none"
