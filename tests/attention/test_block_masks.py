"""FlexAttention's BlockMask as attn_mask."""

import random

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._attention import blocks, mask_mod, sliced
from anyattn._attention.explain import explain_for
from block_masks import dense_of, make_mask, random_mask
from exactness import assert_exact, plain_attention, run_both_ways
from rigs import ALL_CPUS, CPU, CPU_INT8, HOPPER, MMA, SLICED, SLICED_GPU, Rig, needs_vnni, on

BOTH = on(CPU, SLICED, HOPPER, SLICED_GPU)
CPU_BFLOAT16 = Rig("cpu", "cpu", torch.bfloat16)


def check(rig, inputs, mask, dense, attention=anyattn.attention, **options):
    return rig.check(*inputs, dense, attend=lambda q, k, v, _, **given: attention(q, k, v, mask, **given), **options)


@on(*ALL_CPUS, SLICED_GPU)
def test_random_patterns(rig):
    draw = random.Random(str(rig))
    for size in (64, 64), (128, 128), (draw.choice((1, 7, 32, 48, 100, 192)), draw.choice((3, 16, 33, 96, 160, 1000))):
        lengths = draw.randint(130, 290), draw.randint(130, 290)
        lists, elements = ((draw.choice((1, 2)), draw.choice((1, 2))) for _ in range(2))
        mask, dense = random_mask(lists, lengths, size, draw.choice((None, elements, elements)), rig.device)
        inputs = rig.inputs(2, 2, *lengths, 16, value_size=24, kv_heads=draw.choice((1, 2)))
        check(rig, inputs, mask, dense, enable_gqa=True, lse_gradient=True)


@on(CPU, SLICED, SLICED_GPU, in_turn=(HOPPER, MMA))
@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"window": (70, 9)}, {"dropout_p": 0.3}, {"softcap": 2.0}, {"centre_keys": True}]
)
def test_with_other_options(rig, options):
    check(
        rig, rig.inputs(2, 2, 150, 200, 16), *random_mask((2, 1), (150, 200), (32, 64), (1, 2), rig.device), **options
    )


@needs_vnni
def test_8_bits_when_they_are_named():
    inputs, (mask, dense) = CPU_INT8.inputs(1, 2, 400, 500), random_mask((1, 2), (400, 500), (64, 64), (1, 1))
    check(CPU_INT8, inputs, mask, dense)
    assert anyattn.explain(*inputs, mask, precision="int8").precision == "exact"


@BOTH
@pytest.mark.parametrize("traced", [False, True])
def test_where_the_counts_cannot_be_read(rig, traced, monkeypatch):
    """As on a GPU, and in several steps and slices."""
    monkeypatch.setattr(blocks, "_has_kernel", lambda _: traced)
    monkeypatch.setattr(blocks, "is_eager", lambda _: False)
    monkeypatch.setattr(mask_mod, "_CPU_SCORES", 5000)
    monkeypatch.setattr(sliced, "CPU_SCORES", 5000)
    inputs, (mask, dense) = rig.inputs(2, 3, 90, 130, 8), random_mask((1, 3), (90, 130), (20, 40), (2, 1), rig.device)
    check(rig, inputs, mask, dense)
    mask.kv_indices, mask.kv_num_blocks = mask.kv_indices[..., :1], mask.kv_num_blocks.clamp(max=1)
    check(rig, inputs, mask, dense_of(mask, 2, 3))  # a tile for each entry takes less room than one for each block


def test_preparing_and_slicing_read_no_value():
    mask = random_mask((1, 2), (90, 130), (32, 32))[0].to("meta")
    mask.mask_mod = lambda sample, head, query, key: query >= key + sample
    query, key = (torch.empty(2, 2, tokens, 8, device="meta", requires_grad=True) for tokens in (90, 130))
    anyattn.attention(query, key, key, mask).sum().backward()
    assert key.grad.shape == key.shape


