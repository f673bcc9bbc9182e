"""The row-wise kernels as far as they can be checked without a GPU."""

import re

import pytest

from row_cases import compile_case


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "rows"))


@pytest.mark.parametrize(
    "name", ["flux", "wan", "flux-block-lora", "wan-block", "first-norm", "last-add", "geglu", "resnet-lora"]
)
def test_the_models_kernels_do_not_spill(name):
    for report in compile_case(name, 90):
        assert set(re.findall(r"(\d+) bytes (?:spill stores|stack frame)", report)) == {"0"}, report


@pytest.mark.parametrize("name", ["minimax", "odd-heads", "odd-width", "swiglu"])
def test_they_compile_for_sm_75(name):
    reports = compile_case(name, 75)
    assert ["sm_75" in report and "warning" not in report for report in reports] == [True, True], reports
