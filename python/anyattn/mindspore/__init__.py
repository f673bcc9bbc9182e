"""anyattn for MindSpore, on the CPU and on Ascend. It needs no torch."""

from ._attention import attention
from ._mindone import disable_mindone, enable_mindone

__all__ = ["attention", "disable_mindone", "enable_mindone"]
