"""Every private name of torch that anyattn uses. Each is looked up once, and has a slower but right replacement."""

import contextlib
import functools
import pkgutil
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])


def probe(name: str, otherwise: Any = None) -> Any:
    """`name` is "module:attribute", inside torch."""
    try:
        return pkgutil.resolve_name(f"torch{name}")
    except (ImportError, AttributeError):
        return otherwise


def _yes(*_: object) -> bool:
    return True


def _no(*_: object) -> bool:
    return False


# What watches or transforms torch's operators. Where torch cannot say, the answer is the one that takes the long way.
has_dispatch_modes: Callable[[], int] = probe("._C:_len_torch_dispatch_stack", _yes)
are_transforms_active: Callable[[], bool] = probe("._C:_are_functorch_transforms_active", _yes)
is_any_autocast_enabled: Callable[[], bool] = probe("._C:_is_any_autocast_enabled", _yes)
has_storage: Callable[[Tensor], bool] = probe("._C:_has_storage", _no)
is_jit_tracing: Callable[[], bool] = probe("._C:_is_tracing") or probe(".jit:is_tracing", _no)
_compile_id = probe("._guards:CompileContext.current_compile_id", lambda: None)  # torch.compile guards on strides
find_fake_mode: Callable[[Any], object] = probe("._guards:detect_fake_mode", _yes)
is_graph_retained: Callable[[], bool] = probe("._C._autograd:_get_current_graph_task_keep_graph", _no)
saved_tensor_hooks = probe("._C._autograd:_top_saved_tensors_default_hooks")  # given False, the innermost pair or None
may_hook_saved_tensors: Callable[[], bool] = probe("._C._autograd:_saved_tensors_hooks_is_enabled", _no)
_interpreters = probe("._C._functorch:get_interpreter_stack", list)
dual_level: Callable[[], int] = int  # of forward-mode AD; -1 while none is open
if probe(".autograd.forward_ad:_current_level") is not None:
    dual_level = functools.partial(getattr, torch.autograd.forward_ad, "_current_level")


def is_functionalizing() -> bool:
    return any(interpreter.key().name == "Functionalize" for interpreter in _interpreters() or ())


wrap, unwrap = probe("._C._functorch:_wrap_for_grad"), probe("._C._functorch:_unwrap_for_grad")
without_last_transform = probe("._functorch.pyfunctorch:temporarily_pop_interpreter_stack")
_is_excluded = probe("._C:_dispatch_tls_is_dispatch_key_excluded", _yes)


def lone_jvp() -> int | None:
    """The level of torch.func.jvp, if it is the only transform, and dual tensors can stand in for it."""
    stack = _interpreters() or []
    is_lone = len(stack) == 1 and stack[0].key().name == "Jvp"
    # Inside inference mode, only the transform itself still reaches autograd.
    is_lone = is_lone and not _is_excluded(torch.DispatchKey.AutogradOther)
    return stack[0].level() if is_lone and wrap and unwrap and without_last_transform else None


_proxy_mode = functools.cache(lambda: probe(".fx.experimental.proxy_tensor:get_proxy_mode", _yes))  # slow to import


def may_be_replayed() -> bool:
    """Whether these operations may be recorded, and then run on tensors with other strides."""
    return is_jit_tracing() or bool(has_dispatch_modes() and _proxy_mode()() and _compile_id() is None)


def is_eager(tensor: Tensor) -> bool:
    """Whether it holds values that Python may act on, as nothing records or transforms the program."""
    if torch.compiler.is_compiling() or is_jit_tracing() or are_transforms_active() or has_dispatch_modes():
        return False
    return type(tensor) is Tensor and has_storage(tensor)


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return getattr(tensor, "_version", 0)


