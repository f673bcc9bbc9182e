"""tools/sanitize.py, as far as it can be checked without a GPU."""

import os
import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest

import anyattn
from anyattn._attention.explain import explain_for

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "sanitize.py"))
CLEAN = "every call finished\n========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"


@pytest.mark.parametrize("name", [name for name in TOOL["GROUPS"] if name != "rowwise"])
def test_its_calls_are_valid_and_their_back_end_takes_them(name):
    group = TOOL["GROUPS"][name]
    for call in group.calls:
        options = {"backend": group.backend, "enable_gqa": True, **call.options}
        plan = explain_for(group.architecture or 90, *TOOL["make_arguments"](call, "cpu"), **options)
        assert (plan.backend, plan.precision) == (group.backend, call.options.get("precision", "exact"))
        TOOL["run_call"](replace(call, options={**call.options, "precision": None}), "cpu", "cpu")
    assert anyattn.stats()["cpu", "exact"] >= len(group.calls)


def test_its_row_wise_calls_are_valid():
    TOOL["run_rowwise"]("cpu")  # it raises unless the results are finite


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        (f"echo '{CLEAN}'", "clean"),
        (f"echo '{CLEAN.replace('0 hazards', '2 hazards')}'", "FAILED"),
        (f"echo '{CLEAN.splitlines()[1]}'", "FAILED"),
        (f"echo '{CLEAN}'; exit 1", "FAILED"),
        ("sleep 600; true", "TIMED OUT"),
    ],
    ids=["clean", "hazards", "cut short", "status", "hang"],
)
@pytest.mark.skipif(os.name == "nt", reason="needs sh")
def test_only_a_whole_clean_run_passes(script, outcome, tmp_path, monkeypatch, capsys):
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    timeout = "1" if outcome == "TIMED OUT" else "60"
    assert TOOL["main"](["--tools", "racecheck", "--groups", "mma", "--timeout", timeout]) == (outcome != "clean")
    assert re.match(f"racecheck +mma +{outcome}", capsys.readouterr().out)
