"""The attention calls of each family of models."""

from dataclasses import dataclass, replace

from anyattn._measure.cases import GPU_CASES, Case


@dataclass(frozen=True)
class Layer:
    family: str
    kind: str
    case: Case
    """At the size that people train at."""


def _layers(family: str, kind: str, *cases: str | tuple[int, int, int, int, int]) -> list[Layer]:
    return [Layer(family, kind, GPU_CASES[c] if isinstance(c, str) else Case(family, *c)) for c in cases]


LAYERS = (
    *_layers("SD 1.5", "self", "sd15-self-40", "sd15-self-80", "sd15-self-160"),
    *_layers("SD 1.5", "cross", "sd15-cross-40", (4, 8, 1024, 77, 80), (4, 8, 256, 77, 160)),
    *_layers("SD 2, SDXL", "self", "sdxl-self-1k"),
    *_layers("SD 2, SDXL", "cross", "sdxl-cross"),
    *_layers("SD3", "joint", (1, 24, 4429, 4429, 64)),
    *_layers("PixArt", "self", "pixart-self"),
    *_layers("PixArt", "cross, masked", "pixart-cross-mask"),
    *_layers("Flux", "joint", "flux"),
    *_layers("Flux", "joint, masked", "flux-mask"),
    *_layers("Wan", "self", "wan-480p"),
    *_layers("Wan", "cross", (1, 12, 32760, 512, 128)),
    *_layers("VAE", "self", "vae-512"),
    Layer("Any", "shared offsets", replace(GPU_CASES["sdxl-self-1k"], name="offsets", offsets=True)),
)

# Levels of a UNet whose head size is checked above, but whose length may call for other tiles.
OTHER_LEVELS = (
    GPU_CASES["sdxl-self-4k"],
    Case("sdxl-cross-4k", 2, 10, 4096, 77, 64),
    Case("sd15-middle", 4, 8, 64, 64, 160),
    Case("sd15-middle-cross", 4, 8, 64, 77, 160),
)


def checked_case(case: Case, device_type: str) -> Case:
    """A size at which float64 is quick. A GPU keeps most shapes, so that it checks the tiles that training uses."""
    tokens = 4608 if device_type == "cuda" else 141
    case = replace(case, queries=min(case.queries, tokens), keys=min(case.keys, tokens))
    if device_type == "cuda":
        return case
    hidden = case.hidden and (case.hidden[0], min(case.hidden[1], tokens - 10))
    return replace(case, batch=1, heads=min(case.heads, 2), hidden=hidden)
