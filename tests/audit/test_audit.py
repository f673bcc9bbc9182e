"""`audit`."""

import functools
import math
import random

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import anyattn
from anyattn._audit import trial as _trial
from eight_bits import LIMITS, draw
from exactness import assert_exact
from rigs import CPU, CPU_INT8, HOPPER_FP8, on


class Attend(torch.nn.Module):
    def __init__(self, gain=1):
        super().__init__()
        self.gain = gain

    def forward(self, query, *arguments, **options):
        return functional.scaled_dot_product_attention(self.gain * query, *arguments, **options)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleDict({"flat": Attend(), "peaked": Attend(8)})

    def forward(self, *inputs, **options):
        return sum(layer(*inputs, **options) for layer in self.layers.values())


@on(CPU_INT8, HOPPER_FP8)
@pytest.mark.parametrize("routed", [False, True])
def test_it_tells_the_modules_apart_and_measures_each_precision(rig, routed):
    model, inputs = Model(), rig.inputs(2, 2, 333, 721, 128)
    with anyattn.enable() if routed else torch.no_grad(), anyattn.audit(model) as audit:
        model(*inputs)
    flat, peaked = audit.layers
    assert (flat.module, flat.shape, flat.calls, peaked.module) == ("layers.flat", (333, 721, 128), 1, "layers.peaked")
    assert list(flat.errors) == ["exact", "centred", "int8", *["int8_fp8"] * (rig.device == "cuda")]
    assert 0.1 < min(flat.errors["exact"]) <= max(flat.errors["exact"]) < 0.5
    for layer, kind in (flat, "normal"), (peaked, "spread_8"):
        assert all(limit / 3 < e < limit for e, limit in zip(layer.errors["int8"], LIMITS[kind].int8, strict=True))
    line = next(line for line in str(audit).splitlines() if line.startswith("layers.peaked"))
    assert f"{peaked.errors['int8'].grad_query:.1f}" in line
    assert anyattn.stats().total() == 2 * routed


@on(CPU_INT8)
def test_it_shows_accurate_gradients_and_where_8_bits_would_not_run(rig):
    with anyattn.audit() as audit:
        anyattn.attention(*draw(rig, "offset", 1, 2, 50, 721, 64)[:3])
    (layer,) = audit.layers
    assert layer.errors["centred"].grad_query < 1 and layer.errors["exact"].grad_query < 1
    assert (layer.module, layer.declined) == ("(no module)", {"int8"})
    assert "* would be no faster" in str(audit)


@pytest.mark.parametrize("wrapper", ["plain", "routed", "checkpoint", "selective_checkpoint", "autocast"])
def test_results_and_random_state_do_not_change(wrapper):
    def keep_all(*arguments, **options):
        return CheckpointPolicy.MUST_SAVE

    def step():
        torch.manual_seed(0)
        random.seed(0)
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        with anyattn.enable() if wrapper == "routed" else torch.autocast("cpu", enabled=wrapper == "autocast"):
            output = forward(*leaves, dropout_p=0.0 if wrapper == "selective_checkpoint" else 0.2)
            gradients = torch.autograd.grad(output.sum(), leaves)
        return output, *gradients, torch.rand(3), torch.tensor(random.random())

    inputs, forward = CPU.inputs(1, 2, 9, 11), Model()
    if "checkpoint" in wrapper:
        forward = functools.partial(checkpoint, forward, use_reentrant=False)
    if wrapper == "selective_checkpoint":
        contexts = functools.partial(create_selective_checkpoint_contexts, keep_all)
        forward = functools.partial(forward, context_fn=contexts)
    wanted, counted = step(), anyattn.stats(reset=True)
    with anyattn.audit() as audit:
        results = step()
    assert all(map(torch.equal, results, wanted))
    assert anyattn.stats() == counted
    (layer,) = audit.layers
    assert (layer.module, layer.errors["exact"].output > 0.05) == ("Attend", wrapper == "autocast")


def test_its_cost_is_bounded(monkeypatch):
    shapes, results = [], _trial._results
    monkeypatch.setattr(_trial, "_results", lambda call, *rest: shapes.append(call.query.shape) or results(call, *rest))
    inputs = CPU.inputs(2, 6, 2500, 5, 8)
    with anyattn.audit(samples=2) as audit:
        sampled = [anyattn.attention(*inputs) is not None and audit.layers[0].samples for _ in range(17)]
    assert sampled == [1] * 3 + [2] * 14
    assert audit.layers[0].calls == 17
    assert set(shapes) == {(1, 4, 834, 8)}


