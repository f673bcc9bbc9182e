"""CUDA graphs for the forward and the backward of a model whose steps wait for the host."""

from anyattn._graphs.model import capture, pool_bytes

__all__ = ["capture", "pool_bytes"]
