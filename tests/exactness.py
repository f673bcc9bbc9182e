"""The float64 reference, which shares no code with the library's attention, and the check that results are exact.

`allowed_error` is the criterion. It is applied to the largest error, and its terms are the root sum of squares of what
is added to make an element.
"""

import contextlib
import itertools
import math
import warnings
from unittest import mock

import torch

import anyattn
from anyattn._measure.criterion import allowed_error
from philox import next_dropout_factors

INPUTS = ("query", "key", "value", "attn_mask")


@contextlib.contextmanager
def poisoned():
    """Torch fills every new tensor with NaN, and every byte of a workspace with 0xFF, in deterministic mode."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?i).*deterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode(before)


def plain_attention(query, key, value, attn_mask=None, *, dropout_factors=None, **options):
    """Unfused attention in the inputs' dtype. Gives the output and the log-sum-exp."""
    weights, lse = _plain_weights(query, key, attn_mask, **options)
    if dropout_factors is not None:
        weights = weights * dropout_factors.to(weights.dtype)
    output = _product(weights, _per_query_head(value, query, options)).to(query.dtype)
    return output, lse.expand(output.shape[:-1])


def reference_results(inputs, grad_output=None, grad_lse=None, **options):
    """The output, the lse and any gradients in float64, by name."""
    return _run_plain((*inputs, None)[:4], torch.float64, grad_output, grad_lse, options)


def check_exact(
    query, key, value, attn_mask=None, *, backend, grad_output=None, lse_gradient=False, attend=None, judge=None,
    **options,
):  # fmt: skip
    """Runs anyattn forward and backward on poisoned memory, and asserts that every result is exact.

    The mask's gradient is checked if it requires one. `attend` may stand in for `anyattn.attention`, and `judge` for
    `assert_exact`. Gives the results by name.
    """
    inputs = (query, key, value, attn_mask)
    copies = [tensor if tensor is None else tensor.detach().clone() for tensor in inputs]
    leaves = _leaves(inputs)
    given = {"backend": backend, "return_lse": True, "deterministic": options.pop("deterministic", False), **options}
    options = {name: option for name, option in options.items() if name not in ("precision", "centre_keys")}
    if dropout_p := options.pop("dropout_p", 0):
        options["dropout_factors"] = next_dropout_factors((*query.shape[:3], key.shape[2]), dropout_p, query.device)
    with poisoned():
        output, lse = (attend or (anyattn.attention if lse_gradient else _as_models_call))(*leaves, **given)
        if grad_output is None:
            grad_output = torch.randn(output.shape, device=output.device).to(output.dtype)
        grad_lse = torch.randn_like(lse) if lse_gradient else None
        results = _differentiate(leaves, output, lse, grad_output, grad_lse)
    for name, tensor, copy in zip(INPUTS, inputs, copies, strict=True):
        assert tensor is None or torch.allclose(tensor, copy, 0, 0, equal_nan=True), f"{name} was written to"
    (judge or assert_exact)(results, inputs, grad_output, grad_lse, **options)
    return results


def _as_models_call(*leaves, return_lse, **options):
    """Models do not ask for the lse, so the output that is differentiated comes from a call that does not."""
    with torch.random.fork_rng([leaves[0].device] if leaves[0].is_cuda else []), mock.patch("anyattn._stats.count"):
        with_lse, lse = anyattn.attention(*leaves, return_lse=return_lse, **options)
    output = anyattn.attention(*leaves, **options)
    assert torch.allclose(output, with_lse, 0, 0, equal_nan=True), "asking for the lse changed the output"
    return output, lse


def check_packed(query, key, value, query_starts, key_starts, *, is_causal=False, window=None, **options):
    """`check_exact` for `attention_varlen`, on tensors shaped (1, heads, tokens, head size)."""
    longest = options.pop("max_seqlen_q", None), options.pop("max_seqlen_k", None)

    def attend(query, key, value, _, **given):
        tokens = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        band = {"is_causal": is_causal, "window": window}
        output, lse = anyattn.attention_varlen(*tokens, query_starts, key_starts, *longest, **band, **given)
        return output.transpose(0, 1)[None], lse[None]

    mask = packed_mask(query, key, query_starts, key_starts, is_causal, window)
    return check_exact(query, key, value, mask, attend=attend, enable_gqa=True, **options)


