"""The usual call takes a shorter way through Python. Nothing but its speed may show that."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anyattn
from anyattn._attention import api as _attention
from exactness import assert_exact, poisoned, run_both_ways
from rigs import CPU, HOPPER, MMA, on


@on(CPU, HOPPER, MMA)
@pytest.mark.parametrize("masked", [False, True])
def test_the_call_of_a_model_takes_it_and_is_exact(rig, masked, monkeypatch):
    monkeypatch.delattr(_attention, "read_arguments")
    inputs, grad_output = rig.inputs(2, 2, 150, 200), rig.randn(2, 2, 150, 64)
    mask = rig.keep(2, 1, 1, 200) if masked else None
    with poisoned():
        results = run_both_ways(*inputs, grad_output, mask, scale=0.2, backend=rig.backend)
    assert_exact(results, (*inputs, mask), grad_output, scale=0.2)


def outcome(tensors, autocast, **options):
    """The results and the calls counted, or the error."""
    anyattn.stats(reset=True)
    try:
        with torch.autocast("cpu", enabled=autocast):
            output = anyattn.attention(*tensors, **options)
    except (NotImplementedError, TypeError, ValueError) as error:
        return repr(error), []
    leaves = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    results = [output, *(torch.autograd.grad(output, leaves, output.detach()) if leaves else ())]
    return (anyattn.stats(), [result.stride() for result in results]), results


@settings(max_examples=300)
@given(data=st.data())
def test_any_call_ends_as_it_does_the_long_way(data):
    def mostly(usual, *others):
        return data.draw(st.sampled_from([usual] * 5 * len(others) + list(others)))

    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16]))

    def tensor(*shape):
        result = torch.randn(mostly(2, 1), mostly(4, 2, 1), *shape).to(mostly(dtype, torch.float32))
        return (result if mostly(True, False) else result[0]).requires_grad_(mostly(False, True, True))

    mask = data.draw(st.sampled_from([None, torch.rand(2, 1, 1, 7) < 0.7, tensor(5, 7)]))
    tensors = tensor(5, 8), tensor(7, 8), tensor(7, mostly(8, 3)), mask
    options = {
        "autocast": mostly(False, True),
        "is_causal": mostly(False, True),
        "scale": mostly(None, 0.0, 0.3, float("nan")),
        "enable_gqa": mostly(False, True),
        "backend": mostly(None, "cpu", "sliced", "mma", ["cpu"]),
    }
    with poisoned():  # which also makes both deterministic
        (short, results), (long, wanted) = outcome(tensors, **options), outcome(tensors, deterministic=True, **options)
    assert short == long
    assert all(map(torch.equal, results, wanted))
