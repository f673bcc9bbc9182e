"""Finds the eager calls that `anyattn tune` saw torch's attention run faster, and that lose nothing by going to it."""

import torch
from torch.backends import cuda as kernels
from torch.nn.attention import SDPBackend

from anyattn._attention import passes
from anyattn._attention.call import Call
from anyattn._attention.explain import tuning_file
from anyattn._attention.layout import split_into_calls
from anyattn._torch import private

_FINDING = f"anyattn tune found torch {torch.__version__} faster"
_MOST_KINDS = 1024
_is_faster: dict[object, bool] = {}


def reason(call: Call) -> str:
    """Why to leave the call to torch; empty to serve it."""
    query, options = call.query, call.options
    if not query.is_cuda or not tuning_file(query.get_device())[1] or not loses_nothing(call):
        return ""
    # Torch was timed with its own choice of kernel.
    if not (kernels.flash_sdp_enabled() and kernels.mem_efficient_sdp_enabled() and kernels.cudnn_sdp_enabled()):
        return ""
    kind = options, query.device, *(x if x is None else (x.shape, x.stride(), x.dtype) for x in call[:4])
    if (is_faster := _is_faster.get(kind)) is None:
        if len(_is_faster) >= _MOST_KINDS:
            _is_faster.clear()
        is_faster = _is_faster[kind] = _was_faster(call)
    return _FINDING if is_faster else ""


def loses_nothing(call: Call) -> bool:
    """Torch's 16-bit gradients are less accurate, and a recomputed forward must drop the weights that the first did."""
    options = call.options
    needs_our_gradients = options.needs_backward and (call.query.dtype != torch.float32 or options.centre_keys)
    return not (needs_our_gradients or options.backend or options.dropout or passes.thread.keeper)


def _was_faster(call: Call) -> bool:
    """Never where torch would hold all the scores, as it does for some layouts of a call that was timed."""
    options = call.options
    choice = private.choose_sdpa_kernel(*call[:4], 0.0, options.is_causal, enable_gqa=options.enable_gqa)
    return choice != SDPBackend.MATH.value and _FINDING in passes.explain(split_into_calls(call)[0][0])[2]
