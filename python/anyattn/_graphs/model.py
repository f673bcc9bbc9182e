"""`capture`."""

from contextlib import ExitStack

from torch import nn

from anyattn import _stats


def capture(model: nn.Module, *, only_if_host_bound: bool = False) -> ExitStack:
    """Replays the model's calls from CUDA graphs, until the result is closed."""
    _stats.note("graphs", type(model).__name__, "nothing can be captured yet")
    return ExitStack()
