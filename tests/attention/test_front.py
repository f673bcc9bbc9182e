"""explain, stats, enable and disable, and what importing the package does."""

import inspect
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import anyattn
from anyattn._attention import arguments as _arguments
from anyattn._attention import explain as _explain
from anyattn._torch import libraries as _libraries
from exactness import assert_exact

TORCH_SDPA = functional.scaled_dot_product_attention


def test_import_needs_neither_torch_nor_cuda():
    script = """
import sys, anyattn
assert anyattn.__version__ and not anyattn.stats() and "torch" not in sys.modules
import torch
anyattn.attention(*torch.randn(3, 1, 1, 4, 8))
assert not torch.cuda.is_initialized()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("dtype", "options", "backend", "reason"),
    [
        (torch.float32, {}, "cpu", _explain.cpu_targets()[0]),
        (torch.float32, {"precision": "int8"}, "cpu", "8-bit"),
        (torch.float32, {"backend": "sliced"}, "sliced", "asked for"),
        (torch.float32, {"dropout_p": 0.1, "attn_mask": torch.zeros(5, 5, requires_grad=True)}, "cpu", "tiles"),
        (torch.float64, {}, "sliced", "float64"),
    ],
)
def test_explain_tells_where_the_call_then_runs(dtype, options, backend, reason, monkeypatch):
    monkeypatch.delenv("ANYATTN_CPU_TARGET", raising=False)
    inputs = torch.randn(3, 2, 5, 8, dtype=dtype)
    plan = anyattn.explain(*inputs, **options)
    assert (plan.backend, plan.precision) == (backend, "exact")
    assert reason in str(plan)
    assert not anyattn.stats()
    anyattn.attention(*inputs, **options)
    assert anyattn.stats() == {(backend, "exact"): 1}


def test_explain_takes_the_arguments_of_attention():
    assert inspect.signature(_arguments.read_call).parameters == inspect.signature(anyattn.attention).parameters


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_stand_ins_are_planned_as_cuda_tensors(device):
    plan = _explain.explain_for(90, *torch.empty(3, 1, 2, 5, 8, dtype=torch.float64, device=device))
    assert plan.backend == "sliced"
    assert plan.reasons[0].startswith("not hopper")


def test_stats_count_forward_calls_until_reset():
    inputs = torch.randn(3, 1, 2, 5, 8, requires_grad=True)
    for backend in "cpu", "cpu", "sliced":
        anyattn.attention(*inputs, backend=backend).sum().backward()
    assert anyattn.stats(reset=True) == {("cpu", "exact"): 2, ("sliced", "exact"): 1}
    assert not anyattn.stats()


def test_calls_from_several_threads():
    batches = torch.randn(8, 3, 1, 2, 200, 16)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda inputs: anyattn.attention(*inputs, backend="cpu"), batches))
    for output, inputs in zip(outputs, batches, strict=True):
        assert_exact({"output": output}, inputs)
    assert anyattn.stats() == {("cpu", "exact"): 8}


def test_enable_routes_until_disable():
    query, key, value = torch.randn(3, 1, 2, 5, 8)
    anyattn.enable()
    anyattn.enable()
    output = functional.scaled_dot_product_attention(query=query, key=key, value=value, is_causal=True, scale=0.2)
    anyattn.disable()
    assert functional.scaled_dot_product_attention is TORCH_SDPA
    assert anyattn.stats() == {("cpu", "exact"): 1}
    assert_exact({"output": output}, (query, key, value), is_causal=True, scale=0.2)


def test_enable_nests_and_survives_an_exception():
    inputs = torch.randn(3, 1, 2, 5, 8)
    with anyattn.enable(backend="sliced"):
        with pytest.raises(NotImplementedError), anyattn.enable(backend="hopper"):
            functional.scaled_dot_product_attention(*inputs)
        functional.scaled_dot_product_attention(*inputs)
    assert functional.scaled_dot_product_attention is TORCH_SDPA
    assert anyattn.stats() == {("sliced", "exact"): 1}


def test_enable_checks_its_options_at_once():
    with pytest.raises(ValueError, match="precision is 'fp4'"):
        anyattn.enable(precision="fp4")
    assert functional.scaled_dot_product_attention is TORCH_SDPA


def diffusers_layer():
    layer = pytest.importorskip("diffusers.models.attention_processor").Attention(16, 12, heads=2, dim_head=40)
    tokens, text, mask = torch.randn(2, 30, 16), torch.randn(2, 7, 12), -10000.0 * (torch.rand(2, 1, 7) < 0.3)
    return layer, lambda: layer(tokens, text, mask)


def transformers_encoder():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.CLIPTextModel(transformers.CLIPTextConfig(attn_implementation="sdpa", **sizes))
    tokens, mask = torch.randint(100, (2, 9)), torch.arange(9) < torch.tensor([[5], [9]])
    return model, lambda: model(tokens, mask).last_hidden_state


def torch_layer():
    layer, tokens = torch.nn.MultiheadAttention(16, 2), torch.randn(9, 2, 16)
    return layer, lambda: layer(tokens, tokens, tokens, need_weights=False)[0]


@pytest.mark.parametrize("build", [diffusers_layer, transformers_encoder, torch_layer])
def test_enable_reaches_other_libraries(build):
    def step():
        output = run()
        loss = (output * torch.linspace(-1, 1, output.numel()).view_as(output).sin()).sum()
        return output, torch.autograd.grad(loss, list(model.parameters()))

    model, run = build()
    wanted = step()
    with anyattn.enable():
        torch.testing.assert_close(step(), wanted, rtol=1e-4, atol=1e-4)
    assert anyattn.stats() == {("cpu", "exact"): 1}


def test_enable_leaves_nested_tensors_to_torch():
    rows = [torch.randn(length, 2, 8) for length in (3, 5)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    with anyattn.enable():
        outputs = functional.scaled_dot_product_attention(nested, nested, nested).unbind()
    for output, row in zip(outputs, rows, strict=True):
        torch.testing.assert_close(output, TORCH_SDPA(*[row.transpose(0, 1)] * 3))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(
    ("make", "queries", "diagonal"),
    [(causal_upper_left, 5, 0), (causal_upper_left, 12, 0), (causal_lower_right, 5, 4), (causal_lower_right, 12, -3)],
)
def test_causal_bias(make, queries, diagonal):
    inputs = [torch.randn(2, 2, length, 8) for length in (queries, 9, 9)]
    with anyattn.enable():
        output = functional.scaled_dot_product_attention(*inputs, make(queries, 9))
    for result in output, anyattn.attention(*inputs, make(queries, 9)):
        assert_exact({"output": result}, (*inputs, torch.ones(queries, 9, dtype=torch.bool).tril(diagonal)))
    with pytest.raises(ValueError, match=f"CausalBias for {queries} queries and 20 keys"):
        anyattn.attention(*inputs, make(queries, 20))


@pytest.mark.parametrize(
    ("found", "cuda_version", "wanted"),
    [
        ("/toolkit/libnvrtc.so.13", "13.0", "/toolkit/libnvrtc.so.13"),
        ("/toolkit/libnvrtc.so.13", "12.4", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        ("/toolkit/libnvrtc.so.12", "13.0", "/toolkit/libnvrtc.so.12"),
        (None, "12.4", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        (None, "13.0", None),
    ],
)
def test_nvrtc_of_torchs_major_version_is_preferred(found, cuda_version, wanted, tmp_path, monkeypatch):
    def load_nvidia_dynamic_lib(name):
        if found is None:
            raise RuntimeError(f"no {name}")
        return types.SimpleNamespace(abs_path=found)

    wheel = tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    wheel.parent.mkdir(parents=True)
    wheel.touch()
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch/__init__.py"))
    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", load_nvidia_dynamic_lib)
    path = _libraries.find_nvrtc(cuda_version)
    assert (path and Path(path)) == (wanted and tmp_path / wanted)
