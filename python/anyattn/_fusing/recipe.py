"""A block's fused form, with all that must hold for it to compute what the block would."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from anyattn._fusing.fingerprints import Known, known
from anyattn._torch import private

Rule = Callable[[Any, Tensor], bool]  # takes an argument, and the block's first


class Part:
    """An object whose code a fused block stands in for. What it still calls as a module needs no entry.

    Args:
        kinds: The names of the classes that it may have.
        attributes: Each is a Part, a test, or the value that it must have.
    """

    def __init__(self, *kinds: str, **attributes: Any) -> None:
        self._kinds, self.attributes = kinds, attributes

    def or_none(self) -> "Part":
        return Part(*self._kinds, "None", **self.attributes)

    def refusal(self, value: Any, path: str = "") -> str:
        if value is None and "None" in self._kinds:
            return ""
        kind = known(cast(Any, type(value)))
        if kind is None or kind.name not in self._kinds:
            return f"{path or 'it'} is a {type(value).__module__}.{type(value).__name__}, not a {self._kinds[0]}"
        if refusal := kind.refusal() or (isinstance(value, Module) and _interference(value, kind, path)):
            return refusal
        for name, wanted in self.attributes.items():
            found = getattr(value, name, None)
            if type(wanted) is Part:
                if refusal := wanted.refusal(found, f"{path}.{name}" if path else name):
                    return refusal
            elif not (found is wanted or (wanted(found) if callable(wanted) else found == wanted)):
                return f"{path or 'it'} has an unusual {name}"
        return ""


def _interference(module: Module, kind: Known, path: str) -> str:
    state = vars(module)
    if private.has_hooks(module):
        return f"{path or 'it'} has a hook"
    if private.is_compiled(module):
        return f"{path or 'it'} is compiled"
    if path and type(module).__call__ is not Module.__call__:
        return f"the class of {path} has been given a __call__"
    for name in kind.methods:
        # Taking one of diffusers' or accelerate's hooks off leaves the class's own method here.
        if name in state and state[name] != getattr(type(module), name).__get__(module):
            return f"the {name} of {path or 'it'} has been wrapped or replaced"
    return ""


class Recipe:
    """`run` has the parameters of the block's `forward`. Their annotations carry the rules for the arguments.

    The first argument is a tensor with `axes` axes.
    """

    def __init__(self, run: Callable[..., Any], block: Part, *, axes: int = 3) -> None:
        self.run, self._block, self._axes = run, block, axes
        parameters = list(inspect.signature(run).parameters.values())[1:]
        self._rules: dict[str, tuple[Rule, ...]] = {
            it.name: getattr(it.annotation, "__metadata__", ()) for it in parameters
        }
        self._required = {it.name for it in parameters if it.default is it.empty}
        self._first = parameters[0].name

    def refusal(self, block: Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
        if private.is_jit_tracing():
            return "it is being traced"
        if private.has_global_hooks():
            return "a hook is registered for all modules"
        base = known(Module)
        assert base is not None
        return base.refusal() or self._block.refusal(block) or self._unusual(arguments, keywords)

    def _unusual(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
        given = dict(zip(self._rules, arguments, strict=False), **keywords)
        if len(given) != len(arguments) + len(keywords) or not self._required <= given.keys() <= self._rules.keys():
            return "it was called with unusual arguments"
        x = given[self._first]
        if not is_tensor(x, self._axes):
            return f"it was called with an unusual {self._first}"
        for name, value in given.items():
            for rule in self._rules[name]:
                if not rule(value, x):
                    return f"it was called with an unusual {name}"
        return ""


def is_tensor(value: Any, *axes: int) -> bool:
    return type(value) in (Tensor, Parameter) and value.dim() in axes and not value.is_nested


def per_sample(*axes: int) -> Rule:
    return lambda value, x: is_tensor(value, *axes) and value.shape[0] in (1, x.shape[0])


def pair_of(is_table: Callable[[Any], bool]) -> Rule:
    return lambda value, _: isinstance(value, (tuple, list)) and len(value) == 2 and all(map(is_table, value))


def optional(rule: Rule) -> Rule:
    return lambda value, x: value is None or rule(value, x)


def _has_batch(value: Any, x: Tensor) -> bool:
    return is_tensor(value, 3) and value.shape[0] == x.shape[0]


Tokens = Annotated[Tensor, _has_batch]
OptionalTokens = Annotated[Tensor | None, optional(_has_batch)]
Embedding = Annotated[Tensor, per_sample(2)]
NoOptions = Annotated[Any, lambda value, _: value is None or value == {}]
CosAndSin = Annotated[Any, optional(pair_of(lambda table: is_tensor(table, 2) and torch.is_floating_point(table)))]


def is_vector(value: Any) -> bool:
    return value is None or (is_tensor(value, 1) and value.itemsize > 1)  # not stored in 8 bits


def _is_one_axis(shape: Any) -> bool:
    return shape is None or len(shape) == 1


_NORM: dict[str, Any] = {"weight": is_vector, "normalized_shape": _is_one_axis}
LAYER_NORM = Part("nn.LayerNorm", "FP32LayerNorm", bias=is_vector, **_NORM)
RMS_NORM = Part("nn.RMSNorm", "RMSNorm", bias=None, eps=lambda eps: eps is not None, **_NORM)
SWIGLU = Part("Flux2SwiGLU", gate_fn=Part("nn.SiLU"))
ADA_NORM = Part("AdaLayerNormZero", emb=None, norm=LAYER_NORM)


def attention(kind: str, processor: str, *, is_joint: bool = False, **attributes: Any) -> Part:
    norms = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")[: 4 if is_joint else 2]
    return Part(kind, processor=Part(processor), **dict.fromkeys(norms, RMS_NORM.or_none()), **attributes)