def packed_mask(query, key, query_starts, key_starts, is_causal=False, window=None):
    mask = torch.zeros(query.shape[2], key.shape[2], dtype=torch.bool)
    for rows, columns in zip(*(itertools.pairwise(s.tolist()) for s in (query_starts, key_starts)), strict=True):
        block = mask[slice(*rows), slice(*columns)]
        block.copy_(_band(*block.shape, is_causal, window, "cpu"))
    return mask.to(query.device)


def run_both_ways(query, key, value, grad_output, attn_mask=None, *, attend=None, **options):
    """The output and the gradients by name. Nothing is checked, so nothing waits for the device."""
    leaves = _leaves((query, key, value, attn_mask))
    output = (attend or anyattn.attention)(*leaves, **options)
    return {"output": output.detach(), **_gradients(leaves, output, grad_output)}


def assert_exact(results, inputs, grad_output=None, grad_lse=None, **options):
    """Checks `results`, which holds any of output, lse, grad_query, grad_key, grad_value and grad_attn_mask."""
    inputs = (*inputs, None)[:4]
    dtype = inputs[0].dtype
    accumulator = torch.promote_types(dtype, torch.float32)
    reference = _run_plain(inputs, torch.float64, grad_output, grad_lse, options)
    plain = _run_plain(inputs, dtype, grad_output, grad_lse, options)
    terms = _term_sizes(inputs, grad_output, grad_lse, options)
    for name, result in results.items():
        wanted = reference[name]
        assert result.shape == wanted.shape, f"{name} has shape {result.shape}, not {wanted.shape}"
        if name == "lse":
            _assert_lse(result, wanted, _run_plain(inputs, accumulator, None, None, options)["lse"], dtype)
            continue
        assert result.dtype == plain[name].dtype, f"{name} is {result.dtype}"
        limits = torch.finfo(result.dtype if result.dtype.itemsize < dtype.itemsize else dtype)
        size, term_size = _largest(wanted), max(_largest(terms[name]), limits.tiny)
        sums = max(size, term_size) + (_largest(terms["row_sum"]) if name == "grad_query" else 0)
        error, plain_error = _largest(result - wanted), _largest(plain[name] - wanted)
        assert math.isfinite(plain_error), f"plain PyTorch gives no bound for {name}"
        sum_eps = torch.finfo(accumulator).eps
        allowed = allowed_error(plain_error, size, limits.eps, sums=sums, terms=term_size, sum_eps=sum_eps)
        assert error <= allowed, f"{name} is off by {error:.3g} of {allowed:.3g}; plain PyTorch by {plain_error:.3g}"


def _assert_lse(lse, wanted, plain, dtype):
    """Scores are float32 in every dtype, so `plain` is too; only the weights that are summed may be coarser."""
    assert lse.dtype == torch.float32
    empty = wanted == -math.inf
    assert torch.equal(lse == -math.inf, empty), "lse must be -inf in just the rows with no visible key"
    lse, wanted, plain = lse[~empty], wanted[~empty], plain[~empty]
    floor = torch.finfo(dtype).eps + 8 * torch.finfo(torch.float32).eps * wanted.abs().clamp(min=1)
    error = (lse - wanted).abs()
    assert (error <= 2 * _largest(plain - wanted) + floor).all(), f"lse is off by {_largest(error):.3g}"


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _per_query_head(tensor, query, options):
    if not options.get("enable_gqa") or tensor.shape[-3] == query.shape[-3]:
        return tensor
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], dim=-3)


def _product(left, right):
    """Torch's 16-bit product, before its one rounding. Its own is very slow on most CPUs."""
    accumulator = torch.promote_types(left.dtype, torch.float32)
    return left.to(accumulator) @ right.to(accumulator)


def _scale(query, scale):
    return 1 / math.sqrt(max(1, query.shape[-1])) if scale is None else scale


def _band(queries, keys, is_causal, window, device):
    distance = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
    left, right = (math.inf if side < 0 else side for side in window or (-1, -1))
    return (distance >= -left) & (distance <= (0 if is_causal else right))


