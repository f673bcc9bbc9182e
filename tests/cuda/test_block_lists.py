"""Block masks on the GPU kernels. tests/attention/test_block_masks.py has what all back ends share."""

import re

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import anyattn
from anyattn import sparse
from anyattn._attention.explain import compile_for, explain_for
from block_masks import make_mask, random_mask, spread
from eight_bits import assert_within, draw
from exactness import assert_exact, run_both_ways
from rigs import HOPPER, HOPPER_FLOAT16, HOPPER_INT8, MMA, MMA_FLOAT32, MMA_INT8, T4, mma, on


def check(rig, inputs, mask, dense, **options):
    def attend(query, key, value, _, **given):
        return anyattn.attention(query, key, value, mask, **given)

    return rig.check(*inputs, dense, attend=attend, **options)


def stand_ins(head_size, size, dtype=torch.bfloat16, elements=None):
    query = torch.empty(1, 2, 600, head_size, dtype=dtype, requires_grad=True)
    return query, query, query, random_mask((1, 1), (600, 600), size, elements)[0]


@pytest.mark.parametrize("architecture", [75, 80, 86, 90, 120])
@pytest.mark.parametrize("size", [(64, 64), (128, 128), (64, 128), (128, 64)])
def test_tiles_divide_blocks_of_64_and_128(architecture, size):
    for head_size in 40, 72, 128, 160, 256, 512:
        for dtype in torch.float16, torch.float32:
            plan = str(explain_for(architecture, *stand_ins(head_size, size, dtype)))
            tiles = re.findall(r"tiles of (\d+) queries x (\d+) keys", plan)
            assert len(tiles) == 2 and all(size[0] % int(q) == 0 and size[1] % int(k) == 0 for q, k in tiles), plan


@pytest.mark.parametrize("size", [64, 128])
def test_partial_blocks_do_not_serialise_the_products(size):
    report = compile_for(90, *stand_ins(size, (size, size), elements=(1, 1)))
    assert "anyattn_map_blocks" in report and not re.search(r"C75\d\d", report), report


@on(HOPPER, MMA)
@pytest.mark.parametrize("side", [64, 128])
@pytest.mark.parametrize("elements", [None, (1, 1)], ids=["whole", "partial"])
def test_more_work_tiles_than_blocks(rig, side, elements):
    mask, dense = random_mask((2, 12), (1100, 1290), (side, side), elements, rig.device)
    check(rig, rig.inputs(2, 12, 1100, 1290, 128), mask, dense)


@on(in_turn=(HOPPER, HOPPER_FLOAT16, HOPPER, T4, MMA_FLOAT32, mma(torch.bfloat16, 86), MMA_FLOAT32))
@pytest.mark.parametrize(
    ("head_size", "size"),
    [
        (256, (64, 64)),
        (72, (64, 128)),
        (160, (128, 64)),
        (64, (64, 64)),
        (64, (128, 128)),
        (264, (64, 64)),
        (136, (9, 70)),
    ],
)
def test_other_heads_and_cards(rig, head_size, size):
    check(rig, rig.inputs(1, 2, 400, 530, head_size), *random_mask((1, 2), (400, 530), size, (1, 1), rig.device))


@on(HOPPER)
@pytest.mark.parametrize(
    ("head_size", "elements", "options"),
    [(64, None, {}), (64, (1, 1), {"deterministic": True}), (40, (1, 1), {"is_causal": True})],
)
def test_two_blocks_of_the_backward_share_a_multiprocessor(rig, head_size, elements, options):
    inputs = rig.inputs(2, 12, 1100, 1290, head_size, kv_heads=4 if options else 12)
    inputs[1] += 10 * torch.randn_like(inputs[1][:, :, :1])
    mask, dense = random_mask((2, 12), (1100, 1290), (64, 64), elements, rig.device)
    check(rig, inputs, mask, dense, enable_gqa=True, lse_gradient=True, **options)


@on(HOPPER)
@pytest.mark.parametrize(("head_size", "options"), [(64, {"dropout_p": 0.2}), (72, {}), (96, {})])
def test_blocks_of_64_where_the_backward_is_not_paired(rig, head_size, options):
    mask, dense = random_mask((1, 2), (400, 530), (64, 64), (1, 1), rig.device)
    check(rig, rig.inputs(1, 2, 400, 530, head_size), mask, dense, **options)


@on(HOPPER)
@pytest.mark.parametrize(("head_size", "value_size"), [(72, 72), (136, 24), (67, 88)])
@pytest.mark.parametrize("tokens_first", [False, True])
def test_long_calls_copy_their_rows_onto_sectors(rig, head_size, value_size, tokens_first):
    inputs = rig.inputs(1, 2, 8200, 8300, head_size, value_size=value_size, kv_heads=2 if tokens_first else 1)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) if tokens_first else x.contiguous() for x in inputs]
    check(rig, inputs, *random_mask((1, 2), (8200, 8300), (64, 64), None, rig.device), enable_gqa=True)


@on(HOPPER, MMA)
def test_any_block_size(rig):
    for size in (1, 1), (7, 33), (100, 3), (48, 100), (192, 160), (16, 96):
        mask, dense = random_mask((1, 2), (300, 333), size, (2, 1), rig.device)
        check(rig, rig.inputs(2, 2, 300, 333, 128), mask, dense)
    check(rig, rig.inputs(2, 2, 300, 333, 128), *random_mask((2, 1), (300, 333), (48, 100), None, rig.device))


