"""A `mask_mod` that is traced and run by a kernel, against torch's own answers."""

import functools
import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import and_masks, or_masks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import anyattn
from anyattn import _native
from anyattn._attention import blocks, first_call, mask_program
from anyattn._attention.mask_program import Operation
from anyattn._attention.mask_trace import trace
from block_masks import dense_of, make_mask
from exactness import assert_exact, run_both_ways
from rigs import CPU, HOPPER, MMA, SLICED, SLICED_GPU, on

TOKENS = 150


class Captured:
    def __init__(self, device):
        def draw(low, high, *shape, dtype=torch.int64):
            return torch.randint(low, high, shape, device=device).to(dtype)

        self.ids, self.limit, self.on_cpu = draw(0, 5, TOKENS), draw(40, 90), torch.tensor(60, dtype=torch.int32)
        self.starts, self.sees = draw(0, TOKENS, 5).sort().values, draw(0, 2, 5, 5, dtype=torch.bool)
        self.dense = draw(0, 2, 3, TOKENS, 2, 2 * TOKENS, dtype=torch.bool)[..., 1::2].permute(2, 0, 3, 1)
        self.places, self.reach = draw(0, 6, TOKENS, 3, dtype=torch.int32), draw(9, 70, 3, dtype=torch.int16)
        self.bytes, self.signed = draw(0, 256, TOKENS, dtype=torch.uint8), draw(-128, 128, TOKENS, dtype=torch.int8)
        self.real = torch.randn(TOKENS, device=device)
        self.double, self.half, self.brain = self.real.double(), self.real.half(), self.real.bfloat16()
        self.holes = self.real.where(self.ids > 0, torch.nan)


