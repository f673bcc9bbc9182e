"""By default, 16-bit dQ and dK stay within 1% of float64 on the inputs that defeat other fused kernels."""

import itertools
import math

import pytest
import torch

import anyattn
from eight_bits import percent_error
from exactness import packed_mask, reference_results, run_both_ways
from rigs import ALL_CPUS, HOPPER, HOPPER_FLOAT16, MMA, SLICED_GPU, T4, T4_BFLOAT16, Rig, on

CPU_BFLOAT16 = Rig("cpu", "cpu", torch.bfloat16)
CPUS = [rig for rig in ALL_CPUS if rig.dtype == torch.bfloat16 or rig.cpu_target == "avx2"]
KINDS = "shared_keys", "shared_values", "sink"
pytestmark = on(CPU_BFLOAT16, Rig("sliced", "cpu", torch.bfloat16), HOPPER, MMA)


def draw(rig, kind, batch, heads, queries, keys, head_size=64, *, kv_heads=None):
    """Query, key, value and the output's gradient."""
    query, key, value = (x.float() for x in rig.inputs(batch, heads, queries, keys, head_size, kv_heads=kv_heads))
    if kind == "shared_keys":
        key += 10 * torch.randn_like(key[:, :, :1])
        value += 3 * torch.randn_like(value[:, :, :1])
    if kind == "shared_values":
        value += 10 * torch.randn_like(value[:, :, :1])
    if kind == "sink":  # the first key takes 99% of every query's weight: among 1,024 keys, it scores 12
        query[..., 0], key[..., 0], key[:, :, 0] = math.sqrt(head_size) / 4, 0, 0
        key[:, :, 0, 0] = 4 * (12 + math.log(keys / 1024))
    return [tensor.to(rig.dtype) for tensor in (query, key, value, torch.randn_like(query))]


def assert_accurate(results, inputs, grad_output, **options):
    wanted = reference_results(inputs, grad_output, **options)
    errors = {name: percent_error(results[name], wanted[name]) for name in ("grad_query", "grad_key")}
    assert all(error < 1 for error in errors.values()), errors


def check(rig, *inputs, grad_output, **options):
    """Exact, and accurate along the path of a model's call."""
    rig.check(*inputs, grad_output=grad_output, **options)
    results = run_both_ways(*inputs[:3], grad_output, *inputs[3:], backend=rig.backend, **options)
    options.pop("deterministic", None)
    assert_accurate(results, inputs, grad_output, **options)


@on(*CPUS, HOPPER, MMA, HOPPER_FLOAT16, T4, T4_BFLOAT16, SLICED_GPU)
@pytest.mark.parametrize(("kind", "head_size"), [*((kind, 64) for kind in KINDS), ("shared_keys", 128)])
def test_offsets_and_a_sink(rig, kind, head_size):
    *inputs, grad_output = draw(rig, kind, *rig.size(gpu=(2, 4, 1024), cpu=(1, 1, 100)), 1024, head_size)
    check(rig, *inputs, grad_output=grad_output)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keys", [5, 77, 130])
def test_few_keys(rig, kind, keys):
    *inputs, grad_output = draw(rig, kind, 1, 4, 200, keys)
    check(rig, *inputs, grad_output=grad_output)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("band", [{"is_causal": True}, {"window": (150, 20)}], ids=["causal", "window"])
def test_a_band(rig, kind, band):
    *inputs, grad_output = draw(rig, kind, 1, 2, 500, 500)
    check(rig, *inputs, grad_output=grad_output, **band)


@pytest.mark.parametrize("form", ["keys", "dense", "finite"])
def test_hidden_keys_stay_out_of_the_centre_with_grouped_heads(rig, form):
    query, key, value, grad_output = draw(rig, "shared_keys", 2, 4, 100, 721, kv_heads=2)
    shown = torch.ones(2, 1, 1, 721, dtype=torch.bool, device=rig.device)
    shown[0, ..., :290] = False
    keep = shown & rig.keep(2, 1, 100 if form == "dense" else 1, 721)
    mask = torch.where(keep, 0, -1e4).to(rig.dtype) if form == "finite" else keep
    inputs = query, torch.where(shown.mT, key, -5 * key), value, mask
    check(rig, *inputs, grad_output=grad_output, enable_gqa=True, deterministic=form == "keys")


def test_huge_keys_leave_alone_the_rows_that_cannot_see_them(rig):
    query, key, value, grad_output = draw(rig, "normal", 1, 1, 1024, 1024)
    key[:, :, 512:] = 1e4
    found = run_both_ways(query, key, value, grad_output, is_causal=True, backend=rig.backend)["grad_query"]
    *clean, grad_output = (tensor[:, :, :512] for tensor in (query, key, value, grad_output))
    assert percent_error(found[:, :, :512], reference_results(clean, grad_output, is_causal=True)["grad_query"]) < 1


def test_each_packed_sequence_has_its_own_offset(rig):
    offsets = 0, 150, 150, 420, 700
    parts = [draw(rig, "shared_keys", 1, 2, end - first, end - first) for first, end in itertools.pairwise(offsets)]
    *inputs, grad_output = (torch.cat(tensors, 2) for tensors in zip(*parts, strict=True))
    starts = rig.starts(*offsets)
    results = rig.check_packed(*inputs, starts, starts, grad_output=grad_output)
    assert_accurate(results, (*inputs, packed_mask(*inputs[:2], starts, starts)), grad_output)


@pytest.mark.parametrize("kind", ["normal", "shared_keys"])
def test_the_gradient_of_the_lse(rig, kind):
    *inputs, grad_output = draw(rig, kind, 2, 2, 100, 721)
    rig.check(*inputs, grad_output=grad_output, lse_gradient=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_softcap(rig, kind):
    *inputs, grad_output = draw(rig, kind, 1, 2, 100, 721)
    results = rig.check(*inputs, grad_output=grad_output, softcap=50.0, centre_keys=True)
    if rig.device == "cpu" or kind != "shared_keys":  # the GPU's kernels do not centre under a softcap
        assert_accurate(results, inputs, grad_output, softcap=50.0)


@on(CPU_BFLOAT16, HOPPER, MMA)
def test_declining_the_centring_changes_only_the_gradient_of_the_query(rig):
    inputs = draw(rig, "shared_keys", 1, 2, 100, 721)
    centred, declined = (
        run_both_ways(*inputs, backend=rig.backend, deterministic=True, centre_keys=choice) for choice in (None, False)
    )
    assert [name for name in centred if not torch.equal(centred[name], declined[name])] == ["grad_query"]


@on(CPU_BFLOAT16, HOPPER)
def test_it_reaches_a_compiled_backward(rig):
    def attend(*inputs):
        return anyattn.attention(*inputs, backend=rig.backend)

    torch.compiler.reset()
    *inputs, grad_output = draw(rig, "shared_keys", 2, 2, 100, 721)
    results = run_both_ways(*inputs, grad_output, attend=torch.compile(attend, backend="aot_eager", fullgraph=True))
    assert_accurate(results, inputs, grad_output)
