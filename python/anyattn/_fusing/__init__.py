"""Runs diffusers' blocks with anyattn's row-wise operators in place of their norms, rotations and modulation."""

from anyattn._fusing.decisions import install
from anyattn._fusing.route import fuse_blocks

__all__ = ["fuse_blocks", "install"]
