"""An attention call. The binding reads these fields by name, and the operators' schemas are made from them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Options(NamedTuple):
    dropout: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    precision: str | None = None
    centre_keys: bool | None = None
    deterministic: bool | None = None
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    return_lse: bool = False
    backend: str | None = None
    block_queries: int = 0  # the size of a block mask's blocks
    block_keys: int = 0
    needs_backward: bool = False
    mask_gradient: bool = False


class Call(NamedTuple):
    """The passes take query, key, value and mask with four axes; `layout.evaluate` brings any others to that."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    query_starts: Tensor | None = None  # both int32, if the sequences are packed
    key_starts: Tensor | None = None
    seed: Tensor | None = None  # with dropout
    # A block mask, in int32. A row of the lists is a count, for partial blocks their first bit tile, and the indices.
    full_blocks: Tensor | None = None
    partial_blocks: Tensor | None = None  # every block mask has these
    tiles: Tensor | None = None
    options: Options = Options()

    def with_options(self, **changes: object) -> "Call":
        return self._replace(options=self.options._replace(**changes))  # type: ignore[arg-type]


TENSORS = len(Call._fields) - 1  # they come first


def call_of(tensors: Sequence[Tensor | None], options: Options) -> Call:
    """Any further tensors are ignored."""
    return tuple.__new__(Call, (*tensors[:TENSORS], options))


# The output; if asked for, the log-sum-exp and its rounding residual along a last axis; and the backward's state.
Results = tuple[Tensor, Tensor | None, Tensor | None]
# Of query, key, value and, if asked for, the mask.
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]
