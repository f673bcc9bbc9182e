"""The one autograd function. Eager calls apply it directly, and the traced operator applies it as its own rule."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from anyattn import _stats
from anyattn._attention import passes, sliced
from anyattn._attention.arguments import gradients_needed
from anyattn._attention.call import TENSORS, Call, Options, Results, call_of
from anyattn._attention.jvp import fused_tangents, leaves_state
from anyattn._attention.layout import check_storage, empty_in_order, has_four_axes, map_samples, private_copy
from anyattn._attention.mask_program import recipe_of
from anyattn._native import are_plain, record_results, shortcut, usual_backward
from anyattn._torch.derivatives import Rule, apply_rule
from anyattn._torch.duals import below_jvp
from anyattn._torch.private import (
    are_transforms_active,
    below_autograd,
    direct_apply,
    dual_level,
    has_storage,
    is_functionalizing,
    lone_jvp,
)


def differentiable(call: Call, in_graph: bool = False) -> Results:
    """The forward of a call with four axes, recorded for every kind of derivative."""
    if are_transforms_active():
        if is_functionalizing():  # it takes no autograd function
            _require_sliced(call.options, "under torch.func.functionalize")
            passes.explain(call.with_options(backend="sliced", precision=None))
            output, lse = sliced.forward(call)
            return output, lse if call.options.return_lse else None, None
        if not in_graph and are_plain(call) and (level := lone_jvp()) is not None:
            run = functools.partial(_of_tensors, call.options)
            output, lse = below_jvp(level, run, call[:TENSORS], _check_storages)
            return output, lse, None
        # A wrapper hides whether the tensor inside it requires a gradient.
        call, record = call.with_options(needs_backward=is_grad_enabled()), Attention.apply
    elif call.options.needs_backward or in_graph or dual_level() >= 0:  # a graph opens a dual level unseen
        record = apply
    else:
        return passes.forward(call) if are_plain(call) else _forward_operator(call)
    if (call.mask is not None or call.query_starts is not None) and call.options.needs_backward and is_grad_enabled():
        call = _with_own_visibility(call)
    if dual_level() >= 0 and leaves_state(call):
        call = call.with_options(needs_backward=True)
    output, lse, (state,) = record(call.query, call.key, call.value, call.mask, call)
    return output, lse, state


def with_gradients_needed(call: Call) -> Call:
    """A recorded call may be differentiated in more ways than the one that it was recorded from."""
    backward, mask = gradients_needed(*call[:4])
    options = call.options
    if (backward and not options.needs_backward) or (mask and not options.mask_gradient):
        return call.with_options(needs_backward=True, mask_gradient=mask or options.mask_gradient)
    return call


def _of_tensors(options: Options, *tensors: Any) -> Sequence[Tensor | None]:
    """The output and the lse, for a call's tensors once a transform has let go of them."""
    call = call_of(tensors, options._replace(needs_backward=False, mask_gradient=False))
    return differentiable(with_gradients_needed(call))[:2]


class Attention(torch.autograd.Function):
    """Takes query, key, value and mask, and the whole `Call`. The state is in a tuple, which autograd passes by."""

    @staticmethod
    def forward(
        query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, call: Call
    ) -> tuple[Tensor, Tensor | None, tuple[Tensor | None]]:
        output, lse, state = passes.forward(call) if are_plain(call) else _forward_operator(call)
        return output, lse, (state,)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        *tensors, ctx.options = inputs[4]
        if tensors[-1] is not None and dual_level() < 0 and (recipe := recipe_of(tensors[-1])) is not None:
            ctx.recipe, tensors[-1] = recipe, None
        # Checkpointing matches saved tensors by order and shape. With the state first, a recomputation that goes
        # through torch's attention instead is an error, where it could otherwise swap query and key unnoticed.
        ctx.save_for_backward(output[2][0], output[0], *tensors)
        # The output itself would make a cycle, which torch never clears if a checkpoint stops early while it saves.
        ctx.save_for_forward(*tensors, *((output[0].detach(), output[2][0]) if dual_level() >= 0 else (None, None)))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(
        ctx: Any, grad_output: Tensor | None, grad_lse: Tensor | None = None, _: None = None, saved: Any = None
    ) -> tuple[Tensor | None, ...]:
        saved, options = ctx.saved_tensors if saved is None else saved, ctx.options
        state, output, *tensors = saved
        if tensors[-2] is not None and hasattr(ctx, "recipe"):
            tensors = [*tensors[:-1], ctx.recipe.make_tiles(tensors[-2])]
            assert tensors[-1] is not None  # the forward's were made in the same way
        if tensors[3] is not None and ctx.needs_input_grad[3] and not options.mask_gradient:
            options = options._replace(mask_gradient=True)
        if grad_output is None:
            grad_output = torch.zeros_like(output)
        if grad_lse is not None:
            grad_lse = grad_lse[..., 0]
        # Whatever records, batches or watches the backward may have begun since the forward.
        is_recorded = is_compiling() or is_grad_enabled() or dual_level() >= 0 or are_transforms_active()
        if is_recorded or not (are_plain(saved) and _have_memory(grad_output, grad_lse)):
            return *_backward_operator(options, *tensors, grad_output, grad_lse, output, state), None
        return *passes.backward(call_of(tensors, options), output, state, grad_output, grad_lse), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        options, saved = ctx.options, ctx.saved_tensors
        output, lse = differentiable_jvp(options, *saved[:TENSORS], *tangents[:4], *saved[TENSORS:])
        return output, torch.stack((lse, torch.zeros_like(lse)), -1) if options.return_lse else None, None

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any]:
        axes, fields = axes[4], inputs[4]
        run = functools.partial(_of_tensors, fields[TENSORS])
        # The state has no axis for the samples, so a backward inside vmap makes it again.
        output, lse = map_samples(run, info.batch_size, axes[:TENSORS], fields[:TENSORS])
        return (output, lse, (None,)), (0, None if lse is None else 0, (None,))


