"""The attention of xformers."""

from .._provide import PACKAGES
from . import ops

__all__ = ["ops"]
__version__ = PACKAGES["xformers"]
_has_cpp_library = True  # ComfyUI asks
