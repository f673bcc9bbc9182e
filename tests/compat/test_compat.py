"""The stand-ins against float64 attention under masks written out from each package's documented rule."""

import itertools
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import pad

import anyattn
from anyattn.compat import flash_attn, sageattention
from anyattn.compat import flash_attn_interface as flash_3
from anyattn.compat.flash_attn import bert_padding, cute, flash_attn_interface
from anyattn.compat.xformers import ops
from anyattn.compat.xformers.ops.fmha import attn_bias as biases
from eight_bits import percent_error
from exactness import assert_exact, plain_attention, poisoned, reference_results, run_both_ways
from rigs import CPU, HOPPER, MMA, SLICED, on

everywhere = on(CPU, SLICED, HOPPER, MMA)
QUERIES, KEYS = (30, 0, 50, 1, 9), (45, 4, 20, 7, 0)
PLAIN = 0.0, None, False, -1, -1, 0.0, None, False  # the options of flash-attn's private functions
PADDED = biases.BlockDiagonalPaddedKeysMask


def band(queries, keys, left=math.inf, right=math.inf, *, from_end=True):
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries if from_end else 0)
    return (-left <= distance) & (distance <= right)


def blocks(queries, keys, *window, **options):
    return torch.block_diag(*(band(*sizes, *window, **options) for sizes in zip(queries, keys, strict=True)))


def starts(rig, lengths):
    return rig.starts(0, *itertools.accumulate(lengths))


def check(rig, attend, inputs, mask=None, **options):
    """`attend` takes and gives (B, L, H, D). `mask` and `options` tell the reference what it should compute."""

    def in_our_layout(query, key, value, mask):
        masks = [mask] if getattr(mask, "requires_grad", False) else []
        output = attend(*(tensor.transpose(1, 2) for tensor in (query, key, value)), *masks)
        return output.transpose(1, 2)

    mask = None if mask is None else mask.to(rig.device)
    grad_output = rig.randn(*inputs[0].shape).to(inputs[0].dtype)
    with anyattn.enable("exact", backend=rig.backend), poisoned():
        results = run_both_ways(*inputs, grad_output, mask, attend=in_our_layout)
    assert anyattn.stats(reset=True) == {(rig.backend, "exact"): 1}
    assert_exact(results, (*inputs, mask), grad_output, enable_gqa=True, **options)


# flash-attn


@everywhere
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (40, 90), (90, 40), (1, 50)])
@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({}, ()),
        ({"causal": True}, (math.inf, 0)),
        ({"window_size": (9, 3)}, (9, 3)),
        ({"causal": True, "window_size": (9, 3)}, (9, 0)),
    ],
)
def test_flash_attn_lines_up_the_last_query_and_key(rig, queries, keys, options, window):
    def attend(*inputs):
        return flash_attn.flash_attn_func(*inputs, softmax_scale=0.2, **options)

    check(rig, attend, rig.inputs(2, 4, queries, keys, kv_heads=2), band(queries, keys, *window), scale=0.2)


@everywhere
@pytest.mark.parametrize(
    ("options", "window"), [({}, ()), ({"causal": True}, (math.inf, 0)), ({"window_size": (9, 3)}, (9, 3))]
)
def test_flash_attn_varlen(rig, options, window):
    def attend(*inputs):
        offsets = starts(rig, QUERIES), starts(rig, KEYS)
        return flash_attn.flash_attn_varlen_func(*(x[0] for x in inputs), *offsets, 50, 45, **options)[None]

    check(rig, attend, rig.inputs(1, 2, sum(QUERIES), sum(KEYS)), blocks(QUERIES, KEYS, *window))


