"""`anyattn bench` on other calls than the models' usual ones: --other and --sweep."""

import json
import re
from dataclasses import replace

import pytest
import torch

from anyattn import benchmark
from anyattn._measure.cases import OTHER_CASES, SMALL_OTHER_CASES, Case, make_call, make_inputs
from anyattn._measure.check import Checker
from anyattn._measure.sweep import CALLS, random_cases
from anyattn.cli import main

SDPA = torch.nn.functional.scaled_dot_product_attention
BENCH = ["bench", "--device", "cpu", "--rounds", "1"]


def test_the_masks_of_flux():
    regions, padding = (
        make_inputs(replace(OTHER_CASES[name], batch=1, heads=1, head_size=1), torch.float32, "cpu").mask[0, 0]
        for name in ("regional-flux", "outer-pad-flux")
    )
    assert regions[543].tolist() == [True] * 256 + [False] * 256 + [True] * 4096
    assert regions[256].tolist() == [False] * 256 + [True] * 256 + ([False] * 32 + [True] * 32) * 64
    assert padding[60].tolist() == (~padding[512]).tolist() == [False] * 60 + [True] * 452 + [False] * 4096


@pytest.mark.parametrize("features", [{"causal": True}, {"dense_mask": "bias"}, {"dense_mask": "random"}], ids=str)
def test_checker_covers_each_head_of_a_group(features):
    inputs = make_inputs(Case("grouped", 2, 6, 40, 50, 16, group=3, **features), torch.float32, "cpu")
    checker, results = Checker(inputs), make_call(SDPA, inputs, backward=True)()
    assert checker(results).ok
    results[1][0, 1] *= 1.01
    assert not checker(results).ok


def test_dropout_is_timed_and_the_call_without_it_judged():
    seen = []

    def attention(*tensors, dropout_p, **options):
        seen.append(dropout_p)
        return SDPA(*tensors, dropout_p=dropout_p, **options)

    candidates = {"right": attention, "wrong": lambda *tensors, **options: 2 * SDPA(*tensors, **options)}
    found = benchmark.compare(Case("dropout", 1, 2, 30, 30, 8, dropout=0.5), candidates, torch.float32, "cpu", rounds=2)
    assert [measurement.status for measurement in found.values()] == ["ok", "wrong"]
    assert seen.count(0) == 1 < seen.count(0.5)


def test_other_cases_keep_their_dtypes_and_passes(tmp_path):
    assert SMALL_OTHER_CASES.keys() == OTHER_CASES.keys()
    assert main([*BENCH, "--other", "--cases", "decode-4k", "temporal-25", "--json", str(tmp_path / "b.json")]) == 0
    rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert [(row["dtype"] == "float16", row["pass"], row["best_peer"]) for row in rows] == [
        (False, "forward", "torch"), (True, "forward", "torch"), (True, "forward + backward", "torch"),
    ]  # fmt: skip


def test_the_sweep_is_seeded_and_varied():
    cases = random_cases(CALLS, 0, full_size=True)
    assert cases[:7] == random_cases(7, 0, full_size=True) != random_cases(7, 1, full_size=True)
    for field, kinds in {"dtype": 3, "dense_mask": 3, "group": 4, "head_size": 9, "causal": 2, "trains": 2}.items():
        assert len({getattr(case, field) for case in cases}) == kinds


def test_the_sweep_prints_its_spread_and_the_worst_call(tmp_path, capsys):
    assert main([*BENCH, "--sweep", "4", "--passes", "forward", "--json", str(tmp_path / "b.json")]) == 0
    worst = min(json.loads((tmp_path / "b.json").read_text())["rows"], key=lambda row: row["speedup"])
    figure = f"{worst['speedup']:.2f}x"
    assert re.search(
        f"4 calls.*worst {figure}.*median.*\n  {figure}  {worst['case']['name']} ", capsys.readouterr().out
    )


@pytest.mark.parametrize("option", [["--other"], ["--cases", "flux"], ["--host"]], ids=str)
def test_the_sweep_takes_no_cases(option, capsys):
    assert main([*BENCH, "--sweep", *option]) == 2
    assert "cannot be used with" in capsys.readouterr().err


@pytest.mark.gpu
def test_cases_are_timed_in_order_on_the_threads_that_prepared_them(tmp_path, monkeypatch):
    monkeypatch.setattr("anyattn._measure.batches.compiler_threads", lambda: 2)
    shapes = [f"--shape=1,2,{tokens},256,64" for tokens in (200, 300, 400)]
    assert main(["bench", *shapes, "--peers", "torch", "--rounds", "1", "--json", str(tmp_path / "b.json")]) == 0
    rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert [row["case"]["queries"] for row in rows if row["speedup"]] == [200, 200, 300, 300, 400, 400]
