"""`attention`, and the choice between its two paths."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from anyattn._attention import operator
from anyattn._attention.arguments import read_call
from anyattn._attention.call import Call
from anyattn._attention.dropout import draw_seed
from anyattn._attention.function import differentiable, make_shortcut
from anyattn._attention.layout import autocast, evaluate
from anyattn._attention.lse import is_bias, public_lse
from anyattn._attention.passes import thread
from anyattn._torch.private import is_jit_tracing

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask
    from typing_extensions import Unpack

# Set during an audit, and shown each call that is not being compiled.
observer: Callable[[Call], None] | None = None


class Keywords(TypedDict, total=False):
    scale: float | None
    enable_gqa: bool
    precision: str | None
    centre_keys: bool | None
    deterministic: bool | None
    window: tuple[int, int] | None
    softcap: float | None
    backend: str | None


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: "Tensor | BlockMask | None" = ..., dropout_p: float = ...,
    is_causal: bool = ..., *, return_lse: Literal[False] = ..., **options: "Unpack[Keywords]",
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: "Tensor | BlockMask | None" = ..., dropout_p: float = ...,
    is_causal: bool = ..., *, return_lse: Literal[True], **options: "Unpack[Keywords]",
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: "Tensor | BlockMask | None" = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
    centre_keys: bool | None = None,
    deterministic: bool | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * query key^T + attn_mask) value, in memory linear in length.

    The arguments up to `enable_gqa` are those of torch.nn.functional.scaled_dot_product_attention.

    Args:
        attn_mask: May also be FlexAttention's BlockMask.
        precision: The lowest precision allowed: "exact" (the default), "int8" or "int8_fp8".
        centre_keys: Keep an offset that the keys share from magnifying rounding errors in the query's gradient.
            It is on by default in float16 and bfloat16. The 8-bit precisions always do it.
        deterministic: Give the same bits in every run. Defaults to torch.are_deterministic_algorithms_enabled().
        window: (left, right). Query i sees the keys i - left <= j <= i + right; -1 leaves a side open.
        softcap: Scores become softcap * tanh(score / softcap), before the mask is added.
        return_lse: Also return each row's log-sum-exp: float32, shaped (..., heads, queries), and differentiable.
        backend: "hopper", "mma", "cpu", "vendor" or "sliced". The call runs there or raises.
    """
    if not is_compiling() and observer is None and thread.keeper is None:
        output = _shortcut(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision, centre_keys,
            deterministic, window, softcap, return_lse, backend,
        )  # fmt: skip
        if output is not None:
            return output
    call = read_call(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa, precision=precision,
        centre_keys=centre_keys, deterministic=deterministic, window=window, softcap=softcap, return_lse=return_lse,
        backend=backend,
    )  # fmt: skip
    output, lse = run(call)
    return output if lse is None else (output, public_lse(lse, biased=is_bias(call.mask)))


def _read_in_order(*arguments: Any) -> Call:
    return read_call(*arguments[:6], **dict(zip(attention.__kwdefaults__ or (), arguments[6:], strict=True)))


_shortcut = make_shortcut(_read_in_order)


def run(call: Call, in_graph: bool = False) -> tuple[Tensor, Tensor | None]:
    """Gives the output and any log-sum-exp, which has its residual beside it."""
    compiling = is_compiling()
    if not compiling and observer is not None:
        observer(call)
    if call.options.dropout > 0:
        query, key, value, mask, query_starts, key_starts, _, *rest = call
        call = Call(query, key, value, mask, query_starts, key_starts, draw_seed(call), *rest)  # type: ignore[arg-type]
    if not compiling and is_jit_tracing():  # it records autocast's casts, and not its state
        return operator.run(autocast(call))
    if in_graph or compiling or has_torch_function(call[:4]):
        return operator.run(call)
    return evaluate(call, differentiable)[:2]
