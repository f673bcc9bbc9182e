"""The row-wise operators against float64: their definitions on the CPU, and their kernels on a GPU."""

import pytest
import torch

import anyattn
from anyattn._rowwise import passes
from row_cases import BF16, CASES, F16, F32, T, check, frozen, modulation, resnet, rope, tables, with_gradients

on_gpu = pytest.mark.gpu


@pytest.fixture
def kernels_alone(monkeypatch):
    def refuse(*_):
        raise AssertionError("no kernel took the call")

    monkeypatch.setattr(passes, "define_forward", refuse)
    monkeypatch.setattr(passes, "define_backward", refuse)


@pytest.fixture(autouse=True)
def poisoned():
    """With this, torch fills each new tensor with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("kernels_alone")
    return request.param


@pytest.mark.parametrize("name", CASES)
def test_each_convention(name, device):
    CASES[name].check(device)


@on_gpu
@pytest.mark.parametrize(("name", "dtype"), [("minimax", BF16), ("wan-block", F16), ("everything", BF16)])
def test_the_instructions_of_sm_75(name, dtype, kernels_alone, monkeypatch):
    monkeypatch.setenv("ANYATTN_EMULATE_ARCH", "75")
    CASES[name].check("cuda", dtype)


LONG = {
    "flux": rope(x=T((2, 2311, 24, 128)), weight=T((128,)), **tables(2311, 1, 128)),
    "wan": rope(x=T((1, 5003, 12, 128)), weight=T((1536,)), norm="token", **tables(5003, 1, 64)),
    "block": modulation("add_modulate", (3, 1531, 3072), T((3, 1, 3072))),
    "norm-alone": modulation("modulate", (2, 1531, 1536), T((2, 1, 1536), F32)),
    "frozen-norm": modulation("modulate", (2, 1531, 3072), frozen(2, 1, 3072)),
    "vae": resnet((2, 128, 384, 392), 32),
    "many-samples": modulation("add_modulate", (2999, 3, 320), None, weight=T((320,), F32), bias=T((320,), F32)),
}


@on_gpu
@pytest.mark.parametrize("name", LONG)
def test_sums_over_many_blocks_are_right_and_repeat(name, kernels_alone):
    case = LONG[name]
    case.check("cuda")
    arguments = case.make("cuda")
    incoming = [torch.randn_like(arguments["x"])] * (2 if case.operation == "add_modulate" else 1)
    first, second = (with_gradients(case.function, arguments, incoming) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("shape", [(0, 3, 320), (2, 0, 320), (2, 3, 0)])
def test_an_empty_modulation(shape, device):
    modulation("add_modulate", shape, None, norm=None, weight=T(shape[2:], F32), bias=T(shape[2:], F32)).check(device)


@pytest.mark.parametrize("lengths", [(0, 3), (3, 0), (0, 0)])
def test_empty_parts(lengths, device):
    parts = [T((2, length, 24, 128)) for length in lengths]
    rope(x=parts, weight=[T((128,))] * 2, **tables(sum(lengths), 1, 128)).check(device)


@pytest.mark.parametrize("name", ["flux-lora", "first-norm", "geglu"])
def test_the_expanded_gradient_of_a_sum(name, device):
    case = CASES[name]
    arguments = case.make(device)
    results = case.function(**arguments)
    ones = [result.new_ones(()).expand(result.shape) for result in (results if name == "first-norm" else [results])]
    check(case.operation, arguments, incoming=ones)


def test_the_dtype_of_the_result(device):
    x, scale = torch.randn(2, 5, 264, device=device), torch.randn(2, 1, 264, device=device)
    assert torch.equal(anyattn.modulate(x, scale, None, dtype=BF16), anyattn.modulate(x, scale, None).to(BF16))


def test_a_constant_row_gives_the_shift(device):
    x, shift = torch.full((1, 2, 1000), 301.0, device=device, dtype=F16), torch.randn(1000, device=device, dtype=F16)
    assert torch.equal(anyattn.modulate(x, shift, shift), shift.expand_as(x))


@pytest.mark.parametrize("name", ["flux-lora", "flux-block-lora"])
def test_a_nan_stays_in_its_row(name, device):
    arguments = CASES[name].make(device)
    arguments["x"].detach()[0, -1, ..., 0] = torch.nan
    output = CASES[name].function(**arguments)[-1].reshape(9, -1)
    assert output.isnan().any(1).tolist() == [False] * 8 + [True]


UNUSUAL = {
    "summed-over-the-batch": modulation("modulate", (3, 5, 72), T((1, 5, 72))),
    "one-gate-for-a-token": modulation("gated_add", (3, 5, 72), T((3, 5, 1))),
    "one-gate": modulation("gated_add", (3, 5, 72), T(())),
    "too-wide": modulation("modulate", (2, 16392), frozen(16392)),
    "trained-tables": rope(x=T((2, 5, 3, 16)), cos=T((5, 1, 8), F32), sin=T((5, 1, 8), F32)),
    "float64": modulation("add_modulate", (2, 3, 8), T((8,)), torch.float64),
    "cropped": resnet((2, 4, 5, 5), 2, x=T((2, 4, 5, 7), view=lambda t: t[..., 2:])),
    "no-heads": rope(x=T((2, 5, 0, 16)), weight=T((16,))),
}


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=on_gpu)])
@pytest.mark.parametrize("name", UNUSUAL)
def test_calls_that_the_kernels_leave(name, place):
    UNUSUAL[name].check(place)


@on_gpu
def test_offsets_past_32_bits(kernels_alone):
    memory = torch.empty(2**31 + 4096, dtype=BF16, device="cuda")
    x = memory.as_strided((1, 2, 3072), (0, 2**31, 1)).normal_().requires_grad_()
    check("add_modulate", CASES["flux-block-lora"].make("cuda") | {"x": x, "y": x.detach().flip(1).requires_grad_()})


@on_gpu
@pytest.mark.parametrize("name", ["flux", "flux-block", "gelu-behind"])
def test_a_graph_replays_both_passes(name, kernels_alone):
    case, graph = CASES[name], torch.cuda.CUDAGraph()
    arguments = case.make("cuda")
    results = case.function(**arguments)
    incoming = [torch.randn_like(result) for result in (results if name == "flux-block" else [results])]
    del results
    with torch.cuda.graph(graph):
        replayed = with_gradients(case.function, arguments, incoming)
    for tensor in incoming[0], arguments["x"][0]:
        tensor.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, with_gradients(case.function, arguments, incoming)))