@pytest.mark.parametrize("name", ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"])
def test_flash_attn_packed_arguments_by_position(name):
    def attend(q, k, v):
        inputs = [torch.stack((q, k, v), 2)] if "qkv" in name else [q, torch.stack((k, v), 2)]
        if "varlen" in name:
            inputs = [x[0] for x in inputs] + [starts(CPU, [20])] * len(inputs) + [20] * len(inputs)
        return getattr(flash_attn, f"flash_attn_{name}_func")(*inputs, 0.0, 0.3, True, (5, -1), 2.0).view_as(q)

    check(CPU, attend, CPU.inputs(1, 2, 20, 20), band(20, 20, 5, 0), scale=0.3, softcap=2.0)


def test_flash_attn_lse_is_plus_infinity_in_empty_rows():
    inputs = CPU.inputs(2, 2, 9, 5)
    _, lse, _ = flash_attn.flash_attn_func(*(x.transpose(1, 2) for x in inputs), causal=True, return_attn_probs=True)
    assert (lse[..., :4] == math.inf).all()
    assert_exact({"lse": lse.where(lse.isfinite(), -math.inf)}, (*inputs, band(9, 5, right=0)))


@on(CPU, SLICED)
def test_flash_attn_private_functions_make_ring_attention(rig):
    inputs, grad_output = rig.inputs(2, 2, 30, 40), rig.randn(2, 2, 30, 64)
    q, k, v, dout = (tensor.transpose(1, 2) for tensor in (*inputs, grad_output))
    options, parts = (0.0, 0.125, False, -1, -1, 0.0, None, False), (slice(0, 15), slice(15, 40))
    dq, dk, dv = torch.full((2, *q.shape), math.nan), torch.full_like(k, math.nan), torch.full_like(v, math.nan)
    with anyattn.enable(backend=rig.backend), torch.no_grad():
        results = [flash_attn_interface._wrapped_flash_attn_forward(q, k[:, n], v[:, n], *options) for n in parts]
        output, lse = anyattn.merge([part[0].transpose(1, 2) for part in results], [part[1] for part in results])
        for dq_part, n in zip(dq, parts, strict=True):
            given = dout, q, k[:, n], v[:, n], output.transpose(1, 2), lse
            flash_attn_interface._wrapped_flash_attn_backward(*given, dq_part, dk[:, n], dv[:, n], *options)
    gradients = {"grad_query": dq.sum(0), "grad_key": dk, "grad_value": dv}
    assert_exact({"output": output} | {n: x.transpose(1, 2) for n, x in gradients.items()}, inputs, grad_output)


@everywhere
def test_flash_attn_private_functions_for_packed_sequences(rig):
    inputs, grad_output = rig.inputs(1, 2, *SIZES), rig.randn(1, 2, SIZES[0], 64)
    q, k, v, dout = (tensor[0].transpose(0, 1) for tensor in (*inputs, grad_output))
    options = starts(rig, QUERIES), starts(rig, KEYS), 50, 45, 0.0, 0.2, True, -1, -1, 0.0, None, False
    gradients = [torch.full_like(tensor, math.nan) for tensor in (q, k, v)]
    with anyattn.enable(backend=rig.backend), torch.no_grad():
        output, lse, _, _ = flash_attn_interface._flash_attn_varlen_forward(q, k, v, *options)
        flash_attn_interface._flash_attn_varlen_backward(dout, q, k, v, output, lse, *gradients, *options)
    names = "output", "grad_query", "grad_key", "grad_value"
    results = {name: x.transpose(0, 1)[None] for name, x in zip(names, (output, *gradients), strict=True)}
    assert_exact(results, (*inputs, blocks(QUERIES, KEYS, right=0).to(rig.device)), grad_output, scale=0.2)


def test_flash_attn_varlen_with_pages():
    table = torch.tensor([[2, 0], [1, -1]], dtype=torch.int32)

    def attend(q, k, v):
        pages = (x[0].unflatten(0, (3, 4)) for x in (k, v))
        offsets = starts(CPU, (4, 2)), starts(CPU, (7, 3))
        return flash_attn.flash_attn_varlen_func(q[0], *pages, *offsets, 4, 7, causal=True, block_table=table)[None]

    mask = torch.zeros(6, 12, dtype=torch.bool)
    mask[:, [8, 9, 10, 11, 0, 1, 2, 4, 5, 6]] = blocks((4, 2), (7, 3), right=0)
    check(CPU, attend, CPU.inputs(1, 2, 6, 12), mask)


@pytest.mark.parametrize("paged", [False, True])
def test_flash_attn_with_kvcache(paged):
    inputs = CPU.inputs(2, 4, 3, 12, kv_heads=2)
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    lengths, pads = torch.tensor([7, 2], dtype=torch.int32), torch.tensor([3, 0], dtype=torch.int32)
    unwritten = (torch.arange(12) >= lengths[:, None])[..., None, None]
    caches = [x.masked_fill(unwritten, math.nan).flip(0).contiguous() for x in (k, v)]
    new = [torch.stack((x[0, 7:10], x[1, 2:5])) for x in (k, v)]
    where = {"cache_batch_idx": torch.tensor([1, 0])}
    if paged:
        caches, where = [x.view(6, 4, 2, 64) for x in caches], {"block_table": torch.tensor([[3, 4, 5], [0, 1, 2]])}
    output, lse = flash_attn.flash_attn_with_kvcache(
        q, *caches, *new, cache_seqlens=lengths, cache_leftpad=pads, causal=True, return_softmax_lse=True, **where
    )
    keys = torch.arange(12)
    mask = (keys >= pads[:, None, None]) & (keys <= lengths[:, None, None] + torch.arange(3)[:, None])
    assert_exact({"output": output.transpose(1, 2), "lse": lse}, (*inputs, mask[:, None]), enable_gqa=True)
    assert torch.equal(caches[1].view(v.shape)[1, :10], v[0, :10])


@pytest.mark.parametrize("version", [3, 4])
def test_later_flash_attn_versions(version):
    inputs, wanted = CPU.inputs(2, 4, 9, 5, kv_heads=2), {"scale": 0.2, "softcap": 2.0, "enable_gqa": True}
    attend, options = {
        3: (flash_3.flash_attn_func, {"window_size": (2, -1), "return_attn_probs": True, "attention_chunk": 0}),
        4: (cute.flash_attn_func, {"window_size": (2, None), "return_lse": True, "score_mod": None}),
    }[version]
    output, lse = attend(*(x.transpose(1, 2) for x in inputs), 0.2, True, softcap=2.0, num_splits=1, **options)
    assert_exact({"output": output.transpose(1, 2), "lse": lse}, (*inputs, band(9, 5, 2, 0)), **wanted)


@everywhere
@pytest.mark.parametrize("version", [3, 4])
def test_later_flash_attn_versions_with_unused_tokens(rig, version):
    used = (20, 0, 50, 0, 9), (45, 2, 11, 7, 0)

    def attend(*inputs):
        packed = *(x[0] for x in inputs), starts(rig, QUERIES), starts(rig, KEYS)
        used_q, used_k = (starts(rig, lengths).diff() for lengths in used)
        if version == 3:
            return flash_3.flash_attn_varlen_func(*packed, 50, 45, used_q, used_k, None, True)[None]
        return cute.flash_attn_varlen_func(*packed, seqused_q=used_q, seqused_k=used_k, causal=True)[0][None]

    parts = [
        torch.block_diag(band(q, k, right=0), torch.zeros(n - q, s - k, dtype=torch.bool))
        for n, s, q, k in zip(QUERIES, KEYS, *used, strict=True)
    ]
    check(rig, attend, rig.inputs(1, 2, *SIZES), torch.block_diag(*parts))


def test_unpad_attend_and_pad():
    kept = CPU.keep(3, 20)

    def attend(*inputs):
        (q, indices, offsets, longest, lengths), (k, *_), (v, *_) = (bert_padding.unpad_input(x, kept) for x in inputs)
        assert lengths.tolist() == kept.sum(1).tolist()
        assert longest == max(lengths)
        output = flash_attn.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest)
        return bert_padding.pad_input(output, indices, 3, 20)

    check(CPU, attend, CPU.inputs(3, 2, 20, 20), kept[:, None, :, None] & kept[:, None, None, :])