def _plain_weights(query, key, mask, *, is_causal=False, scale=None, window=None, softcap=None, enable_gqa=False):
    key = _per_query_head(key, query, {"enable_gqa": enable_gqa})
    scores = _product(query, key.mT)
    if scores.to(query.dtype).isfinite().all():  # an overflow of float16 would allow any error
        scores = scores.to(query.dtype)
    scores = scores * _scale(query, scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    visible = _band(*scores.shape[-2:], is_causal, window, query.device)
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        scores = scores + mask
    scores = torch.where(visible, scores, -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    # Taking the peak out keeps log(sum) from vanishing beside a huge one, which would spoil the gradient.
    peak = scores.detach().amax(-1, keepdim=True) if scores.shape[-1] else 0
    lse = (peak + (scores - peak).logsumexp(-1, keepdim=True)).masked_fill(empty, -math.inf)
    return scores.softmax(-1).masked_fill(empty, 0).to(query.dtype), lse.squeeze(-1)


def _leaves(inputs, dtype=None):
    """Fresh leaves with the inputs' strides. A mask is only ever widened, and takes a gradient if it did before."""
    *tensors, mask = inputs
    leaves = [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in tensors]
    if mask is not None and mask.is_floating_point():
        wide = torch.promote_types(mask.dtype, dtype or mask.dtype)
        mask = mask.detach().to(wide if dtype != tensors[0].dtype else mask.dtype).requires_grad_(mask.requires_grad)
    return [*leaves, mask]


def _gradients(leaves, outputs, grad_outputs):
    wanted = {f"grad_{n}": leaf for n, leaf in zip(INPUTS, leaves, strict=True) if getattr(leaf, "requires_grad", 0)}
    return dict(zip(wanted, torch.autograd.grad(outputs, list(wanted.values()), grad_outputs), strict=True))


def _differentiate(leaves, output, lse, grad_output, grad_lse):
    results = {"output": output.detach(), "lse": lse.detach()}
    if grad_output is None:
        return results
    if grad_lse is None:
        return results | _gradients(leaves, output, grad_output.to(output.dtype))
    return results | _gradients(leaves, (output, lse), (grad_output.to(output.dtype), grad_lse.to(lse.dtype)))


def _run_plain(inputs, dtype, grad_output, grad_lse, options):
    leaves = _leaves(inputs, dtype)
    return _differentiate(leaves, *plain_attention(*leaves, **options), grad_output, grad_lse)


def _term_sizes(inputs, grad_output, grad_lse, options):
    """For each element of each result, the root sum of squares of the terms that are added to make it."""
    options = dict(options)
    factors = options.pop("dropout_factors", None)
    leaves = _leaves(inputs, torch.float64)
    with torch.no_grad():
        weights, _ = _plain_weights(leaves[0], leaves[1], leaves[3], **options)
    squares = [leaf.detach().square().requires_grad_() for leaf in leaves[:3]]
    query, key, value = squares[0], *(_per_query_head(tensor, squares[0], options) for tensor in squares[1:])
    output = (weights if factors is None else weights * factors).square() @ value
    sizes = {"output": output.detach()}
    if grad_output is not None:
        grad_squares = grad_output.double().square()
        grad_weights = grad_output.double() @ _per_query_head(leaves[2].detach(), query, options).mT
        grad_weights = torch.maximum(grad_weights.abs(), (grad_squares @ value.detach().mT).sqrt())
        grad_weights *= 1 if factors is None else factors
        row_terms = (weights * grad_weights).sum(-1, keepdim=True)
        row_terms += 0 if grad_lse is None else grad_lse.abs()[..., None]
        grad_scores = (weights * (grad_weights + row_terms)).square()
        # Differentiating these bilinear forms adds up the squared terms, over broadcast axes too.
        scores = query @ key.mT * _scale(query, options.get("scale")) ** 2
        if getattr(leaves[3], "requires_grad", False):
            scores = scores + leaves[3]
        sizes |= _gradients([*squares, leaves[3]], (output, scores.expand_as(grad_scores)), (grad_squares, grad_scores))
        # The softmax's backward takes one sum from a whole row, so that sum's rounding adds up over the keys.
        mean_key = weights @ _per_query_head(leaves[1].detach(), query, options)
        sizes["row_sum"] = (row_terms * mean_key * _scale(query, options.get("scale"))).square()
    return {name: size.sqrt() for name, size in sizes.items()}
