"""The one hook: a kernel for SDPA in torch's dispatcher, which serves a call as torch would or hands it on.

Function modes, tensor subclasses and autocast have had their turn by then, and every road to SDPA leads here.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as kernels
from torch.nn.attention import SDPBackend

from anyattn import _stats
from anyattn._attention import api, passes, vendor
from anyattn._attention.arguments import read_call
from anyattn._attention.call import Call, Options
from anyattn._attention.function import make_shortcut
from anyattn._attention.layout import autocast, empty_in_order, private_copy
from anyattn._native import are_plain, explain, hook_kernel
from anyattn._switching import last_resort
from anyattn._switching.settings import Settings, current, process
from anyattn._switching.settings import thread as pinned
from anyattn._torch import private

SDPA = torch.ops.aten.scaled_dot_product_attention.default
_DEVICES = "CPU", "CUDA", "MPS", "XPU", "NestedTensor"
_MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value

_library = torch.library.Library("aten", "IMPL")
_torch_kernel: Callable[..., Tensor] = private.composite_kernel(SDPA)


class _Thread(threading.local):
    settings: Settings | None = None
    left_to_torch = ""  # why the last traced call was


thread = _Thread()


class _LeftToTorch(Exception):
    """Says why."""


def install() -> None:
    """Torch's own kernel is a composite one. These keys go before it, and leave it in reach."""
    for device in _DEVICES:
        if not _has_foreign_kernel(device):
            _library.impl(SDPA, _native_kernel(), f"Autograd{device}")
    _library.impl(SDPA, private.never_compiled(kernel_before_autocast), private.TRANSFORMS_KEY)
    # With a kernel for the device itself, export and the compiler would no longer take the operator for a composite.
    _library.impl(SDPA, private.never_compiled(_kernel_in_inference_mode), "BackendSelect", with_keyset=True)
    private.forget_dispatches(SDPA)


def remove() -> None:
    """Only while no other thread can be inside it. A library takes its kernels with it."""
    global _library
    _library = torch.library.Library("aten", "IMPL")
    private.forget_dispatches(SDPA)


@functools.cache
def _has_foreign_kernel(device: str) -> bool:
    keys = ["AutogradNestedTensor"] if device == "NestedTensor" else [device, f"Autograd{device}"]
    return any(private.has_kernel(SDPA.name(), key) for key in keys)


@contextmanager
def forced(settings: Settings) -> Iterator[None]:
    """For this thread's calls, whatever the stack says. Only such a call is served while it is being compiled."""
    before, thread.settings = thread.settings, settings
    try:
        yield
    finally:
        thread.settings = before


def _kernel(*arguments: Any, **options: Any) -> Tensor:
    settings = thread.settings or current()
    if api.observer is None:
        if settings is None:
            return _torch_kernel(*arguments, **options)
        if thread.settings is None and passes.thread.keeper is None:
            output = _shortcut(*arguments, options, settings)
            if output is not None:
                return output
    return _serve_or_hand_on(arguments, options, settings)


def _serve_or_hand_on(arguments: tuple[Any, ...], options: dict[str, Any], settings: Settings | None) -> Tensor:
    tensors = arguments[:4]
    is_plain = are_plain(tensors)
    is_traced = not is_plain and private.find_fake_mode(tensors) is not None
    # An exported graph keeps torch's operator, and a cached one must not depend on settings that its key lacks.
    if is_traced and thread.settings is None:
        return _torch_kernel(*arguments, **options)
    call, reason = None, ""
    try:
        if not is_plain:
            _check_subclasses(tensors, is_traced)
        call = read_call(*arguments, **(options if settings is None else options | settings.options()))
        if settings is not None:
            _check_call(call)
            if is_plain and thread.settings is None and (faster := last_resort.reason(call)):
                raise _LeftToTorch(faster)
            return _serve_traced(call) if is_traced else _serve(call, is_plain)
    except (_LeftToTorch, ValueError, RuntimeError) as error:
        if not _is_for_torch(error, settings):
            raise
        reason = str(error).partition("\n")[0]
    output = _torch_kernel(*arguments, **options)  # if the call is wrong, this raises what the caller expects
    if is_traced:
        thread.left_to_torch = reason
        return output
    if settings is not None:
        _stats.count("torch", "exact", reason, tensors[0])
    if api.observer is not None and call is not None:
        api.observer(call)
    return output