# xformers


def packed(device):
    return biases.BlockDiagonalMask.from_seqlens(QUERIES, KEYS, device=device)


SIZES = sum(QUERIES), sum(KEYS)
BIASES = {
    "causal": (lambda _: ops.LowerTriangularMask(), band(*SIZES, right=0, from_end=False)),
    "from_end": (lambda _: biases.LowerTriangularFromBottomRightMask(), band(*SIZES, right=0)),
    "last_keys": (lambda _: biases.LowerTriangularFromBottomRightMask().make_local_attention(6), band(*SIZES, 5, 0)),
    "local": (lambda _: biases.LocalAttentionFromBottomRightMask(6, 2), band(*SIZES, 6, 2)),
    "blocks": (packed, blocks(QUERIES, KEYS)),
    "blocks_from_the_cpu": (lambda _: packed("cpu"), blocks(QUERIES, KEYS)),
    "causal_blocks": (lambda at: packed(at).make_causal(), blocks(QUERIES, KEYS, right=0, from_end=False)),
    "blocks_from_end": (lambda at: packed(at).make_causal_from_bottomright(), blocks(QUERIES, KEYS, right=0)),
    "local_blocks": (lambda at: packed(at).make_local_attention(6), blocks(QUERIES, KEYS, 5, 0, from_end=False)),
    "local_blocks_from_end": (
        lambda at: packed("cpu").make_local_attention_from_bottomright(6).to(at),
        blocks(QUERIES, KEYS, 5, 0),
    ),
}


