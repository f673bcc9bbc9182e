"""Streams, graphs and threads on the GPU, and the calls that it leaves to `sliced`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anyattn
from exactness import assert_exact, check_exact
from rigs import Rig

pytestmark = pytest.mark.gpu
GPU = Rig("hopper", "cuda", torch.bfloat16)


def run(query, key, value, grad_output, mask=None, backend="hopper"):
    leaves = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    output = anyattn.attention(*leaves, mask, backend=backend)
    gradients = torch.autograd.grad(output, leaves, grad_output)
    return dict(zip(("output", "grad_query", "grad_key", "grad_value"), (output.detach(), *gradients), strict=True))


def capture(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


@pytest.mark.parametrize("backend", ["hopper", "sliced"])
@pytest.mark.parametrize(
    ("shape", "masked"), [((1, 1, 5, 8), False), ((1, 8, 1024, 128), False), ((2, 2, 300, 64), True)]
)
def test_graph_replays_on_new_values(backend, shape, masked):
    tensors = GPU.randn(4, *shape)
    mask = GPU.keep(shape[0], 1, 1, shape[2]) if masked else None
    graph, results = capture(lambda: run(*tensors, mask, backend))
    for _ in range(3):
        tensors.normal_()
        if masked:
            mask.copy_(GPU.keep(*mask.shape))
        graph.replay()
        assert_exact(results, (*tensors[:3], mask), tensors[3])


def test_graph_draws_new_dropout_on_each_replay():
    inputs = GPU.inputs(1, 2, 64, 64)
    graph, output = capture(lambda: anyattn.attention(*inputs, dropout_p=0.5))
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not torch.equal(first, output)


def test_side_stream_waits_for_its_inputs():
    fresh = GPU.randn(4, 1, 4, 300, 64)
    tensors = torch.zeros_like(fresh)
    run(*tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        tensors.copy_(fresh)
        results = run(*tensors)
    torch.cuda.synchronize()
    assert_exact(results, fresh[:3], fresh[3])


def test_threads_with_no_context_on_streams_of_their_own():
    batches = GPU.randn(4, 4, 2, 4, 500, 64)
    torch.cuda.synchronize()

    def work(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [run(*tensors) for _ in range(5)][-1]

    with ThreadPoolExecutor(4) as pool:
        all_results = list(pool.map(work, batches))
    torch.cuda.synchronize()
    for results, tensors in zip(all_results, batches, strict=True):
        assert_exact(results, tensors[:3], tensors[3])


def test_a_call_does_not_synchronise():
    tensors, mask = GPU.randn(4, 2, 2, 300, 64), GPU.keep(2, 1, 1, 300)
    run(*tensors, mask)
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.Event()
    slept.record()
    run(*tensors, mask)
    assert not slept.query()


@pytest.mark.parametrize(
    "options",
    [{"window": (9, 9)}, {"softcap": 5.0}, {"deterministic": True}, {"dense_mask": True}, {"keys": 0}],
    ids=str,
)
def test_calls_that_hopper_refuses_run_in_slices(options):
    options = dict(options)
    inputs = GPU.inputs(1, 2, 70, options.pop("keys", 90))
    mask = GPU.keep(70, 90) if options.pop("dense_mask", False) else None
    with pytest.raises(NotImplementedError, match='backend "hopper" cannot run this call'):
        check_exact(*inputs, mask, backend="hopper", **options)
    check_exact(*inputs, mask, backend=None, **options)
    assert anyattn.stats() == {("sliced", "exact"): 1}


def test_half_precision_goes_to_hopper_and_float32_to_slices():
    inputs = GPU.inputs(1, 2, 70, 90)
    check_exact(*inputs, backend=None)
    check_exact(*(tensor.float() for tensor in inputs), backend=None)
    assert anyattn.stats() == {("hopper", "exact"): 1, ("sliced", "exact"): 1}


def test_tensors_on_two_devices():
    query, key, value = GPU.inputs(1, 2, 5, 5)
    with pytest.raises(ValueError, match="key is on cpu but query is on cuda:0; move them"):
        anyattn.attention(query, key.cpu(), value)
