"""`anyattn bench --rowwise`, on small tensors."""

import json

import pytest
import torch

import anyattn
from anyattn._measure import rowwise, timing
from anyattn.cli import main

SMALL = rowwise.Size("small", 40, 2, "token", torch.float32)


@pytest.fixture(autouse=True)
def two_sets(monkeypatch):
    monkeypatch.setattr(rowwise, "_ROTATED_BYTES", 30000)


@pytest.mark.parametrize("is_right", [True, False])
def test_it_checks_what_it_times(is_right, monkeypatch):
    modulate = anyattn.modulate
    monkeypatch.setattr(rowwise, "GraphTimer", timing.ClockTimer)
    if not is_right:
        monkeypatch.setattr(anyattn, "modulate", lambda x, *rest: modulate(x, *rest) * (1 + (x.itemsize == 2) / 20))
    for operator, moved in rowwise.MOVED.items():
        rows = rowwise.measure(operator, SMALL, torch.device("cpu"), rounds=1)
        assert [row.is_right for row in rows] == [is_right or operator != "modulate"] * len(moved)


@pytest.mark.parametrize(("options", "message"), [([], "cannot run on cpu"), (["--host"], "--host cannot be used")])
def test_it_refuses_what_it_cannot_honour(options, message, capsys):
    assert main(["bench", "--rowwise", "--device", "cpu", *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_it_writes_a_row_for_each_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("anyattn.cli.bench.rowwise.SIZES", [SMALL])
    assert main(["bench", "--rowwise", "--rounds", "1", "--json", str(tmp_path / "rows.json")]) == 0
    assert len(json.loads((tmp_path / "rows.json").read_text())["rows"]) == 14
