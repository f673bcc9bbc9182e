"""The plans for Ascend, in both modes, against a model of its operator. `make test-mindspore` runs these."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("mindspore.ops", reason="needs MindSpore: run make test-mindspore")
ms = pytest.importorskip("mindspore")

from anyattn.mindspore import attention  # noqa: E402
from ascend_model import calls, make_primitives, on_ascend  # noqa: E402
from mindspore_exactness import BothWays, Layer, array, check_exact, mode, randn, tensor  # noqa: E402, F401

pytestmark = pytest.mark.usefixtures("mode")
CHIPS = ["ascend910b", "ascend910"]
TWO_SLICES = 2 * 3 * 43 * 20  # for a bias, or without the operator


def inputs(batch=2, heads=3, queries=35, keys=43, head_size=40, dtype=ms.float16):
    return [randn(batch, heads, tokens, head_size, dtype=dtype) for tokens in (queries, keys, keys)]


def own_calls():
    """Less those of the self-check, which has two heads."""
    return [call for call in calls if call[0][1] != 2]


@pytest.mark.parametrize(("head_size", "padded"), [(40, 48), (72, 80), (160, 160)])
def test_head_sizes_are_padded_and_keep_their_scale(head_size, padded):
    with on_ascend():
        check_exact(*inputs(head_size=head_size))
        assert set(own_calls()) == {((2, 3, 35, padded), None, None)}


def test_bfloat16(mode):  # noqa: F811
    if mode == ms.GRAPH_MODE:
        pytest.skip("a graph cannot slice bfloat16 on the CPU")
    with on_ascend():
        check_exact(*inputs(dtype=ms.bfloat16), tensor(np.random.rand(2, 1, 1, 43) > 0.3))
        assert own_calls()


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("shape", [(2, 1, 1, 43), (3, 35, 43), (35, 1)], ids=str)
@pytest.mark.parametrize("additive", [False, True])
def test_masks_and_their_gradients(shape, additive, chip):
    with on_ascend(chip, TWO_SLICES if additive or chip != CHIPS[0] or shape[0] == 3 else TWO_SLICES // 3):
        check_exact(*inputs(), randn(*shape, dtype=ms.float16) if additive else tensor(np.random.rand(*shape) > 0.3))
        assert {query[2] for query, _, _ in own_calls()} == ({20, 15} if chip == CHIPS[0] else set())
        assert all((bias is not None) == additive for _, bias, _ in own_calls())


def test_the_self_check_and_a_bias_pass_if_the_operator_scales_it(capsys):
    with on_ascend(primitives=make_primitives(scales_bias=True)):
        check_exact(*inputs(), randn(1, 3, 35, 43, dtype=ms.float16), scale=0.3)
        assert own_calls() and not capsys.readouterr().err


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("mask", [None, bool, ms.float16], ids=str)
def test_causal_with_shared_keys_and_another_value_size(mask, chip):
    query, key, value = (randn(2, *shape, dtype=ms.float16) for shape in ((6, 50, 40), (2, 33, 40), (2, 33, 56)))
    mask = mask and tensor(np.random.rand(33) > 0.3 if mask is bool else np.random.randn(33), mask)
    with on_ascend(chip, 2 * 6 * 33 * 30):
        check_exact(query, key, value, mask, is_causal=True, scale=0.2, enable_gqa=True)
        assert bool(own_calls()) == (chip == CHIPS[0])
        assert all((given == (2048, 2048)) == (mask is None) for _, _, given in own_calls())


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("additive", [False, True])
def test_rows_with_no_key_and_rows_under_a_huge_bias(additive, chip):
    keep = np.outer(np.arange(8) < 4, np.arange(8) < 4)
    bias = np.where(keep, 0, -np.inf)
    bias[0], bias[1, :2] = -10000, -65504
    with on_ascend(chip):
        results = check_exact(*inputs(1, 1, 8, 8), tensor(bias if additive else keep, ms.float16))
    assert not results["output"][:, :, 4:].any() and not results["grad_query"][:, :, 4:].any()


@pytest.mark.parametrize("chip", CHIPS)
def test_a_nan_in_the_padding_stays_hidden(chip):
    query, key, value = inputs()
    mask, spoiled, grad_output = tensor(np.arange(43) != 7), array(key), randn(2, 3, 35, 40, dtype=ms.float16)
    spoiled[:, :, 7] = np.nan
    with on_ascend(chip):
        layer = BothWays(attention)
        clean, found = (layer(query, given, value, mask, grad_output) for given in (key, tensor(spoiled, ms.float16)))
    for result, wanted in zip((found[0], *found[1][:3]), (clean[0], *clean[1][:3]), strict=True):
        assert np.isfinite(array(wanted)).all() and np.array_equal(array(result), array(wanted))


@pytest.mark.parametrize(
    "case",
    [
        lambda: (*inputs(dtype=ms.float32), tensor(np.where(np.tri(35, 43, 30), np.finfo(np.float32).min, 0))),
        lambda: (*inputs(), randn(35, 43)),
        lambda: inputs(head_size=520),
        lambda: inputs(1, 257, 2, 3),
    ],
    ids=["float32", "float32 bias", "wide heads", "many heads"],
)
def test_what_the_operator_cannot_serve_runs_in_slices(case):
    with on_ascend(budget=TWO_SLICES):
        check_exact(*case())
        assert not own_calls()


def test_fewer_axes_and_empty_ones():
    with on_ascend():
        check_exact(*(randn(tokens, 40, dtype=ms.float16) for tokens in (35, 43, 43)), randn(43, dtype=ms.float16))
        assert not array(Layer(attention)(*inputs(keys=0), None)).any()


@pytest.mark.parametrize("chip", CHIPS)
def test_a_compiled_function_may_attend_twice_beside_other_operators(chip):
    def model(query, key, value, mask):
        for _ in range(2):
            query = attention(query, key, value, mask, is_causal=True)
            query = ms.ops.masked_fill(ms.ops.matmul(query, key[:, :, :40]), mask[:40], 0.0) * 0.2 + query * query
        return query

    given = (*inputs(1, 1), tensor(np.random.rand(43) > 0.3))
    with on_ascend(chip):
        found = ms.grad(ms.jit(model), (0, 1, 2))(*given)
    ms.set_context(mode=ms.PYNATIVE_MODE)
    for result, wanted in zip(found, map(array, ms.grad(model, (0, 1, 2))(*given)), strict=True):
        np.testing.assert_allclose(array(result), wanted, atol=0.01 * np.abs(wanted).max())


def test_recomputation_gives_the_same_gradients():
    given = (*inputs(), tensor(np.random.rand(43) > 0.3))
    plain, recomputed = Layer(attention), Layer(attention)
    recomputed.recompute()
    with on_ascend():
        for found, wanted in zip(*(ms.grad(layer, (0, 1, 2))(*given) for layer in (recomputed, plain)), strict=True):
            assert array(wanted).any() and np.array_equal(array(found), array(wanted))


@pytest.mark.parametrize(
    ("fault", "said"),
    [("scale", "no mask, the output"), ("mask", "mask of the keys"), ("gradient", "key's gradient"), (None, "Flash")],
)
def test_a_faulty_operator_fails_the_self_check(fault, said, capsys):
    """The real primitives have no kernel here."""
    with on_ascend(primitives=make_primitives(fault=fault) if fault else ms.ops.auto_generate):
        for _ in range(2):
            check_exact(*inputs(), tensor(np.random.rand(43) > 0.3))
        assert not own_calls()
    printed = capsys.readouterr().err
    assert printed.count("failed the self-check") == 1 and said in printed and "run in slices" in printed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"key": randn(2, 3, 43, 41, dtype=ms.float16)}, "do not match"),
        (lambda: {"value": randn(1, 3, 43, 40, dtype=ms.float16)}, "do not match"),
        (lambda: {"value": randn(2, 3, 43, 40)}, "must have one dtype"),
        (lambda: {"mask": randn(35, 44)}, "attn_mask has shape"),
    ],
)
def test_bad_tensors_are_named(changes, message):
    given = dict(zip(("query", "key", "value"), inputs(), strict=True)) | {"mask": None} | changes()
    with on_ascend(), pytest.raises(ValueError, match=message):
        Layer(attention)(*given.values())


def test_dynamic_shapes_work_or_raise(mode):  # noqa: F811
    query, key, value = inputs()
    layer = Layer(attention)
    layer.set_inputs(ms.Tensor(shape=(2, 3, None, 40), dtype=ms.float16), key, value, None)
    with on_ascend():
        if mode == ms.GRAPH_MODE:
            with pytest.raises(NotImplementedError, match="no dynamic shapes in a graph"):
                layer(query, key, value, None)
        else:
            check_exact(query, key, value, attend=layer)


def test_a_long_call_takes_linear_memory(mode):  # noqa: F811
    """In a process of its own, which also shows that nothing imports torch. One copy of the scores takes 64 MiB.

    In a graph, each CPU kernel that broadcasts keeps 16 bytes an element. So there it takes a forward with no mask.
    """
    script = f"""
import resource, sys, mindspore as ms, numpy as np
from anyattn.mindspore import attention
from ascend_model import on_ascend
is_graph, peaks = {mode == ms.GRAPH_MODE}, []
for tokens in (64, 4096):
    x = ms.Tensor(np.random.randn(1, 1, tokens, 16), ms.float16)
    for chip in {CHIPS}[is_graph:]:
        with on_ascend(chip, tokens**2 // 32):
            given = (x, x, x) if is_graph else (x, x, x, ms.Tensor(np.arange(tokens) > 9))
            assert np.isfinite((ms.jit if is_graph else ms.grad)(attention)(*given).asnumpy()).all()
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
assert peaks[1] - peaks[0] < 64 * 1024, peaks
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parent)
