from torch import Tensor

from ._call import Call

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

# Must come before every function below.
def bind_torch(parallel_for: int, exchange_api: object, /) -> None: ...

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
