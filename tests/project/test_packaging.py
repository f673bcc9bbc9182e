"""Installs anyattn into fresh environments outside the checkout, and uses it. `make test-packaging` runs these."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not os.environ.get("ANYATTN_TEST_PACKAGING"), reason="builds three times: run make test-packaging"
)

TESTS = Path(__file__).resolve().parents[1]
CHECKOUT = TESTS.parent
UV = (sys.executable, "-m", "uv")
OLDEST, NEWEST = ("torch==2.6.0", 12), ("torch", 13)  # with the major version of their NVRTC


def run(*command, folder, **variables):
    """Gives the output of a command that sees neither the checkout's package nor a variable of a CUDA toolkit."""
    hidden = re.compile(r"PYTHONPATH|CUDA_|(LD_)?LIBRARY_PATH|ANYATTN_|CONDA_PREFIX")
    environment = {name: value for name, value in os.environ.items() if not hidden.match(name)}
    folders = environment["PATH"].split(os.pathsep)
    environment["PATH"] = os.pathsep.join(entry for entry in folders if "cuda" not in entry.lower())
    result = subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, f"{command} gave {result.returncode}:\n{result.stdout}\n{result.stderr}"
    return result.stdout


class Environment:
    def __init__(self, folder, *requirements):
        self.folder = folder
        run(*UV, "venv", "--python", sys.executable, "venv", folder=folder)
        self.install(*requirements)

    def install(self, *requirements):
        run(*UV, "pip", "install", "--python", "venv", *requirements, folder=self.folder)

    def run(self, program, *arguments, **variables):
        caches = {name: str(self.folder / name) for name in ("ANYATTN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        return run(self.folder / "venv" / "bin" / program, *arguments, folder=self.folder, **caches, **variables)

    def job(self, name):
        helpers = os.pathsep.join(map(str, (TESTS, TESTS / "rowwise")))
        return self.run("python", TESTS / "project/installed_job.py", name, PYTHONPATH=helpers)

    def check_the_main_job(self):
        self.job("train")
        short = "--device", "cpu", "--size", "32", "--pretrain-steps", "20", "--steps", "5"
        self.run("python", CHECKOUT / "examples/train_lora.py", *short)
        assert "Every result is right on cpu" in self.run("anyattn", "doctor")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """Environments take gigabytes, so they are not left behind."""
    folder = tmp_path_factory.mktemp("packaging")

    def new_folder(name):
        (folder / name).mkdir()
        return folder / name

    yield new_folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def distributions(scratch):
    folder = scratch("dist")
    run(*UV, "build", "--sdist", "--wheel", "--python", sys.executable, "-o", folder, CHECKOUT, folder=folder)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


@pytest.fixture(scope="module", params=[OLDEST, NEWEST], ids=["oldest torch", "newest torch"])
def with_wheel(request, scratch, distributions):
    torch, nvrtc = request.param
    return Environment(scratch(f"nvrtc{nvrtc}"), f"{distributions['wheel']}[examples]", torch), nvrtc


def test_the_wheel_holds_just_the_package(distributions):
    names = [name for name in zipfile.ZipFile(distributions["wheel"]).namelist() if ".dist-info/" not in name]
    assert [name for name in names if not name.startswith("anyattn/")] == ["anyattn-run.pth"]
    assert "anyattn/py.typed" in names
    libraries = sorted(Path(name).name.partition(".")[0] for name in names if ".so" in name)
    assert libraries == ["_native", "libanyattn", "libanyattn_mindspore"]
    assert "anyattn/libanyattn.so" in names


def test_the_wheel_runs_the_main_job(with_wheel):
    with_wheel[0].check_the_main_job()


def test_the_wheel_compiles_every_kernel_with_the_nvrtc_from_pip(with_wheel):
    environment, major = with_wheel
    kernels, libraries = (line.split() for line in environment.job("compile").splitlines())
    sources = "".join(path.read_text() for path in (CHECKOUT / "src" / "cuda" / "kernels").rglob("*.cuh"))
    assert set(kernels) == set(re.findall(r"(anyattn_\w+)\(const __grid_constant__", sources))
    assert any(f"libnvrtc-builtins.so.{major}" in path for path in libraries), libraries
    for path in (*libraries, environment.job("find").strip()):
        assert Path(path).is_relative_to(environment.folder)
        assert f".so.{major}" in path


@pytest.mark.parametrize("with_wheel", [OLDEST], ids=["oldest torch"], indirect=True)
def test_the_wheel_passes_the_tests_that_face_torch(with_wheel):
    environment, _ = with_wheel
    environment.install("--group", f"{CHECKOUT / 'pyproject.toml'}:test", "setuptools")
    names = (
        "attention/test_front.py",
        "attention/test_autograd.py",
        "attention/test_tracing.py",
        "switching",
        "compat",
    )
    files = (TESTS / name for name in names)
    environment.run("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not gpu", *files)


def test_the_wheel_serves_mindspore_without_torch(scratch, distributions):
    environment = Environment(scratch("mindspore"), distributions["wheel"], "mindspore", "numpy<2", "pytest")
    assert not list(environment.folder.glob("venv/lib/*/site-packages/torch"))
    options = ("--noconftest", "-p", "no:cacheprovider", "-k", "test_masks_and_their_gradients")
    assert " passed" in environment.run("python", "-m", "pytest", *options, TESTS / "mindspore/test_mindspore.py")


def test_the_sdist_runs_the_main_job(scratch, distributions):
    Environment(scratch("sdist"), f"{distributions['sdist']}[examples]").check_the_main_job()


def test_a_git_url_runs_the_main_job(scratch):
    commit = run("git", "rev-parse", "HEAD", folder=CHECKOUT).strip()
    Environment(scratch("git"), f"anyattn[examples] @ git+{CHECKOUT.as_uri()}@{commit}").check_the_main_job()
