"""`audit`: watches a model's attention calls, and reports what each precision would do to them."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.nn import Module

from anyattn._attention import api
from anyattn._attention.call import Call
from anyattn._audit.trial import Errors, Trial, first_part
from anyattn._switching.enable import install
from anyattn._torch.private import MODULE_CALL

_NO_MODULE = "(no module)"


@dataclass
class Layer:
    """The attention calls of one module that have one shape."""

    module: str
    shape: tuple[int, int, int]
    """Queries, keys and head size."""
    calls: int = 0
    samples: int = 0
    errors: dict[str, Errors] = field(default_factory=dict)
    """The largest over the samples, for each precision that can run the call. "centred" is exact with centre_keys."""
    declined: set[str] = field(default_factory=set)
    """The precisions among those that the planner would not choose, as they would be no faster."""


@dataclass
class Audit:
    """What `audit` has found. Print it for a table."""

    layers: list[Layer] = field(default_factory=list)
    refusals: set[str] = field(default_factory=set)
    """Why precisions are missing."""

    def __str__(self) -> str:
        if not self.layers:
            return "No attention call was seen. Calls inside torch.compile or a CUDA graph are not watched."
        precisions = list(dict.fromkeys(name for layer in self.layers for name in layer.errors))
        rows = [["module", "L,S,D", "calls", *precisions]]
        for layer in self.layers:
            cells = (_cell(layer, precision) for precision in precisions)
            rows.append([layer.module, ",".join(map(str, layer.shape)), str(layer.calls), *cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["Errors in percent: output, then the gradients of query, key and value", ""]
        lines += ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        notes = sorted(self.refusals)
        if any(layer.declined for layer in self.layers):
            notes.insert(0, "* would be no faster here, so it runs only if a backend is named")
        return "\n".join([*lines, "", *notes]).rstrip()


def _cell(layer: Layer, precision: str) -> str:
    if precision not in layer.errors:
        return "-"
    return " ".join(f"{error:4.1f}" for error in layer.errors[precision]) + "*" * (precision in layer.declined)


@contextlib.contextmanager
def audit(model: Module | None = None, *, samples: int = 3) -> Iterator[Audit]:
    """Measures each precision against float64, on the attention calls that are made inside the block.

    It sees anyattn's calls and those of torch.nn.functional.scaled_dot_product_attention. They run as they would
    without it, and neither the random state nor `stats` changes.

    Args:
        model: Gives the modules their names. Any others go by their class.
        samples: How many calls of each module and shape are measured: the 1st, the 4th, the 16th and so on.
    """
    if model is not None and not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module, such as a pipeline's unet")
    if not isinstance(samples, int) or samples < 1:
        raise ValueError(f"samples is {samples!r}; it must be a positive whole number")
    if api.observer is not None:
        raise RuntimeError("an audit is already running")
    install()
    api.observer = watcher = _Watcher(model, samples)
    try:
        yield watcher.audit
    finally:
        api.observer = None


class _Watcher:
    def __init__(self, model: Module | None, samples: int) -> None:
        self.audit = Audit()
        self._samples = samples
        self._names = {} if model is None else {id(module): name for name, module in model.named_modules()}
        self._layers: dict[tuple[str, tuple[int, int, int]], Layer] = {}
        self._trial = Trial()
        self._lock = threading.Lock()

    def __call__(self, whole: Call) -> None:
        call = first_part(whole)
        if call is None:
            return
        identity = self._calling_module(), (call.query.shape[2], call.key.shape[2], call.query.shape[3])
        with self._lock:
            if identity not in self._layers:
                self._layers[identity] = Layer(*identity)
                self.audit.layers.append(self._layers[identity])
            layer = self._layers[identity]
            layer.calls += 1
            if layer.samples < self._samples and layer.calls >= 4**layer.samples:
                self._measure(layer, call)

    def _measure(self, layer: Layer, call: Call) -> None:
        outcome = self._trial.run(call)
        layer.samples += 1
        for precision, errors in outcome.errors.items():
            layer.errors[precision] = Errors(*map(max, errors, layer.errors.get(precision, errors)))
        layer.declined |= outcome.declined
        self.audit.refusals |= outcome.refusals

    def _calling_module(self) -> str:
        """Reads the stack, as hooks would change the model and the paths that some modules take."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name in ("forward", MODULE_CALL):
                module = frame.f_locals.get("self")
                if isinstance(module, Module):
                    return self._names.get(id(module)) or type(module).__name__
            frame = frame.f_back
        return _NO_MODULE
