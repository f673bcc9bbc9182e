"""The row-wise kernels as far as they can be checked without a GPU."""

import re

import pytest

from anyattn import _native
from anyattn._rowwise import passes
from row_cases import CASES


def compile_case(name, architecture, monkeypatch):
    """Runs it on the CPU, and compiles each pass that a GPU would launch."""
    reports, define_forward, define_backward = [], passes.define_forward, passes.define_backward

    def forward(options, tensors):
        reports.append(_native.rowwise_compile(options, tensors, None, architecture))
        return define_forward(options, tensors)

    def backward(options, tensors, wanted):
        reports.append(_native.rowwise_compile(options, tensors, wanted, architecture))
        return define_backward(options, tensors, wanted)

    monkeypatch.setattr(passes, "define_forward", forward)
    monkeypatch.setattr(passes, "define_backward", backward)
    CASES[name].check("cpu")
    return reports


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "rows"))


@pytest.mark.parametrize(
    "name", ["flux", "wan", "flux-block-lora", "wan-block", "first-norm", "last-add", "geglu", "resnet-lora"]
)
def test_the_models_kernels_do_not_spill(name, monkeypatch):
    for report in compile_case(name, 90, monkeypatch):
        assert set(re.findall(r"(\d+) bytes (?:spill stores|stack frame)", report)) == {"0"}, report


@pytest.mark.parametrize("name", ["minimax", "odd-heads", "odd-width", "swiglu"])
def test_they_compile_for_sm_75(name, monkeypatch):
    reports = compile_case(name, 75, monkeypatch)
    assert ["sm_75" in report and "warning" not in report for report in reports] == [True, True], reports