@everywhere
@pytest.mark.parametrize("name", BIASES)
def test_xformers_bias_classes(rig, name):
    make, mask = BIASES[name]
    bias = make(rig.device)
    assert torch.equal(bias.materialize((2, *SIZES)), mask.float().log().expand(2, -1, -1))
    check(rig, lambda *inputs: ops.memory_efficient_attention(*inputs, bias), rig.inputs(1, 2, *SIZES), mask)


@everywhere
@pytest.mark.parametrize("causal", [False, True])
def test_xformers_padded_keys(rig, causal):
    kind = biases.BlockDiagonalCausalWithOffsetPaddedKeysMask if causal else PADDED
    bias = kind.from_seqlens(QUERIES, 48, list(torch.tensor(KEYS)), device="cpu").to(rig.device)
    parts = [band(*sizes, right=0 if causal else math.inf) for sizes in zip(QUERIES, KEYS, strict=True)]
    mask = torch.block_diag(*(pad(part, (0, 48 - part.shape[1])) for part in parts))
    assert torch.equal(bias.materialize(mask.shape), mask.float().log())
    for keys in 240, 160:  # Wan2GP leaves out the room of a last sequence that has no keys
        inputs = rig.inputs(1, 2, SIZES[0], keys)
        check(rig, lambda *inputs: ops.memory_efficient_attention(*inputs, bias), inputs, mask[:, :keys])


def test_xformers_takes_a_bias_of_the_real_package():
    class Bias:
        def materialize(self, shape, dtype, device):
            return band(9, 11, 2, 3).to(dtype).log().expand(shape)

    check(CPU, lambda *x: ops.memory_efficient_attention(*x, Bias()), CPU.inputs(2, 3, 9, 11), band(9, 11, 2, 3))


@everywhere
@pytest.mark.parametrize("rank", [3, 4])
def test_xformers_ranks_with_a_tensor_bias(rig, rank):
    def attend(q, k, v, bias):
        if rank == 3:
            q, k, v, bias = *(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)), bias.flatten(0, 1)
        output = ops.memory_efficient_attention(q, k, v, bias, 0.0, 0.2, op=ops.MemoryEfficientAttentionCutlassOp)
        assert output.is_contiguous()
        return output.unflatten(0, (2, 3)).transpose(1, 2) if rank == 3 else output

    check(rig, attend, rig.inputs(2, 3, 70, 90), rig.randn(2, 3, 70, 90).requires_grad_(), scale=0.2)


def test_xformers_groups_with_a_causal_tensor_bias():
    def attend(q, k, v, bias):
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, 3, -1) for x in (k, v))
        bias = ops.LowerTriangularMask().add_bias(bias.unflatten(1, (2, 3)))
        return ops.memory_efficient_attention(q.unflatten(2, (2, 3)), k, v, bias).flatten(2, 3)

    inputs, bias = CPU.inputs(2, 6, 9, 11, kv_heads=2), CPU.randn(2, 6, 9, 11)
    check(CPU, attend, inputs, bias.clone().requires_grad_(), is_causal=True)
    output = attend(*(tensor.transpose(1, 2) for tensor in inputs), bias)  # without gradients, keys are not copied
    assert_exact({"output": output.transpose(1, 2)}, (*inputs, bias), is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("tracer", ["export", "make_fx"])
def test_a_trace_of_xformers_forgets_which_axes_were_expanded(tracer):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v, bias):
            return ops.memory_efficient_attention(q, k, v, bias)

    q, k, v, bias = dense = (*(torch.randn(1, 5, 2, 3, 8) for _ in range(3)), torch.randn(1, 2, 3, 5, 5))
    example = q, k[:, :, :, :1].expand_as(k), v[:, :, :, :1].expand_as(v), bias[..., :1, :].expand_as(bias)
    traced = torch.export.export(Attend(), example).module() if tracer == "export" else make_fx(Attend())(*example)
    inputs = [x.flatten(2, 3).transpose(1, 2) for x in (q, k, v)]
    assert_exact({"output": traced(*dense).flatten(2, 3).transpose(1, 2)}, (*inputs, bias.flatten(1, 2)))


