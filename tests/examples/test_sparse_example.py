"""The example of sparse fine-tuning, at a tiny size."""

import runpy
from pathlib import Path

import anyattn


def test_every_pattern_learns(tmp_path):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_sparse.py"))["main"]
    anyattn.stats(reset=True)
    runs = main(["--grid", "5", "7", "8", "--pretrain-steps", "3", "--steps", "6", f"--output={tmp_path}/a/plot.png"])
    assert set(anyattn.stats()) == {("cpu", "exact")}
    assert all(run.after < run.before for run in runs.values())
    assert runs["top_k"].blocks.mean() < runs["dense"].blocks.mean() == 1
    assert (tmp_path / "a" / "plot.png").read_bytes().startswith(b"\x89PNG")
