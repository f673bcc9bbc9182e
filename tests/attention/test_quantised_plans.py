"""Where the planner takes 8 bits, and the reasons that it gives. No GPU is needed."""

import pytest
import torch

import anyattn
from anyattn._attention.explain import explain_for
from rigs import needs_vnni


def stand_ins(queries=4096, keys=4096, head_size=128, dtype=torch.bfloat16, device="meta", requires_grad=True):
    row = torch.empty(head_size, dtype=dtype, device=device, requires_grad=requires_grad)
    return [row.expand(1, 24, tokens, -1) for tokens in (queries, keys, keys)]


@pytest.mark.parametrize("precision", ["int8", "int8_fp8"])
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
def test_cross_attention_stays_exact_and_says_why(architecture, precision):
    plan = explain_for(architecture, *stand_ins(keys=77), precision=precision)
    assert (plan.backend, plan.precision) == ("hopper" if architecture == 90 else "mma", "exact")
    assert any(reason.startswith(f"not {plan.backend} in int8: ") for reason in plan.reasons), plan


@pytest.mark.parametrize(("allowed", "chosen"), [(None, "exact"), ("exact",) * 2, ("int8",) * 2, ("int8_fp8", "int8")])
def test_long_self_attention_takes_the_lowest_precision_allowed(allowed, chosen):
    plan = explain_for(86, *stand_ins(), precision=allowed)
    assert (plan.backend, plan.precision) == ("mma", chosen)
    assert ("int8_fp8 means int8" in str(plan)) == (allowed == "int8_fp8")


@pytest.mark.parametrize(
    ("sizes", "options", "chosen"),
    [
        ({"queries": 4608, "keys": 4608}, {}, "int8_fp8"),
        ({"queries": 32760, "keys": 32760, "requires_grad": True}, {}, "int8"),
        ({"queries": 8192, "keys": 8192, "head_size": 160}, {}, "int8"),
        ({"queries": 4608, "keys": 4608, "requires_grad": True}, {}, "no faster than more bits"),
        ({"queries": 1024, "keys": 1024}, {}, "no faster than more bits"),
        ({"queries": 32760, "keys": 32760, "head_size": 64}, {}, "exponentials set the pace"),
        ({"queries": 32760, "keys": 32760, "head_size": 96, "requires_grad": True}, {}, "backward pays only"),
        ({"queries": 32760, "keys": 32760}, {"window": (256, 256)}, "meets only 512 others"),
        ({"queries": 256, "keys": 65536}, {}, "too few to fill the card"),
    ],
)
def test_hopper_takes_8_bits_where_they_are_faster(sizes, options, chosen):
    plan = explain_for(90, *stand_ins(**{"requires_grad": False, **sizes}), precision="int8_fp8", **options)
    assert plan.precision == (chosen if chosen.startswith("int8") else "exact")
    assert chosen in str(plan)


@pytest.mark.parametrize("architecture", [89, 120])
def test_fp8_is_only_for_calls_without_a_backward(architecture):
    assert explain_for(architecture, *stand_ins(requires_grad=False), precision="int8_fp8").precision == "int8_fp8"
    plan = explain_for(architecture, *stand_ins(), precision="int8_fp8")
    assert plan.precision == "int8"
    assert "a backward will follow" in str(plan)


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
def test_naming_a_back_end_forces_the_precision(architecture):
    inputs = stand_ins(9, 77, 40)
    assert explain_for(architecture, *inputs, backend="mma", precision="int8").precision == "int8"
    with_fp8 = explain_for(architecture, *inputs, backend="mma", precision="int8_fp8")
    assert with_fp8.precision == ("int8_fp8" if architecture >= 89 else "int8")


@pytest.mark.parametrize(
    ("sizes", "options", "cause"),
    [
        ({"dtype": torch.float32}, {}, "not float32"),
        ({"head_size": 264}, {}, "up to 256"),
        ({}, {"softcap": 30.0}, "softcap"),
        ({}, {"dropout_p": 0.1}, "dropout"),
    ],
)
def test_what_8_bits_cannot_do_runs_exact_unless_forced(sizes, options, cause):
    plan = explain_for(86, *stand_ins(**sizes), precision="int8", **options)
    assert (plan.backend, plan.precision) == ("mma", "exact")
    assert cause in str(plan)
    with pytest.raises(NotImplementedError, match=f"in precision int8: .*{cause}"):
        explain_for(86, *stand_ins(**sizes), precision="int8", backend="mma", **options)


def test_fp8_takes_no_dense_mask():
    mask = torch.empty(4096, 4096, dtype=torch.bool, device="meta")
    plan = explain_for(89, *stand_ins(requires_grad=False), mask, precision="int8_fp8")
    assert plan.precision != "int8_fp8"
    assert "not mma in int8_fp8: FP8 scales" in str(plan)
    with pytest.raises(NotImplementedError, match="FP8 scales"):
        explain_for(89, *stand_ins(), mask, precision="int8_fp8", backend="mma")


@needs_vnni
def test_the_cpu_runs_what_explain_says():
    for keys, backend, precision in (77, None, "exact"), (77, "cpu", "int8"), (4096, None, "int8"):
        query, key = (torch.randn(1, 1, tokens, 64, dtype=torch.float16) for tokens in (4096, keys))
        plan = anyattn.explain(query, key, key, precision="int8_fp8", backend=backend)
        anyattn.attention(query, key, key, precision="int8_fp8", backend=backend)
        assert (plan.backend, plan.precision) == ("cpu", precision)
        assert anyattn.stats(reset=True) == {("cpu", precision): 1}


def test_a_cpu_without_vnni_stays_exact_unless_forced(monkeypatch):
    monkeypatch.setenv("ANYATTN_CPU_TARGET", "scalar")
    inputs = stand_ins(device="cpu")
    plan = anyattn.explain(*inputs, precision="int8")
    assert plan.precision == "exact"
    assert "VNNI" in str(plan)
    for backend, cause in ("cpu", "VNNI"), ("sliced", "no 8-bit kernels"):
        with pytest.raises(NotImplementedError, match=cause):
            anyattn.explain(*inputs, precision="int8", backend=backend)