def test_xformers_packs_and_splits_tensors():
    parts = [torch.randn(2, 5, 2, 8), torch.randn(1, 0, 2, 8), torch.randn(3, 4, 2, 8)]
    bias, tokens = ops.fmha.BlockDiagonalMask.from_tensor_list(parts)
    outputs = bias.split(ops.memory_efficient_attention(tokens, tokens, tokens, bias))
    for output, part in zip(outputs, parts, strict=True):
        assert_exact({"output": output.transpose(1, 2)}, [part.transpose(1, 2)] * 3)


def test_xformers_keeps_float32_under_autocast_and_widens_on_request():
    inputs = [tensor.bfloat16().float() for tensor in CPU.inputs(1, 2, 9, 11)]
    with torch.autocast("cpu"):
        kept = ops.memory_efficient_attention(*(x.transpose(1, 2) for x in inputs))
    widened = ops.memory_efficient_attention(*(x.transpose(1, 2).bfloat16() for x in inputs), output_dtype=torch.float)
    for output in kept, widened:
        assert_exact({"output": output.transpose(1, 2)}, inputs)


# SageAttention


@everywhere
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_sageattn_honours_a_mask_and_has_a_backward(rig, layout):
    mask = rig.keep(2, 1, 1, 90)
    turn = (lambda x: x) if layout == "NHD" else (lambda x: x.transpose(1, 2))

    def attend(*inputs):
        return turn(sageattention.sageattn(*map(turn, inputs), layout, attn_mask=mask, scale=0.2, smooth_k=False))

    check(rig, attend, rig.inputs(2, 4, 70, 90, kv_heads=2), mask, scale=0.2)


@everywhere
def test_sageattn_varlen(rig):
    def attend(*inputs):
        offsets = starts(rig, QUERIES), starts(rig, KEYS)
        return sageattention.sageattn_varlen(*(x[0] for x in inputs), *offsets, 50, 45, False, 0.2)[None]

    check(rig, attend, rig.inputs(1, 2, *SIZES), blocks(QUERIES, KEYS), scale=0.2)


@pytest.mark.parametrize("name", [name for name in sageattention.__all__ if "varlen" not in name])
def test_sageattn_allows_8_bits(name, seen_options):
    inputs = CPU.inputs(1, 2, 20, 20)
    options = {"tensor_layout": "NHD", "is_causal": True, "sm_scale": 0.1, "pv_accum_dtype": "fp32"}
    output, lse = getattr(sageattention, name)(*(x.transpose(1, 2) for x in inputs), return_lse=True, **options)
    assert seen_options[0].precision == ("int8" if "fp16" in name else "int8_fp8")
    wanted = plain_attention(*inputs, is_causal=True, scale=0.1)
    torch.testing.assert_close((output.transpose(1, 2), lse), wanted, rtol=0, atol=0.1)


# All three


@pytest.mark.parametrize(
    "attend",
    [
        lambda *inputs: flash_attn.flash_attn_func(*inputs, 0.5),
        lambda *inputs: ops.memory_efficient_attention(*inputs, p=0.5),
        lambda *inputs: sageattention.sageattn(*inputs, "NHD", dropout_p=0.5),
    ],
)
def test_dropout_arrives(attend):
    inputs = CPU.inputs(1, 2, 20, 20)
    torch.manual_seed(1)
    wanted = anyattn.attention(*inputs, dropout_p=0.5)
    torch.manual_seed(1)
    with anyattn.enable("exact"):
        assert torch.equal(attend(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2), wanted)


