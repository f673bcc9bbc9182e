"""Forward-mode AD: the fused kernels, and the calls and derivatives that go on to `sliced`."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import math
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from anyattn._attention import passes
from anyattn._attention.function import Attention
from anyattn._measure.criterion import allowed_error
from eight_bits import percent_error
from exactness import assert_exact, packed_mask, plain_attention, poisoned
from philox import next_dropout_factors
from rigs import FUSED_GPUS, HOPPER, HOPPER_FLOAT16, MMA, MMA_FLOAT16, MMA_FLOAT32, SLICED_GPU, T4, Rig, mma, on

SLICED = Rig("sliced", "cpu", torch.bfloat16)
SLICED_FLOAT16 = dataclasses.replace(SLICED, dtype=torch.float16)
GRADIENTS = "grad_query", "grad_key", "grad_value"
pytestmark = on(SLICED, HOPPER, MMA)  # a back end that is named runs its kernel or raises


@pytest.fixture
def never_sliced(monkeypatch):
    monkeypatch.setattr("anyattn._attention.sliced.tangents", lambda *_: pytest.fail("it ran in slices"))


def draw(rig, *sizes, **more):
    """Query, key and value, and their tangents."""
    return rig.inputs(*sizes, **more), rig.inputs(*sizes, **more)


def push(attend, inputs, tangents):
    """The tangents of the results. Those of the inputs may be None."""
    moving = [index for index, tangent in enumerate(tangents) if tangent is not None]

    def run(*given):
        return attend(*(given[moving.index(index)] if index in moving else x for index, x in enumerate(inputs)))

    return torch.func.jvp(run, tuple(inputs[i] for i in moving), tuple(tangents[i] for i in moving))[1]


def reference(inputs, tangents, dtype=torch.float64, **options):
    def cast(tensors):
        return [x.to(dtype) if x is not None and x.dtype == inputs[0].dtype else x for x in tensors]

    return push(functools.partial(plain_attention, **options), cast(inputs), cast(tangents))


def assert_tangents_exact(results, inputs, tangents, **options):
    """Those of the output and, if it is there, of the lse."""
    dtype = inputs[0].dtype
    wanted, plain = (reference(inputs, tangents, each, **options) for each in (torch.float64, dtype))
    output, _ = plain_attention(*inputs, **options)
    cancelled = (wanted[1][..., None] * output).abs().max().item()  # the softmax's derivative takes this from a sum
    for name, result, truth, rounded in zip(("output", "lse"), results, wanted, plain, strict=False):
        assert (result.shape, result.dtype) == (truth.shape, dtype if name == "output" else torch.float32)
        error, plain_error, size = (x.abs().max().item() for x in (result - truth, rounded - truth, truth))
        allowed = allowed_error(plain_error, size, torch.finfo(dtype).eps, sums=2 * max(size, cancelled))
        assert error <= allowed, f"{name}'s tangent is off by {error:.3g} of {allowed:.3g}"


def check(rig, inputs, tangents, **options):
    attend = functools.partial(anyattn.attention, **{"backend": rig.backend, "return_lse": True, **options})
    options = {name: option for name, option in options.items() if name not in ("backend", "precision")}
    if dropout_p := options.pop("dropout_p", 0):
        scores = (*inputs[0].shape[:3], inputs[1].shape[2])
        options["dropout_factors"] = next_dropout_factors(scores, dropout_p, inputs[0].device)
    with poisoned():
        results = push(attend, inputs, tangents)
    assert_tangents_exact(results, inputs, tangents, **options)
    return results


def key_mask(rig, batch, keys):
    """It hides whole tiles of the first sample, and all of the last."""
    mask = rig.keep(batch, 1, 1, keys)
    mask[0, ..., 90:400], mask[-1] = False, False
    return mask


@on(SLICED, *FUSED_GPUS)
def test_ragged_lengths_under_a_key_mask(rig):
    for queries, keys in (150, 701), (1, 77), (257, 2):
        inputs, tangents = draw(rig, 3, 2, queries, keys)
        check(rig, [*inputs, key_mask(rig, 3, keys)], tangents)


@on(HOPPER, in_turn=(MMA, MMA_FLOAT32, T4, mma(torch.bfloat16, 86), MMA_FLOAT16, MMA))
@pytest.mark.parametrize("sizes", [(21, 7), (72, 72), (128, 128), (160, 96), (128, 192), (256, 256)], ids=str)
def test_head_sizes(rig, sizes):
    check(rig, *draw(rig, 2, 3, 200, 1100, sizes[0], value_size=sizes[1]))


@on(SLICED, HOPPER, in_turn=(MMA, MMA_FLOAT16))
@pytest.mark.parametrize("given", ["q", "k", "v", "qk", "qv", "kv"])
def test_missing_tangents(rig, given):
    inputs, tangents = draw(rig, 1, 2, 130, 450)
    check(rig, inputs, [tangent if name in given else None for name, tangent in zip("qkv", tangents, strict=True)])


@pytest.mark.parametrize("kind", ["causal", "window", "dense", "bias", "lowest_bias", "dropout_softcap"])
def test_masks_and_options(rig, kind):
    inputs, tangents = draw(rig, 2, 4, 300, 650, kv_heads=2)
    mask = {
        "dense": rig.keep(2, 1, 300, 650) & rig.keep(300, 1) & (torch.arange(650, device=rig.device) < 500),
        "bias": rig.randn(1, 4, 300, 650),
        "lowest_bias": rig.randn(3, 1, 1, 650).masked_fill(~key_mask(rig, 3, 650), torch.finfo(rig.dtype).min)[::2],
    }.get(kind)
    options = {
        "causal": {"is_causal": True, "scale": -0.2},
        "window": {"window": (70, 20)},
        "dropout_softcap": {"dropout_p": 0.2, "softcap": 2.0},
    }.get(kind, {})
    check(rig, [*inputs, mask], tangents, enable_gqa=True, **options)


def test_tangents_of_any_layout(rig):
    """Torch lays a dual's tangent out as its primal."""
    query, key, value, *tangents = rig.randn(6, 2, 64, 131, 2).permute(0, 1, 4, 3, 2)
    check(rig, [query, key, value], tangents)
    inputs, tangents = draw(rig, 2, 2, 70, 90)
    attend = functools.partial(anyattn.attention, backend=rig.backend)
    shared = [[x[0][:, :, :70], x[1][:1, :1], x[2][:1, :1]] for x in (inputs, tangents)]
    assert_tangents_exact([push(attend, *shared)], *shared)


