"""The interfaces of xformers, flash-attn and SageAttention. Importing this package does not load torch."""

from ._provide import PACKAGES, provide

__all__ = ["PACKAGES", "provide"]