def _read_usual_call(*given: Any) -> Call | None:
    """None unless `_kernel` would serve it, and `_serve` would copy nothing."""
    *arguments, options, settings = given
    try:
        call = read_call(*arguments, **(options | settings.options()))
        _check_call(call)
        choice = _choose(call)
        if last_resort.reason(call):
            return None
    except (_LeftToTorch, ValueError, RuntimeError):
        return None
    if choice == _EFFICIENT and not empty_in_order(call.query, 1).transpose(1, 2).is_contiguous():
        return None
    return None if choice == _MATH else call


_shortcut = make_shortcut(_read_usual_call, private.SDPA_SWITCHES)


@functools.cache
def _native_kernel() -> Callable[..., Tensor]:
    """`_kernel`, which under a plain `enable` runs no Python for the usual call."""
    shortcut = make_shortcut(_read_usual_call, private.SDPA_SWITCHES, private.never_compiled)
    detours = (thread, "settings"), (pinned, "stack"), (passes.thread, "keeper"), (api, "observer")
    return hook_kernel(shortcut, detours, process, *map(private.never_compiled, (_serve_or_hand_on, _kernel)))


def _kernel_in_inference_mode(keys: Any, *arguments: Any, **options: Any) -> Tensor:
    keys = keys.remove(torch.DispatchKey.BackendSelect)
    device = keys.highestPriorityTypeId().name
    is_ours = device in _DEVICES and not _has_foreign_kernel(device)
    return _kernel(*arguments, **options) if is_ours else SDPA.redispatch(keys, *arguments, **options)


def kernel_before_autocast(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *arguments: Any, **options: Any
) -> Tensor:
    """torch.func meets the operator there."""
    if query.is_meta or not torch.is_autocast_enabled(query.device.type):
        return _kernel(query, key, value, attn_mask, *arguments, **options)
    tensors = autocast(Call(query, key, value, attn_mask))[:4]
    with torch.autocast(query.device.type, enabled=False):
        return _kernel(*tensors, *arguments, **options)


def _is_for_torch(error: Exception, settings: Settings | None) -> bool:
    if isinstance(error, NotImplementedError):  # a call runs on the back end named, or raises
        return settings is None or settings.backend is None
    return not isinstance(error, RuntimeError) or private.asks_about_data(error)


def _check_subclasses(tensors: tuple[Any, ...], is_traced: bool) -> None:
    for tensor in tensors:
        dispatches = tensor is not None and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if dispatches and (not is_traced or hasattr(tensor, "__tensor_flatten__")):
            raise _LeftToTorch(f"{type(tensor).__name__} has rules for torch's attention, and none for anyattn's")


def _check_call(call: Call) -> None:
    query, key, value, mask, *_, options = call
    if not (kernels.flash_sdp_enabled() or kernels.mem_efficient_sdp_enabled() or kernels.cudnn_sdp_enabled()):
        raise _LeftToTorch("sdpa_kernel asked for the math back end")
    if mask is not None and (options.is_causal or mask.ndim < 2):
        raise _LeftToTorch("torch's kernels disagree on a mask with is_causal, or with fewer than two axes")
    if query.ndim < 2 + options.enable_gqa or key.ndim != query.ndim or value.ndim != query.ndim:
        raise _LeftToTorch("query, key and value differ in rank, or lack an axis")
    if options.backend is None:
        sizes = (private.example_size(tensor.size(-1)) or 64 for tensor in (query, value))
        ordered_mask_gradient = options.mask_gradient and bool(options.deterministic)
        if reason := why_torch_is_faster(query.device, query.dtype, *sizes, ordered_mask_gradient):
            _check_vendor(call, reason)
        if private.are_transforms_active() and private.is_functionalizing():
            raise _LeftToTorch("torch.func.functionalize would need slices")


