"""What each rank runs to check `anyattn.distributed.attention` against float64 attention over the whole sequence."""

import functools
import os
import signal
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._measure.memory import peak_bytes
from anyattn.distributed import _block, _ring, _transfer, _ulysses, attention
from anyattn.distributed._centres import find_centres
from attention.test_gradient_accuracy import KINDS, assert_accurate
from attention.test_gradient_accuracy import draw as draw_hard
from eight_bits import LIMITS, draw
from exactness import assert_exact, run_both_ways
from ranks import Join, Split, run_checks
from ranks_training import TRAINING_CHECKS
from rigs import CPU, CPU_INT8, HOPPER, HOPPER_INT8, SLICED, cpu_has_int8

BFLOAT16, FLOAT16 = replace(CPU, dtype=torch.bfloat16), replace(CPU, dtype=torch.float16)
CHECKS = {}


@dataclass
class Layout:
    ring: object = None
    ulysses: object = None

    def __call__(self, *arguments, **options):
        return attention(*arguments, ring=self.ring, ulysses=self.ulysses, **options)

    def on_whole(self, queries, keys):
        """Stands in for `anyattn.attention`, with the tokens split between the ranks in these proportions."""

        def attend(query, key, value, mask, **options):
            rows, columns = _sizes(query.shape[2], queries), _sizes(key.shape[2], keys)
            parts = [Split.apply(query, rows, 2), Split.apply(key, columns, 2), Split.apply(value, columns, 2)]
            results = self(*parts, mask if mask is None else Split.apply(mask, columns, -1), **options)
            if not options.get("return_lse"):
                return Join.apply(results, rows, 2)
            return tuple(Join.apply(result, rows, 2) for result in results)

        return attend

    def check(self, rig, *inputs, queries=(7, 2, 5, 3), keys=(2, 5, 1, 4), **options):
        return rig.check(*inputs, attend=self.on_whole(queries, keys), **{"lse_gradient": True, **options})


def _sizes(total, proportions):
    proportions = proportions[: dist.get_world_size()]
    sizes = [total * proportion // sum(proportions) for proportion in proportions]
    sizes[proportions.index(max(proportions))] += total - sum(sizes)
    return sizes


def _layouts():
    layouts = {"ring": Layout(ring=dist.group.WORLD), "ulysses": Layout(ulysses=dist.group.WORLD)}
    if dist.get_world_size() == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "ulysses"))
        layouts["both"] = Layout(mesh.get_group("ring"), mesh.get_group("ulysses"))
    return layouts


def check(function, on=("ring of 2", "ulysses of 2", "ring of 4", "ulysses of 4", "both of 4")):
    CHECKS[function] = on
    return function


def check_on(*layouts):
    """For the slower checks."""
    return functools.partial(check, on=layouts)


@check
def even_and_uneven_shards(layout):
    for rig in CPU, BFLOAT16, FLOAT16, SLICED:
        layout.check(rig, *rig.inputs(2, 4, 64, 64, 32), queries=(1, 1, 1, 1), keys=(1, 1, 1, 1), lse_gradient=False)
        layout.check(rig, *rig.inputs(1, 4, 70, 700, 40, value_size=24), scale=0.3)
    layout.check(CPU, *CPU.inputs(1, 4, 33, 50, 16), softcap=2.0, deterministic=True)


def _check_accuracy(layout, rig, kind, masked, **options):
    *inputs, grad_output = draw_hard(rig, kind, 1, 4, 40, 1024, kv_heads=2)
    if masked:  # the hidden keys and values would spoil the centres
        keep = (torch.arange(1024, device=rig.device) < 900) & rig.keep(1, 1024).index_fill(1, rig.starts(0).long(), 1)
        mask = keep if masked is bool else torch.where(keep, 0, -1e4).to(rig.dtype)
        inputs = [inputs[0], *(tensor.where(keep.mT, -tensor) for tensor in inputs[1:]), mask]
    attend = layout.on_whole((7, 2, 5, 3), (2, 5, 1, 4))
    results = run_both_ways(*inputs[:3], grad_output, *inputs[3:], attend=attend, enable_gqa=True, **options)
    assert_exact(results, inputs, grad_output, enable_gqa=True)
    assert_accurate(results, inputs, grad_output, enable_gqa=True)


