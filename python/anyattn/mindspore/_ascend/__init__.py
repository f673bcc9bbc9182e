"""Attention on Ascend: MindSpore's own operator where it serves, and else matrix products over slices."""

from .planner import plan

__all__ = ["plan"]