@pytest.mark.parametrize("threads", [3, 8])
def test_threads_give_the_same_bits_in_every_run(threads):
    inputs, (mask, dense) = CPU.inputs(1, 2, 100, 700, 8, kv_heads=1), random_mask((1, 2), (100, 700), (32, 64), (1, 1))
    before, grad_output = torch.get_num_threads(), CPU.randn(1, 2, 100, 8)
    torch.set_num_threads(threads)
    try:
        runs = [check(CPU, inputs, mask, dense, enable_gqa=True, grad_output=grad_output) for _ in range(2)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


@on(CPU_BFLOAT16, HOPPER, MMA)
@pytest.mark.parametrize("hidden", [1e3, float("nan")])
def test_an_offset_in_the_keys_costs_no_accuracy(rig, hidden):
    """The centre must come from the visible keys alone."""
    query, key, value = rig.inputs(1, 2, 256, 512)
    mask = create_block_mask(lambda b, h, query, key: key < 200, None, None, 256, 512, rig.device, 64)
    key, grad_output = key + 30, rig.randn(1, 2, 256, 64)
    visible = (tensor.double() for tensor in (query, key[:, :, :200], value[:, :, :200], grad_output))
    wanted = run_both_ways(*visible, attend=lambda *inputs: plain_attention(*inputs)[0])["grad_query"]
    key[:, :, 200:] = hidden
    error = run_both_ways(
        query, key, value, grad_output, attend=lambda *x: anyattn.attention(*x[:3], mask, **rig.options)
    )
    assert (error["grad_query"] - wanted).norm() < 0.005 * wanted.norm()


def test_mask_mod_runs_on_the_partial_blocks_only_and_once_for_all_heads():
    mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, 256, 256, "cpu", 64)
    call = anyattn._attention.first_call(*CPU.inputs(2, 3, 256, 256, 8), mask)
    assert call.tiles.shape == (4, 64, 2)


@BOTH
def test_the_mask_may_change_between_calls_and_before_the_backward(rig):
    inputs, limit = rig.inputs(1, 1, 64, 64, 8), torch.tensor(40, device=rig.device)
    mask = create_block_mask(lambda b, h, query, key: key < limit, None, None, 64, 64, rig.device, 32)

    def attend(*arguments, **options):
        results = anyattn.attention(*arguments, **options)
        limit.data.add_(10)
        return results

    for seen in 40, 50:
        check(rig, inputs, mask, torch.arange(64, device=rig.device)[None] < seen, attend, lse_gradient=True)

    def attend_and_clear(*arguments, **options):
        results = anyattn.attention(*arguments, **options)
        mask.kv_num_blocks.zero_(), mask.full_kv_num_blocks.zero_()
        return results

    check(rig, inputs, mask, torch.arange(64, device=rig.device)[None] < 60, attend_and_clear, lse_gradient=True)


@BOTH
def test_lists_as_programs_hand_them_over(rig):
    inputs, chosen = rig.inputs(2, 2, 70, 70, 8), torch.eye(3, dtype=torch.bool, device=rig.device)
    dense = torch.arange(70, device=rig.device) // 32
    dense = dense[:, None] == dense
    mask = make_mask(chosen, None, (32, 32), (70, 70))  # two axes, and no full blocks
    check(rig, inputs, mask, dense)
    mask.kv_indices, mask.kv_num_blocks = mask.kv_indices[:, :1].long().repeat(1, 2), mask.kv_num_blocks.long() * 2
    check(rig, [inputs[0], inputs[1][:1], inputs[2][:1, :1]], mask, dense)  # each block twice
    mask.kv_num_blocks.zero_()
    check(rig, inputs, mask, dense & False)


