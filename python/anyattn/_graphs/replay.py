"""Replays a recording as one node of autograd. What it hands out are copies, so callers may keep them."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn import _stats
from anyattn._graphs.ambient import Ambient, is_watched
from anyattn._graphs.recording import Recording, leaf, with_gradients
from anyattn._graphs.trees import unflatten
from anyattn._torch import private

_PARTIAL = "only some of its outputs get gradients"


def replay(recording: Recording, given: Sequence[Tensor], ambient: Ambient) -> Any:
    device = recording.program.device
    with device.in_turn():
        generator = device.generator.get_state() if recording.findings.draws else None
        recording.launch(given)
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
        self.model = recording.program.snapshot.model()  # it may have to run again
        self.sources = [*given, *recording.program.snapshot.trainable]
        self.tensors, self.has_activations = [*recording.program.snapshot.tensors, *given], True
        self.versions = _versions(self.tensors)
        # The graphs read these addresses, even if the model is moved meanwhile.
        self.storages = list(map(Tensor.untyped_storage, recording.program.snapshot.tensors))
        recording.pool.holder = weakref.ref(self)

    def backward(self, incoming: Sequence[Tensor | None], is_retained: bool) -> Sequence[Tensor | None]:
        recording, versions = self.recording, _versions(self.tensors)
        read = () if versions == self.versions else recording.findings.read_by_backward
        if not self.has_activations or any(versions[place] != self.versions[place] for place in read):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                "parameter or buffer of a model that runs from CUDA graphs changed between its forward and its backward"
            )
        is_partial = any(x is None and needed for x, needed in zip(incoming, recording.is_differentiable, strict=True))
        is_batched = not all(x is None or private.has_storage(x) for x in incoming)
        needs_autograd = torch.is_grad_enabled() or is_batched
        if needs_autograd or is_watched() or is_partial:  # zeros would give gradients to parameters that get none
            recording.refusal = _PARTIAL if is_partial else "its backward is differentiated, transformed or watched"
            if versions == self.versions and recording.program.snapshot.holds():
                return self._run_again(incoming, needs_autograd)
        if needs_autograd:
            raise RuntimeError(
                "a model that runs from CUDA graphs, or its argument, changed between its forward and a backward with "
                "create_graph=True or batched gradients"
            )
        count = len(self.storages)
        return self._replay(incoming, restores=is_retained and versions[:count] == self.versions[:count])

    def _replay(self, incoming: Sequence[Tensor | None], restores: bool) -> Sequence[Tensor | None]:
        recording = self.recording
        with recording.program.device.in_turn():
            for buffer, gradient in zip(recording.incoming, incoming, strict=True):
                if buffer is not None:
                    buffer.zero_() if gradient is None else buffer.copy_(gradient)
            self.has_activations = restores  # the backward reuses their memory
            self._launch(recording.backward)
            gradients = _copies(recording.gradients)
            if restores:  # now, as an optimiser may step before the next backward
                self._launch(recording.forward)
        _stats.play(recording.backward_tape)
        return gradients

    def _launch(self, graph: Any) -> None:
        if self.generator is None:
            graph.replay()
            return
        with self.recording.program.device.drawing_from(self.generator):
            graph.replay()

    def _run_again(self, incoming: Sequence[Tensor | None], needs_autograd: bool) -> Sequence[Tensor | None]:
        """Both passes, eagerly. Hooks on the real tensors run only once, when this node hands its results on."""
        program, count, create_graph = self.recording.program, len(self.given), torch.is_grad_enabled()
        with torch.enable_grad():
            stand_ins = [(x.view_as(x) if create_graph else leaf(x)) if x.requires_grad else x for x in self.sources]
        wanted = [stand_ins[place] for place in self.recording.places]
        with program.snapshot.replacing(stand_ins[count:]):
            with program.device.drawing_from(self.generator), _stats.taping():
                outputs, _ = self.ambient.run(lambda: program.forward(stand_ins[:count]))
            if needs_autograd:
                outputs, gradients = with_gradients(outputs, incoming)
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
        pending, is_retained = ctx.pending, private.graphs().keeps_graph()
        if not is_retained:
            ctx.pending = None
        if all(gradient is None for gradient in incoming):
            return (None,) * (1 + len(pending.recording.places))
        return None, *pending.backward(incoming, is_retained)


_apply = private.base_apply(Replay)
