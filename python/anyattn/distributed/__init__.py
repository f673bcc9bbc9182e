"""Attention over a sequence that is split between the ranks of torch.distributed: ring, Ulysses, or both."""

from ._attention import attention

__all__ = ["attention"]
