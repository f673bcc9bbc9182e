"""`anyattn bench --jvp`, on small tensors."""

import json

import pytest

from anyattn._attention import sliced
from anyattn.cli import main

SMALL = ["bench", "--jvp", "--shape", "2,2,70,90,64", "--rounds", "1"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_writes_a_row_for_each_case(device, tmp_path):
    assert main([*SMALL, "--device", device, "--json", str(tmp_path / "rows.json")]) == 0
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert row["is_right"] and min(row[name] for name in ("forward", "jvp", "eager", "unfused")) > 0


def test_it_checks_what_it_times(monkeypatch, capsys):
    tangents = sliced.tangents
    monkeypatch.setattr(sliced, "tangents", lambda *given: [1.1 * x for x in tangents(*given)])
    assert main([*SMALL, "--device", "cpu"]) == 1
    assert "wrong" in capsys.readouterr().out


@pytest.mark.parametrize(("options", "message"), [(["--causal"], "--causal cannot"), (["--backend", "cpu"], '"cpu"')])
def test_it_refuses_what_it_cannot_honour(options, message, capsys):
    assert main([*SMALL, "--device", "cpu", *options]) == 2
    assert message in capsys.readouterr().err
