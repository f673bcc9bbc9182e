from collections.abc import Callable, Sequence

from torch import Tensor

from ._attention.call import Call, Gradients, Options
from ._rowwise.call import Options as RowOptions
from ._rowwise.call import Tensors

BACKENDS: tuple[str, ...]
PRECISIONS: tuple[str, ...]
CAUSAL: int
HAS_SCALE: int
PADDING_BIAS: float

def version() -> str: ...
def cpu_targets() -> str: ...
def cuda_status() -> str: ...
def tuning_file(device_index: int, /) -> tuple[str, int]: ...
def set_nvrtc_path(path: str, /) -> None: ...

# This must come before every function below. `parallel_for` is the address of torch_parallel_for, or 0. `exchange_api`
# is the capsule of torch's DLPack C functions; with anything else, tensors are read through their Python methods.
def bind_torch(parallel_for: int, exchange_api: object, private_names: object, locate_nvrtc: object, /) -> None: ...

# See binding/tensors.hpp.
def are_plain(values: tuple[object, ...], /) -> bool: ...
def check_storage(name: str, tensor: Tensor, /) -> None: ...

# Compares built-in containers by their items, numbers and text by value, and all else by identity. In the copy,
# NotImplemented stands for anything.
def is_unchanged(live: object, copy: object, /) -> bool: ...

# It gives the back end, the precision and the reasons.
def explain(call: Call, architecture: int, /) -> tuple[str, str, str]: ...
def compile(call: Call, architecture: int, /) -> str: ...

# Each validates, plans, allocates and runs; see `state_planes` there for the state. The forward gives the output, the
# state, the back end and the precision. On "sliced" it leaves those tensors unwritten, and the backward gives None.
def forward(
    call: Call, empty_in_order: Callable[[Tensor, int], Tensor], /
) -> tuple[Tensor, Tensor | None, str, str]: ...
def backward(
    call: Call,
    output: Tensor,
    state: Tensor,
    grad_output: Tensor,
    grad_lse: Tensor | None,
    grad_mask: Tensor | None,
    empty_in_order: Callable[[Tensor, int], Tensor],
    /,
) -> Gradients | None: ...

# These take the tangents of query, key and value. The first gives those of the output and the lse, or None if no
# kernel takes the call. Its state must be that of an exact forward with `needs_backward`.
def jvp(
    call: Call,
    output: Tensor,
    state: Tensor,
    tangents: Sequence[Tensor | None],
    empty_in_order: Callable[[Tensor, int], Tensor],
    /,
) -> tuple[Tensor, Tensor] | None: ...
def compile_jvp(call: Call, tangents: Sequence[Tensor | None], architecture: int, /) -> str: ...

# See binding/shortcut.cpp. A shortcut takes query, key, value and constants, and gives the output, or None if the call
# is unusual. Once for each kind of call, `decide` gets the same arguments and gives the options, or None. What the
# `switches` answer is part of the kind.
def shortcut(
    decide: Callable[..., Options | None],
    switches: tuple[Callable[[], object], ...],
    apply: object,
    count: object,
    stats: object,
    empty_in_order: object,
    call: type[Call],
    /,
) -> Callable[..., Tensor | None]: ...

# While each (object, attribute) of `detours` is None and `process.stack.for_every_call` is not, the kernel tries the
# shortcut with the keywords and those settings as further constants, and then `serve`.
def hook_kernel(
    shortcut: object, detours: tuple[tuple[object, str], ...], process: object, serve: object, otherwise: object, /
) -> Callable[..., Tensor]: ...
def record_results(ctx: object, query: Tensor, key: Tensor, value: Tensor, given: object, /) -> Tensor: ...

# Unusual cases go to `otherwise`, with any saved tensors that it has read.
def usual_backward(otherwise: object, empty_in_order: object, call: type[Call], /) -> object: ...

# A step is an anyattn_mask_step's operation, type, operands and number; a load has its array in the number's place. The
# first gives False if no kernel takes it, which may be wrong, and the second the compiler's report.
def make_tiles(
    steps: Sequence[tuple[object, ...]], lists: Tensor, tiles: Tensor, size: Sequence[int], lengths: Sequence[int], /
) -> bool: ...
def compile_tiles(steps: Sequence[tuple[object, ...]], block_keys: int, architecture: int, /) -> str: ...

# See binding/rowwise.cpp. None means that no kernel takes the call, which may be wrong. The last gives the report.
def rowwise_forward(options: RowOptions, tensors: Tensors, /) -> Tensors | None: ...
def rowwise_backward(options: RowOptions, tensors: Tensors, wanted: Tensors, /) -> Tensors | None: ...
def rowwise_compile(options: RowOptions, tensors: Tensors, wanted: Tensors | None, architecture: int, /) -> str: ...
