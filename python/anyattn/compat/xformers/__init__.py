"""The attention of xformers."""

from . import ops, version

__all__ = ["ops", "version"]
__version__ = version.__version__
_has_cpp_library = True  # ComfyUI asks
