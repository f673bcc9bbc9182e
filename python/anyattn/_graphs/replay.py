"""Replays a recording as one node of autograd. What it hands out are copies, so callers may keep them."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn import _stats
from anyattn._graphs.ambient import Ambient, is_watched
from anyattn._graphs.recording import Recording, compact, leaf
from anyattn._graphs.trees import unflatten
from anyattn._torch import private


def launch(recording: Recording, given: Sequence[Tensor]) -> None:
    with torch.no_grad():
        for buffer, tensor in zip(recording.inputs, given, strict=True):
            buffer.copy_(compact(tensor))
    recording.forward.replay()


def replay(recording: Recording, given: Sequence[Tensor], ambient: Ambient) -> Any:
    device = recording.program.device
    with device.in_turn():
        generator = device.generator.get_state() if recording.findings.draws else None
        launch(recording, given)
        outputs = [output.clone() for output in recording.outputs]
        if recording.backward is not None:
            pending = _Pending(recording, given, ambient, generator)
            outputs = _apply((pending, outputs), *(pending.sources[place] for place in recording.places))
    _stats.play(recording.forward_tape)
    return unflatten(outputs, recording.outline)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else private.version_of(tensor) for tensor in tensors]


class _Pending:
    """A forward whose backward may still come. No other call uses the pool while this lives."""

    def __init__(
        self, recording: Recording, given: Sequence[Tensor], ambient: Ambient, generator: Tensor | None
    ) -> None:
        self.recording, self.given, self.ambient, self.generator = recording, given, ambient, generator
        self.sources = [*given, *recording.program.snapshot.trainable]
        self.has_activations = True
        self.given_versions, self.versions = _versions(given), _versions(recording.findings.read_by_backward)
        # The graphs read these addresses, even if the model is moved meanwhile.
        self.storages = list(map(Tensor.untyped_storage, recording.program.snapshot.tensors))
        recording.pool.holder = weakref.ref(self)

    def backward(self, incoming: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        recording = self.recording
        if _versions(recording.findings.read_by_backward) != self.versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                "parameter or buffer of a model that runs from CUDA graphs changed between its forward and its backward"
            )
        is_partial = any(x is None and needed for x, needed in zip(incoming, recording.is_differentiable, strict=True))
        if torch.is_grad_enabled() or is_watched() or not all(x is None or private.has_storage(x) for x in incoming):
            recording.refusal = "its backward is differentiated, transformed or watched"
            if self._can_run_again():
                return self._run_again(incoming)
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "a model that runs from CUDA graphs, or its argument, changed between its forward and a backward "
                    "with create_graph=True"
                )
        elif is_partial:  # zeros would give gradients to parameters that should get none
            recording.refusal = "only some of its outputs get gradients"
            if self._can_run_again():
                return self._run_again(incoming)
        return self._replay(incoming)

    def _replay(self, incoming: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        recording, device = self.recording, self.recording.program.device
        with device.in_turn(), torch.no_grad():
            if not self.has_activations:  # the first backward has reused their memory
                self._launch(recording.forward)
            for buffer, gradient in zip(recording.incoming, incoming, strict=True):
                if buffer is not None:
                    buffer.zero_() if gradient is None else buffer.copy_(gradient)
            self.has_activations = False
            self._launch(recording.backward)
            gradients = _copies(recording.gradients)
        _stats.play(recording.backward_tape)
        return gradients

    def _launch(self, graph: Any) -> None:
        if self.generator is None:
            graph.replay()
            return
        with self.recording.program.device.drawing_from(self.generator):
            graph.replay()

    def _can_run_again(self) -> bool:
        return _versions(self.given) == self.given_versions and self.recording.program.snapshot.holds()

    def _run_again(self, incoming: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Both passes, eagerly. Hooks on the real tensors run only once, when this node hands its results on."""
        program, count, create_graph = self.recording.program, len(self.given), torch.is_grad_enabled()
        with torch.enable_grad():
            stand_ins = [(x.view_as(x) if create_graph else leaf(x)) if x.requires_grad else x for x in self.sources]
        wanted = [stand_ins[place] for place in self.recording.places]
        with program.snapshot.replacing(stand_ins[count:]):
            with program.device.drawing_from(self.generator), _stats.taping():
                outputs, _ = self.ambient.run(lambda: program.forward(stand_ins[:count]))
            if create_graph or is_watched() or not all(x is None or private.has_storage(x) for x in incoming):
                outputs, gradients = zip(
                    *(x for x in zip(outputs, incoming, strict=True) if x[1] is not None), strict=True
                )
                return torch.autograd.grad(outputs, wanted, gradients, create_graph=create_graph, allow_unused=True)
            program.backward(outputs, incoming)
        return [tensor.grad for tensor in wanted]


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    """In a few kernels for each dtype."""
    copies = list(tensors)
    for dtype in {tensor.dtype for tensor in tensors}:
        places = [place for place, tensor in enumerate(tensors) if tensor.dtype == dtype]
        for place, copy in zip(places, private.graphs().multiply_each([tensors[x] for x in places], 1), strict=True):
            copies[place] = copy
    return copies


class Replay(torch.autograd.Function):
    """It only records a forward that has already run."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Pending, list[Tensor]], *_: Tensor) -> Any:
        ctx.pending, outputs = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.empty(0))  # so that a second backward gets torch's usual error
        flags = ctx.pending.recording.is_differentiable
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, flags, strict=True) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        _ = ctx.saved_tensors
        pending = ctx.pending
        if not private.graphs().keeps_graph():
            ctx.pending = None
        if all(gradient is None for gradient in incoming):
            return (None,) * (1 + len(pending.recording.places))
        return None, *pending.backward(incoming)


_apply = private.base_apply(Replay)
