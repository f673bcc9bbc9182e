"""The switch for mindone, on its real layers. `make test-mindspore` runs these."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("mindspore.ops", reason="needs MindSpore: run make test-mindspore")
ms = pytest.importorskip("mindspore")
pytest.importorskip("mindone")

from mindone.diffusers.models import attention_dispatch, layers_compat  # noqa: E402
from mindone.diffusers.models.attention_processor import Attention  # noqa: E402

from anyattn.mindspore import (  # noqa: E402
    _mindone,
    disable_mindone,
    enable_mindone,
)
from ascend_model import calls, on_ascend  # noqa: E402
from mindspore_exactness import Layer, array, check_exact, mode, plain_results, randn, tensor  # noqa: E402, F401

pytestmark = pytest.mark.usefixtures("mode")
NAME = "scaled_dot_product_attention"


@pytest.fixture(autouse=True)
def _switch():
    assert enable_mindone()
    yield
    disable_mindone()


def inputs(head_size=40, dtype=ms.float32):
    return [randn(2, 3, tokens, head_size, dtype=dtype) for tokens in (35, 21, 21)]


@pytest.mark.parametrize("head_size", [40, 72, 160])
def test_a_layer_trains_as_it_did(head_size):
    """mindone's own attention is the reference. It takes no mask on a CPU, so it gets just the visible keys."""
    layers = [Attention(32, cross_attention_dim=24, heads=2, dim_head=head_size) for _ in range(2)]
    ms.load_param_into_net(layers[1], layers[0].parameters_dict())
    tokens, context = randn(2, 35, 32), np.random.randn(2, 21, 24)
    mask = tensor(np.tile(np.where(np.arange(21) < 15, 0, -10000), (2 * 2, 1, 1)))

    def results(layer, *given):
        output, (gradient, weights) = ms.value_and_grad(layer, 0, layer.trainable_params())(*given)
        return [array(result) for result in (output, gradient, *weights)]

    layers[0].get_attention_scores = None  # the unfused path needs it
    found = results(layers[0], tokens, tensor(context), mask)
    disable_mindone()
    for result, wanted in zip(found, results(layers[1], tokens, tensor(context[:, :15])), strict=True):
        assert wanted.any()
        np.testing.assert_allclose(result, wanted, atol=1e-5 * np.abs(wanted).max())


def test_the_dispatcher_keeps_a_bias_for_each_head():
    def attend(query, key, value, mask):
        tokens_first = query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2)
        return attention_dispatch._native_attention(*tokens_first, mask, is_causal=True).swapaxes(1, 2)

    check_exact(*inputs(72), randn(1, 3, 35, 21), attend=attend, is_causal=True)


def test_a_mask_of_another_dtype_is_cast():
    def attend(query, key, value, mask):
        return layers_compat.scaled_dot_product_attention(query, key, value, mask)

    check_exact(*inputs(dtype=ms.float16), tensor(np.random.rand(21) > 0.3), attend=attend)
    query, key, value, mask = *inputs(), randn(35, 21, dtype=ms.float16)
    wanted = plain_results(*map(array, (query, key, value, mask, query)))["output"]
    np.testing.assert_allclose(array(attend(query, key, value, mask)), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("module", "kind", "tokens_first"),
    [
        ("attention_processor", "Attention", False),
        ("attention_processor", "MochiAttention", False),
        ("autoencoders.autoencoder_kl_cosmos", "CosmosCausalAttention", False),
        ("transformers.transformer_hidream_image", "HiDreamAttention", False),
        ("transformers.transformer_flux", "FluxAttention", True),
        ("transformers.transformer_kandinsky", "Kandinsky5Attention", True),
    ],
)
def test_each_class_keeps_its_layout_and_its_scale(module, kind, tokens_first):
    class Bare(getattr(importlib.import_module(f"mindone.diffusers.models.{module}"), kind)):
        def __init__(self):
            ms.nn.Cell.__init__(self)
            self.scale = 0.2

        def construct(self, query, key, value, mask):
            if not tokens_first:
                return self.scaled_dot_product_attention(query, key, value, attn_mask=mask)
            given = query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2)
            return self.scaled_dot_product_attention(*given, attn_mask=mask).swapaxes(1, 2)

    check_exact(*inputs(), tensor(np.random.rand(2, 1, 1, 21) > 0.3), attend=Bare(), scale=0.2)


def test_every_definition_in_mindone_is_switched():
    folder = Path(layers_compat.__file__).parent
    defined = sum(len(re.findall(rf"(def|import) {NAME}\b", path.read_text())) for path in folder.rglob("*.py"))
    switched = [vars(_mindone._find(module, kind))[NAME].__module__ for module, kind, _ in _mindone._PLACES]
    assert switched == [_mindone.__name__] * defined


def test_wide_heads_stay_with_mindone():
    layer, tokens = Attention(8, heads=1, dim_head=520), randn(1, 9, 8)
    found = array(layer(tokens))
    query, key, value = (array(projection(tokens)) for projection in (layer.to_q, layer.to_k, layer.to_v))
    wanted = layer.to_out[0](tensor(plain_results(query, key, value, None, query)["output"]))
    np.testing.assert_allclose(found, array(wanted), atol=1e-5)


def test_what_anyattn_would_refuse_stays_with_mindone():
    layer = Attention(8, heads=1, dim_head=8)
    query, key, value = (randn(2, 2, 3, 9, 8) for _ in range(3))
    found = array(layer.scaled_dot_product_attention(query, key, value))
    wanted = plain_results(*map(array, (query, key, value)), None, array(query))["output"]
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_disabling_undoes_any_number_of_calls():
    enable_mindone()
    disable_mindone()
    assert getattr(Attention, NAME).__module__ == Attention.__module__
    assert getattr(attention_dispatch, NAME).__module__ == layers_compat.__name__


@pytest.mark.parametrize("head_size", [40, 72])
def test_on_ascend_a_layer_reaches_the_operator_with_a_mask_for_each_head(head_size):
    class Bare(Attention):
        def construct(self, query, key, value, mask):
            return self.scaled_dot_product_attention(query, key, value, attn_mask=mask)

    with on_ascend():
        assert enable_mindone()
        mask = tensor(np.random.rand(2, 3, 1, 21) > 0.3)
        check_exact(*inputs(head_size, ms.float16), mask, attend=Bare(8, heads=3, dim_head=head_size))
        assert calls[-1] == ((2, 3, 35, head_size + 8), None, (2, 3, 35, 21))


def test_dynamic_shapes_stay_with_mindone():
    def attend(query, key, value, mask):
        return _mindone._is_fused(query, key, value, 0.0)

    query, key, value = inputs()
    layer = Layer(attend)
    layer.set_inputs(ms.Tensor(shape=(2, 3, None, 40), dtype=ms.float32), key, value, None)
    assert layer(query, key, value, None) == (ms.get_context("mode") == ms.PYNATIVE_MODE)


def test_a_gpu_keeps_its_own_kernel(monkeypatch):
    monkeypatch.setattr(ms, "get_context", lambda name: "GPU")
    with pytest.warns(UserWarning, match="as it is on GPU"):
        assert not enable_mindone()
    assert getattr(Attention, NAME).__module__ == Attention.__module__