@pytest.mark.parametrize("form", ["key_mask", "dense_mask", "bias", "causal", "packed", "three_axes"])
def test_the_part_that_it_measures_keeps_the_calls_options(form):
    """Each hidden key is NaN, so a lost or misplaced mask, band or packing shows."""
    query, key, value = CPU.inputs(3, 6, 1100 if "mask" in form else 20, 30, 8, kv_heads=3)
    keep = CPU.keep(3, 3, 1, 30) if "mask" in form else torch.arange(30).view(1, 1, 1, 30) < 20
    if form != "bias":
        key = key.masked_fill(~keep.mT, math.nan)
    with anyattn.audit() as audit:
        if form == "packed":
            starts = CPU.starts(0, 7, 20)
            anyattn.attention_varlen(*(x[0].transpose(0, 1) for x in (query, key, value)), starts, starts)
        elif form == "three_axes":
            anyattn.attention(query[0], key[0], value[0], keep[0], enable_gqa=True)
        else:
            mask = keep.repeat_interleave(2, 1) if "mask" in form else None
            mask = mask & CPU.keep(1100, 30) if form == "dense_mask" else mask
            mask = CPU.randn(20, 30).requires_grad_() if form == "bias" else mask
            anyattn.attention(query, key, value, mask, is_causal=form == "causal", enable_gqa=True)
    assert 0 < max(audit.layers[0].errors["exact"]) < 1e-3


def test_it_keeps_the_worst_sample_and_shows_a_nan():
    inputs = CPU.inputs(1, 1, 9, 11)
    with anyattn.audit() as audit:
        anyattn.attention(inputs[0] * math.nan, *inputs[1:])
        for _ in range(3):
            anyattn.attention(*inputs)
    assert (audit.layers[0].samples, audit.layers[0].errors["exact"].output) == (2, math.inf)


def test_it_says_why_a_precision_is_missing(monkeypatch):
    monkeypatch.setenv("ANYATTN_CPU_TARGET", "scalar")
    with anyattn.audit() as audit, torch.inference_mode():
        Model()(*CPU.inputs(1, 1, 9, 11))
    assert list(audit.layers[0].errors) == ["exact", "centred"]
    assert "VNNI" in str(audit)


def test_a_causal_bias_keeps_its_meaning():
    inputs = CPU.inputs(1, 2, 9, 11)
    with anyattn.audit() as audit:
        output = Attend()(*inputs, causal_lower_right(9, 11))
    assert_exact({"output": output}, inputs, window=(-1, 2))
    assert audit.layers[0].calls == 1


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_calls_without_data_pass_through():
    torch.compiler.reset()
    inputs = CPU.inputs(1, 2, 9, 11)
    with anyattn.audit() as audit:
        for attend in Attend(), anyattn.attention:
            compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
            torch.testing.assert_close(compiled(*inputs), torch.vmap(attend)(*inputs))
            assert attend(*(tensor.to("meta") for tensor in inputs)).is_meta
        with pytest.raises(ValueError, match="head size"):
            anyattn.attention(inputs[0][..., :5], *inputs[1:])
    assert "No attention call" in str(audit)


def test_it_leaves_routing_as_the_block_left_it():
    original, inputs = functional.scaled_dot_product_attention, CPU.inputs(1, 1, 9, 11)
    with pytest.raises(KeyError), anyattn.audit():
        raise KeyError
    assert functional.scaled_dot_product_attention is original
    with anyattn.audit() as audit:
        with anyattn.enable():
            Attend()(*inputs)
        Attend()(*inputs)
    Attend()(*inputs)
    assert functional.scaled_dot_product_attention is original
    assert (audit.layers[0].calls, anyattn.stats().total()) == (2, 1)


def test_bad_use_names_the_cause():
    with pytest.raises(TypeError, match="model is a dict"), anyattn.audit({}):
        pass
    with pytest.raises(ValueError, match="samples is 0"), anyattn.audit(samples=0):
        pass
    with anyattn.audit(), pytest.raises(RuntimeError, match="already running"), anyattn.audit():
        pass
