"""`merge`, and ring attention's use of the log-sum-exp."""

import math

import pytest
import torch

import anyattn
from anyattn._attention import passes
from anyattn._attention.arguments import first_call
from exactness import assert_exact
from rigs import CPU, HOPPER, MMA, MMA_FLOAT32, on


def attend_in_parts(*sizes):
    def attend(query, key, value, mask, **options):
        masks = [None] * len(sizes) if mask is None else mask.split(sizes, 3)
        parts = zip(key.split(sizes, 2), value.split(sizes, 2), masks, strict=True)
        return anyattn.merge(*zip(*(anyattn.attention(query, *part, **options) for part in parts), strict=True))

    return attend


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
    output, lse = anyattn.merge(outputs, torch.tensor([[1e30, -1e30, -3e38], [0, -1e30, -math.inf]]))
    torch.testing.assert_close(output, torch.stack((outputs[0, 0], outputs[:, 1].mean(0), outputs[0, 2])))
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