@check
def gradients_in_16_bits_are_within_one_percent(layout):
    for kind in KINDS:
        for masked in None, bool, float:
            _check_accuracy(layout, BFLOAT16, kind, masked)
    _check_accuracy(layout, BFLOAT16, "shared_keys", None, backend="sliced")


@check_on("ring of 4", "ulysses of 2")
def centring_in_each_dtype_and_under_a_softcap(layout):
    for rig, centre_keys in (BFLOAT16, None), (BFLOAT16, False), (FLOAT16, True), (CPU, True):
        *inputs, grad_output = draw_hard(rig, "normal" if centre_keys is False else "shared_keys", 2, 2, 30, 200, 16)
        keep = torch.arange(200) < torch.tensor([0, 150]).view(2, 1, 1, 1)
        for softcap in None, 30.0:
            layout.check(rig, *inputs, keep, grad_output=grad_output, centre_keys=centre_keys, softcap=softcap)


@check_on("ring of 2")
def subtracting_the_centres_rounds_nothing(layout):
    offsets = torch.randn(2, 1, 4, 1, 256) * torch.logspace(-1, 2, 256)  # the ranks' generators still agree
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        tokens = (torch.randn(2, 1, 4, 20 + dist.get_rank(), 256) + offsets).to(dtype)
        for tensor, centre in zip(tokens, find_centres(layout.ring, *tokens), strict=True):
            assert torch.equal((tensor - centre).double(), tensor.double() - centre.double())
            assert (tensor - centre).abs().max() < 20


@check_on("ring of 2", "ulysses of 2")
def results_merge_with_those_of_other_keys(layout):
    query, key, value = CPU.inputs(1, 2, 8, 100, 16)
    bias = torch.full((100,), -1e30)
    own = layout(query, key[:, :, :10], value[:, :, :10], bias[:10], return_lse=True)  # these keys, once for each rank
    others = anyattn.attention(query, key[:, :, 10:], value[:, :, 10:], bias[10:], return_lse=True)
    wanted = torch.cat((value, value[:, :, :10]), 2).mean(2, keepdim=True).expand_as(query)
    torch.testing.assert_close(anyattn.merge(*zip(own, others, strict=True))[0], wanted)


@check
def empty_shards(layout):
    for queries, keys in ((0, 1, 0, 2), (0, 1, 1, 0)), ((1, 0, 0, 0), (0, 1, 0, 0)), ((1, 1, 1, 1), (1, 0, 0, 0)):
        layout.check(CPU, *CPU.inputs(2, 4, 21, 30, 16), CPU.keep(2, 1, 1, 30), queries=queries, keys=keys)
    results = layout.check(CPU, *CPU.inputs(1, 4, 9, 0, 16))
    layout.check(CPU, *CPU.inputs(1, 4, 0, 9, 16))
    assert not results["output"].any()


@check
def any_number_of_heads(layout):
    for heads, kv_heads in (1, 1), (3, 3), (5, 5), (8, 4), (4, 1), (6, 3), (6, 2):
        inputs = CPU.inputs(2, heads, 19, 37, 16, kv_heads=kv_heads)
        layout.check(CPU, *inputs, CPU.keep(2, heads, 1, 37), enable_gqa=True)


@check
def several_rounds_of_heads(layout):
    with mock.patch.object(_ulysses, "ROWS_OF_A_ROUND", 1):
        bias = CPU.randn(1, 26, 1, 23).requires_grad_()
        layout.check(CPU, *CPU.inputs(1, 26, 17, 23, 8, kv_heads=13), bias, enable_gqa=True)


@check_on("ring of 4", "ulysses of 2", "both of 4")
def padding_hides_whole_shards_and_samples(layout):
    keep = (torch.arange(90) < torch.tensor([[0], [7], [90]])) & CPU.keep(3, 90, share=0.9)
    for rig in CPU, BFLOAT16, SLICED:
        bias = torch.zeros(3, 1, 1, 90, dtype=rig.dtype)
        for mask in keep[:, None, None], *(bias.masked_fill(~keep[:, None, None], x) for x in (-torch.inf, -10000)):
            layout.check(rig, *rig.inputs(3, 2, 20, 90, 16), mask)


