"""tools/study.py at a tiny size."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image

from rigs import needs_vnni

TOOLS = Path(__file__).parents[2] / "tools"
TINY = ["--side", "8", "--batch", "8", "--heads", "1", "--depth", "1", "--held-out", "32"]


@pytest.fixture
def study(monkeypatch):
    pytest.importorskip("skimage")
    monkeypatch.syspath_prepend(TOOLS)
    return runpy.run_path(str(TOOLS / "study.py"))


@pytest.mark.parametrize(
    ("device", "backend"),
    [pytest.param("cpu", "cpu", marks=needs_vnni), pytest.param("cuda", "hopper", marks=pytest.mark.gpu)],
)
def test_int8_learns_as_exact_does_and_no_gradient_does_not(study, device, backend, tmp_path):
    (tmp_path / "study.json").write_text("an earlier study")
    study["main"]([*TINY, "--steps", "120", "--seeds", "1", "--device", device, "--output", str(tmp_path)])
    assert (tmp_path / "earlier-1" / "study.json").read_text() == "an earlier study"
    document = json.loads((tmp_path / "study.json").read_text())
    assert [list(run["calls"]) for run in document["runs"]] == [[f"{backend} {p}"] for p in ("exact", "int8", "exact")]
    (exact,), (int8,), (cut_off,) = document["final_losses"].values()
    assert exact < 0.6 * document["runs"][0]["losses"]["12"]
    assert 0 < abs(int8 - exact) < 0.02 * exact
    assert cut_off > 1.04 * exact
    for name in ("curves.png", "samples.png"):
        with Image.open(tmp_path / name) as image:
            assert image.format == "PNG"


def test_training_never_sees_the_held_out_part(study):
    photographs = study["Photographs"](8, torch.device("cpu"))
    assert all(map(torch.equal, photographs.held_out(9), photographs.held_out(9)))
    photographs.held_out_part.fill_(torch.nan)
    assert photographs.training_batch(2000).pictures.isfinite().all()
    assert photographs.held_out(50).pictures.isnan().all()


@pytest.mark.parametrize(
    ("options", "message"), [(["--steps", "0"], "at least 1"), (["--side", "99999"], "at most 256"), ([], "VNNI")]
)
def test_what_cannot_run_names_the_cause(study, options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ANYATTN_CPU_TARGET", "scalar")
    assert study["main"]([*TINY, *options, "--device", "cpu", "--output", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