def through_private_functions(q, k, v, dout, packed):
    offsets = (starts(CPU, [q.shape[1]]), starts(CPU, [k.shape[1]]), 0, 0) if packed else ()
    name = "_flash_attn_varlen" if packed else "_flash_attn"
    q, k, v, dout = (x[0] if packed else x for x in (q, k, v, dout))
    output, lse, _, _ = getattr(flash_attn_interface, f"{name}_forward")(q, k, v, *offsets, *PLAIN)
    gradients = [torch.full_like(x, math.nan) for x in (q, k, v)]
    getattr(flash_attn_interface, f"{name}_backward")(dout, q, k, v, output, lse, *gradients, *offsets, *PLAIN)
    return gradients


@pytest.mark.parametrize("kind", ["shared_keys", "shared_values", "sink"])
def test_bfloat16_gradients_are_within_one_percent(kind):
    q, k, v, dout = (torch.randn(1, tokens, 1, 64) for tokens in (100, 1024, 1024, 100))
    if kind == "sink":
        q[..., 0], k[..., 0], k[:, 0] = 2, 0, 0
        k[:, 0, :, 0] = 48
    else:
        k += 10 * torch.randn(64) * (kind == "shared_keys")
        v += torch.randn(64) * (3 if kind == "shared_keys" else 10)
    q, k, v, dout = (x.bfloat16() for x in (q, k, v, dout))
    results = [through_private_functions(q, k, v, dout, packed) for packed in (False, True)]
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    outputs = [flash_attn.flash_attn_func(*leaves), cute.flash_attn_func(*leaves)[0]]
    outputs.append(ops.memory_efficient_attention(*leaves, PADDED.from_seqlens([100], 1024, [1024], device="cpu")))
    results += [torch.autograd.grad(output, leaves, dout) for output in outputs]
    wanted = reference_results([x.transpose(1, 2) for x in (q, k, v)], dout.transpose(1, 2))
    for dq, dk, _ in results:
        assert percent_error(dq.flatten(), wanted["grad_query"].flatten()) < 1
        assert percent_error(dk.flatten(), wanted["grad_key"].flatten()) < 1


def test_a_softcap_with_centred_keys():
    def attend(*inputs):
        with anyattn.enable("exact", centre_keys=True):
            return flash_attn.flash_attn_func(*inputs, softcap=2.0)

    check(CPU, attend, [x.bfloat16() for x in CPU.inputs(1, 2, 20, 20)], softcap=2.0)


@pytest.mark.parametrize("offsets", [[0, 7, 4, 10], [0, 4, 20], [-3, 4, 10], [0, 2**32 + 4]])
@pytest.mark.parametrize("causal", [False, True])
def test_bad_offsets_raise(offsets, causal):
    x = torch.randn(10, 2, 8)
    for attend in flash_attn.flash_attn_varlen_func, flash_3.flash_attn_varlen_func, sageattention.sageattn_varlen:
        flag = {"is_causal" if attend is sageattention.sageattn_varlen else "causal": causal}
        with pytest.raises(ValueError, match="cu_seqlens"):
            attend(x, x, x, torch.tensor(offsets), torch.tensor(offsets), 10, 10, **flag)


def test_each_compiles_into_one_graph():
    def attend(q, k, v):
        q = flash_attn.flash_attn_func(q, k, v, causal=True)
        q = ops.memory_efficient_attention(q, k, v, ops.LowerTriangularMask())
        return sageattention.sageattn(q, k, v, "NHD")

    inputs = [tensor.transpose(1, 2) for tensor in CPU.inputs(1, 2, 9, 11)]
    assert torch.equal(torch.compile(attend, backend="eager", fullgraph=True)(*inputs), attend(*inputs))