def test_a_hidden_key_may_hold_anything(rig):
    (inputs, tangents), mask = draw(rig, 2, 2, 100, 500), key_mask(rig, 2, 500)
    attend = functools.partial(anyattn.attention, attn_mask=mask, backend=rig.backend)
    wanted = push(attend, inputs, tangents)
    for tensors in inputs, tangents:
        tensors[1].masked_fill_(~mask.mT, math.nan)
    assert torch.equal(push(attend, inputs, tangents), wanted)


@on(SLICED, HOPPER, MMA, HOPPER_FLOAT16, MMA_FLOAT32)
@pytest.mark.parametrize("shared", ["values", "keys", "later keys", "tangents", "sink", "later sink"])
def test_offsets_and_a_sink(rig, shared):
    """With dV, its own term would hide the others' errors."""
    inputs, tangents = draw(rig, 2, 2, 200, 1024)
    query, key, value = inputs
    value += (3 if "keys" in shared else 10) * torch.randn_like(value[:, :, :1])
    first = 700 if "later" in shared else 0
    if "keys" in shared:
        key[:, :, first:] += 10 * torch.randn_like(key[:, :, :1])
    if shared == "tangents":
        tangents[1] += 30 * torch.randn_like(key[:, :, :1])
    if "sink" in shared:  # one key takes 99% of every query's weight
        query[..., 0], key[..., 0], key[:, :, first] = 2, 0, 0
        key[:, :, first, 0] = 48
    tangents[2] = None
    assert percent_error(check(rig, inputs, tangents)[0], reference(inputs, tangents)[0]) < 0.8


@on(SLICED, HOPPER, MMA)
@pytest.mark.parametrize("options", [{"is_causal": True}, {"window": (150, 20)}])
def test_offsets_under_a_band(rig, options):
    """The rows of a warp meet their first keys in different tiles, and the heads of a causal call take turns."""
    inputs, tangents = draw(rig, 2, rig.size(gpu=20, cpu=1), 700, 700)
    inputs[1] += 10 * torch.randn_like(inputs[1][:, :, :1])
    tangents[2] = None
    assert percent_error(check(rig, inputs, tangents, **options)[0], reference(inputs, tangents, **options)[0]) < 0.6


@on(SLICED_FLOAT16, HOPPER_FLOAT16, MMA_FLOAT16)
@pytest.mark.parametrize(("size", "keys"), [(2**-7, 4000), (2**12, 200), (1, 70000)])
def test_float16_keeps_its_precision_at_any_size(rig, size, keys):
    inputs, tangents = draw(rig, 1, 1, 8, keys)
    tangents = [tangent * size for tangent in tangents]
    result = push(functools.partial(anyattn.attention, backend=rig.backend), inputs, tangents)
    assert percent_error(result, reference(inputs, tangents)[0]) < 0.1