_backward = usual_backward(Attention.backward, empty_in_order, Call)
apply = direct_apply(Attention, backward=_backward)
_apply_after_forward = direct_apply(Attention, record_results, _backward)


def make_shortcut(
    read: Callable[..., Call | None],
    switches: tuple[Callable[[], object], ...] = (),
    wrap: Callable[[Any], Any] = lambda function: function,
) -> Callable[..., Tensor | None]:
    """Runs the calls that need no mask, seed, cast or broadcast without Python, and gives None for any other.

    It takes query, key, value and constants. `read` makes a call of those, once for each layout, set of constants
    and answer of the `switches`. `wrap` is applied to each Python function that it may call.
    """

    def decide(*arguments: Any) -> Options | None:
        call = read(*arguments)
        is_usual = call and call.options.dropout == 0 and not call.options.return_lse and has_four_axes(call)
        return call.options if call and is_usual else None

    return shortcut(
        wrap(decide), switches, _apply_after_forward, wrap(passes.count), _stats, wrap(empty_in_order), Call
    )


def differentiable_backward(options: Options, *tensors: Any) -> Sequence[Tensor | None]:
    """The backward, itself recorded. Takes a call's tensors, then grad_output, grad_lse, output and state."""

    def run(*tensors: Any) -> Sequence[Tensor | None]:
        grad_output, grad_lse, output, state = tensors[TENSORS:]
        if are_plain(tensors) and _have_memory(grad_output, grad_lse):
            return passes.backward(call_of(tensors, options), output, state, grad_output, grad_lse)
        with below_autograd():
            return _backward_operator(options, *tensors)

    def define(*tensors: Any) -> Sequence[Tensor | None]:
        _require_sliced(options, "a second derivative")
        _check_storages(tensors)
        return sliced.backward(call_of(tensors, options), *tensors[TENSORS:])

    return tuple(apply_rule(Rule(run, define, map_samples, aids=2), *tensors))


def differentiable_jvp(options: Options, *tensors: Any) -> Sequence[Tensor]:
    """The tangents of the output and the lse, recorded. Takes a call's tensors, four tangents, output and state."""

    def run(*tensors: Any) -> Sequence[Tensor]:
        if are_plain(tensors):
            return run_jvp(options, *tensors)
        with below_autograd():
            return tuple(torch.ops.anyattn.jvp.default(*tensors, *options))

    return tuple(apply_rule(Rule(run, functools.partial(_sliced_jvp, options), map_samples, aids=2), *tensors))


def run_jvp(options: Options, *tensors: Any) -> Sequence[Tensor]:
    """The same on plain tensors, and unrecorded."""
    fused = fused_tangents(call_of(tensors, options), tensors[TENSORS:-2], *tensors[-2:])
    return fused or _sliced_jvp(options, *tensors[:-2])


def _sliced_jvp(options: Options, *tensors: Any) -> Sequence[Tensor]:
    _require_sliced(options, "forward-mode AD of this kind")
    _check_storages(tensors)
    return sliced.tangents(call_of(tensors, options), *tensors[TENSORS:])


def _forward_operator(call: Call) -> Results:
    with below_autograd():
        output, lse, state = torch.ops.anyattn.forward.default(*call[:TENSORS], *call.options)
    return output, lse if call.options.return_lse else None, state


def _backward_operator(options: Options, *tensors: Tensor | None) -> Sequence[Tensor | None]:
    gradients = torch.ops.anyattn.backward.default(*tensors, *options)
    return *gradients[:3], gradients[3] if options.mask_gradient else None


def _have_memory(grad_output: Tensor, grad_lse: Tensor | None) -> bool:
    """Under `is_grads_batched` they have none."""
    return (
        are_plain((grad_output, grad_lse)) and has_storage(grad_output) and (grad_lse is None or has_storage(grad_lse))
    )


def _with_own_visibility(call: Call) -> Call:
    """SDPA saves its own copy of a boolean mask, so callers refill theirs, or make it in inference mode."""
    mask = call.mask
    if call.query_starts is not None and call.key_starts is not None:
        call = call._replace(query_starts=call.query_starts.clone(), key_starts=call.key_starts.clone())
    if mask is not None and (mask.dtype == torch.bool or mask.is_inference()):
        call = call._replace(mask=private_copy("attn_mask", mask))
    return call


def _check_storages(tensors: Sequence[Tensor | None]) -> None:
    for name, tensor in itertools.zip_longest(Call._fields[:TENSORS], tensors, fillvalue="a gradient or a tangent"):
        check_storage(name, tensor)  # type: ignore[arg-type]


def _require_sliced(options: Options, purpose: str) -> None:
    if options.backend not in (None, "sliced"):
        raise NotImplementedError(
            f'backend "{options.backend}" cannot run {purpose}. Leave backend unset to run it in slices'
        )