@check
def a_sample_under_the_most_negative_bias_gives_the_mean(layout):
    for rig in CPU, SLICED:
        bias = torch.zeros(2, 1, 1, 60)
        bias[0], bias[1, ..., :31] = torch.finfo(torch.float32).min, torch.finfo(torch.float32).min
        layout.check(rig, *rig.inputs(2, 2, 20, 60, 16), bias)


@check
def a_bias_gets_its_gradient(layout):
    for rig, shape in (CPU, (2, 1, 1, 12)), (CPU, (12,)), (BFLOAT16, (1, 3, 1, 12)), (SLICED, (2, 1, 1, 12)):
        results = layout.check(
            rig, *rig.inputs(2, 3, 20, 12, 16), rig.randn(*shape).requires_grad_(), keys=(11, 1, 0, 0)
        )
        assert "grad_attn_mask" in results


@check
def strides_and_broadcasts(layout):
    query, key = CPU.randn(2, 4, 16, 50)[..., 1::2].mT, CPU.randn(1, 1, 30, 17)[..., 1:]
    layout.check(CPU, query, key, CPU.randn(2, 4, 30, 16), CPU.keep(30).expand(2, 1, 1, 30))
    own = CPU.inputs(1, 4, 5, 6, 16)
    keep = CPU.keep(1, 1, 1, 6)
    expanded, plain = layout(*own, keep.expand(1, 4, 5, 6)), layout(*own, keep)
    assert torch.equal(expanded, plain)
    assert plain.transpose(1, 2).is_contiguous()


@check_on("ring of 4", "ulysses of 2")
def eight_bits(layout):
    if not cpu_has_int8():
        return
    for kind in LIMITS:
        *inputs, grad_output = draw(CPU_INT8, kind, 1, 4, 128, 1024, 64)
        layout.check(CPU_INT8, *inputs, grad_output=grad_output, kind=kind, lse_gradient=False)
    *inputs, grad_output = draw(CPU_INT8, "normal", 2, 4, 64, 400, 64, kv_heads=2)
    keep = (torch.arange(400) < torch.tensor([[150], [400]]))[:, None, None] & CPU.keep(2, 4, 1, 400)
    anyattn.stats(reset=True)
    layout.check(CPU_INT8, *inputs, keep, grad_output=grad_output, enable_gqa=True)
    assert set(anyattn.stats()) == {("cpu", "int8")}


@check
def eight_bits_with_a_different_offset_on_each_rank(layout):
    """The offsets decide how much weight each block gets, so a lost shift of a block's lse would show."""
    if cpu_has_int8():
        query, key, value, grad_output = draw(CPU_INT8, "normal", 1, 4, 128, 512, 64)
        key += torch.randn(1, 4, 4, 1, 64).mul(0.5).expand(-1, -1, -1, 128, -1).flatten(2, 3).to(key.dtype)
        layout.check(CPU_INT8, query, key, value, grad_output=grad_output, keys=(1, 1, 1, 1))


@check_on("ring of 2", "ulysses of 2")
def hidden_keys_may_hold_anything(layout):
    results = []
    for rig in (BFLOAT16, CPU_INT8) if cpu_has_int8() else (BFLOAT16,):
        query, key, value, grad_output = draw(rig, "normal", 1, 4, 32, 200, 64)
        keep = rig.keep(1, 1, 1, 200)
        options = {"attend": layout.on_whole((1, 1, 1, 1), (2, 5, 1, 4)), **rig.options}
        for keys in key, key.masked_fill(~keep.mT, torch.nan):
            results.append(run_both_ways(query, keys, value, grad_output, keep, **options))
    torch.testing.assert_close(results[1::2], results[::2], rtol=0, atol=0)


