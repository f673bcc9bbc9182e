"""Peak memory, as torch's allocator sees it. anyattn takes its outputs and workspace from that allocator too."""

import itertools
import os
from collections.abc import Callable

import torch


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` holds at one time beyond what was held before it, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no totals, but tells the profiler of each block. The process's resident size would not
    # do: it hides whatever fits in pages that malloc kept from earlier work.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
