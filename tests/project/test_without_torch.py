"""The package does not ask pip for torch, so it says itself when torch is missing or too old."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import anyattn
from anyattn._imports import require_torch

TORCHES = {"has none": "raise ModuleNotFoundError(name='torch')", "has 2.5.1+cu121": "__version__ = '2.5.1+cu121'"}


@pytest.fixture(params=TORCHES)
def python(request, tmp_path):
    def python(*arguments):
        path = os.pathsep.join((str(tmp_path), str(Path(anyattn.__file__).parents[1])))
        environment = {**os.environ, "PYTHONPATH": path, "PYTHONUTF8": "1"}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, encoding="utf-8")

    (tmp_path / "torch.py").write_text(TORCHES[request.param])
    python.message = f"anyattn needs torch 2.6 or newer, and {sys.executable} {request.param};"
    return python


def test_the_first_use_names_the_cause(python):
    result = python("-c", "import anyattn; print(anyattn.stats()); anyattn.attention")
    assert result.stdout == "Counter()\n" and python.message in result.stderr


def test_the_command_names_the_cause_and_still_gives_help(python):
    result = python("-m", "anyattn.cli", "doctor")
    assert result.returncode == 2 and result.stderr.startswith(f"anyattn doctor: error: {python.message}")
    result = python("-m", "anyattn.cli", "--help")
    assert result.returncode == 0 and "install-node" in result.stdout and "needs torch 2.6" in result.stdout


@pytest.mark.parametrize("python", ["has 2.5.1+cu121"], indirect=True)
def test_a_program_with_an_old_torch_runs_and_is_told(python):
    result = python("-m", "anyattn.cli", "run", sys.executable, "-c", "import torch; print('ran')")
    assert (result.returncode, result.stdout) == (0, "ran\n") and python.message in result.stderr


@pytest.mark.parametrize("version", ["2.6.0", "2.6.0a0+git1eba9b3", "2.10.0.dev20251001+rocm7.0", "3.0.0"])
def test_these_versions_are_served(version, monkeypatch):
    monkeypatch.setattr("torch.__version__", version)
    require_torch()
