"""What is asked of the measuring process, and what it answers."""

import dataclasses
import math
from dataclasses import dataclass, field

from anyattn._measure.models.architectures import ARCHITECTURES, Architecture

OURS, TORCH, NO_CUDNN, UNFUSED, SLICING = "anyattn", "torch", "no-cudnn", "unfused", "slicing"
FAST, OUR_GRAPHS, TORCH_GRAPHS, COMPILED = "fast", "anyattn-graphs", "torch-graphs", "torch-compiled"
USUAL_CANDIDATES = (FAST, OURS, UNFUSED, SLICING, TORCH)
CANDIDATES = (*USUAL_CANDIDATES, NO_CUDNN, OUR_GRAPHS, TORCH_GRAPHS, COMPILED)
BASELINES = (TORCH, NO_CUDNN, UNFUSED, SLICING)
SAMPLING, TRAINING = "sampling", "training"
OK, FAILS, WRONG, SKIPPED = "ok", "fails", "wrong", "skipped"
OUT_OF_MEMORY, OUT_OF_TIME = "out of memory", "out of time"


@dataclass(frozen=True)
class Workload:
    """One row of the table."""

    model: str
    small: bool
    pixels: int | None
    dtype: str
    pass_name: str
    few_blocks: bool = False

    @property
    def architecture(self) -> Architecture:
        architecture = ARCHITECTURES[self.model]
        if self.few_blocks:
            architecture = dataclasses.replace(architecture, config=architecture.config | architecture.few_blocks)
        architecture = architecture.shrunk() if self.small else architecture
        return dataclasses.replace(architecture, pixels=self.pixels or architecture.pixels)


@dataclass(frozen=True)
class Candidate:
    kind: str
    precision: str = "exact"

    @property
    def is_ours(self) -> bool:
        """Whether anyattn computes its attention."""
        return self.kind in (OURS, OUR_GRAPHS, FAST)

    def __str__(self) -> str:
        return self.kind if self.precision == "exact" else f"{self.kind}-{self.precision}"


@dataclass(frozen=True)
class Settings:
    device: str
    steps: int
    seed: int
    backend: str | None = None
    threads: int | None = None
    wall_only: bool = False


@dataclass
class Cell:
    status: str
    detail: str = ""
    remark: str = ""
    """How the candidate had to differ from its usual form."""
    wall_seconds: float | None = None
    wall_steps: int = 1
    """How many steps `wall_seconds` is the median of."""
    device_seconds: float | None = None
    first_seconds: float | None = None
    """The step that compiles kernels and makes the optimiser's state."""
    peak_bytes: int | None = None
    """Beyond the weights, the inputs and the optimiser's state."""
    weight_bytes: int | None = None
    calls: dict[str, int] = field(default_factory=dict)
    """What `anyattn.stats()` counted in one step."""
    features: dict[str, int] = field(default_factory=dict)
    """The calls in one step that fusing, keep_attention and graphs served, or why they did not."""
    gap: float | None = None
    """The distance between `values` and PyTorch's, as a share of their norm."""
    values: list[float] = field(default_factory=list)
    """A sample of the prediction, or of the LoRA's gradients."""

    def compare(self, reference: "Cell", limit: float) -> None:
        self.gap = math.dist(self.values, reference.values) / (math.hypot(*reference.values) or 1)
        self.status = OK if self.gap <= limit else WRONG
        self.detail = "" if self.gap <= limit else f"differs from PyTorch's result by {self.gap:.2g} of its norm"
