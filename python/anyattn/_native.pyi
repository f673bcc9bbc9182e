from typing import Any

from torch import Tensor

from anyattn._attention.call import Call, Options

BACKENDS: dict[str, int]
PRECISIONS: dict[str, int]
CAUSAL: int
HAS_SCALE: int
HAS_WINDOW: int
NEEDS_BACKWARD: int
MASK_GRADIENT: int
DETERMINISTIC: int
CENTRE_KEYS: int

def version() -> str: ...
def cpu_targets() -> str: ...
def cuda_status() -> str: ...
def set_nvrtc_path(path: str, /) -> None: ...

# These must come before every function below.
def bind_modes() -> None: ...
def bind_torch(parallel_for: int, exchange_api: object, /) -> None: ...

# See binding/modes.hpp.
def is_watched() -> bool: ...
def is_plain_backward(grad_output: Tensor | None, grad_lse: Tensor | None, /) -> bool: ...

# These give the back end and the precision, and explain adds the reasons.
def plan(call: Call, /) -> tuple[int, int]: ...
def explain(call: Call, architecture: int, /) -> tuple[int, int, str]: ...
def compile(call: Call, architecture: int, /) -> str: ...

# lse is (2, B, H, L), the log-sum-exp and then its residual; grad_lse is (1, B, H, L).
# They give the output, and the gradients of query, key and value.
def forward(call: Call, seed: Tensor | None, lse: Tensor | None, /) -> Tensor: ...
def backward(
    call: Call,
    seed: Tensor | None,
    output: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    grad_lse: Tensor | None,
    grad_mask: Tensor | None,
    /,
) -> tuple[Tensor, Tensor, Tensor]: ...

# Plans and runs a forward without dropout, from a Call's fields. It gives the output, the lse (None unless the call
# needs a backward), the back end and the precision; or None if the call is wrong or has no fused kernel.
def attend(
    call: tuple[Tensor, Tensor, Tensor, Tensor | None, Options, None, None], enable_gqa: bool, /
) -> tuple[Tensor, Any, int, int] | None: ...

# A method for the autograd node that _shortcut records: the gradients of that node's four inputs.
def differentiate(node: Any, grad_output: Tensor, /) -> tuple[Tensor | None, ...]: ...
