"""Lets anyattn see the calls that torch.compile puts into its graph unread."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.compiler import allow_in_graph
from torch.nn import Module

from anyattn._torch import private

Record = Callable[..., Any]  # takes a function, and constants to add to the call's keywords


class Site(NamedTuple):
    """A place in the code that is being compiled."""

    tracer: Any

    def modules(self) -> Iterator[tuple[Module, Any]]:
        """Those whose methods the place is in, innermost first. Each has its source, if it came from outside."""
        frame = self.tracer
        while frame is not None:
            variable = frame.symbolic_locals.get("self")
            module = None if variable is None else getattr(variable.realize(), "value", None)
            if isinstance(module, Module):
                yield module, variable.source
            frame = getattr(frame, "parent", None)

    def guard(self, check: Callable[[Any], bool], text: str, source: Any = None) -> None:
        """The graph then runs only while `check` holds. That gets the value at `source`."""
        create = functools.partial(_passes_check, check=check, text=text)
        private.dynamo().guard((source or self.tracer.import_source(__name__)).make_guard(create))

    def before_each_run(self, action: Callable[[], None]) -> None:
        """Calls it beside the graph, which stays as it is."""
        output = self.tracer.output
        name = output.install_global("anyattn", private.never_compiled(lambda: action()))
        code = private.dynamo().Code(output.root_tx)
        code.add_push_null(lambda: code.append_output(code.create_load_global(name, add=True)))
        code.call_function(0, False)
        code.pop_top()
        output.pregraph_bytecode.extend(code.get_instructions())


def _passes_check(builder: Any, guard: Any, check: Callable[[Any], bool], text: str) -> None:
    add_guard = builder.get_guard_manager(guard).add_lambda_guard
    try:
        add_guard(check, [text], None)
    except TypeError:  # older versions take no stack
        add_guard(check, [text])


def intercept(functions: Iterable[Any], handle: Callable[[Site, Any, Record], Any]) -> None:
    """Each call of one of these functions goes to `handle`, which records it, or another in its place."""
    names, identities = private.dynamo(), set(map(id, functions))
    original, is_overridden = names.Function.call_function, names.Function.torch_function_override_enabled

    def call_function(self: Any, tracer: Any, arguments: Any, keywords: Any) -> Any:
        # A function mode or a subclass goes first, and comes back here if it calls the function.
        if id(self.value) not in identities or tracer.export or is_overridden(self, tracer, arguments, keywords):
            return original(self, tracer, arguments, keywords)

        def record(function: Callable[..., Any], **constants: str) -> Any:
            added = {name: names.Constant.create(value) for name, value in constants.items()}
            return original(
                self if function is self.value else names.Function(function), tracer, arguments, keywords | added
            )

        return handle(Site(tracer), self.value, record)

    names.Function.call_function = call_function
    # A nested region's graph is reused for another layer if the guards hold for that too.
    names.guard_kinds[_passes_check.__name__] = types.SimpleNamespace(
        get_metadata_fn=lambda guard, _: guard.create_fn.keywords["check"], eval_fn=lambda value, check: check(value)
    )
    names.reset()  # what was compiled until now lacks the guards


def fold(function: Callable[..., Any], handle: Callable[..., Any]) -> None:
    """The compiler replaces each call of it, whose arguments must be constants, with handle(site, *arguments)."""
    names = private.dynamo()
    original = names.Function.call_function

    def call_function(self: Any, tracer: Any, arguments: Any, keywords: Any) -> Any:
        if self.value is not function:
            return original(self, tracer, arguments, keywords)
        constants = [argument.as_python_constant() for argument in arguments]
        return names.Constant.create(None if tracer.export else handle(Site(tracer), *constants))

    allow_in_graph(function)
    names.Function.call_function = call_function
