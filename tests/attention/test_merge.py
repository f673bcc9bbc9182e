"""`merge`, and ring attention's use of the log-sum-exp."""

import copy
import functools
import io
import math

import pytest
import torch

import anyattn
from anyattn._attention import passes
from anyattn._attention.arguments import first_call
from exactness import assert_exact
from rigs import CPU, CPU_INT8, HOPPER, HOPPER_INT8, MMA, MMA_FLOAT32, MMA_INT8, on, on_each_backend


def attend_in_parts(*sizes, merge=anyattn.merge):
    def attend(query, key, value, mask, **options):
        masks = [None] * len(sizes) if mask is None else mask.split(sizes, 3)
        parts = zip(key.split(sizes, 2), value.split(sizes, 2), masks, strict=True)
        results = [anyattn.attention(query, *part, **options) for part in parts]
        return merge([output for output, _ in results], [lse for _, lse in results])

    return attend


def nested(outputs, lses):
    output, lse = anyattn.merge(outputs[:2], lses[:2])
    return anyattn.merge([output, *outputs[2:]], [lse, *lses[2:]])


def stacked(outputs, lses):
    return anyattn.merge(torch.stack(outputs), torch.stack(lses))


def rearranged(outputs, lses):
    """Transposed, moved, cut up and joined again."""
    moved = [lse.mT.contiguous().to("cpu", copy=True).to(lse.device) for lse in lses]
    pieces = [torch.cat((lse[:, :3], *lse[:, 3:].chunk(2, 1)), dim=1) for lse in moved]
    output, lse = nested([output.transpose(1, 2) for output in outputs], pieces)
    return output.transpose(1, 2), lse.transpose(1, 2)


NEW_TORCH = pytest.mark.skipif(torch.__version__ < "2.16", reason="stacking loses the residual")
STACKED, REARRANGED = (pytest.param(merge, marks=NEW_TORCH) for merge in (stacked, rearranged))


def masked_rows(rig, level):
    """Every second query is padding, and the rest see some keys."""
    keep = rig.keep(1, 1, 20, 100) & (torch.arange(20, device=rig.device) % 2 == 0)[:, None]
    return torch.where(keep, 0.0, level)


def assert_as_the_whole(rig, attend, level):
    inputs, mask = rig.inputs(1, 2, 20, 100), masked_rows(rig, level)
    grad_output, grad_lse = rig.randn(1, 2, 20, 64), torch.randn(1, 2, 20, device=rig.device)
    results = []
    for way in attend, anyattn.attention:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output, lse = way(*leaves, mask, return_lse=True, backend=rig.backend)
        results.append((output, *torch.autograd.grad((output, lse), leaves, (grad_output, grad_lse)), lse))
    (*found, lse), (*wanted, whole_lse) = results
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse, whole_lse, rtol=1e-6, atol=torch.finfo(rig.dtype).eps * 4)
    for result, whole in zip(found, wanted, strict=True):
        assert (result - whole).norm() <= max(torch.finfo(rig.dtype).eps, 1e-5) * whole.norm()


@on_each_backend
@pytest.mark.parametrize("merge", [anyattn.merge, nested, STACKED, REARRANGED])
@pytest.mark.parametrize("level", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_rows_masked_wholly_with_a_finite_bias(rig, merge, level):
    assert_as_the_whole(rig, attend_in_parts(10, 25, 65, merge=merge), level)


@on(CPU_INT8, HOPPER_INT8, MMA_INT8)
@pytest.mark.parametrize("level", [-1e9, torch.finfo(torch.float32).min])
def test_such_rows_in_8_bits_where_each_part_has_its_own_centre(rig, level):
    query, key, value = rig.inputs(1, 2, 20, 100)
    key[:, :, :10] += 0.3 * rig.randn(64)
    mask = torch.zeros(1, 1, 20, 100, device=rig.device).index_fill(2, rig.starts(3).long(), level)
    output, _ = attend_in_parts(10, 90)(query, key, value.requires_grad_(), mask, return_lse=True, **rig.options)
    torch.testing.assert_close(output[:, :, 3].float(), value.float().mean(2), rtol=0.02, atol=0.004)
    (gradient,) = torch.autograd.grad(output[:, :, 3].sum(), value)
    torch.testing.assert_close(gradient, torch.full_like(value, 0.01), rtol=0.02, atol=0)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="the residual is not carried through compiled code")
@on(CPU)
@pytest.mark.parametrize("merge", [nested, STACKED, None])
def test_such_rows_in_compiled_code(rig, merge):
    """With None, only the merging is compiled."""
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    attend = attend_in_parts(10, 25, 65, merge=merge or compiled(anyattn.merge))
    assert_as_the_whole(rig, compiled(attend) if merge else attend, -1e9)


def test_such_rows_in_float64():
    query, key, value = torch.randn(3, 1, 2, 100, 8, dtype=torch.float64)
    for level in -1e9, -1e30, torch.finfo(torch.float64).min:
        inputs = query, key, value, torch.full((1, 1, 1, 100), level, dtype=torch.float64)
        output, _ = attend_in_parts(10, 90)(*inputs, return_lse=True)
        torch.testing.assert_close(output, anyattn.attention(*inputs), rtol=0, atol=1e-5)


