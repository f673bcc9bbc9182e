"""`enable` reaches SDPA by every road, and `disable` gives each back."""

import contextlib
import functools
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo.testing
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as bound_earlier
from torch.utils import checkpoint

import anyattn
from anyattn._switching import enable
from exactness import assert_exact, poisoned, run_both_ways
from rigs import CPU, HOPPER, MMA, on

ROADS = {
    "looked_up": lambda *inputs, **options: functional.scaled_dot_product_attention(*inputs, **options),
    "bound_earlier": lambda *inputs, **options: bound_earlier(*inputs, **options),
    "builtin": lambda *inputs, **options: torch._C._nn.scaled_dot_product_attention(*inputs, **options),
    "operator": lambda *inputs, **options: torch.ops.aten.scaled_dot_product_attention(*inputs, **options),
}


def served(rig, calls=1):
    return anyattn.stats(reset=True) == ({(rig.backend, "exact"): calls} if calls else {})


def check(attend, rig, **options):
    inputs, grad_output = rig.inputs(1, 2, 70, 90), rig.randn(1, 2, 70, 64)
    with poisoned():
        results = run_both_ways(*inputs, grad_output, attend=attend, **options)
    assert_exact(results, inputs, grad_output, **options)


@on(CPU, HOPPER, MMA)
@pytest.mark.parametrize("road", ROADS)
def test_every_road_arrives(rig, road):
    inputs = rig.inputs(1, 2, 70, 90)
    with anyattn.enable(backend=rig.backend):
        check(ROADS[road], rig, scale=0.2)
        with torch.inference_mode():
            output = ROADS[road](*(tensor.clone() for tensor in inputs))
    assert served(rig, 2)
    assert_exact({"output": output.clone()}, inputs)
    ROADS[road](*inputs)
    assert served(rig, 0)


def test_every_argument_arrives_through_the_dispatcher():
    query, key, value = CPU.inputs(2, 4, 9, 11, kv_heads=2)
    inputs = query, key, value, CPU.keep(2, 1, 9, 11)
    with anyattn.enable():
        torch.manual_seed(1)
        output = bound_earlier(*inputs, 0.3, False, scale=0.2, enable_gqa=True)
    torch.manual_seed(1)
    assert torch.equal(output, anyattn.attention(*inputs, 0.3, False, scale=0.2, enable_gqa=True))


@on(CPU, HOPPER)
def test_autocast_through_the_dispatcher(rig):
    inputs = [tensor.float() for tensor in rig.inputs(1, 2, 70, 90)]
    with anyattn.enable(), torch.autocast(rig.device, torch.bfloat16):
        output = bound_earlier(*inputs)
    assert served(rig)
    assert_exact({"output": output}, [tensor.bfloat16() for tensor in inputs])


def test_the_options_arrive(seen_options):
    with anyattn.enable("int8", centre_keys=False):
        bound_earlier(*CPU.inputs(1, 2, 9, 11))
    assert (seen_options[0].precision, seen_options[0].centre_keys) == ("int8", False)


def test_closing_removes_that_block_alone_and_what_is_not_named_is_inherited(seen_options):
    def options_now():
        seen_options.clear()
        bound_earlier(*CPU.inputs(1, 2, 9, 11))
        return [(options.precision, options.backend, options.centre_keys) for options in seen_options]

    first, second = anyattn.enable("int8", centre_keys=True), anyattn.enable("exact", backend="cpu")
    assert options_now() == [("exact", "cpu", True)]
    with anyattn.enable(centre_keys=False):
        assert options_now() == [("exact", "cpu", False)]
    first.close()
    assert options_now() == [("exact", "cpu", None)]
    second.close()
    assert options_now() == []


def test_switching_while_other_threads_call():
    inputs, done = CPU.inputs(1, 2, 9, 11), threading.Event()
    wanted = bound_earlier(*inputs)

    def attend():
        while not done.is_set():
            torch.testing.assert_close(bound_earlier(*inputs), wanted)

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(attend) for _ in range(3)]
        for _ in range(1000):
            with anyattn.enable():
                time.sleep(0)
        done.set()
    assert [worker.result() for worker in workers] == [None] * 3


