"""Tries one kind of call, and captures its forward and its backward."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyattn import _stats
from anyattn._graphs.device import Device, Pool
from anyattn._graphs.refusal import Refusal
from anyattn._graphs.samples import agree, probe, sample
from anyattn._graphs.snapshot import Snapshot
from anyattn._graphs.trees import flatten, unflatten
from anyattn._graphs.trial import Trial, address


class Program(NamedTuple):
    """A model in one state, and the outline of its arguments."""

    call: Callable[..., Any]
    snapshot: Snapshot
    outline: Hashable
    device: Device

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Hashable]:
        arguments, keywords = tree = unflatten(inputs, self.outline)
        result = self.call(*arguments, **keywords)
        after, outline = flatten(tree)
        if outline != self.outline or list(map(id, after)) != list(map(id, inputs)):
            raise Refusal("it changes a list or a dict among its arguments")
        return flatten(result)

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        """`autograd.grad` would not pass a reentrant checkpoint."""
        torch.clear_autocast_cache()
        with torch.autocast(self.device.device.type, enabled=False):
            torch.autograd.backward(*with_gradients(outputs, gradients))

    @contextmanager
    def with_stand_ins(self) -> Iterator[list[Tensor]]:
        """New leaves on the trainable tensors' memory, which have none of their hooks, gradients or cached casts.

        The backward stays in this thread, whose handles of cuBLAS and cuDNN the trial has made.
        """
        stand_ins = [leaf(tensor) for tensor in self.snapshot.trainable] if torch.is_grad_enabled() else []
        with self.snapshot.replacing(stand_ins) if stand_ins else nullcontext():
            torch.clear_autocast_cache()
            try:
                with torch.autograd.set_multithreading_enabled(False):
                    yield stand_ins
            finally:
                torch.clear_autocast_cache()


def with_gradients(outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> tuple[list[Tensor], list[Tensor]]:
    used = [output for output, gradient in zip(outputs, gradients, strict=True) if gradient is not None]
    return used, [gradient for gradient in gradients if gradient is not None]


def leaf(tensor: Tensor) -> Tensor:
    result = nn.Parameter(tensor.detach()) if isinstance(tensor, nn.Parameter) else tensor.detach().requires_grad_()
    vars(result).update(vars(tensor))
    return result


def compact(tensor: Tensor) -> Tensor:
    """Without its broadcast axes."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor


def _like(buffer: Tensor, given: Tensor) -> Tensor:
    return buffer.expand(given.shape).detach().requires_grad_(given.requires_grad)


class Findings(NamedTuple):
    size: int  # of the memory that the trial took
    draws: bool  # whether the forward draws random numbers
    read_by_backward: list[int]  # places among the model's tensors
    samples: list[Tensor]  # of the outputs, and of any gradients


def try_out(program: Program, given: Sequence[Tensor]) -> Findings:
    """Runs both passes on copies, and leaves no trace. Raises Refusal."""
    device, snapshot = program.device, program.snapshot
    reserved = device.reserved(trim=True)
    with device.aside(), device.drawing_from(), _stats.taping(), program.with_stand_ins() as stand_ins:
        inputs = [_like(compact(tensor.detach()).clone(), tensor) for tensor in given]
        trial = Trial(device.device, [*snapshot.tensors, *inputs], snapshot.trainable if stand_ins else ())
        start = device.generator.get_state()
        with trial.watching():
            outputs, _ = program.forward(inputs)
        middle = device.generator.get_state()
        if any(output.device != device.device or type(output) is not Tensor or output.is_neg() for output in outputs):
            raise Refusal("it returns a tensor of a subclass, a negated view, or one on another device")
        trial.read.clear()
        samples = [sample(outputs)]
        if any(output.requires_grad for output in outputs):
            with trial.watching():
                program.backward(outputs, [probe(x) if x.requires_grad else None for x in outputs])
            gradients = [tensor.grad for tensor in (*inputs, *stand_ins) if tensor.grad is not None]
            if not gradients:
                raise Refusal("no gradient reaches its arguments or parameters")
            samples.append(sample(gradients))
            if not torch.equal(middle, device.generator.get_state()):
                raise Refusal("its backward draws random numbers")
        size = device.reserved() - reserved
    if not snapshot.holds():
        raise Refusal("a call changes its attributes")
    read = [place for place, tensor in enumerate(snapshot.tensors) if address(tensor) in trial.read]
    return Findings(size, not torch.equal(start, middle), read, samples)


class Recording:
    """The two graphs. Their inputs, outputs and gradients lie in the pool, and last until its next graph runs."""

    def __init__(self, program: Program, given: Sequence[Tensor], findings: Findings, pool: Pool) -> None:
        self.program, self.findings, self.pool = program, findings, pool
        self.backward: Any = None
        self.refusal = ""  # set by a backward that the graph could not serve
        device = program.device
        reserved = device.reserved(trim=True)
        with device.aside(), device.drawing_from(), program.with_stand_ins() as stand_ins:
            device.forget_workspaces()
            with _stats.taping() as self.forward_tape, device.capture(pool) as self.forward:
                buffers = [device.blank(compact(tensor.detach())) for tensor in given]
                inputs = list(map(_like, buffers, given))
                outputs, self.outline = program.forward(inputs)
            self.inputs, self.outputs = list(map(device.borrow, buffers)), list(map(device.borrow, outputs))
            self.is_differentiable = [output.requires_grad for output in outputs]
            if any(self.is_differentiable):
                self._capture_backward(outputs, inputs, stand_ins)
        pool.size += max(device.reserved() - reserved, 0)
        self._check(given)

    def launch(self, given: Sequence[Tensor]) -> None:
        with torch.no_grad():
            for buffer, tensor in zip(self.inputs, given, strict=True):
                buffer.copy_(compact(tensor))
        self.forward.replay()

    def _check(self, given: Sequence[Tensor]) -> None:
        device = self.program.device
        with device.in_turn():
            with device.drawing_from():
                self.launch(given)
            samples = [sample(self.outputs)]
            if self.backward is not None:
                for buffer in self.incoming:
                    if buffer is not None:
                        buffer.copy_(probe(buffer))
                with device.drawing_from():
                    self.backward.replay()
                samples.append(sample(self.gradients))
        if len(samples) != len(self.findings.samples) or not all(map(agree, samples, self.findings.samples)):
            raise Refusal("a replay gave other results than an eager run")

    def _capture_backward(self, outputs: list[Tensor], inputs: list[Tensor], stand_ins: list[Tensor]) -> None:
        device = self.program.device
        with _stats.taping() as self.backward_tape, device.capture(self.pool) as self.backward:
            incoming = [device.blank(output) if output.requires_grad else None for output in outputs]
            if self.findings.draws:
                # A checkpoint draws again, and then rewinds the generator. Torch hands a graph the seed only if the
                # generator has moved by its end.
                torch.rand(1, device=device.device)
            self.program.backward(outputs, incoming)
        self.incoming = [None if gradient is None else device.borrow(gradient) for gradient in incoming]
        gradients = [tensor.grad for tensor in (*inputs, *stand_ins)]
        # The places, among the inputs and then the trainable tensors, of those that get a gradient.
        self.places = [place for place, gradient in enumerate(gradients) if gradient is not None]
        self.gradients = [device.borrow(gradient) for gradient in gradients if gradient is not None]
