"""The inputs that the 8-bit precisions are specified on, and how far from float64 their results may be."""

import math
from typing import NamedTuple

import torch

from anyattn._measure.criterion import EIGHT_BIT_LIMITS, RESULTS
from exactness import reference_results


class Limits(NamedTuple):
    """L2 errors of RESULTS, in percent of the true tensor."""

    int8: tuple[float, float, float, float]
    int8_fp8: tuple[float, float, float, float]
    spread: float  # the standard deviation of the scores, which sets the error of the lse


LIMITS = {
    "normal": Limits(**EIGHT_BIT_LIMITS, spread=1),
    "tiny_gradient": Limits(**EIGHT_BIT_LIMITS, spread=1),
    "offset": Limits((0.5, 4.5, 2.5, 2), (0.5, 9.5, 4.5, 2.5), 2),
    "spread_4": Limits((3, 4, 4, 3.5), (5, 7, 6.5, 3.5), 4),
    "spread_8": Limits((4, 8, 8, 4), (5.5, 12.5, 12, 4), 8),
    "sink": Limits((1.5, 4, 3.5, 1.5), (4.5, 12, 12.5, 1.5), 2),
}


def draw(rig, kind, batch, heads, queries, keys, head_size, *, kv_heads=None):
    """Query, key, value and the output's gradient, of a kind in LIMITS."""
    query, key, value = (x.float() for x in rig.inputs(batch, heads, queries, keys, head_size, kv_heads=kv_heads))
    grad_output = torch.randn_like(query)
    if kind == "tiny_gradient":  # about 1e-6, and varying 100-fold by token
        grad_output *= 10 ** (2 * torch.rand_like(query[..., :1]) - 7)
    if kind == "offset":  # four large channels, scores that spread by 2, and a vector that all tokens share
        for tensor in query, key:
            tensor[..., :4] *= 5
            tensor *= math.sqrt(2 / math.sqrt((head_size - 4 + 4 * 5**4) / head_size))
        key += 10 * torch.randn_like(key[:, :, :1])
        value += 3 * torch.randn_like(value[:, :, :1])
    if kind.startswith("spread"):
        query *= LIMITS[kind].spread
    if kind == "sink":  # the first key takes about 57% of the weight, and has a small value
        query[..., 0], key[..., 0], key[:, :, 0] = math.sqrt(head_size) / 4, 0, 0
        key[:, :, 0, 0] = 4 * (math.log(keys) + 0.77)
        value[:, :, 0] *= 0.1
    return [tensor.to(rig.dtype) for tensor in (query, key, value, grad_output)]


def percent_error(result, wanted):
    return 100 * ((result - wanted).norm() / wanted.norm()).item()


def assert_within(results, inputs, grad_output=None, grad_lse=None, *, precision, kind="normal", floor=0, **options):
    """Like `assert_exact`. `floor` is an error for each element, for results that are 0 only as their terms cancel."""
    reference = reference_results(inputs, grad_output, grad_lse, **options)
    limits = dict(zip(RESULTS, getattr(LIMITS[kind], precision), strict=True))
    limits["grad_attn_mask"] = limits["grad_key"]
    faults = []
    for name, result in results.items():
        wanted = reference[name]
        assert result.shape == wanted.shape, f"{name} has shape {result.shape}, not {wanted.shape}"
        assert result.dtype == (torch.float32 if name == "lse" else inputs[0].dtype), f"{name} is {result.dtype}"
        if name == "lse":
            empty = wanted == -math.inf
            assert torch.equal(result == -math.inf, empty), "lse must be -inf in just the rows with no visible key"
            error = (result - wanted)[~empty].square().mean().sqrt().item()
            faults += [] if error <= 0.015 * LIMITS[kind].spread else [f"lse is off by {error:.3g}"]
        elif not (result - wanted).norm() <= limits[name] / 100 * wanted.norm() + floor * math.sqrt(wanted.numel()):
            faults.append(f"{name} is off by {percent_error(result, wanted):.3g}% of {limits[name]}% allowed")
    assert not faults, "; ".join(faults)