@on(HOPPER, MMA)
def test_deterministic_mode_with_grouped_heads(rig):
    mask, dense = random_mask((1, 8), (1000, 1500), (128, 128), (1, 1), rig.device)
    inputs, options = rig.inputs(1, 8, 1000, 1500, kv_heads=2), {"enable_gqa": True, "deterministic": True}
    runs = [check(rig, inputs, mask, dense, grad_output=inputs[0].flip(2), **options) for _ in range(3)]
    assert all(torch.equal(runs[0][name], run[name]) for run in runs for name in run)


@on(HOPPER)
def test_few_queries_split_their_keys(rig):
    inputs = rig.inputs(1, 4, 3, 3000, kv_heads=1)
    mask, dense = random_mask((1, 4), (3, 3000), (128, 128), None, rig.device)
    assert "the keys are split" in str(anyattn.explain(*inputs, mask, enable_gqa=True))
    check(rig, inputs, mask, dense, enable_gqa=True)


@on(HOPPER_INT8, MMA_INT8)
@pytest.mark.parametrize(
    ("head_size", "size", "elements"),
    [
        (64, (64, 64), (1, 1)),
        (128, (128, 128), None),
        (128, (128, 128), (2, 1)),
        (128, (64, 64), None),
        (72, (48, 100), (1, 1)),
    ],
)
def test_8_bits(rig, head_size, size, elements):
    """With grouped heads and more work tiles than blocks. Sampling has kernels of its own."""
    inputs = rig.inputs(2, 12, 900, 1100, head_size, kv_heads=4)
    mask, dense = random_mask((2, 12), (900, 1100), size, elements, rig.device)
    check(rig, inputs, mask, dense, enable_gqa=True)
    output, lse = anyattn.attention(*inputs, mask, enable_gqa=True, return_lse=True, **rig.options)
    assert_within({"output": output, "lse": lse}, (*inputs, dense), precision="int8", enable_gqa=True)
    assert set(anyattn.stats()) == {(rig.backend, "int8")}


@on(HOPPER_INT8, MMA_INT8)
@pytest.mark.parametrize("hidden", [1e3, float("nan")])
@pytest.mark.parametrize("visible", [256, 300])
def test_8_bits_take_no_centre_or_scale_from_hidden_keys(rig, hidden, visible):
    *inputs, _ = draw(rig, "offset", 1, 2, 400, 700, 128)
    mask = create_block_mask(lambda b, h, query, key: key < visible, None, None, 400, 700, rig.device)
    seen = inputs[0], *(tensor[:, :, :visible] for tensor in inputs[1:])
    inputs[1][:, :, visible:] = hidden
    output = anyattn.attention(*inputs, mask, **rig.options)
    assert_within({"output": output}, (*seen, None), precision="int8", kind="offset")


@on(HOPPER, MMA)
def test_entries_out_of_range_list_nothing(rig):
    chosen = torch.eye(4, dtype=torch.bool, device=rig.device)
    mask = make_mask(chosen, chosen, (64, 64), (256, 256), lambda sample, head, query, key: key >= 0)
    indices = torch.tensor([[4, -1, 2**31 - 1, -(2**31)]] * 4, dtype=torch.int32, device=rig.device)
    mask.kv_indices, mask.full_kv_indices = indices.where(~chosen, chosen.int().argmax(1).int()), indices
    mask.kv_num_blocks = mask.full_kv_num_blocks = indices.new_tensor([2**31 - 1, 5, -3, 4])
    chosen[2] = False
    check(rig, rig.inputs(1, 2, 256, 256, 128), mask, spread(chosen, (64, 64), (256, 256)))


@on(HOPPER)
def test_a_graph_follows_its_lists_and_what_mask_mod_captures(rig):
    inputs, grad_output = rig.inputs(1, 2, 2100, 2100, 128), rig.randn(1, 2, 2100, 128)
    positions, shift = torch.arange(2100, device=rig.device), torch.zeros((), dtype=torch.int64, device=rig.device)

    def mask_mod(sample, head, query, key):
        return (query + shift) % 3 != key % 3

    def run():
        mask = sparse.top_k(*inputs[:2], 5, block_size=128)
        mask.kv_num_blocks, mask.kv_indices = mask.full_kv_num_blocks, mask.full_kv_indices
        mask.full_kv_num_blocks, mask.full_kv_indices, mask.mask_mod = None, None, mask_mod
        return mask, run_both_ways(*inputs, grad_output, attend=lambda *x: anyattn.attention(*x[:3], mask))

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mask, results = run()
    for _ in range(2):
        inputs[0].normal_(), shift.add_(1)
        graph.replay()
        dense = spread(mask.to_dense().bool(), (128, 128), (2100, 2100)) & mask_mod(0, 0, positions[:, None], positions)
        assert_exact(results, (*inputs, dense), grad_output)


@on(HOPPER)
def test_no_call_waits_and_a_builder_serves_a_graph(rig):
    inputs, grad_output = rig.inputs(1, 2, 2100, 2100, 128), rig.randn(1, 2, 2100, 128)
    mask, positions = sparse.causal_frames(7, 300, device=rig.device), torch.arange(2100, device=rig.device) // 300
    captured, dense = random_mask((1, 2), (2100, 2100), (128, 128), (1, 1), rig.device)

    def run(mask):
        return run_both_ways(*inputs, grad_output, attend=lambda *x: anyattn.attention(*x[:3], mask))

    torch.cuda.set_sync_debug_mode("error")
    try:
        run(sparse.top_p(*inputs[:2], 0.3, block_size=128, always=mask))
        *_, eager = run(mask), run(captured), run(captured)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_exact(eager, (*inputs, dense), grad_output)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(mask)
    graph.replay()
    assert_exact(results, (*inputs, positions[:, None] >= positions), grad_output)