@pytest.mark.parametrize("way", ["func", "dual"])
def test_a_backward_through_the_output_follows(rig, way):
    (inputs, tangents), mask = draw(rig, 2, 2, 150, 500), key_mask(rig, 2, 500)
    leaves, grad_output = [x.detach().requires_grad_() for x in inputs], rig.randn(2, 2, 150, 64)
    attend = functools.partial(anyattn.attention, attn_mask=mask, backend=rig.backend)
    if way == "func":
        output, tangent = torch.func.jvp(attend, tuple(leaves), tuple(tangents))
    else:
        with forward_ad.dual_level():
            output, tangent = forward_ad.unpack_dual(attend(*map(forward_ad.make_dual, leaves, tangents)))
    gradients = dict(zip(GRADIENTS, torch.autograd.grad(output, leaves, grad_output), strict=True))
    assert_exact({"output": output.detach(), **gradients}, (*inputs, mask), grad_output)
    assert_tangents_exact([tangent.detach()], [*inputs, mask], tangents)


@on(HOPPER)
@pytest.mark.parametrize("way", ["func", "dual"])
@pytest.mark.parametrize("grad", [False, True])
def test_enable_runs_one_forward_and_the_kernel(rig, way, grad, never_sliced, monkeypatch):
    (inputs, tangents), mask, forwards = draw(rig, 2, 2, 150, 500), rig.keep(2, 1, 1, 500), []
    forward = anyattn._native.forward
    attend = functools.partial(functional.scaled_dot_product_attention, attn_mask=mask)
    monkeypatch.setattr(Attention, "apply", lambda *_: pytest.fail("it took torch.func's slow way"))
    with anyattn.enable(), torch.set_grad_enabled(grad), torch.autocast(rig.device, rig.dtype):
        monkeypatch.setattr("anyattn._native.forward", lambda *given: forwards.append(0) or forward(*given))
        wide = [[x.float().requires_grad_(grad) for x in inputs], [x.float() for x in tangents]]
        if way == "func":
            tangent = push(attend, *wide)
        else:
            with forward_ad.dual_level():
                tangent = forward_ad.unpack_dual(attend(*map(forward_ad.make_dual, *wide))).tangent
    assert len(forwards) == 1
    assert_tangents_exact([tangent.detach()], [*inputs, mask], tangents)


@on(MMA)
def test_the_tangent_of_an_8_bit_call_is_exact(rig):
    check(rig, *draw(rig, 1, 2, 150, 500), precision="int8")


@on(HOPPER)
def test_vmap_over_tangents_and_a_cuda_graph(rig, never_sliced):
    inputs, tangents = draw(rig, 1, 2, 70, 200)
    run = functools.partial(push, anyattn.attention, inputs)
    results = list(torch.vmap(run)([torch.stack((x, 2 * x)) for x in tangents]))
    run(tangents)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run(tangents)
    for tangent in tangents:
        tangent *= 4
    graph.replay()
    for result, factor in zip((*results, replayed), (1, 2, 4), strict=True):
        assert_tangents_exact([result], inputs, [x * factor / 4 for x in tangents])


@on(SLICED, HOPPER)
def test_a_traced_graph_keeps_the_kernel_and_its_derivatives(rig):
    inputs, tangents = draw(rig, 1, 2, 70, 200)

    def run(*tensors, backend=rig.backend):
        return torch.func.jvp(lambda *xs: anyattn.attention(*xs, backend=backend), tensors[:3], tensors[3:])[1]

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_tangents_exact([compiled(*inputs, *tangents)], inputs, tangents)
    graph = make_fx(lambda *tensors: run(*tensors, backend=None))(*inputs, *tangents)
    assert torch.ops.anyattn.jvp.default in [node.target for node in graph.graph.nodes]
    leaves = [x.requires_grad_() for x in (*inputs, *tangents)]
    results = graph(*leaves), run(*leaves, backend=None)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), leaves) for result in results))
    with FlopCounterMode(display=False) as counter:
        push(anyattn.attention, inputs, [tangents[0], None, None])
    assert counter.get_total_flops() == 5 * 2 * 2 * 70 * 200 * 64


@on(Rig("cpu", "cpu", torch.float32), MMA_FLOAT32)
def test_derivatives_through_the_tangent(rig):
    inputs, tangents = draw(rig, 1, 2, 20, 30)

    def derivatives(attend, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (*inputs, *tangents)]
        gradients = torch.autograd.grad(push(attend, leaves[:3], leaves[3:]).square().sum(), leaves)
        second = push(lambda *xs: push(attend, xs, leaves[3:]), leaves[:3], leaves[3:])
        return [x.double() for x in (*gradients, second)]

    wanted = derivatives(lambda *xs: plain_attention(*xs)[0], torch.float64)
    torch.testing.assert_close(derivatives(anyattn.attention, rig.dtype), wanted, rtol=1e-4, atol=1e-4)