def _check_vendor(call: Call, reason: str) -> None:
    if (drawback := vendor.drawback(call)) is not None:
        raise _LeftToTorch(f"{reason}; not vendor: {drawback}" if drawback else reason)


@functools.cache
def why_torch_is_faster(device: torch.device, dtype: torch.dtype, size: int, value_size: int, ordered: bool) -> str:
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 10:
        return "on sm_100 and sm_103, cuDNN has faster kernels"
    with private.without_dispatch_modes():
        element = torch.empty((), dtype=dtype, device=device)
        key, value, mask = (element.expand(2, 1, 2, channels) for channels in (size, value_size, 2))
        options = Options(deterministic=ordered, needs_backward=True, mask_gradient=ordered)
        backend, _, reasons = explain(Call(key, key, value, mask[:1] if ordered else None, options=options), 0)
    objections = passes.objections(reasons.splitlines()) or f"there is no fused kernel for {device.type}"
    return objections if backend == "sliced" else ""


def _serve(call: Call, is_plain: bool) -> Tensor:
    """Programs rely on how the kernel that torch would choose lays its output out, and on what it does not save."""
    with nullcontext() if is_plain else private.without_dispatch_modes():
        choice = _choose(call) if call.query.is_cuda or call.query.is_cpu else _MATH
    saves = call.options.needs_backward
    if saves and choice == _MATH:
        copies = (private_copy(name, tensor) for name, tensor in zip(("query", "key", "value"), call[:3], strict=True))
        call = Call(*copies, *call[3:])  # type: ignore[call-arg, arg-type]
    if saves and choice in (_MATH, _EFFICIENT) and call.mask is not None and call.mask.is_floating_point():
        call = call._replace(mask=private_copy("attn_mask", call.mask))
    output, _ = api.run(call, in_graph=thread.settings is not None)
    if choice == _MATH:
        return output.clone(memory_format=torch.contiguous_format) if saves else output.contiguous()
    return output.transpose(-3, -2).contiguous().transpose(-3, -2) if choice == _EFFICIENT else output


def _choose(call: Call) -> int:
    options = call.options
    if options.backend is None and (call.query.numel() == 0 or call.value.numel() == 0):
        raise _LeftToTorch("a tensor is empty")
    # vmap has no rule for the choice.
    tensors = map(_stand_in, call[:4]) if private.are_transforms_active() else call[:4]
    try:
        return private.choose_sdpa_kernel(
            *tensors, options.dropout, options.is_causal, scale=options.scale, enable_gqa=options.enable_gqa
        )
    except RuntimeError as error:
        raise _LeftToTorch(str(error)) from None


def _serve_traced(call: Call) -> Tensor:
    """Torch's kernel runs too, unrecorded and on tensors without data, for its errors and its output's layout."""
    options = call.options
    with private.without_proxy_tracing()():
        tensors = [x if x is None else _stand_in(x, x.stride()) for x in call[:4]]
        strides = _torch_kernel(
            *tensors, options.dropout, options.is_causal, scale=options.scale, enable_gqa=options.enable_gqa
        ).stride()
    known = [stride for stride in map(private.example_size, strides) if stride is not None]
    if len(known) < len(strides):
        raise _LeftToTorch("the output's strides depend on data")
    order = sorted(range(len(known)), key=lambda axis: -known[axis])
    output, _ = api.run(call, in_graph=True)
    return output.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _stand_in(like: Tensor | None, strides: tuple[int, ...] | None = None) -> Tensor | None:
    """Without strides, it has the memory of one row."""
    if like is None:
        return None
    strides = strides or (*[0] * (like.ndim - 1), min(like.stride(-1), 2))
    return torch.empty_strided(
        like.shape, strides, dtype=like.dtype, device=like.device, requires_grad=like.requires_grad
    )
