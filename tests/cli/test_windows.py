"""What differs on Windows: `anyattn run` without exec, the portable Python, code pages, and where NVRTC lies."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import pytest

import anyattn
from anyattn import _native

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows: run make test-windows")

PACKAGES = Path(sysconfig.get_path("platlib"))
ATTEND = "import anyattn._stats as stats; stats.count('mma', 'exact')\n"
SHOW = "import json, sys; print(json.dumps(sys.argv[1:]))\n"
ARGUMENTS = ["two words", "", "a&b|c>d", "^(x)!", "ü测试", "C:\\my folder\\", "--size=8,9"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "Zoë's 模型 (1) & more"
    folder.mkdir()
    monkeypatch.chdir(folder)
    for name in "TMPDIR", "TEMP", "TMP":
        monkeypatch.setenv(name, str(folder))
    return folder


def run(*arguments, python=(sys.executable,)):
    command = [*python, "-m", "anyattn.cli", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600)


def test_arguments_and_the_status_pass_and_calls_are_reported_once(folder):
    Path("my train.py").write_text(ATTEND + SHOW + "sys.exit(7)")
    result = run("run", "my train.py", *ARGUMENTS, '"hi" %PATH%')
    assert (json.loads(result.stdout), result.returncode) == ([*ARGUMENTS, '"hi" %PATH%'], 7)
    assert result.stderr.splitlines()[1:] == ["anyattn: attention calls: 1 on mma (exact)"]
    assert not list(folder.glob("anyattn-run-*"))


def test_a_crash_keeps_its_status_and_its_report(folder):
    Path("train.py").write_text(ATTEND + "import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000005)")
    result = run("run", "train.py")
    assert result.returncode == 0xC0000005
    assert result.stderr.splitlines()[1:] == ["anyattn: attention calls: 1 on mma (exact)"]


def test_a_batch_file_gets_its_arguments_as_text(folder, monkeypatch):
    Path("show.py").write_text(ATTEND + SHOW)
    Path("start-ui.bat").write_text('@"%PYTHON%" show.py %*\n@exit /b 5\n')
    monkeypatch.setenv("PYTHON", sys.executable)
    result = run("run", str(folder / "start-ui.bat"), *ARGUMENTS)
    assert result.returncode == 5, result
    assert json.loads(result.stdout) == ARGUMENTS
    assert result.stderr.splitlines()[1:] == ["anyattn: attention calls: 1 on mma (exact)"]
    for argument in 'say "hi"', "%PATH%":
        result = run("run", "start-ui.bat", argument)
        assert (result.returncode, result.stdout) == (2, "")
        assert result.stderr.endswith(f"% or line break in {argument!r}\n")


def test_a_command_of_the_environment_is_found(folder):
    result = run("run", "--quiet", "anyattn", "run", "--help")
    assert result.returncode == 0 and "usage: anyattn run" in result.stdout


def test_killing_the_run_ends_the_program(folder):
    Path("train.py").write_text("import time; print(flush=True); time.sleep(300); print('alive')")
    process = subprocess.Popen([sys.executable, "-m", "anyattn.cli", "run", "train.py"], stdout=subprocess.PIPE)
    process.stdout.readline()
    process.kill()
    assert process.communicate()[0] == b""


@pytest.fixture
def portable(folder):
    """Makes a Python like the portable ComfyUI's, whose ._pth file ends with the given lines."""

    def portable(*lines, has_hook=True):
        home, base = folder / "python_embeded", Path(sys.base_prefix)
        packages = home / "Lib" / "site-packages"
        shutil.copytree(Path(anyattn.__file__).parent, packages / "anyattn")
        if has_hook:
            shutil.copy(PACKAGES / "anyattn-run.pth", packages)
        for path in base / "python.exe", *base.glob("*.dll"), *base.glob("Library/bin/*.dll"):
            shutil.copy(path, home)
        paths = ".", base / "Lib", base / "DLLs", PACKAGES
        text = "\n".join(map(str, (*paths, *lines)))
        (home / "python{}{}._pth".format(*sys.version_info)).write_text(text, encoding="utf-8")
        return home / "python.exe", "-s"

    return portable


