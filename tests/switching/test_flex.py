"""`enable` and `switch` serve flex_attention."""

import inspect
import pickle

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import anyattn
from anyattn._switching import flex as served
from block_masks import random_mask
from exactness import assert_exact, run_both_ways
from rigs import CPU, HOPPER, on

pytestmark = pytest.mark.filterwarnings("ignore:.*(flex_attention called without|return_lse is deprecated)")
OURS = "cpu", "exact"


@pytest.fixture(autouse=True)
def fresh_counts():
    anyattn.stats(reset=True)


def test_a_reference_bound_earlier_is_served_with_gradients():
    mask, dense = random_mask((1, 4), (70, 90), (32, 32), (2, 1))

    def attend(query, key, value, _, return_lse, backend, deterministic, **options):
        return flex_attention(query, key, value, None, mask, return_lse=return_lse, **options)

    with anyattn.enable():
        inputs = CPU.inputs(2, 4, 70, 90, 16, kv_heads=2)
        CPU.check(*inputs, dense, attend=attend, lse_gradient=True, enable_gqa=True, scale=0.3)
    assert anyattn.stats() == {OURS: 1}
    assert pickle.loads(pickle.dumps(flex_attention)) is flex_attention
    assert "block_mask" in inspect.signature(flex_attention).parameters


@pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="this torch has no return_aux")
def test_results_are_those_of_torch():
    inputs = CPU.inputs(1, 2, 40, 40, 16)
    mask = create_block_mask(lambda b, h, query, key: query > key, None, None, 40, 40, "cpu", 16)
    options = {"block_mask": mask, "return_aux": flex.AuxRequest(lse=True)}
    output, aux = flex_attention(*inputs, **options)
    assert not anyattn.stats()
    with anyattn.enable():
        ours, our_aux = flex_attention(*inputs, **options)
        unmasked, no_aux = flex_attention(*inputs, return_aux=flex.AuxRequest())
        assert anyattn.stats(reset=True) == {OURS: 2}
    torch.testing.assert_close((ours, our_aux.lse), (output, aux.lse), check_stride=True)
    assert type(our_aux) is type(aux) and our_aux.max_scores is None and no_aux == (None, None)
    assert_exact({"output": unmasked}, inputs)


def test_installing_again_still_reaches_torch():
    inputs = CPU.inputs(1, 2, 8, 8, 16)
    for _ in range(2):
        served.install()
    assert_exact({"output": flex_attention(*inputs)}, inputs)
    assert not anyattn.stats()


def test_the_rest_is_left_to_torch_with_its_reason(monkeypatch):
    inputs, (mask, _), reasons = CPU.inputs(1, 2, 8, 8, 16), random_mask((1, 1), (8, 8), (4, 4)), []
    with anyattn.enable():
        with pytest.raises((ValueError, RuntimeError), match="block_mask was created for"):
            flex_attention(*CPU.inputs(1, 2, 9, 8, 16), block_mask=mask)
        with pytest.raises(ValueError, match="enable_gqa"):
            flex_attention(*CPU.inputs(1, 2, 8, 8, 16, kv_heads=1))
        monkeypatch.setattr(served, "_torch_function", lambda *_, **__: "torch's")
        monkeypatch.setattr("anyattn._stats.reporter", lambda group, _: reasons.append(group[2]))
        assert flex_attention(*inputs, lambda score, *_: score) == "torch's"
        assert flex_attention(*(x.double() for x in inputs), block_mask=mask) == "torch's"
        with anyattn.enable(backend="vendor"):
            assert flex_attention(*inputs, block_mask=mask) == "torch's"
    assert [reason.removeprefix("FlexAttention: ") for reason in reasons] == [
        "it has a score_mod",
        "not cpu: it has no float64 kernel",
        'backend "vendor" cannot run this call: it takes no block mask',
    ]


def test_compiled_calls_follow_the_settings():
    inputs, grad_output = CPU.inputs(1, 2, 40, 40, 16), CPU.randn(1, 2, 40, 16)
    mask, dense = random_mask((1, 2), (40, 40), (16, 16))
    compiled = torch.compile(flex_attention, backend="eager", fullgraph=True)
    for backend in "cpu", "sliced":
        with anyattn.enable(backend=backend):
            results = run_both_ways(*inputs, grad_output, attend=lambda *x: compiled(*x[:3], block_mask=mask))
        assert_exact(results, (*inputs, dense), grad_output)
        assert anyattn.stats(reset=True) == {(backend, "exact"): 1}
    compiled(*inputs, block_mask=mask)
    assert not anyattn.stats()


@on(HOPPER)
def test_a_gpu_serves_block_masks(rig):
    inputs, grad_output = rig.inputs(1, 2, 256, 512), rig.randn(1, 2, 256, 64)
    mask, dense = random_mask((1, 2), (256, 512), (64, 64), (1, 1), rig.device)
    with anyattn.enable():
        results = run_both_ways(*inputs, grad_output, attend=lambda *x: flex_attention(*x[:3], block_mask=mask))
    assert_exact(results, (*inputs, dense), grad_output)
    assert anyattn.stats() == {("hopper", "exact"): 1}
