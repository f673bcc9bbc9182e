"""`anyattn bench --sparse`, on small tensors."""

import json

import pytest

import anyattn
from anyattn._measure import sparse
from anyattn.cli import main


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setitem(sparse.SIZES, "small", (3, 512))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_writes_a_row_for_each_pattern_and_pass(device, tmp_path):
    options = ["--device", device, "--size", "small", "--rounds", "1", "--peers", "--cases", "*d64", "[uwdn]*"]
    assert main(["bench", "--sparse", *options, "--json", str(tmp_path / "rows.json")]) == 0
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert len(rows) == 12 and all(row["seconds"].keys() >= {"anyattn", "dense"} and row["share"] < 1 for row in rows)


@pytest.mark.gpu
def test_the_int8_row_runs_in_8_bits():
    assert main(["bench", "--sparse", "--size", "small", "--rounds", "1", "--peers", "--cases", "*int8"]) == 0
    assert set(anyattn.stats()) == {("hopper", "int8")}


def test_a_wrong_result_gets_no_time(monkeypatch, capsys):
    attention = anyattn.attention
    monkeypatch.setattr(anyattn, "attention", lambda *tensors, **_: attention(*tensors))
    assert main(["bench", "--sparse", "--device", "cpu", "--rounds", "1", "--cases", "random-64-d64"]) == 1
    assert "anyattn is wrong" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host"], "--host cannot be used"),
        (["--cases", "flux"], "no case matches"),
        (["--peers", "math"], "Its peer"),
    ],
)
def test_it_refuses_what_it_cannot_honour(options, message, capsys):
    assert main(["bench", "--sparse", "--device", "cpu", *options]) == 2
    assert message in capsys.readouterr().err