@on(CPU, SLICED)
@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (2, 2, 0, 5), (2, 2, 5, 0)])
def test_empty_axes(rig, shape):
    mask, _ = random_mask((1, 1), (5, 5), (4, 4), (1, 1))
    rows = -(-shape[2] // 4)
    mask.seq_lengths, mask.full_kv_num_blocks, mask.full_kv_indices = shape[2:], None, None
    mask.kv_num_blocks, mask.kv_indices = mask.kv_num_blocks[..., :rows] * 0, mask.kv_indices[:, :, :rows]
    output = anyattn.attention(*rig.inputs(*shape, 8), mask, backend=rig.backend)
    assert output.shape == (*shape[:3], 8) and not output.any()


@on(CPU, SLICED)
@pytest.mark.parametrize("side", ["kv", "full_kv"])
@pytest.mark.parametrize(("count", "index"), [(-1, 0), (4, 0), (2**31 - 1, 0), (1, -1), (1, 3), (1, 2**32)])
def test_lists_out_of_range_are_refused(rig, side, count, index):
    mask, _ = random_mask((1, 1), (70, 70), (32, 32), (1, 1))
    getattr(mask, f"{side}_num_blocks")[0, 0, 2] = count
    setattr(mask, f"{side}_indices", torch.full((1, 1, 3, 3), index))
    with pytest.raises(ValueError, match=r"of the block mask (counts|lists)"):
        anyattn.attention(*rig.inputs(1, 1, 70, 70, 8), mask, backend=rig.backend)


def test_slices_ignore_entries_out_of_range():
    """On a GPU nothing refuses them."""
    mask = make_mask(torch.eye(2, dtype=torch.bool), None, (4, 4), (8, 8), lambda b, h, query, key: key >= 0)
    mask.kv_num_blocks, mask.kv_indices = torch.tensor([9, -1]), torch.tensor([[-3, 1, 2], [0, 0, 0]])
    call = anyattn._attention.first_call(*CPU.inputs(1, 1, 8, 8, 8), mask)
    hidden = blocks.outside_blocks(call, (slice(0, 1), slice(0, 1), slice(0, 8)), slice(0, 8))
    assert not hidden[..., :4, 4:].any() and hidden.sum() == 48


def test_a_mask_for_another_call_is_refused():
    mask, _ = random_mask((2, 3), (70, 50), (32, 32))
    for inputs, message in [
        (CPU.inputs(2, 3, 70, 51, 8), r"is for \(70, 50\) queries and keys"),
        (CPU.inputs(2, 2, 70, 50, 8), r"rows of blocks\) is \(2, 2, 3\)"),
        ([tensor[0] for tensor in CPU.inputs(2, 3, 70, 50, 8)], "must be .batch, heads"),
        ([tensor.to("meta") for tensor in CPU.inputs(2, 3, 70, 50, 8)], "is on cpu but query is on meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            anyattn.attention(*inputs, mask)


def test_plans():
    inputs, (mask, _) = CPU_BFLOAT16.inputs(1, 1, 70, 70), random_mask((1, 1), (70, 70), (64, 64))
    assert "64 queries by 64 keys, in the listed blocks only" in str(anyattn.explain(*inputs, mask))
    assert [explain_for(card, *inputs, mask).backend for card in (90, 86)] == ["hopper", "mma"]
    with pytest.raises(NotImplementedError, match="it takes no block mask"):
        anyattn.attention(*inputs, mask, backend="vendor")


@on(CPU, HOPPER)
def test_compiled_masks_may_change(rig):
    torch.compiler.reset()
    compiled = torch.compile(anyattn.attention, backend="aot_eager", fullgraph=True)
    inputs, grad_output = rig.inputs(2, 2, 70, 90, 8), rig.randn(2, 2, 70, 8)
    for _ in range(2):
        mask, dense = random_mask((1, 1), (70, 90), (32, 32), (2, 1), rig.device)
        results = run_both_ways(*inputs, grad_output, attend=lambda *x, mask=mask: compiled(*x[:3], mask))
        assert_exact(results, (*inputs, dense), grad_output)


def test_transforms_checkpoints_and_the_audit():
    (query, key, value), (mask, dense) = CPU.inputs(2, 2, 40, 50, 8), random_mask((2, 1), (40, 50), (16, 16), (1, 2))

    def results(attend):
        leaf = query.clone().requires_grad_()
        with anyattn.keep_attention():
            output = checkpoint(attend, leaf, use_reentrant=False)
        return (
            torch.autograd.grad(output.square().sum(), leaf),
            torch.func.jvp(attend, (query,), (query.flip(0),)),
            torch.vmap(torch.func.grad(lambda x: attend(x).square().sum()))(torch.stack((query, -query))),
        )

    ours = results(lambda x: anyattn.attention(x, key, value, mask))
    wanted = results(lambda x: anyattn.attention(x.double(), key.double(), value.double(), dense).float())
    torch.testing.assert_close(ours, wanted, atol=2e-5, rtol=1e-4)
    with anyattn.audit() as audit:
        anyattn.attention(query, key, value, mask)
    assert max(audit.layers[0].errors["exact"]) < 0.01
