"""Streams, graphs and threads on the GPU, and the calls that it leaves to `sliced`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anyattn
from exactness import assert_exact, check_exact, packed_mask, run_both_ways
from rigs import HOPPER, MMA, SLICED_GPU, on

pytestmark = pytest.mark.gpu
on_both_kernels = on(HOPPER, MMA)


def capture(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


@on(HOPPER, MMA, SLICED_GPU)
@pytest.mark.parametrize(
    ("shape", "mask_rows", "deterministic"),
    [
        ((1, 1, 5, 8), 0, False),
        ((1, 8, 1024, 128), 0, False),
        ((2, 2, 300, 64), 0, True),
        ((2, 2, 300, 64), 1, False),
        ((2, 2, 300, 64), 300, False),
    ],
    ids=str,
)
def test_graph_replays_on_new_values(rig, shape, mask_rows, deterministic):
    tensors = rig.randn(4, *shape)
    mask = rig.keep(shape[0], 1, mask_rows, shape[2]) if mask_rows else None
    graph, results = capture(lambda: run_both_ways(*tensors, mask, backend=rig.backend, deterministic=deterministic))
    for replay in range(3):
        tensors.normal_()
        if mask is not None:
            mask.copy_(rig.keep(*mask.shape))
            mask[..., : 130 * replay] = False
        graph.replay()
        assert_exact(results, (*tensors[:3], mask), tensors[3])


@on(HOPPER, MMA, SLICED_GPU)
def test_graph_replays_on_new_sequences(rig):
    def attend(query, key, value, _):
        tokens = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return anyattn.attention_varlen(*tokens, starts, starts, backend=rig.backend).transpose(0, 1)[None]

    tensors, starts = rig.randn(4, 1, 2, 300, 64), rig.starts(0, 100, 300)
    graph, results = capture(lambda: run_both_ways(*tensors, attend=attend))
    starts.copy_(rig.starts(0, 250, 290))
    graph.replay()
    assert_exact(results, (*tensors[:3], packed_mask(*tensors[:2], starts, starts)), tensors[3])


@on(HOPPER, MMA, SLICED_GPU)
def test_graph_draws_new_dropout_on_each_replay(rig):
    """The values are the identity, so the output shows which weights were kept."""
    tensors = rig.randn(4, 1, 2, 64, 64)
    tensors[2] = torch.eye(64, device=rig.device)
    tensors[0] /= 4  # no weight is small enough to round to zero
    graph, results = capture(lambda: run_both_ways(*tensors, dropout_p=0.5, backend=rig.backend))
    kept = torch.zeros_like(tensors[0], dtype=torch.bool)
    for _ in range(3):
        graph.replay()
        before, kept = kept, results["output"] != 0
        assert (before != kept).float().mean().item() == pytest.approx(0.5, abs=0.05)
        assert_exact(results, tensors[:3], tensors[3], dropout_factors=2.0 * kept)


@on_both_kernels
def test_side_stream_waits_for_its_inputs(rig):
    fresh = rig.randn(4, 1, 4, 300, 64)
    tensors = torch.zeros_like(fresh)
    run_both_ways(*tensors, backend=rig.backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        tensors.copy_(fresh)
        results = run_both_ways(*tensors, backend=rig.backend)
    torch.cuda.synchronize()
    assert_exact(results, fresh[:3], fresh[3])


@on_both_kernels
@pytest.mark.parametrize("deterministic", [False, True])
def test_threads_with_no_context_on_streams_of_their_own(rig, deterministic):
    batches = rig.randn(4, 4, 2, 4, 500, 64)
    options = {"backend": rig.backend, "deterministic": deterministic}
    run_both_ways(*batches[0], **options)  # or each thread would compile
    torch.cuda.synchronize()

    def work(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [run_both_ways(*tensors, **options) for _ in range(5)][-1]

    with ThreadPoolExecutor(4) as pool:
        all_results = list(pool.map(work, batches))
    torch.cuda.synchronize()
    for results, tensors in zip(all_results, batches, strict=True):
        assert_exact(results, tensors[:3], tensors[3])


@on_both_kernels
def test_a_call_does_not_synchronise(rig):
    tensors, mask = rig.randn(4, 2, 2, 300, 64), rig.keep(2, 1, 1, 300)
    run_both_ways(*tensors, mask, backend=rig.backend)
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.Event()
    slept.record()
    run_both_ways(*tensors, mask, backend=rig.backend)
    assert not slept.query()


@on_both_kernels
@pytest.mark.parametrize(
    ("keys", "options", "reason"),
    [(90, {"softcap": 5.0}, "under a softcap"), (90, {"deterministic": True}, "not deterministic"), (0, {}, "empty")],
    ids=["softcap", "deterministic", "no keys"],
)
def test_calls_that_the_kernels_refuse_run_in_slices(rig, keys, options, reason):
    inputs = *rig.inputs(1, 2, 70, keys), rig.randn(70, keys).requires_grad_() if keys else None
    with pytest.raises(NotImplementedError, match=f'backend "{rig.backend}" cannot run this call.*{reason}'):
        rig.check(*inputs, **options)
    check_exact(*inputs, backend=None, **options)
    assert anyattn.stats() == {("sliced", "exact"): 1}


@pytest.mark.parametrize(
    ("dtype", "head_size", "architecture", "backend"),
    [
        (torch.bfloat16, 64, "", "hopper"),
        (torch.bfloat16, 64, "86", "mma"),
        (torch.bfloat16, 512, "", "mma"),
        (torch.float32, 64, "", "mma"),
        (torch.bfloat16, 513, "", "sliced"),
        (torch.float64, 64, "", "sliced"),
    ],
    ids=str,
)
def test_the_default_back_end(dtype, head_size, architecture, backend, monkeypatch):
    monkeypatch.setenv("ANYATTN_EMULATE_ARCH", architecture)
    check_exact(*torch.randn(3, 1, 2, 150, head_size, device="cuda").to(dtype), backend=None)
    assert anyattn.stats() == {(backend, "exact"): 1}


def test_tensors_on_two_devices():
    query, key, value = HOPPER.inputs(1, 2, 5, 5)
    with pytest.raises(ValueError, match="key is on cpu but query is on cuda:0; move them"):
        anyattn.attention(query, key.cpu(), value)
