"""The float32 forward that needs no head splits."""

import pytest

import anyattn
from rigs import MMA_FLOAT32, on


def check(rig, *inputs, **options):
    assert "head splits" not in anyattn.explain(*inputs, backend="mma").reasons[0]
    rig.check(*inputs, **options)


@on(MMA_FLOAT32)
@pytest.mark.parametrize(("head_size", "value_size"), [(512, 512), (160, 160), (21, 389), (300, 136)])
def test_long_rows_and_large_scores(rig, head_size, value_size):
    """The backward must rebuild the very same scores."""
    query, key, value = rig.inputs(2, 4, 700, 2100, head_size, value_size=value_size)
    check(rig, 4 * query, key, value, lse_gradient=True)


@on(MMA_FLOAT32)
@pytest.mark.parametrize("feature", ["boolean", "bias", "split keys"])
def test_with_other_features(rig, feature):
    queries = 5 if feature == "split keys" else 330
    mask = {"boolean": rig.keep(queries, 1100), "bias": rig.randn(queries, 1100), "split keys": rig.keep(1, 1100)}
    options = {"is_causal": feature == "boolean", "dropout_p": 0.2 * (feature == "bias")}
    check(rig, *rig.inputs(1, 2, queries, 1100, 256), mask[feature], **options)