@check_on("ring of 2", "ulysses of 2")
def checkpointing_autocast_and_compiling(layout):
    *inputs, grad_output = CPU.randn(4, 1, 4, 40, 16)
    ways = [functools.partial(checkpoint, layout, use_reentrant=False), torch.compile(layout, backend="eager")]
    for way in ways:
        attend = Layout.on_whole(way, (1, 2, 3, 4), (4, 3, 2, 1))
        assert_exact(run_both_ways(*inputs, grad_output, attend=attend), inputs, grad_output)
    attend = layout.on_whole((1, 2, 3, 4), (4, 3, 2, 1))
    with torch.autocast("cpu", torch.bfloat16):
        results = run_both_ways(*inputs, grad_output.bfloat16(), attend=attend)
    assert [result.dtype for result in results.values()] == [torch.bfloat16, *[torch.float32] * 3]
    rounded = {name: result.bfloat16() for name, result in results.items()}
    assert_exact(rounded, [tensor.bfloat16() for tensor in inputs], grad_output.bfloat16())


@check
def sampling(layout):
    inputs = BFLOAT16.inputs(1, 4, 30, 40, 16)
    with torch.inference_mode():
        own = inputs[0], *(tensor.chunk(dist.get_world_size(), 2)[dist.get_rank()] for tensor in inputs[1:])
        output = layout(*own)
    assert_exact({"output": output}, inputs)


@check
def options_that_need_all_keys_in_one_place(layout):
    wide = replace(SLICED, dtype=torch.float64)
    for name, rig, options in (
        ("is_causal", CPU, {"is_causal": True}),
        ("window", CPU, {"window": (5, 3)}),
        ("float64", wide, {}),
    ):
        if layout.ring is None:
            layout.check(rig, *rig.inputs(1, 4, 40, 40, 16), **options)
        else:
            with pytest.raises(NotImplementedError, match=f"a ring does not take {name}"):
                layout(*rig.inputs(1, 4, 10, 10, 16), **options)


@check
def one_bad_rank_makes_all_raise(layout):
    query, key, value = good = CPU.inputs(2, 4, 5, 6, 16)
    last = dist.get_world_size() - 1
    for arguments, options, error, message in (
        ((query, key, value[:, :, :5]), {}, ValueError, "key.*value|value.*key"),
        ((query[0], key, value), {}, ValueError, r"query has shape \(4, 5, 16\)"),
        ((query, None, value), {}, TypeError, "key is a NoneType"),
        ((*good, CPU.keep(5, 6)), {}, NotImplementedError, "the same for all queries"),
        ((*good, CPU.keep(1, 12)), {}, ValueError, "must cover this rank's 6 keys"),
        (good, {"dropout_p": 0.1}, NotImplementedError, "dropout_p is 0.1"),
        (good, {"backend": "hopper"}, NotImplementedError, 'backend "hopper" cannot run'),
        (good, {"precision": "é\n" * 900}, ValueError, "precision is"),
        (good, {"colour": 1}, TypeError, "colour"),
        ((*good, CPU.keep(1, 6)), {}, ValueError, f"differ in attn_mask: rank 0 has None, and rank {last} has torch"),
        ([tensor[:1] for tensor in good], {}, ValueError, "differ in batch size"),
        ([tensor[:, :2] for tensor in good], {}, ValueError, "differ in heads"),
        ([tensor.half() for tensor in good], {}, ValueError, "differ in dtype"),
        ((query.clone().requires_grad_(), key, value), {}, ValueError, "differ in need for gradients"),
        (good, {"scale": 1}, ValueError, "differ in scale"),
    ):
        with pytest.raises(error, match=message):
            layout(*arguments, **options) if dist.get_rank() == last else layout(*good)
    with pytest.raises(ValueError, match="two axes of one mesh"):
        attention(*good, ring=dist.group.WORLD, ulysses=dist.group.WORLD)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(layout(query.requires_grad_(), key, value).sum(), query, create_graph=True)
    output = layout(query, key, value)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode AD"):
        torch.autograd.grad(output, query, forward_ad.make_dual(*torch.randn(2, *output.shape, dtype=output.dtype)))
    assert not torch.autograd.grad(layout(query, key, value).sgn().sum(), query)[0].any()  # zeros without memory
    layout.check(CPU, *good)


