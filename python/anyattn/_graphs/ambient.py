"""The state of torch and of anyattn that a call depends on, outside the model and its arguments."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch.backends import cuda, cudnn
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyattn._attention import api
from anyattn._graphs.refusal import Refusal
from anyattn._keeping import scopes
from anyattn._switching import settings
from anyattn._torch import private

_SDPA_KERNELS: dict[SDPBackend, Callable[[], bool]] = {
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
}
# Where `fp32_precision` exists, reading `allow_tf32` may raise.
_TF32 = (
    [(cuda.matmul, "fp32_precision"), *((getattr(cudnn, part), "fp32_precision") for part in ("conv", "rnn"))]
    if hasattr(cudnn, "conv")
    else [(cuda.matmul, "allow_tf32"), (cudnn, "allow_tf32")]
)
_REDUCTIONS = "fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation"
_FLAGS = [
    *_TF32,
    *((cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    *((cuda.matmul, f"allow_{name}") for name in _REDUCTIONS if hasattr(cuda.matmul, f"allow_{name}")),
]


def is_watched() -> bool:
    """Whether something must see each operator, or would not know what to do with a replay."""
    return bool(
        private.has_dispatch_modes() or private.are_transforms_active() or private.dual_level() >= 0
        or private.is_jit_tracing() or torch.is_anomaly_enabled() or api.observer is not None
    )  # fmt: skip


class Ambient:
    """As it is at the start of one call."""

    def __init__(self) -> None:
        names = private.graphs()
        modes = names.function_modes()
        if is_watched() or any(type(mode) is not names.DeviceMode for mode in modes):
            raise Refusal("a mode, a transform, a tracer, an audit or anomaly detection is active")
        if any(names.global_hooks):
            raise Refusal("a hook is registered for all modules")
        if names.backward_id() >= 0:
            raise Refusal("it is called during a backward")
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks(""):
                pass
        except RuntimeError:
            raise Refusal("it is called inside a checkpoint, or under other hooks for saved tensors") from None
        self._autocast = tuple(
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())
            for kind in ("cuda", "cpu")
        )
        self._kernels = [kernel for kernel, is_enabled in _SDPA_KERNELS.items() if is_enabled()]
        self._stack, self._marks = settings.stack(), settings.calling_marks()
        self.key: Hashable = (
            self._autocast, *self._kernels, *names.sdpa_order(), *(mode.device for mode in modes),
            self._stack.everywhere, tuple(self._stack.by_mark), self._marks, *(x.budget for x in scopes.blocks[-1:]),
            torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(),
            private.is_deterministic(), *(getattr(owner, name) for owner, name in _FLAGS),
        )  # fmt: skip

    def run(self, function: Callable[[], Any]) -> Any:
        """Runs a forward again during a backward, with what a checkpoint would remember, and SDPA's kernels."""
        with ExitStack() as contexts:
            for autocast in self._autocast:
                contexts.enter_context(torch.autocast(*autocast))
            contexts.enter_context(sdpa_kernel(self._kernels))
            contexts.enter_context(torch.enable_grad())
            return settings.run_pinned(self._stack, self._marks, function)