@on_each_backend
def test_packed_sequences_whose_scores_are_all_huge(rig):
    query, key, value = (tensor[0].transpose(0, 1) for tensor in rig.inputs(1, 2, 7, 100))
    query[..., 0], key[..., 0] = 2.0**60, -(2.0**60)
    parts = [
        anyattn.attention_varlen(
            query, *part, rig.starts(0, 7), rig.starts(0, len(part[0])), return_lse=True, backend=rig.backend
        )
        for part in zip(key.split((10, 90)), value.split((10, 90)), strict=True)
    ]
    output, _ = anyattn.merge([output for output, _ in parts], [lse.T for _, lse in parts])
    torch.testing.assert_close(output.float(), value.float().mean(0).expand_as(output), rtol=0.01, atol=0.002)


@pytest.mark.parametrize("lose", [lambda lse: lse * 1, lambda lse: (same := lse.clone(), same[0].copy_(lse[0]))[0]])
def test_a_lost_residual_gives_no_number(lose):
    def merge(outputs, lses):
        return anyattn.merge(outputs, [lose(lse) for lse in lses])

    attend, inputs = attend_in_parts(10, 90, merge=merge), (*CPU.inputs(1, 2, 20, 100), masked_rows(CPU, -1e9))
    with pytest.raises(ValueError, match=r"lses near -1e\+09 are too large"):
        attend(*inputs, return_lse=True)
    outputs, lses = torch.randn(1, 2, 2, 5), torch.tensor([[[0, -1e9], [1, -1e9]]])
    assert torch.vmap(anyattn.merge)(outputs, lses)[0].isnan().any(-1).tolist() == [[False, True]]


def test_an_lse_under_a_bias_can_be_saved_and_copied():
    _, lse = anyattn.attention(*CPU.inputs(1, 2, 20, 100), masked_rows(CPU, -1e9), return_lse=True)
    torch.save(lse, file := io.BytesIO())
    for same in torch.load(io.BytesIO(file.getvalue()), weights_only=True), copy.deepcopy(lse), lse + 0:
        assert type(same) is torch.Tensor and torch.equal(same, lse)


@pytest.mark.parametrize("sizes", [(128, 128), (1, 200, 55), (256,)], ids=str)
def test_parts_of_the_keys_merge_into_the_whole(rig, sizes):
    rig.check(*rig.inputs(2, 2, 70, 256), attend=attend_in_parts(*sizes), lse_gradient=True)


def test_rows_that_are_empty_in_some_or_all_parts(rig):
    keep = torch.arange(256, device=rig.device) < rig.starts(0, 100, 256).view(3, 1, 1, 1)
    results = rig.check(*rig.inputs(3, 2, 70, 256), keep, attend=attend_in_parts(128, 128), lse_gradient=True)
    assert (results.pop("lse")[0] == -math.inf).all()
    assert not any(result[0].any() for result in results.values())


@on(CPU, HOPPER, MMA, MMA_FLOAT32)
def test_the_backward_of_each_part_takes_the_merged_results(rig):
    """As a ring does through the C interface, where no autograd differentiates the merge."""
    query, key, value = inputs = [tensor.requires_grad_() for tensor in rig.inputs(1, 2, 70, 256)]
    grad_output = rig.randn(1, 2, 70, 64)
    halves = zip(key.chunk(2, 2), value.chunk(2, 2), strict=True)
    calls = [first_call(query, *half, backend=rig.backend, centre_keys=False) for half in halves]
    with torch.no_grad():
        output, lse = attend_in_parts(128, 128)(*inputs, None, return_lse=True, backend=rig.backend)
        state = torch.stack((lse, torch.zeros_like(lse))).view(torch.int32)
        first, second = (passes.backward(call, output, state, grad_output, None) for call in calls)
    gradients = {
        "grad_query": first[0] + second[0],
        "grad_key": torch.cat((first[1], second[1]), 2),
        "grad_value": torch.cat((first[2], second[2]), 2),
    }
    assert_exact(gradients, inputs, grad_output)


def test_derivatives_against_differences():
    outputs, lses = torch.randn(3, 2, 4, 5, dtype=torch.float64), 3 * torch.randn(3, 2, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(anyattn.merge, (outputs.requires_grad_(), lses.requires_grad_()))


def test_huge_lses_do_not_overflow():
    outputs = torch.randn(2, 3, 5)
    output, lse = anyattn.merge(outputs, torch.tensor([[1e30, -2e30, -3e38], [0, -1e30, -math.inf]]))
    torch.testing.assert_close(output, torch.stack((outputs[0, 0], outputs[1, 1], outputs[0, 2])))
    torch.testing.assert_close(lse, torch.tensor([1e30, -1e30, -3e38]))


OUTPUT, LSE = torch.zeros(2, 3, 5), torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("outputs", "lses", "error", "message"),
    [
        ([], [], ValueError, "0 outputs and 0 lses"),
        ([OUTPUT] * 2, [LSE], ValueError, "2 outputs and 1 lses"),
        ([OUTPUT, OUTPUT[:1]], [LSE] * 2, ValueError, r"outputs\[1\] is torch.float32 \(1, 3, 5\)"),
        ([OUTPUT, OUTPUT.half()], [LSE] * 2, ValueError, r"outputs\[1\] is torch.float16"),
        ([OUTPUT], [LSE.T], ValueError, r"lses\[0\] has shape \(3, 2\) but must have shape \(2, 3\)"),
        ([OUTPUT], [None], TypeError, r"lses\[0\] is a NoneType"),
    ],
)
def test_bad_argument(outputs, lses, error, message):
    with pytest.raises(error, match=message):
        anyattn.merge(outputs, lses)