@check
def transfers_are_under_way_while_kernels_run(layout):
    pending, seen = set(), []
    start, wait = _transfer.Transfer.__init__, _transfer.Transfer.wait

    def started(transfer, group, sends, receives):
        start(transfer, group, sends, receives)
        pending.update([transfer] if sends else [])

    def waited(transfer):
        wait(transfer)
        pending.discard(transfer)

    def watched(kernel):
        return lambda *arguments, **options: (seen.append(bool(pending)), kernel(*arguments, **options))[1]

    with (
        mock.patch.multiple(_transfer.Transfer, __init__=started, wait=waited),
        mock.patch.multiple(_block, forward=watched(_block.forward), backward=watched(_block.backward)),
    ):
        run_both_ways(*CPU.inputs(1, 8, 16_000, 4, 8), CPU.randn(1, 8, 16_000, 8), attend=layout)
    forward, backward = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    if layout.ring is None:
        assert len(forward) > 1 and all(seen)
    else:  # the forward's last block needs nothing more, and the backward's first has no sums yet
        assert forward == [True] * (layout.ring.size() - 1) + [False]
        assert backward == [layout.ring.size() > 2] + [True] * (layout.ring.size() - 1)
    assert not pending


@check
def memory_is_linear_in_the_shard(layout):
    peaks = []
    for length in 128, 512:
        tensors = CPU.randn(4, 1, 4, length, 32)
        peaks.append(peak_bytes(functools.partial(run_both_ways, *tensors, attend=layout), torch.device("cpu")))
    limit = 4.5 if layout.ulysses is None else 7  # times this rank's query, key, value and output
    assert tensors.nbytes <= peaks[1] < min(4.5 * peaks[0], limit * tensors.nbytes)


def attention_and_training():
    dist.init_process_group("gloo")
    checks = {}
    for name, layout in _layouts().items():
        title = f"{name} of {dist.get_world_size()}"
        checks |= {f"{run.__name__}, {title}": functools.partial(run, layout) for run in CHECKS if title in CHECKS[run]}
    return run_checks(checks | TRAINING_CHECKS | {"alone": _check_a_group_of_one})


def _check_a_group_of_one():
    alone = init_device_mesh("cpu", (dist.get_world_size(), 1)).get_group(1)
    CPU.check(*CPU.inputs(1, 2, 20, 30, 16), CPU.keep(1, 30), attend=Layout(alone, alone), lse_gradient=True)


def on_one_gpu():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    keep = (torch.arange(1024) < torch.tensor([[200], [900]]))[:, None, None].to(HOPPER.device)
    *exact, _ = draw(HOPPER, "normal", 2, 3, 300, 1024, 64)
    *offset, grad_output = draw(HOPPER, "offset", 2, 3, 300, 1024, 64)
    cases = (HOPPER, *exact, keep), (HOPPER_INT8, *offset, None)
    rig, *inputs, mask = cases[dist.get_rank()]  # compiling takes most of the time, so each rank caches half
    run_both_ways(*inputs, grad_output, mask, **rig.options)
    layouts = _layouts()
    checks = {name: functools.partial(layout.check, *cases[0]) for name, layout in layouts.items()}
    in_8_bits = functools.partial(layouts["ring"].check, *cases[1], kind="offset", lse_gradient=False)
    for kind in KINDS:
        for name, layout in layouts.items():
            checks[f"{kind}, {name}"] = functools.partial(_check_accuracy, layout, HOPPER, kind, bool)
    checks["keeping no block"] = mock.patch.object(_ring, "KEPT_BLOCKS", 0)(lambda: checks["shared_keys, ring"]())
    checks["merged results"] = functools.partial(checks["ring"], centre_keys=False)
    return run_checks(checks | {"ring in 8 bits": in_8_bits})


def _lose_a_rank(name, kernel):
    """The last rank dies in its first kernel of that kind. torchrun would end the others, and so hide a hang."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.init_process_group("gloo")
    layout = _layouts()[name]
    if dist.get_rank() == dist.get_world_size() - 1:
        setattr(_block, kernel, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError) as raised:
        run_both_ways(*CPU.randn(4, 1, 4, 32, 16), attend=layout)
    return str(raised.value)


death_in_a_ring_forward = functools.partial(_lose_a_rank, "ring", "forward")
death_in_a_ring_backward = functools.partial(_lose_a_rank, "ring", "backward")
death_in_ulysses = functools.partial(_lose_a_rank, "ulysses", "forward")
