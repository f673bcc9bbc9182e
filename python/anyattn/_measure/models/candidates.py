"""Sets a model up as each candidate runs it."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from torch import nn
from torch.nn.attention import sdpa_kernel

import anyattn
from anyattn import _graphs
from anyattn._fusing import fuse_blocks
from anyattn._measure.models import cells
from anyattn._measure.models.cells import Candidate, Settings, Workload
from anyattn._measure.peers import PEERS
from anyattn._switching.enable import without_hook


class Entrant:
    """Candidates that change the model get their own modules, on the same weights."""

    def __init__(self, model: Any, workload: Workload, candidate: Candidate, settings: Settings) -> None:
        self.candidate, self.model, self.remark = candidate, model, ""
        self.has_graphs = candidate.kind in (cells.FAST, cells.OUR_GRAPHS, cells.TORCH_GRAPHS)
        self._backend, self._undo = settings.backend, ExitStack()
        if self.has_graphs or candidate.kind == cells.COMPILED:
            self.model = _on_the_same_weights(model)
        if candidate.kind == cells.FAST:
            self._undo.enter_context(fuse_blocks(self.model))
        if self.has_graphs:
            self._undo.enter_context(_graphs.capture(self.model, only_if_host_bound=candidate.kind == cells.FAST))
        if candidate.kind == cells.COMPILED:
            self._undo.callback(torch.compiler.reset)
            for module in self.model.modules():
                if type(module).__name__.endswith("TransformerBlock"):
                    module.compile(dynamic=False)
        is_default = candidate.kind in (cells.TORCH, cells.TORCH_GRAPHS, cells.COMPILED)
        is_flux_step = (workload.model, workload.pass_name) == ("flux", cells.TRAINING) and settings.device != "cpu"
        if is_default and is_flux_step and torch.__version__.startswith("2.11."):
            self.remark = "with FlashAttention-2, as torch 2.11's cuDNN attention ends this step in a bad memory access"

    def close(self) -> None:
        self._undo.close()

    @contextmanager
    def turn(self) -> Iterator[None]:
        kind = self.candidate.kind
        with ExitStack() as undo:
            if self.candidate.is_ours:
                undo.enter_context(anyattn.enable(self.candidate.precision, backend=self._backend))
            else:
                undo.enter_context(without_hook())
            if kind == cells.FAST and self.model.is_gradient_checkpointing:
                undo.enter_context(anyattn.keep_attention())
            elif kind == cells.NO_CUDNN or self.remark:
                undo.enter_context(sdpa_kernel([peer for name, peer in PEERS.items() if name != "cudnn"]))
            elif kind == cells.UNFUSED:
                undo.enter_context(sdpa_kernel(PEERS["math"]))
                # In the model's dtype, as hand-written attention is. The default of float32 would be an easier rival.
                allow = torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp
                undo.callback(allow, torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
                allow(True)
            elif kind == cells.SLICING:
                for layer in sliceable(self.model):
                    undo.callback(layer.set_processor, layer.processor)
                    layer.set_attention_slice(max(1, layer.heads // 2))  # what enable_attention_slicing() chooses
            yield


def sliceable(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if type(getattr(layer, "processor", None)) is AttnProcessor2_0]


def _on_the_same_weights(module: nn.Module) -> Any:
    """`deepcopy` takes seconds for SDXL."""
    twin = copy.copy(module)
    vars(twin).update(
        {name: value.copy() for name, value in vars(module).items() if type(value) in (dict, OrderedDict)}
    )
    for name, child in module.named_children():
        twin.add_module(name, _on_the_same_weights(child))
    return twin
