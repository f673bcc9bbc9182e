"""Routes the calls that torch.compile would put into its graph unread.

Such a graph would be the same whatever the route, and so would its guards and its key in the compiler's disk cache.
Here it gets a guard on the route, and calls a function of ours with a label that spells the route out.
"""

from typing import Any

import torch
from torch.nn import functional

from anyattn import _native
from anyattn._switching.dispatcher import OPERATOR
from anyattn._switching.function import BUILTIN, scaled_dot_product_attention
from anyattn._switching.route import Route, current_route, thread


def _attention(*arguments: Any, label: str, **options: Any) -> Any:
    return scaled_dot_product_attention(*arguments, **options)


def _multi_head_attention(*arguments: Any, label: str, **options: Any) -> Any:
    return functional.multi_head_attention_forward(*arguments, **options)


_STAND_INS = {
    id(BUILTIN): _attention,
    id(OPERATOR): _attention,
    id(OPERATOR.overloadpacket): _attention,
    id(functional.multi_head_attention_forward): _multi_head_attention,
}


def teach_dynamo() -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.constant import ConstantVariable
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

    variable: Any = TorchInGraphFunctionVariable
    original = variable.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        stand_in = _STAND_INS.get(id(self.value))
        if stand_in is None:
            return original(self, tx, args, kwargs)
        route, module = current_route(), tx.import_source(Route.__module__)
        pinned = AttrSource(AttrSource(module, "thread"), "pinned")
        source = AttrSource(AttrSource(module, "thread" if thread.pinned else "process"), "route")
        match = GuardBuilder.CONSTANT_MATCH if route is None else GuardBuilder.ID_MATCH
        install_guard(pinned.make_guard(GuardBuilder.CONSTANT_MATCH), source.make_guard(match))
        if route is None:
            return original(self, tx, args, kwargs)
        label = ConstantVariable.create(f"anyattn {_native.version()}, {route}")
        return original(variable(stand_in), tx, args, {**kwargs, "label": label})

    variable.call_function = call_function
    torch._dynamo.reset_code_caches()  # what was compiled until now lacks the guard