X, OFFSETS = torch.zeros(2, 6, 2, 8), torch.tensor([0, 6], dtype=torch.int32)
SIX = biases.BlockDiagonalMask.from_seqlens([2, 4], device="cpu")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: flash_attn.flash_attn_func(X, X, X, alibi_slopes=X), NotImplementedError, "alibi_slopes"),
        (lambda: flash_attn.flash_attn_func(X, X, X, 0.1, return_attn_probs=True), NotImplementedError, "dropout_p"),
        (lambda: flash_attn.flash_attn_func(X[0], X, X), ValueError, r"q has shape \(6, 2, 8\)"),
        (lambda: flash_attn.flash_attn_qkvpacked_func(X), ValueError, "qkv has shape"),
        (lambda: flash_attn.flash_attn_with_kvcache(X, X, X, rotary_cos=X), NotImplementedError, "rotary_cos"),
        (lambda: ops.memory_efficient_attention(X, X, X, torch.ones(2, 2, 6, 6).bool()), ValueError, "torch.bool"),
        (lambda: ops.memory_efficient_attention(X, X, X, torch.ones(2, 6, 6)), ValueError, "as many axes"),
        (lambda: ops.memory_efficient_attention(X, X, X, "causal"), TypeError, "attn_bias is a str"),
        (lambda: ops.memory_efficient_attention(X, X, X, biases.AttentionBias()), NotImplementedError, "materialize"),
        (lambda: ops.memory_efficient_attention(X, X, X, SIX), ValueError, "batch size 2"),
        (lambda: ops.memory_efficient_attention(*[X[:1, :5]] * 3, SIX), ValueError, "5 tokens"),
        (lambda: ops.memory_efficient_attention(*[X[:1]] * 3, SIX.make_local_attention(0)), ValueError, "window_size"),
        (lambda: ops.memory_efficient_attention(X, X, X, op="mine"), ValueError, "op is 'mine'"),
        (lambda: ops.memory_efficient_attention(X, X[0], X), ValueError, "key has shape"),
        (lambda: sageattention.sageattn(X, X, X, X), ValueError, "attn_mask by keyword"),
        (lambda: sageattention.sageattn(X, X, X, causal=True), TypeError, "causal is an argument of neither"),
        (lambda: sageattention.sageattn(X, X, X, sm_scale=0.1, scale=0.2), ValueError, "sm_scale is 0.1"),
        (
            lambda: sageattention.sageattn_varlen(*[X[0]] * 3, OFFSETS, OFFSETS, 6, 6, attn_mask=X),
            NotImplementedError,
            "attn_mask",
        ),
        (lambda: flash_attn.flash_attn_func(X, X, X, causal="False"), TypeError, "causal is 'False'"),
        (lambda: flash_attn.flash_attn_func(X, X, X, 0.0, None, 0.125), TypeError, "causal is 0.125"),
        (lambda: flash_attn.flash_attn_func(X, X, X, window_size=4), TypeError, "window_size is 4"),
        (lambda: flash_3.flash_attn_func(X, X, X, 0.0, 0.125), TypeError, "causal is 0.125"),
        (lambda: flash_3.flash_attn_func(X, X, X, q_descale=X), NotImplementedError, "q_descale"),
        (lambda: flash_3.flash_attn_func(X, X, X, attention_chunk=2), NotImplementedError, "attention_chunk"),
        (lambda: cute.flash_attn_func(X, X, X, score_mod=abs), NotImplementedError, "score_mod"),
        (lambda: cute.flash_attn_func(X, X, X, window_size=(4, -1)), NotImplementedError, "window_size"),
        (lambda: sageattention.sageattn(X, X, X, is_causal="False"), TypeError, "is_causal is 'False'"),
        (lambda: bert_padding.unpad_input(X, torch.ones(2, 5)), ValueError, "attention_mask has shape"),
        (lambda: biases.BlockDiagonalMask.from_seqlens([2.5, 4]), TypeError, "integer"),
        (lambda: PADDED.from_seqlens([2, 4], 3, [4, 1]), ValueError, "kv_seqlen"),
        (
            lambda: ops.memory_efficient_attention(*[X[:1]] * 3, PADDED.from_seqlens([6], 9, [7])),
            ValueError,
            "7 tokens",
        ),
        (
            lambda: flash_attn_interface._flash_attn_backward(X, X, X, X, X, X[:, :1, :, 0].mT, X, X, X, *PLAIN),
            ValueError,
            "softmax_lse has shape",
        ),
    ],
)
def test_what_cannot_be_honoured_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
