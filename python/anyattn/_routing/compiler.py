"""Routes the calls that torch.compile would put into its graph unread.

Such a graph would be the same whatever the route, and so would its guards and its key in the compiler's disk cache.
Here it gets a guard on the route, and calls a function of ours, which that cache does not keep.
"""

from typing import Any

import torch
from torch.nn import functional

from .dispatcher import OPERATOR
from .function import BUILTIN, scaled_dot_product_attention
from .route import State, state


def _multi_head_attention_forward(*arguments: Any, **options: Any) -> Any:
    return functional.multi_head_attention_forward(*arguments, **options)


_STAND_INS = {
    id(BUILTIN): scaled_dot_product_attention,
    id(OPERATOR): scaled_dot_product_attention,
    id(OPERATOR.overloadpacket): scaled_dot_product_attention,
    id(functional.multi_head_attention_forward): _multi_head_attention_forward,
}


def teach_dynamo() -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

    variable: Any = TorchInGraphFunctionVariable
    original = variable.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        stand_in = _STAND_INS.get(id(self.value))
        if stand_in is not None:
            route = AttrSource(AttrSource(tx.import_source(State.__module__), "state"), "route")
            install_guard(
                route.make_guard(GuardBuilder.CONSTANT_MATCH if state.route is None else GuardBuilder.ID_MATCH)
            )
            if state.route is not None:
                self = variable(stand_in)
        return original(self, tx, args, kwargs)

    variable.call_function = call_function
    torch._dynamo.reset_code_caches()  # what was compiled until now lacks the guard
