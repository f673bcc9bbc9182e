"""`anyattn.mindspore.attention`, in PyNative mode and in graph mode. `make test-mindspore` runs these."""

import subprocess
import sys
import types

import numpy as np
import pytest

pytest.importorskip("mindspore.ops", reason="needs MindSpore: run make test-mindspore")
ms = pytest.importorskip("mindspore")

from anyattn.mindspore import attention  # noqa: E402
from manual import check_reference, run_samples  # noqa: E402
from mindspore_exactness import BothWays, Layer, array, check_exact, mode, plain_results, randn, tensor  # noqa: E402, F401

pytestmark = pytest.mark.usefixtures("mode")
LOWEST = np.finfo(np.float32).min


def inputs(batch=2, heads=3, queries=70, keys=43, head_size=40, dtype=ms.float32):
    return [randn(batch, heads, tokens, head_size, dtype=dtype) for tokens in (queries, keys, keys)]


@pytest.mark.parametrize("dtype", [ms.float32, ms.float16, ms.bfloat16], ids=str)
@pytest.mark.parametrize("head_size", [40, 72, 160, 512])
def test_head_sizes(head_size, dtype):
    check_exact(*inputs(2, 2, 130, 77, head_size, dtype))


@pytest.mark.parametrize("shape", [(2, 1, 1, 43), (2, 3, 70, 43), (3, 1, 43), (70, 43), (43,)], ids=str)
@pytest.mark.parametrize("additive", [False, True])
def test_masks_and_their_gradients(shape, additive):
    results = check_exact(*inputs(), randn(*shape) if additive else tensor(np.random.rand(*shape) > 0.3))
    assert ("grad_attn_mask" in results) == additive


@pytest.mark.parametrize(
    ("dtype", "mask_dtype"), [(ms.float16, ms.float16), (ms.bfloat16, ms.bfloat16), (ms.bfloat16, ms.float32)], ids=str
)
def test_a_mask_gradient_has_the_masks_dtype(dtype, mask_dtype):
    check_exact(*inputs(dtype=dtype), randn(2, 1, 70, 43, dtype=mask_dtype))


@pytest.mark.parametrize("scale", [None, 0.3, 0, -1, np.float32(0.25)])
def test_causal_with_a_mask_and_a_scale(scale):
    check_exact(*inputs(), tensor(np.random.rand(2, 1, 1, 43) > 0.3), is_causal=True, scale=scale)


@pytest.mark.parametrize(("key_heads", "enable_gqa"), [(2, True), (1, False)])
def test_shared_keys_and_another_value_size(key_heads, enable_gqa):
    check_exact(randn(2, 6, 33, 72), randn(2, key_heads, 50, 72), randn(2, key_heads, 50, 24), enable_gqa=enable_gqa)


@pytest.mark.parametrize("leading", [(), (5,)])
def test_fewer_axes(leading):
    check_exact(randn(*leading, 35, 40), randn(*leading, 77, 40), randn(*leading, 77, 40), randn(*leading, 1, 77))


@pytest.mark.parametrize("additive", [False, True])
def test_a_row_with_no_visible_key_gives_zeros(additive):
    keep = np.outer(np.arange(8) < 4, np.arange(8) < 4)
    results = check_exact(*inputs(1, 1, 8, 8, 8), tensor(np.where(keep, 0, -np.inf) if additive else keep))
    for name in ("output", "grad_query", "grad_key", "grad_value"):
        assert not results[name][:, :, 4:].any()


def test_a_row_masked_with_the_lowest_float_gives_the_mean():
    mask = np.zeros((70, 43))
    mask[:, :20] = mask[5] = LOWEST
    query, key, value = inputs()
    results = check_exact(query, key, value, tensor(mask))
    np.testing.assert_allclose(results["output"][:, :, 5], array(value).mean(2), atol=1e-6)


def test_a_mask_of_zeros_and_ones_is_a_bias():
    keep = np.random.rand(80) > 0.5
    check_exact(*inputs(1, 2, 80, 80, 64, ms.bfloat16), tensor(np.outer(keep, keep) * 1.0, ms.bfloat16))


def test_a_nan_in_a_hidden_key_stays_hidden():
    query, key, value = inputs()
    mask, spoiled = tensor(np.arange(43) != 7), array(key)
    spoiled[:, :, 7] = np.nan
    layer = Layer(attention)
    np.testing.assert_array_equal(
        array(layer(query, tensor(spoiled), value, mask)), array(layer(query, key, value, mask))
    )


def test_scores_beyond_float16_stay_finite():
    query, key = (tensor(100 + np.random.randn(1, 2, 64, 64), ms.float16) for _ in range(2))
    value = randn(1, 2, 64, 64, dtype=ms.float16)
    wanted = plain_results(array(query), array(key), array(value), None, array(value))["output"]
    # Scores near 80,000 have a spacing of 1/128 in float32.
    np.testing.assert_allclose(array(Layer(attention)(query, key, value, None)), wanted, atol=8 / 128)