def neighbourhood(t, b, h, q, k):
    def near(query, key, size, width):
        start = torch.clamp(query - width // 2, 0, size - width)
        return (key >= start) & (key < start + width)

    return near(q // 30, k // 30, 5, 3) & near(q % 30 // 6, k % 30 // 6, 5, 3) & near(q % 6, k % 6, 6, 4)


def in_place(t, b, h, q, k):
    distance = same = q - k
    distance *= 3
    narrow = t.signed[k]
    narrow += k
    keep = same % 7 > 2
    keep &= narrow > 0
    return keep


def unpacked(t, b, h, q, k):
    (frame, y, x), key = t.places[q], t.places[k, :]
    return (frame >= key[0]) & (y != key[..., 1]) | (x == key.unbind(-1)[-1])


def viewed(t, b, h, q, k):
    tile = k // 25
    view = tile.unsqueeze(-1)
    tile -= 1
    return (t.places[q] == view).any(dim=-1)


def combined(t, b, h, q, k):
    either = or_masks(lambda b, h, q, k: q >= k, lambda b, h, q, k: k < t.limit)
    return and_masks(either, lambda b, h, q, k: t.ids[k] > 0)(b, h, q, k)


TRACED = {
    "window": lambda t, b, h, q, k: abs(q - k) <= 20,
    "queries": lambda t, b, h, q, k: q % 3 == 0,
    "keys": lambda t, b, h, q, k: (t.limit > k) ^ (k < t.on_cpu),
    "samples": lambda t, b, h, q, k: b != h,
    "constant": lambda t, b, h, q, k: t.sees[1, 2] | ~t.sees[1, 2],
    "documents": lambda t, b, h, q, k: t.sees[t.ids[q], t.ids[k]] & (q - t.starts[t.ids[q]] >= k - t.starts[-4]),
    "dense": lambda t, b, h, q, k: t.dense[b, h, q, k],
    "chained": lambda t, b, h, q, k: t.dense[b][-1][q - k, -1 - q] | ((q - k).abs() < t.reach[h]),
    "rounding": lambda t, b, h, q, k: ((q - k) // -7 + q % -5 + (k - q).fmod(4) + 900 // (k + 1) + -99 % (q + 1)) & 1,
    "div": lambda t, b, h, q, k: torch.div(q - k, 9, rounding_mode="floor") == (q - k).div(9, rounding_mode="trunc"),
    "bits": lambda t, b, h, q, k: (~q << k % 70 ^ -k >> q % 70 ^ t.bytes[q] >> t.bytes[k] % 9 | 2 << k % 3) % 3 > 0,
    "narrow": lambda t, b, h, q, k: ~t.bytes[q] * t.bytes[k] - 9 > (-t.signed[q] * t.signed[k]).abs() + q.short() // 3,
    "wide": lambda t, b, h, q, k: (q * 2**40 + k * 6364136223846793005) // 2**33 % 5 < (q * k * 99991).int() % 7,
    "logic": lambda t, b, h, q, k: torch.logical_xor(q % 3, k % 2).logical_or(t.ids[k].logical_not()) + (q > 140),
    "where": lambda t, b, h, q, k: torch.where(k < 70, q, 0.5 * k) > q.where(q > k, -k) + torch.where(q > 9, 1, 40),
    "extremes": lambda t, b, h, q, k: torch.min(q, t.limit).maximum(k // 2) > k.clamp(min=t.limit).clamp_max(99) - 40,
    "made": lambda t, b, h, q, k: torch.ones_like(q, dtype=torch.bool) & (q.new_full((), 50) < k.to(q.device).clone()),
    "circle": lambda t, b, h, q, k: ((q // 9 - k // 9) ** 2 + (q % 9 - k % 9).square()).sqrt() <= 5,
    "reals": lambda t, b, h, q, k: (t.real[q] * t.real[k] + 0.3).floor().long() == (k / 64 - 4 / (q + 1)).ceil() - 2,
    "radial": lambda t, b, h, q, k: ((q - k).abs() + 1).log2().floor() < (t.real[q] / (t.real[k].abs() + 1)).exp() * 4,
    "precisions": lambda t, b, h, q, k: (t.double[q] * 0.1 > t.real[k]) ^ (t.half[q] > 0.5) ^ (t.brain[k].float() < 1),
    "nans": lambda t, b, h, q, k: (torch.minimum(t.holes[q], t.holes[k]) <= 0) | (t.holes[q].clamp(0, 1) != t.holes[q]),
    "vectors": lambda t, b, h, q, k: ((t.places[q] - t.places[k]).abs() <= 3).all() & (t.places[k].max() > 3),
    "long": lambda t, b, h, q, k: sum((q + step) % 7 == k % 9 for step in range(15)) % 2 == 0,
    "sums": lambda t, b, h, q, k: ((q >= t.starts).sum() == (t.starts <= k).sum(-1)) | (t.places[q] == k).any(),
    **{function.__name__: function for function in (neighbourhood, in_place, unpacked, viewed, combined)},
}  # fmt: skip
LEFT_TO_TORCH = {
    "function": lambda t, b, h, q, k: (q * k).sin() > 0,
    "option": lambda t, b, h, q, k: q.add(k, alpha=2) % 5 == 0,
    "half": lambda t, b, h, q, k: t.brain[q] * t.brain[k] > 0.5,
    "inexact half": lambda t, b, h, q, k: t.half[k] > 0.1,
    "float remainder": lambda t, b, h, q, k: (q + k) % 2.5 < 1,
    "long vector": lambda t, b, h, q, k: (t.ids == q).sum() > k // 5,
    "column": lambda t, b, h, q, k: t.places[q, 1:].sum() > k // 20,
}


def partial_mask(rig, mask_mod, lists=(1, 1), size=(64, 48), share=0.8):
    chosen = rig.keep(*lists, -(-TOKENS // size[0]), -(-TOKENS // size[1]), share=share)
    return make_mask(chosen, None, size, (TOKENS, TOKENS), mask_mod)


def shown(rig, mask):
    """What the call's lists and tiles show."""
    call = first_call(*rig.inputs(2, 3, TOKENS, TOKENS, 8), mask)
    hidden = blocks.outside_blocks(call, (slice(0, 2), slice(0, 3), slice(0, TOKENS)), slice(0, TOKENS))
    return ~hidden.expand(2, 3, TOKENS, TOKENS)


def of_name(name, device):
    captured, function = Captured(device), (TRACED | LEFT_TO_TORCH)[name]
    return lambda b, h, q, k: function(captured, b, h, q, k)


@on(CPU, HOPPER)
@pytest.mark.parametrize("name", [*TRACED, *LEFT_TO_TORCH])
def test_tiles_hold_what_torch_computes(rig, name, monkeypatch):
    mask = partial_mask(rig, of_name(name, rig.device))
    if name in TRACED and (name != "radial" or rig.device == "cuda"):
        monkeypatch.delattr(blocks, "_run_in_torch")
    else:
        assert trace(mask.mask_mod, mask.kv_indices.device) is None
    wanted = dense_of(mask, 2, 3).bool()
    assert wanted.any() and torch.equal(shown(rig, mask), wanted)


@on(CPU, HOPPER)
def test_a_division_by_a_number_rounds_as_in_torch(rig):
    mask = partial_mask(rig, lambda b, h, q, k: (q * 150 + k) / 49 * 49 == q * 150 + k)
    assert torch.equal(shown(rig, mask), dense_of(mask, 2, 3))


@on(CPU, HOPPER)
@pytest.mark.parametrize("size", [(1, 1), (7, 33), (100, 3), (128, 128), (200, 200)])
def test_any_lists_and_blocks(rig, size, monkeypatch):
    monkeypatch.delattr(blocks, "_run_in_torch")
    for name, lists in ("dense", (1, 1)), ("dense", (2, 3)), ("documents", (1, 3)), ("chained", (2, 1)):
        mask = partial_mask(rig, of_name(name, rig.device), lists, size, 0.8 if min(size) > 1 else 0.02)
        assert torch.equal(shown(rig, mask), dense_of(mask, 2, 3))
        mask.kv_indices, mask.kv_num_blocks = mask.kv_indices[..., :1], mask.kv_num_blocks.clamp(max=1)
        assert torch.equal(shown(rig, mask), dense_of(mask, 2, 3))


@on(HOPPER)
def test_samples_and_heads_share_tiles_unless_it_reads_them(rig):
    for name, count in ("combined", 12), ("chained", 72):
        mask = partial_mask(rig, of_name(name, rig.device), (1, 3))
        assert len(first_call(*rig.inputs(2, 3, TOKENS, TOKENS, 8), mask).tiles) == count


def test_the_cpu_refuses_an_index_out_of_range_and_a_division_by_zero():
    ids = torch.arange(TOKENS)
    with pytest.raises(IndexError, match="index 150 is out of bounds"):
        shown(CPU, partial_mask(CPU, lambda b, h, q, k: ids[q + 1] > k, share=1))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        shown(CPU, partial_mask(CPU, lambda b, h, q, k: q // (k - 7) > 1, share=1))


@on(HOPPER)
def test_indices_out_of_range_are_clamped(rig):
    table = rig.keep(9, 9, share=0.5)[2:7, 2:7]
    mask = partial_mask(rig, lambda b, h, q, k: table[(q - 70) * 2**40, k - 70])
    found = shown(rig, mask)
    mask.mask_mod = lambda b, h, q, k: table[(q > 70) * 4, (k - 70).clamp(-5, 4)]
    assert torch.equal(found, dense_of(mask, 2, 3))


@on(HOPPER)
def test_a_program_too_long_for_the_kernel_runs_in_torch(rig):
    mask = partial_mask(rig, lambda b, h, q, k: sum((q + step) % 7 == k % 9 for step in range(40)) % 2 == 0)
    assert len(trace(mask.mask_mod, mask.kv_indices.device).steps) > 384
    assert torch.equal(shown(rig, mask), dense_of(mask, 2, 3))


@on(CPU, HOPPER)
@pytest.mark.parametrize(
    "mask_mod", [lambda b, h, q, k: q > k or q < 3, lambda b, h, q, k: (q > k) - (q > 3), lambda b, h, q, k: q.nothing]
)
def test_a_fault_in_it_is_torchs_to_report(rig, mask_mod):
    with pytest.raises((RuntimeError, AttributeError), match=r"data-dependent|Subtraction|'Tensor' object has no"):
        shown(rig, partial_mask(rig, mask_mod))


@on(CPU, SLICED, HOPPER, MMA, SLICED_GPU)
@pytest.mark.parametrize("remade", [False, True])
def test_what_it_captures_may_change_in_any_way(rig, remade, monkeypatch):
    monkeypatch.setattr(mask_program, "_FEWEST_REMADE_BYTES", 0 if remade else 2**40)
    held = [torch.arange(TOKENS, device=rig.device).char() // 20]
    mask = partial_mask(rig, lambda b, h, q, k: held[0][q] + h >= held[0][k], size=(64, 64), share=1)
    inputs, grad_output = rig.inputs(1, 2, TOKENS, TOKENS), rig.randn(1, 2, TOKENS, 64)
    for change in (
        lambda: held[0].data.neg_(),
        lambda: setattr(held[0], "data", held[0].flip(0)),
        lambda: held.insert(0, held[0] % 2),
        lambda: held[0][:30].add_(1),
    ):

        def attend(*tensors, change=change):
            output = anyattn.attention(*tensors[:3], mask, backend=rig.backend)
            assert (output.grad_fn.saved_tensors[-1] is None) == remade
            change()
            return output

        dense = dense_of(mask, 1, 2)
        assert_exact(run_both_ways(*inputs, grad_output, attend=attend), (*inputs, dense), grad_output)


@on(CPU, HOPPER)
@pytest.mark.parametrize("remade", [False, True])
def test_a_kept_forward_serves_the_recomputation(rig, remade, monkeypatch):
    monkeypatch.setattr(mask_program, "_FEWEST_REMADE_BYTES", 0 if remade else 2**40)
    mask = partial_mask(rig, of_name("window", rig.device), size=(64, 64), share=0.5)
    inputs, grad_output = rig.inputs(1, 2, TOKENS, TOKENS), rig.randn(1, 2, TOKENS, 64)

    def attend(*tensors):
        torch.randint(99, (9, 64, 2), dtype=torch.int32, device=rig.device)  # the tiles may get this memory
        return anyattn.attention(*tensors[:3], mask)

    with anyattn.keep_attention():
        results = run_both_ways(*inputs, grad_output, attend=lambda *x: checkpoint(attend, *x, use_reentrant=False))
    assert_exact(results, (*inputs, dense_of(mask)), grad_output)
    assert sum(anyattn.stats().values()) == 1


@on(CPU, HOPPER)
@pytest.mark.parametrize("remade", [False, True])
def test_it_is_traced_under_a_selective_checkpoint(rig, remade, monkeypatch):
    monkeypatch.setattr(mask_program, "_FEWEST_REMADE_BYTES", 0 if remade else 2**40)
    monkeypatch.delattr(blocks, "_run_in_torch")
    mask = partial_mask(rig, of_name("reals", rig.device), size=(64, 64))
    inputs, grad_output = rig.inputs(1, 2, TOKENS, TOKENS), rig.randn(1, 2, TOKENS, 64)
    attention = anyattn.attention  # its first use registers the operators
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.anyattn.forward.default])

    def attend(*tensors):
        return checkpoint(attention, *tensors[:3], mask, use_reentrant=False, context_fn=contexts)

    assert_exact(run_both_ways(*inputs, grad_output, attend=attend), (*inputs, dense_of(mask)), grad_output)


def test_compiled_autograd_makes_the_tiles_again(monkeypatch):
    from torch._dynamo import compiled_autograd

    monkeypatch.setattr(mask_program, "_FEWEST_REMADE_BYTES", 0)
    inputs = [tensor.requires_grad_() for tensor in CPU.inputs(1, 2, TOKENS, TOKENS, 8)]
    for reach in 20, 50:
        ids = torch.randint(3, (TOKENS,), dtype=torch.int8)
        mask = partial_mask(CPU, lambda b, h, q, k, given=(ids, reach): (given[0][q] > given[0][k]) | (k < given[1]))
        losses = [anyattn.attention(*inputs, each).square().sum() for each in (mask, dense_of(mask))]
        with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            gradients = torch.autograd.grad(losses[0], inputs)
        torch.testing.assert_close(gradients, torch.autograd.grad(losses[1], inputs))


def test_a_recorded_graph_follows_its_inputs():
    inputs, mask = CPU.inputs(1, 2, TOKENS, TOKENS, 8), partial_mask(CPU, None)

    def attend(ids):
        mask.mask_mod = lambda b, h, q, k: ids[q] >= ids[k]
        return anyattn.attention(*inputs, mask)

    graph, ids = make_fx(attend)(torch.arange(TOKENS)), torch.randint(5, (2 * TOKENS,))[::2]
    assert torch.equal(graph(ids), attend(ids))


def test_numbers_and_addresses_are_not_compiled_in():
    def structure(reach, ids):
        program = trace(lambda b, h, q, k: ((q - k).abs() < reach) & (ids[q] == ids[k]), ids.device)
        return [step[:5] for step in program.steps]

    assert structure(0, torch.arange(9)) == structure(2**40, torch.arange(99)[5:])


@pytest.mark.parametrize(
    ("name", "architecture"), [("neighbourhood", 90), ("long", 86), ("precisions", 75), ("bits", 120)]
)
def test_the_steps_stay_in_registers(name, architecture):
    report = _native.compile_tiles(trace(of_name(name, "cpu"), torch.device("cpu")).steps, 128, architecture)
    assert "anyattn_make_tiles" in report and not re.search(r"[1-9]\d* bytes (stack|spill)|warning", report), report


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ((99, 0, 0, 0, 0, 0), "has the unknown operation 99"),
        ((Operation.KEY, -1, 0, 0, 0, 0), "has the unknown type -1"),
        ((Operation.ADD, 5, 0, 1, 0, 0), "reads step 1, which does not come before it"),
        ((Operation.SQRT, 5, 0, 0, 0, 0), "needs a floating-point type"),
        ((Operation.XOR, 8, 0, 0, 0, 0), "needs an integer type"),
        ((Operation.LOAD, 5, 0, 0, 0, torch.empty(0)), "indexes 0 elements"),
        ((Operation.LOAD, 5, 0, 0, 0, torch.empty(9)[1:]), "loads from an address that is null or not aligned"),
    ],
)
def test_bad_steps_are_refused(step, message):
    with pytest.raises(ValueError, match=f"step 1 of the mask program {message}"):
        _native.compile_tiles([(Operation.QUERY, 5, 0, 0, 0, 0), step], 128, 90)
