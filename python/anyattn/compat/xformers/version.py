"""`xformers.version`."""

from .._provide import PACKAGES

__version__ = PACKAGES["xformers"]