def test_views_give_the_result_of_their_copies():
    def attend(query, key, value, mask):
        return attention(query.swapaxes(1, 2), key[..., 3:43], value[:, :, 43:], mask.broadcast_to((2, 3, 70, 43)))

    given = randn(2, 70, 3, 40), randn(2, 3, 43, 50), randn(2, 3, 86, 40), randn(2, 1, 1, 43)
    query, key, value, mask = map(array, given)
    grad_output = randn(2, 70, 3, 40)
    wanted = plain_results(
        query.swapaxes(1, 2), key[..., 3:43], value[:, :, 43:], mask, array(grad_output).swapaxes(1, 2)
    )
    output, found = BothWays(attend)(*given, grad_output.swapaxes(1, 2))
    found = array(found[0]).swapaxes(1, 2), array(found[1])[..., 3:43], array(found[2])[:, :, 43:], array(found[3])
    for result, name in zip((array(output), *found), wanted, strict=True):
        np.testing.assert_allclose(result, wanted[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"batch": 0}, {"queries": 1, "keys": 1}], ids=str)
def test_empty_axes_and_single_tokens(sizes):
    query, key, value = inputs(**sizes)
    output = array(Layer(attention)(query, key, value, None))
    wanted = plain_results(array(query), array(key), array(value), None, array(query))["output"]
    assert output.shape == wanted.shape
    np.testing.assert_allclose(output, wanted, atol=1e-6)


def test_one_layer_takes_changing_lengths_and_options():
    for queries in (5, 64, 9, 131, 5):
        check_exact(*inputs(queries=queries), is_causal=queries % 2 == 1, scale=1 / queries)


def test_recomputation_gives_the_same_gradients():
    given = (*inputs(), randn(2, 1, 1, 43))
    plain, recomputed = Layer(attention), Layer(attention)
    recomputed.recompute()
    for found, wanted in zip(*(ms.grad(layer, (0, 1, 2, 3))(*given) for layer in (recomputed, plain)), strict=True):
        assert array(wanted).any()
        np.testing.assert_allclose(array(found), array(wanted), atol=1e-5)


@pytest.mark.parametrize(("key_offset", "value_offset"), [(10, 3), (0, 10)])
def test_offsets_stay_out_of_the_gradients(key_offset, value_offset):
    query, key, value, grad_output = (
        tensor(np.random.randn(1, 2, tokens, 60) + offset * np.random.randn(60), ms.bfloat16)
        for tokens, offset in ((50, 0), (1024, key_offset), (1024, value_offset), (50, 0))
    )
    wanted = plain_results(array(query), array(key), array(value), None, array(grad_output))
    _, gradients = BothWays(attention)(query, key, value, None, grad_output)
    for found, name in zip(gradients, ("grad_query", "grad_key"), strict=False):
        assert np.linalg.norm(array(found) - wanted[name]) < 0.01 * np.linalg.norm(wanted[name]), name


def test_a_boolean_mask_may_be_refilled_before_the_backward(mode):  # noqa: F811
    if mode == ms.GRAPH_MODE:
        pytest.skip("a graph has no writes in place")
    query, key, value = inputs()
    mask = tensor(np.arange(43) < 20)
    wanted = array(ms.grad(attention)(query, key, value, tensor(np.arange(43) < 20)))

    def attend(query):
        output = attention(query, key, value, mask)
        mask[:] = True
        return output

    np.testing.assert_array_equal(array(ms.grad(attend)(query)), wanted)


def test_vmap_gives_each_entrys_result():
    query, key, value = inputs()
    found = ms.vmap(Layer(attention), (0, 0, 0, None))(query, key, value, tensor(np.arange(43) < 20))
    np.testing.assert_allclose(array(found), array(attention(query, key[:, :, :20], value[:, :, :20])), atol=1e-5)


def test_a_tangent_raises():
    def attend(query, key, value):
        return attention(query, key, value)

    with pytest.raises((RuntimeError, TypeError), match=r"bprop|Join"):
        array(ms.jvp(attend, tuple(inputs()), tuple(inputs()))[1])