def view_base(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_base", None)


without_subclasses = probe("._C:DisableTorchFunctionSubclass")  # without it, no lse is of a subclass
without_dispatch_modes = probe(".utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)
without_proxy_tracing = functools.cache(lambda: probe(".fx.experimental.proxy_tensor:disable_proxy_modes_tracing"))
is_deterministic = probe("._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
current_stream = probe("._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
choose_sdpa_kernel: Callable[..., int] = probe(":_fused_sdp_choice", lambda *_, **__: 0)  # an SDPBackend; 0 is MATH
SDPA_SWITCHES: tuple[Callable[[], object], ...] = (  # they read all that `sdpa_kernel` sets
    probe("._C:_get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled),
    probe("._C:_get_mem_efficient_sdp_enabled", torch.backends.cuda.mem_efficient_sdp_enabled),
    probe("._C:_get_cudnn_sdp_enabled", torch.backends.cuda.cudnn_sdp_enabled),
    probe("._C:_get_math_sdp_enabled", torch.backends.cuda.math_sdp_enabled),
    probe("._C:_get_sdp_priority_order", list),
)
TO_SAVE = probe("._C:_FunctionBase.to_save") and "to_save"  # the attribute that `save_for_backward` sets, or None
before_out_of_memory: Callable[[Any], object] = probe("._C:_cuda_attach_out_of_memory_observer", _no)
has_kernel: Callable[[str, str], bool] = probe("._C:_dispatch_has_kernel_for_dispatch_key", _no)
BUILTIN_SDPA = probe("._C._nn:scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention)
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"  # where torch.func meets an operator, before autograd does
DEVICES_WITH_KERNELS = frozenset(["cpu"] if torch.version.hip else ["cpu", "cuda"])  # ROCm's are called "cuda" too
COMPILED_MODULE = "_orig_mod"  # the name under which the wrapper of torch.compile holds its module
MODULE_CALL = "_call_impl"  # the method of nn.Module that runs the hooks and `forward`

# The operators behind SDPA. Without one, `vendor` uses matrix products.
flash_on_cpu = probe(":ops.aten._scaled_dot_product_flash_attention_for_cpu")
flash_on_cpu_backward = probe(":ops.aten._scaled_dot_product_flash_attention_for_cpu_backward")
efficient = probe(":ops.aten._scaled_dot_product_efficient_attention")
efficient_backward = probe(":ops.aten._scaled_dot_product_efficient_attention_backward")
math_for_mps = probe(":ops.aten._scaled_dot_product_attention_math_for_mps")
overrideable = probe(":ops.aten._scaled_dot_product_fused_attention_overrideable")


_global_hooks = (
    probe(".nn.modules.module:_global_forward_hooks", True),
    probe(".nn.modules.module:_global_forward_pre_hooks", True),
    probe(".nn.modules.module:_global_backward_hooks", True),
    probe(".nn.modules.module:_global_backward_pre_hooks", True),
)


def has_global_hooks() -> bool:
    return any(_global_hooks)


def has_hooks(module: Any) -> bool:
    try:
        hooks = module._forward_hooks or module._forward_pre_hooks
        return bool(hooks or module._backward_hooks or module._backward_pre_hooks)
    except AttributeError:
        return True


def is_compiled(module: torch.nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", True) is not None


def _exclude_autograd() -> Any:
    keys = torch.DispatchKeySet(torch.DispatchKey.AutogradFunctionality)
    return torch._C._ExcludeDispatchKeyGuard(keys.add(torch.DispatchKey.AutogradOther))


below_autograd = probe("._C:_AutoDispatchBelowAutograd", _exclude_autograd)


def asks_about_data(error: Exception) -> bool:
    """Whether tracing raised it for a question about a size that depends on data."""
    return type(error).__name__ == "GuardOnDataDependentSymNode"


def example_size(size: Any) -> int | None:
    """A size's value in the example that is being traced, without a guard on it. None if it depends on data."""
    return size if type(size) is int else getattr(getattr(size, "node", None), "hint", None)


def direct_apply(function: Any, forward: Any = None, backward: Any = None) -> Callable[..., Any]:
    """An autograd function's `apply` for use outside torch.func, less the tens of microseconds that only that needs.

    Torch inspects the signature of `forward` in each call of a function that has a `setup_context`, so here the two are
    one. `forward` may replace that one, and `backward` the function's, except under compiled autograd, which traces it.
    """

    def both(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        return output

    methods = {"forward": forward or both, "backward": function.backward}
    methods["setup_context"] = torch.autograd.Function.setup_context
    joined: Any = type(function)(
        function.__name__, (function,), {name: staticmethod(it) for name, it in methods.items()}
    )
    if hasattr(joined, "_backward_cls"):  # autograd calls this method, which would look `backward` up each time
        joined._backward_cls.apply = backward or function.backward
    return base_apply(joined)


def base_apply(function: Any) -> Callable[..., Any]:
    """The `apply` of an autograd function with no `setup_context`, less the Python that only torch.func needs."""
    apply: Callable[..., Any] = getattr(super(torch.autograd.Function, function), "apply", function.apply)
    return apply


def composite_kernel(operator: Any) -> Callable[..., Any]:
    """Torch's own kernel of a composite operator, whatever has been registered in front of it."""
    direct = getattr(operator, "_op_dk", None)
    return functools.partial(direct, torch.DispatchKey.CompositeImplicitAutograd) if direct else operator.decompose


def forget_dispatches(operator: Any) -> None:
    """The Python dispatcher does not notice a new kernel."""
    getattr(operator, "_dispatch_cache", {}).clear()


def never_compiled(kernel: _F) -> _F:
    """Inside a compiled function, torch.compile would take a kernel that the dispatcher calls for more user code."""
    frames = probe("._C._dynamo:eval_frame")
    try:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        kernel = torch.compiler.disable(kernel)  # it imports the compiler, and slows each call
    return kernel


def passed_over(wrapper: _F) -> _F:
    """torch.compile then starts at what it calls. Else all that it wraps would share one limit of recompilations."""
    frames = probe("._C._dynamo:eval_frame")
    with contextlib.suppress(AttributeError, TypeError):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(wrapper.__code__, strategy)
    return wrapper


def checkpoint_functions() -> list[tuple[type, str]]:
    """The attributes in which the two kinds of checkpoint keep the function to run again."""
    reentrant = probe(".utils.checkpoint:CheckpointFunction._backward_cls")
    return [(reentrant, "run_function"), (probe(".utils.checkpoint:_CheckpointFrame"), "recompute_fn")]


def wrap_checkpoints(begin: Callable[[bool], tuple[Any, Callable[..., Any]] | None]) -> bool:
    """`begin(is_reentrant)` may give a context for a checkpoint's forward, and a function to run its recomputation."""
    module, function = probe(".utils:checkpoint"), probe(".utils.checkpoint:CheckpointFunction")
    if function is None or (hooks := probe(".utils.checkpoint:_checkpoint_hook")) is None:
        return False
    run_reentrant = function.forward

    def forward(ctx: Any, *arguments: Any) -> Any:
        if not ctx.next_functions or (scope := begin(True)) is None:
            return run_reentrant(ctx, *arguments)
        with scope[0]:
            outputs = run_reentrant(ctx, *arguments)
        ctx.run_function = functools.partial(scope[1], ctx.run_function)
        return outputs

    class Hooks(hooks):  # type: ignore[misc, valid-type]
        def __init__(self, frame: Any) -> None:
            super().__init__(frame)
            contexts = self._contexts = getattr(self, "_contexts", {})  # each wrapping has its own
            contexts[begin] = contextlib.nullcontext()
            if (scope := begin(False)) is not None:
                contexts[begin], frame.recompute_fn = scope[0], functools.partial(scope[1], frame.recompute_fn)

        def __enter__(self) -> None:
            super().__enter__()
            self._contexts[begin].__enter__()

        def __exit__(self, *error: Any) -> None:
            self._contexts[begin].__exit__(None, None, None)
            super().__exit__(*error)

    function.forward, module._checkpoint_hook = staticmethod(forward), Hooks
    return True


@functools.cache
def dynamo() -> types.SimpleNamespace:
    """Raises ImportError if a name has gone. dynamo.py works with the objects of these classes."""
    from torch._dynamo import reset_code_caches
    from torch._dynamo.codegen import PyCodegen
    from torch._dynamo.guards import install_guard
    from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable

    return types.SimpleNamespace(
        reset=reset_code_caches, guard=install_guard, Code=PyCodegen, Constant=ConstantVariable,
        Function=TorchInGraphFunctionVariable,
        guard_kinds=probe("._dynamo.guards:GUARD_VALUE_DISPATCH", {}),
    )  # fmt: skip


@functools.cache
def graphs() -> types.SimpleNamespace:
    """What _graphs needs. Raises ImportError or AttributeError if a name has gone, and models then run eagerly."""
    from torch.nn.modules import module
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import TorchDispatchMode

    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return types.SimpleNamespace(
        DispatchMode=TorchDispatchMode, DeviceMode=DeviceContext, function_modes=_get_current_function_mode_stack,
        hooks=hooks, global_hooks=[getattr(module, f"_global{name}") for name in hooks],
        # Module.__call__ calls this attribute if it is set. Copies and pickles of a module leave it out.
        call_override="_compiled_call_impl", has_call_override=torch.nn.Module._compiled_call_impl is None,
        # These attributes of each module have no effect unless `hooks` do, or only on its state_dict.
        idle=frozenset(name for name in vars(torch.nn.Module()) if "hook" in name and name not in hooks)
        | {"_non_persistent_buffers_set", "_compiled_call_impl"},
        backward_id=torch._C._current_graph_task_id, keeps_graph=torch._C._autograd._get_current_graph_task_keep_graph,
        storage_at=torch._C._construct_storage_from_data_pointer, multiply_each=torch._foreach_mul,
        sdpa_order=getattr(torch._C, "_get_sdp_priority_order", list),
        arguments_of=lambda operator: operator._schema.arguments,
    )  # fmt: skip


@functools.cache
def cuda_graphs() -> types.SimpleNamespace:
    """The same, for the names that only a CUDA build has."""
    names: Any = torch._C
    return types.SimpleNamespace(
        stop_using_pool=getattr(names, "_cuda_endAllocateToPool", None) or names._cuda_endAllocateCurrentStreamToPool,
        release_pool=names._cuda_releasePool, free_blas_workspaces=names._cuda_clearCublasWorkspaces,
    )  # fmt: skip