COMFYUI = """
import multiprocessing, sys, torch

def attend():
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 1, 4, 8))

if __name__ == "__main__":
    assert sys.flags.ignore_environment and sys.flags.no_user_site
    attend()
    worker = multiprocessing.Process(target=attend)
    worker.start()
    worker.join()
"""


def test_the_portable_python_and_its_workers_are_switched(portable):
    Path("main.py").write_text(COMFYUI)
    result = run("run", "main.py", python=portable("import site"))
    assert result.returncode == 0, result.stderr
    assert result.stderr.splitlines()[1:] == ["anyattn: attention calls in 2 processes: 2 on cpu (exact)"]


@pytest.mark.parametrize(("lines", "message"), [((), "add the line 'import site'"), (("import site",), "-m pip")])
def test_a_portable_python_that_cannot_be_switched_says_so(portable, lines, message):
    result = run("run", "-m", "this", python=portable(*lines, has_hook=False))
    assert result.returncode == 2 and message in result.stderr


def test_the_node_goes_into_the_comfyui_beside_the_portable_python(portable, folder, tmp_path, monkeypatch):
    (folder / "ComfyUI" / "custom_nodes").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    result = run("install-node", python=portable("import site"))  # the pipe's code page lacks the folder's letters
    assert result.returncode == 0, result.stderr
    assert (folder / "ComfyUI" / "custom_nodes" / "anyattn_node.py").exists()


def test_threads_that_hold_a_message_of_the_library_end_cleanly():
    """MinGW's thread-local objects are destroyed by its own code, and not by Windows'."""
    texts = []
    for _ in range(50):
        thread = threading.Thread(target=lambda: texts.append(_native.cuda_status()))
        thread.start()
        thread.join()
    assert texts == [_native.cuda_status()] * 50


COMPILE = """
import json, sys, torch
import anyattn.benchmark
from anyattn import _native
from anyattn._torch.libraries import locate_nvrtc

torch.__file__, torch.version.cuda = sys.argv[1:]
locate_nvrtc()
tensors = [torch.empty(1, 8, 1024, 40, dtype=torch.float16, device="meta")] * 3
print(json.dumps([_native.cuda_status(), anyattn.benchmark.precompile(*tensors, architecture=86)]))
"""


@pytest.fixture
def driver():
    """A mock, where NVIDIA's installer puts the driver. `make test-windows` builds it."""
    if "ANYATTN_TEST_DRIVER" not in os.environ:
        pytest.skip("writes into System32: run make test-windows")
    path = Path(os.environ["SYSTEMROOT"], "System32", "nvcuda.dll")
    with path.open("xb") as file:
        file.write(Path(os.environ["ANYATTN_TEST_DRIVER"]).read_bytes())
    yield
    path.unlink()


# torch for Windows holds NVRTC itself, or takes it from NVIDIA's packages.
@pytest.mark.parametrize(
    ("cuda", "source", "place"),
    [
        ("12.8", "nvidia/cuda_nvrtc/bin", "torch/lib"),
        ("12.8", "nvidia/cuda_nvrtc/bin", "nvidia/cuda_nvrtc/bin"),
        ("13.0", "nvidia/cu13/bin/x86_64", "torch/lib"),
        ("13.0", "nvidia/cu13/bin/x86_64", "nvidia/cu13/bin/x86_64"),
    ],
)
def test_the_driver_and_the_nvrtc_of_torch_are_found_and_a_kernel_is_cached(driver, tmp_path, cuda, source, place):
    packages, cache = tmp_path / "site ü测试", tmp_path / "cache ü测试"
    shutil.copytree(PACKAGES / source, packages / place, ignore=shutil.ignore_patterns("*.alt.dll"))
    command = [sys.executable, "-c", COMPILE, packages / "torch" / "__init__.py", cuda]
    status, report = json.loads(subprocess.check_output(command, env={**os.environ, "ANYATTN_CACHE_DIR": str(cache)}))
    assert "cuda:0: sm_86" in status
    assert str(packages / place / f"nvrtc64_{cuda[:2]}0_0.dll") in status
    assert "for 'sm_86'" in report and any(cache.iterdir())
    shutil.rmtree(packages)