def test_a_second_derivative_raises():
    first = ms.grad(Layer(attention))

    def penalty(query, key, value):
        return (first(query, key, value, None) ** 2).sum()

    with pytest.raises(RuntimeError, match="bprop"):
        array(ms.grad(penalty)(*inputs()))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda: {"key": randn(2, 3, 43, 41)}, RuntimeError, "same head size, but have 40 and 41"),
        (
            lambda: {"value": randn(2, 3, 43, 40, dtype=ms.float16)},
            RuntimeError,
            "value is float16 but query is float32",
        ),
        (lambda: {"mask": randn(70, 44)}, RuntimeError, r"attn_mask has shape \(1, 1, 70, 44\)"),
        (lambda: {"value": randn(2, 3, 43, 513)}, RuntimeError, "largest head size is 512"),
        (lambda: {"query": randn(2, 3, 70, 40, dtype=ms.float64)}, ValueError, "query is Float64"),
        (lambda: {"mask": randn(43, dtype=ms.int32)}, ValueError, "attn_mask is Int32"),
        (lambda: {"query": randn(1, 2, 3, 70, 40)}, ValueError, "axes, from 2 to 4"),
        (lambda: {"mask": randn(1, 1, 1, 1, 43)}, ValueError, "attn_mask has shape .* more axes"),
        (lambda: {"query": randn(2, 6, 70, 40)}, ValueError, "pass enable_gqa=True"),
        (lambda: {"key": None}, TypeError, "key must be a mindspore.Tensor"),
    ],
)
def test_bad_tensors_are_named(changes, error, message):
    given = dict(zip(("query", "key", "value"), inputs(), strict=True)) | {"mask": None} | changes()
    with pytest.raises(error, match=message):
        array(Layer(attention)(*given.values()))


def test_bad_options_are_named():
    def with_dropout(query, key, value, mask):
        return attention(query, key, value, mask, 0.5)

    def with_a_learnt_scale(query, key, value, scale):
        return attention(query, key, value, scale=scale)

    with pytest.raises(NotImplementedError, match=r"dropout_p is 0\.5"):
        Layer(with_dropout)(*inputs(), None)
    with pytest.raises(TypeError, match="scale must be a Python number"):
        Layer(with_a_learnt_scale)(*inputs(), tensor(0.5))


@pytest.mark.parametrize(
    ("name", "bad", "error"),
    [
        ("is_causal", "False", TypeError),
        ("is_causal", 0.125, TypeError),
        ("enable_gqa", "no", TypeError),
        ("dropout_p", False, TypeError),
        ("scale", "0.5", TypeError),
        ("scale", True, TypeError),
        ("scale", float("nan"), RuntimeError),
    ],
)
def test_an_option_of_the_wrong_kind_gives_no_numbers(name, bad, error):
    dropout_p, is_causal, scale, enable_gqa = (
        {"dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False} | {name: bad}
    ).values()

    def attend(query, key, value, mask):
        return attention(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    with pytest.raises(error, match=f"{name} is"):
        array(Layer(attend)(*inputs(), None))


def test_a_tensor_is_no_flag():
    def attend(query, key, value, flag):
        return attention(query, key, value, is_causal=flag)

    with pytest.raises(TypeError, match="is_causal is"):
        Layer(attend)(*inputs(), tensor([True, False]))


def test_dynamic_shapes_work_or_raise(mode):  # noqa: F811
    query, key, value = inputs()
    layer = Layer(attention)
    layer.set_inputs(ms.Tensor(shape=(2, 3, None, 40), dtype=ms.float32), key, value, None)
    if mode == ms.GRAPH_MODE:
        with pytest.raises(NotImplementedError, match="no dynamic shapes in a graph"):
            layer(query, key, value, None)
    else:
        check_exact(query, key, value, attend=layer)


def test_another_device_target_raises(monkeypatch):
    get_context = ms.get_context
    monkeypatch.setattr(ms, "get_context", lambda name: "GPU" if name == "device_target" else get_context(name))
    with pytest.raises(NotImplementedError, match="the device target is GPU"):
        Layer(attention)(*inputs(), None)


def test_a_long_call_takes_linear_memory(mode):  # noqa: F811
    """In a process of its own, which also shows that nothing imports torch. The scores would take 1 GiB."""
    script = f"""
import resource, sys, mindspore as ms, numpy as np
from anyattn.mindspore import attention
gradient = ms.grad(ms.jit(attention) if {mode == ms.GRAPH_MODE} else attention)
peaks = []
for tokens in (64, 16384):
    x = ms.Tensor(np.random.randn(1, 1, tokens, 8), ms.float32)
    assert np.isfinite(gradient(x, x, x, x[..., :1].swapaxes(2, 3)).asnumpy()).all()
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
assert peaks[1] - peaks[0] < 100 * 1024, peaks
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_manual(monkeypatch):
    check_reference(sys.modules["anyattn.mindspore"])
    pytest.importorskip("mindone")
    module = types.ModuleType("samples")
    monkeypatch.setitem(sys.modules, "samples", module)  # the graph compiler looks a function's globals up there
    names = run_samples("docs/mindspore.md", vars(module))
    assert [gradient.shape for gradient in names["gradients"]] == [names[it].shape for it in ("query", "key", "value")]
    assert np.isfinite(array(names["output"])).all()