def test_other_threads_follow():
    inputs = CPU.inputs(1, 2, 9, 11)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # the thread is older than the switch
        with anyattn.enable():
            list(pool.map(lambda road: road(*inputs), ROADS.values()))
        list(pool.map(lambda road: road(*inputs), ROADS.values()))
    assert served(CPU, len(ROADS))


def test_torchs_function_stays_its_own_and_disable_gives_every_call_back():
    inputs = CPU.inputs(1, 2, 9, 11)
    wanted = bound_earlier(*inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        anyattn.enable()
        anyattn.enable("int8")
        assert functional.scaled_dot_product_attention is bound_earlier is torch._C._nn.scaled_dot_product_attention
        anyattn.disable()
    assert torch.equal(bound_earlier(*inputs), wanted)
    assert served(CPU, 0)


def test_a_wrapper_around_torchs_function_counts_once(monkeypatch):
    with anyattn.enable():
        monkeypatch.setattr(functional, "scaled_dot_product_attention", functools.partial(bound_earlier))
        check(ROADS["looked_up"], CPU)
        monkeypatch.undo()
    assert served(CPU)


@pytest.mark.parametrize("autocast", [False, True])
def test_causal_bias_through_an_earlier_reference(autocast):
    inputs = [tensor.bfloat16() for tensor in CPU.inputs(1, 2, 5, 9)]
    with anyattn.enable(), torch.autocast("cpu", enabled=autocast):
        output = bound_earlier(*inputs, causal_lower_right(5, 9))
    assert served(CPU)
    assert_exact({"output": output}, (*inputs, torch.ones(5, 9, dtype=torch.bool).tril(4)))


def test_torch_func_through_an_earlier_reference():
    inputs, grad_output = CPU.inputs(1, 2, 9, 11), CPU.randn(1, 2, 9, 64)
    with anyattn.enable():
        grad_query = torch.func.grad(lambda *inputs: (bound_earlier(*inputs) * grad_output).sum())(*inputs)
    assert anyattn.stats() == {("cpu", "exact"): 1}
    assert_exact({"grad_query": grad_query}, inputs, grad_output)


def attend_in_a_graph(query, key, value):
    return functional.scaled_dot_product_attention(query, key, value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("capture", ["fx.symbolic_trace", "jit.script"])
def test_captured_graphs_follow(capture):
    module, name = capture.split(".")
    if not hasattr(getattr(torch, module, None), name):
        pytest.skip(f"this torch has no {capture}")
    inputs = CPU.inputs(1, 2, 9, 11)
    with anyattn.enable():
        graph = getattr(getattr(torch, module), name)(attend_in_a_graph)
        anyattn.stats(reset=True)
        assert_exact({"output": graph(*inputs)}, inputs)
    graph(*inputs)
    assert served(CPU)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_encoder_keeps_its_fast_path_and_its_zeros_at_padding():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    encoder, tokens = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 9, 16)
    padding = torch.arange(9) >= torch.tensor([[5], [9]])
    with torch.no_grad():
        wanted = encoder(tokens, src_key_padding_mask=padding)
        with anyattn.enable():
            torch.testing.assert_close(encoder(tokens, src_key_padding_mask=padding), wanted)
    assert not wanted[padding].any()


@on(CPU, HOPPER)
@pytest.mark.parametrize("road", ["looked_up", "bound_earlier", "operator"])
def test_compiled_code_follows_each_switch(rig, road):
    torch.compiler.reset()
    graphs = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    attend = torch.compile(ROADS[road], backend=graphs, fullgraph=True)
    inputs, grad_output = rig.inputs(1, 2, 70, 90), rig.randn(1, 2, 70, 64)
    for _ in range(2):  # the first `enable` of a process drops what was compiled before it
        run_both_ways(*inputs, grad_output, attend=attend)
        assert served(rig, 0)
        with anyattn.enable():
            results = run_both_ways(*inputs, grad_output, attend=attend)
        assert served(rig)
        assert_exact(results, inputs, grad_output)
    compiled = graphs.frame_count
    with anyattn.enable():
        run_both_ways(*inputs, grad_output, attend=attend)
    run_both_ways(*inputs, grad_output, attend=attend)
    assert served(rig)
    assert graphs.frame_count == compiled, "switching again must not compile again"
    with anyattn.enable(backend="sliced"), torch.inference_mode():
        attend(*inputs, None)
    assert anyattn.stats() == {("sliced", "exact"): 1}


def test_compiled_multihead_attention_has_a_graph_for_each_route():
    """Else the compiler's disk cache would give one route's code to the other."""
    graphs = torch._dynamo.testing.AotEagerAndRecordGraphs()
    layer, tokens = torch.nn.MultiheadAttention(16, 2), torch.randn(9, 2, 16)
    attend = torch.compile(lambda x: layer(x, x, x, need_weights=False)[0], backend=graphs, fullgraph=True)
    wanted = attend(tokens)
    for backend in "cpu", "sliced":
        with anyattn.enable(backend=backend):
            torch.testing.assert_close(attend(tokens), wanted)
    assert anyattn.stats() == {("cpu", "exact"): 1, ("sliced", "exact"): 1}
    assert len({graph.code for graph in graphs.graphs}) == 3


@on(CPU, HOPPER)
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("road", ["looked_up", "bound_earlier"])
def test_a_checkpoint_recomputes_on_the_route_of_its_forward(rig, road, use_reentrant):
    inputs, grad_output = [x.requires_grad_() for x in rig.inputs(1, 2, 70, 90)], rig.randn(1, 2, 70, 64)
    for later in anyattn.disable, functools.partial(anyattn.enable, backend="sliced"):
        anyattn.enable(backend=rig.backend)
        output = checkpoint.checkpoint(ROADS[road], *inputs, use_reentrant=use_reentrant)
        later()
        output.backward(grad_output)
        assert served(rig, 2)
        names = "grad_query", "grad_key", "grad_value"
        assert_exact({name: leaf.grad for name, leaf in zip(names, inputs, strict=True)}, inputs, grad_output)
        for leaf in inputs:
            leaf.grad = None


@pytest.mark.parametrize("road", ["looked_up", "bound_earlier"])
def test_a_compiled_block_recomputes_on_the_route_of_its_forward(road):
    def attend(*inputs):
        with anyattn.enable():
            return checkpoint.checkpoint(block, *inputs, use_reentrant=False)

    torch.compiler.reset()
    block = torch.compile(ROADS[road], backend="aot_eager", fullgraph=True)
    check(attend, CPU)
    assert served(CPU, 2)


@on(CPU, HOPPER)
def test_a_block_that_asks_for_the_math_kernel_gets_it(rig):
    inputs, grad_output = rig.inputs(1, 2, 70, 90), rig.randn(1, 2, 70, 64)
    with sdpa_kernel(SDPBackend.MATH):
        wanted = run_both_ways(*inputs, grad_output, attend=bound_earlier)
        with anyattn.enable():
            results = run_both_ways(*inputs, grad_output, attend=bound_earlier)
    torch.testing.assert_close(results, wanted, rtol=0, atol=0)
    assert anyattn.stats() == {("torch", "exact"): 1}


def test_a_recomputation_switches_only_its_own_thread():
    inputs = [tensor.requires_grad_() for tensor in CPU.inputs(1, 2, 9, 11)]

    def block(*inputs):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(bound_earlier, *(tensor.detach() for tensor in inputs)).result()
        with anyattn.enable(backend="sliced"):
            query = bound_earlier(*inputs)
        return bound_earlier(query, *inputs[1:])

    with anyattn.enable():
        output = checkpoint.checkpoint(block, *inputs, use_reentrant=False)
    assert anyattn.stats(reset=True) == {("cpu", "exact"): 2, ("sliced", "exact"): 1}
    output.sum().backward()
    assert anyattn.stats() == {("cpu", "exact"): 1, ("sliced", "exact"): 1}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_from_before_enable_stays_with_torch(use_reentrant):
    """Our dropout keeps other weights than torch's, so recomputing here would give wrong gradients."""
    gradients = []
    query, key, value = CPU.inputs(1, 2, 9, 9)
    for switch in anyattn.disable, anyattn.enable:
        torch.manual_seed(1)
        leaf = query.clone().requires_grad_()
        output = checkpoint.checkpoint(bound_earlier, leaf, key, value, None, 0.5, use_reentrant=use_reentrant)
        switch()
        output.sum().backward()
        gradients.append(leaf.grad)
    assert torch.equal(*gradients)
    assert served(CPU, 0)


@pytest.mark.parametrize("error", [ImportError, AttributeError])
def test_a_hook_that_an_upgrade_broke_only_warns(error, monkeypatch):
    def broken():
        raise error("no such name")

    enable.install()
    monkeypatch.setattr(enable, "_install", enable._install.__wrapped__)
    monkeypatch.setattr(enable.hook, "install", lambda: None)
    monkeypatch.setattr(enable.compiler, "install", broken)
    query = torch.randn(1, 2, 9, 8)
    with pytest.warns(RuntimeWarning, match=r"cannot hook into torch\.compile.*no such name"), anyattn.enable():
        functional.scaled_dot_product_attention(query, query, query)
    assert anyattn.stats() == {("cpu", "exact"): 1}


@pytest.mark.parametrize(("dtype", "head_size"), [(torch.float64, 8), (torch.float32, 520)])
def test_a_call_without_a_fused_kernel_stays_with_torch_unless_a_back_end_is_named(dtype, head_size):
    inputs = torch.randn(3, 1, 2, 9, head_size, dtype=dtype)
    wanted = bound_earlier(*inputs)
    with anyattn.enable():
        assert torch.equal(bound_earlier(*inputs), wanted)
    with anyattn.enable(backend="sliced"):
        assert_exact({"output": bound_earlier(*inputs)}, inputs)
    assert anyattn.stats() == {("torch", "exact"): 1, ("sliced", "exact"): 1}


@pytest.mark.parametrize("capability", [(10, 0), (10, 3)])
def test_cards_with_a_faster_cudnn_stay_with_torch(capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert "cuDNN" in enable.hook.why_torch_is_faster.__wrapped__(torch.device("cuda"), torch.bfloat16, 64, 64, False)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older versions may not trace their own attention so")
def test_compiled_sizes_that_are_dynamic_or_depend_on_data():
    def attend(query, keep):
        return bound_earlier(query, query[:, :, keep], query[:, :, keep])

    torch.compiler.reset()
    query, keep = torch.randn(2, 2, 9, 8), torch.arange(9) % 2 == 0
    torch._dynamo.mark_dynamic(query, 3)
    with anyattn.enable(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        output = torch.compile(attend, backend="aot_eager", fullgraph=True)(query, keep)
    assert_exact({"output": output}, (query, query, query, keep[None]))
    assert anyattn.stats().total() == 1


def test_a_named_back_end_takes_calls_of_other_devices():
    with anyattn.enable(backend="sliced"):
        enable.hook._kernel(*torch.empty(3, 1, 2, 9, 8, device="meta"))
    assert anyattn.stats() == {("sliced", "exact"): 1}


def test_torch_still_takes_its_operator_for_a_composite():
    def operators(program):
        return {str(node.target) for node in program.graph.nodes if "attention" in str(node.target)}

    layer = type("Layer", (torch.nn.Module,), {"forward": lambda _, q, k, v: attend_in_a_graph(q, k, v)})()
    with anyattn.enable():
        program = torch.export.export(layer, tuple(CPU.inputs(1, 2, 9, 11)))
        assert operators(program.run_decompositions({})) == {"aten.scaled_dot_product_attention.default"}
        assert operators(program.run_decompositions()) == set()
        with torch.inference_mode():
            assert bound_earlier(*torch.empty(3, 1, 2, 9, 8, device="meta")).is_meta


def test_the_compilers_disk_cache_is_keyed_by_the_settings(seen_options, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    inputs = CPU.inputs(1, 2, 9, 11)
    for precision in None, "exact", "int8", None, "exact":
        torch.compiler.reset()
        with anyattn.enable(precision) if precision else contextlib.nullcontext():
            assert_exact({"output": torch.compile(attend_in_a_graph, fullgraph=True)(*inputs)}, inputs)
    assert [options.precision for options in seen_options] == ["exact", "int8", "exact"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_torchs_graph(dynamo, tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")

    def operators():
        torch.onnx.export(layer, tuple(CPU.inputs(1, 2, 9, 11)), tmp_path / "layer.onnx", dynamo=dynamo)
        return [node.op_type for node in onnx.load(tmp_path / "layer.onnx").graph.node]

    layer = type("Layer", (torch.nn.Module,), {"forward": lambda _, q, k, v: attend_in_a_graph(q, k, v)})()
    wanted = operators()
    with anyattn.enable():
        assert operators() == wanted
    assert "Softmax" in wanted