@on(SLICED, SLICED_GPU)
def test_what_no_kernel_takes_runs_in_slices(rig):
    check(rig, *draw(rig, 1, 1, 40, 50, 264), backend=None)
    inputs, tangents = draw(rig, 1, 2, 40, 50)
    check(rig, inputs, tangents)
    check(rig, [*inputs, rig.randn(1, 1, 40, 50)], [*tangents, rig.randn(1, 1, 40, 50)], backend=None)
    assert_tangents_exact([push(anyattn.attention, inputs, [x.float() for x in tangents])], inputs, tangents)
    starts = rig.starts(0, 15, 40), rig.starts(0, 30, 50)

    def packed(*tensors):
        return anyattn.attention_varlen(*(x[0].transpose(0, 1) for x in tensors), *starts).transpose(0, 1)[None]

    assert_tangents_exact([push(packed, inputs, tangents)], [*inputs, packed_mask(*inputs[:2], *starts)], tangents)


@on(MMA)
def test_a_named_back_end_says_what_it_lacks(rig):
    with pytest.raises(NotImplementedError, match="forward-mode AD at head sizes over 256"):
        check(rig, *draw(rig, 1, 1, 40, 50, 264))


@on(SLICED, HOPPER)
def test_a_tangent_whose_storage_is_too_small_is_an_error(rig):
    for which, kept, way in itertools.product(range(3), (0, 0.9), ("plain", "autocast", "three_axes")):
        tensors = [x[0] if way == "three_axes" else x for x in rig.inputs(1, 2, 30, 30)]
        tensors = [x.to(torch.float32 if way == "autocast" else x.dtype).clone() for x in tensors]
        tangent = torch.ones_like(tensors[which])
        with forward_ad.dual_level(), torch.autocast(rig.device, rig.dtype, enabled=way == "autocast"):
            tensors[which] = forward_ad.make_dual(tensors[which], tangent)
            tangent.untyped_storage().resize_(int(tangent.nbytes * kept))
            with pytest.raises(RuntimeError, match=r"tangent needs \d+ bytes of storage .* freed or resized"):
                anyattn.attention(*tensors, backend=rig.backend)

    def free_and_attend(*tensors):
        tangents[1].untyped_storage().resize_(0)
        return anyattn.attention(*tensors, backend=rig.backend)

    inputs, tangents = draw(rig, 1, 2, 30, 30)
    with pytest.raises(RuntimeError, match="freed or resized"):
        push(free_and_attend, inputs, tangents)


@on(SLICED)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_short_way_under_torch_func_changes_nothing(rig, mode, monkeypatch):
    """Some inputs come from outside the transform, and the mask is an inference tensor."""
    (query, key, value), tangents = draw(rig, 1, 2, 9, 11)
    with torch.inference_mode():
        mask = rig.keep(11)

    def results(mask):
        leaves = [x.detach().requires_grad_(mode is not torch.inference_mode) for x in (query, key, value)]
        with mode():
            attend = functools.partial(anyattn.attention, attn_mask=mask)
            pair = torch.func.jvp(lambda x: attend(x, leaves[1], leaves[2] * 1), (leaves[0],), (tangents[0],))
            still = torch.func.jvp(lambda x: attend(*leaves) * x, (leaves[0],), (tangents[0],))
        return pair, still, torch.autograd.grad(sum(pair).sum(), leaves) if mode is torch.enable_grad else ()

    found = results(mask)
    monkeypatch.setattr("anyattn._attention.function.lone_jvp", lambda: None)
    torch.testing.assert_close(found, results(mask.clone()), rtol=0, atol=0)


@on(SLICED, HOPPER)
@pytest.mark.parametrize("way", ["plain", "dual", "dual_level", "keeping"])
def test_no_output_outlives_a_checkpointed_step(rig, way, monkeypatch):
    """The recomputation stops by an exception, while attention saves its tensors."""
    (inputs, tangents), mask, storages = draw(rig, 1, 2, 30, 30), rig.keep(30), []
    run_forward = passes.run_forward

    def watched(*given, **options):
        results = run_forward(*given, **options)
        storages.append(weakref.ref(results[0].untyped_storage()))
        return results

    def step():
        leaves = [x.detach().requires_grad_() for x in inputs]
        with forward_ad.dual_level() if way.startswith("dual") else contextlib.nullcontext():
            if way == "dual":
                attend(*map(forward_ad.make_dual, leaves, tangents)).sum().backward()
            else:
                checkpoint(attend, *leaves, use_reentrant=False).sum().backward()

    attend = functools.partial(anyattn.attention, attn_mask=mask)
    monkeypatch.setattr(passes, "run_forward", watched)
    with anyattn.keep_attention() if way == "keeping" else contextlib.ExitStack() as undo:
        step()  # a first call's imports leave cycles of their own
        storages.clear()
        gc.disable()
        undo.callback(gc.enable)
        step()
        assert storages and not any(storage() is not None for storage in storages)
