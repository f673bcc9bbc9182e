"""`anyattn run`, on scripts that do not mention anyattn. Importing torch takes seconds, so few of them do."""

import os
import re
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import anyattn
from anyattn.cli import main
from rigs import CPU, HOPPER, on


@pytest.fixture
def run(tmp_path):
    def run(*arguments, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        path = [Path(anyattn.__file__).parents[1], tmp_path, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        path = os.pathsep.join(os.path.abspath(entry) for entry in path if entry)
        environment = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(tmp_path)}
        command = [sys.executable, "-m", "anyattn.cli", "run", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=85)

    return run


POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals or sh; see test_windows.py")
FIRST = f"anyattn: version {anyattn.__version__}; the first attention call"
PLAIN = """
import sys
print(__name__, sys.argv[1:], "torch" in sys.modules, sys.modules["sitecustomize"].MINE)
sys.exit(7)
"""


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"], ["--", "train.py"], [sys.executable, "train.py"]])
def test_the_program_runs_as_it_would_alone(run, program, tmp_path):
    result = run(*program, "--precision", "bf16", "-m", "--", "x", train=PLAIN, sitecustomize="MINE = 1")
    assert result.stdout == "__main__ ['--precision', 'bf16', '-m', '--', 'x'] False 1\n"
    assert (result.returncode, result.stderr) == (7, "anyattn: attention calls: none arrived\n")
    assert not list(tmp_path.glob("anyattn-run-*"))


@POSIX
def test_without_fork_and_exec_as_on_windows_it_waits_for_the_program(run):
    site = "import os; MINE = 1; del os.fork, os.register_at_fork, os.execve"
    result = run("train.py", "two words", train=PLAIN, sitecustomize=site)
    assert result.stdout == "__main__ ['two words'] False 1\n"
    assert (result.returncode, result.stderr) == (7, "anyattn: attention calls: none arrived\n")


@POSIX
@pytest.mark.parametrize("flags", [["-I"], []])
def test_the_installed_pth_file_switches_a_python_that_ignores_pythonpath_and_no_other_twice(run, tmp_path, flags):
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "anyattn").symlink_to(Path(anyattn.__file__).parent)
    shutil.copy(Path(__file__).parents[2] / "python/anyattn-run.pth", packages)
    python = [tmp_path / "venv/bin/python", *flags, "-c"]
    result = run(*python, "import anyattn._stats as s; s.count('mma', 'int8')")
    assert result.stderr == f"{FIRST} ran on mma (int8)\nanyattn: attention calls: 1 on mma (int8)\n"
    subprocess.run([*python, "import sys; assert 'anyattn' not in sys.modules"], check=True)


@POSIX
def test_a_signal_ends_the_program_itself(run):
    result = run("--quiet", "train.py", train="import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    assert (result.returncode, result.stderr) == (-signal.SIGTERM, "")


@POSIX
def test_under_a_shell_script_the_outermost_python_reports(run, tmp_path):
    script = '"$0" -c pass; "$0" -c "$1"'
    result = run("sh", "-c", script, sys.executable, "import anyattn._stats as s; s.count('mma', 'int8')")
    assert (result.returncode, result.stderr) == (
        0,
        f"{FIRST} ran on mma (int8)\nanyattn: attention calls: 1 on mma (int8)\n",
    )
    assert not list(tmp_path.glob("anyattn-run-*"))


WORKERS = """
import multiprocessing, subprocess, sys

def attend(calls):
    for _ in range(calls):
        scaled_dot_product_attention(*torch.randn(3, 1, 1, 4, 8))

if sys.argv[1:]:
    from anyattn import attention  # torch is first imported by a module of ours
    from anyattn import stats  # torch is first imported by a module of ours
import torch
from torch.nn.functional import scaled_dot_product_attention

torch.set_num_threads(1)
if sys.argv[1:]:
    attend(100)
    stats(reset=True)
else:
    attend(1)
    worker = multiprocessing.get_context("fork").Process(target=attend, args=(10,))
    worker.start()
    worker.join()
    subprocess.run([sys.executable, __file__, "worker"], check=True)
    raise RuntimeError("the script fails")
"""


@POSIX
def test_workers_are_switched_and_counted(run):
    result = run("--backend", "sliced", "train.py", train=WORKERS)
    assert result.returncode == 1
    assert result.stderr.endswith(
        "RuntimeError: the script fails\nanyattn: attention calls in 3 processes: 111 on sliced (exact)\n"
    ), result.stderr


DIFFUSERS = """
import sys, torch
from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.attention_dispatch import _check_attention_backend_requirements, dispatch_attention_fn
from diffusers.models.attention_processor import Attention, AttnProcessor, XFormersAttnProcessor

device, dtype = sys.argv[1], getattr(torch, sys.argv[2])
tolerance = {"rtol": 0, "atol": 1e-4 if dtype == torch.float32 else 0.03}
torch.manual_seed(0)
q, k, v = torch.randn(3, 2, 70, 2, 64, device=device).to(dtype)
weights = (torch.einsum("blhd,bshd->bhls", q.double(), k.double()) / 8).softmax(-1)
wanted = torch.einsum("bhls,bshd->blhd", weights, v.double())
for name in "flash", "flash_varlen", "xformers", "sage", "sage_varlen":
    _check_attention_backend_requirements(AttentionBackendName(name))
    output = dispatch_attention_fn(q, k, v, backend=AttentionBackendName(name))
    torch.testing.assert_close(output.double(), wanted, **tolerance)

layer = Attention(16, heads=2, dim_head=64, processor=AttnProcessor()).to(device, dtype)
tokens = torch.randn(2, 70, 16, device=device).to(dtype)
wanted = layer(tokens)
if device == "cuda":
    layer.set_use_memory_efficient_attention_xformers(True)  # makes a trial call, and refuses without a GPU
else:
    layer.set_processor(XFormersAttnProcessor())
torch.testing.assert_close(layer(tokens), wanted, **tolerance)
"""


@on(CPU, HOPPER)
def test_diffusers_takes_the_stand_ins_for_the_packages(run, rig):
    pytest.importorskip("diffusers")
    options = "--precision", "exact", "--provide", "xformers,flash-attn", "--provide", "sageattention"
    result = run(*options, "train.py", rig.device, str(rig.dtype).removeprefix("torch."), train=DIFFUSERS)
    assert result.returncode == 0, result.stderr
    assert f"anyattn: attention calls: 6 on {rig.backend} (exact)" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "absent.py is neither a file nor a command"),
        (["--provide", "triton", "train.py"], "no stand-in for 'triton'"),
        (["--precision", "fp4", "train.py"], "invalid choice: 'fp4'"),
    ],
)
def test_bad_options_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["run", *arguments]))
    assert message in capsys.readouterr().err


SERVER = """
import os, signal, sys
import anyattn._stats as stats

assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
stats.count("mma", "exact")

def like_uvicorn(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)

handlers = {"default": signal.SIG_DFL, "again": like_uvicorn}
handlers |= {"exit": lambda *_: sys.exit(3), "quit": lambda *_: os._exit(4)}
signal.signal(signal.SIGTERM, handlers[sys.argv[1]])
os.kill(os.getpid(), signal.SIGTERM)
"""


@POSIX
@pytest.mark.parametrize(("handler", "status"), [("default", -15), ("again", -15), ("exit", 3), ("quit", 4)])
def test_the_report_appears_on_sigterm_and_the_program_ends_its_own_way(run, handler, status, tmp_path):
    result = run("server.py", handler, server=SERVER)
    assert result.stderr == f"{FIRST} ran on mma (exact)\nanyattn: attention calls: 1 on mma (exact)\n"
    assert result.returncode == status
    assert not list(tmp_path.glob("anyattn-run-*"))


@POSIX
def test_a_process_left_in_the_background_does_not_hold_the_report(run):
    result = run("sh", "-c", "sleep 100 >/dev/null 2>&1 & echo $!")
    os.kill(int(result.stdout), signal.SIGKILL)  # it raises if the run waited for the process
    assert result.stderr == "anyattn: attention calls: none arrived\n"


REASONS = """
import torch, anyattn, warnings
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

warnings.simplefilter("ignore")
tensors = torch.randn(3, 1, 1, 4, 16)
sdpa(*tensors)
anyattn.attention(*tensors.double())
for attend in sdpa, torch.compile(sdpa, backend="aot_eager"):
    for _ in range(2):
        attend(*tensors.double())
for attend in flex_attention, torch.compile(flex_attention, backend="aot_eager"):
    for _ in range(3):
        attend(*tensors, lambda score, *_: score)
"""


def test_the_report_gives_reasons(run):
    first, summary, *reasons = run("--precision", "int8", "train.py", train=REASONS).stderr.splitlines()
    assert first == f"{FIRST} (device cpu) ran on cpu (exact)"
    assert summary == "anyattn: attention calls: 10 on torch (exact), 1 on cpu (exact), 1 on sliced (exact)"
    assert reasons[:2] == [
        "  6 on torch (exact): FlexAttention: it has a score_mod",
        "  4 on torch (exact): not cpu: it has no float64 kernel",
    ]
    assert reasons[2].startswith("  1 on cpu (exact): not cpu in int8: ")
    assert reasons[3:] == ["  1 on sliced (exact): not cpu: it has no float64 kernel"]


@POSIX
@pytest.mark.parametrize("name", ["start.sh", "my $(start); .sh", "start"])
@pytest.mark.parametrize("mode", [0o644, 0o755])
def test_a_shell_script_runs_in_a_shell(run, tmp_path, name, mode):
    (tmp_path / name).write_text("#!/bin/sh\n" * (name == "start") + 'echo "$1"; exit 5\n')
    (tmp_path / name).chmod(mode)
    result = run(name, "two words")
    assert (result.stdout, result.returncode) == ("two words\n", 5)
    assert result.stderr == "anyattn: attention calls: none arrived\n"


TRAINER = """
import copy, diffusers, torch
torch.manual_seed(0)
model = diffusers.FluxTransformer2DModel(
    in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
    joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8),
)
model.enable_gradient_checkpointing()
inputs = [torch.rand(shape) for shape in ((1, 12, 4), (1, 5, 8), (1, 8), (1,), (12, 3), (5, 3))]
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    loss = model(*inputs).sample.square().mean()
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    print(loss.item())
twin = copy.deepcopy(model).requires_grad_(False)
twin.disable_gradient_checkpointing()
compiled = torch.compile(twin, fullgraph=True, backend="eager")
print(compiled(*inputs).sample.square().mean().item())
twin(*inputs)
with torch.compiler.set_stance("fail_on_recompile"):
    compiled(*inputs)
"""


def test_fast_finds_a_trainer_s_model_and_reports_each_part(run):
    plain, fast = run("train.py", train=TRAINER), run("--fast", "train.py")
    assert plain.returncode == fast.returncode == 0, fast.stderr
    assert list(map(float, fast.stdout.split())) == pytest.approx(list(map(float, plain.stdout.split())), rel=1e-4)
    assert "attention calls: 18 on cpu" in plain.stderr
    assert "served" not in plain.stderr
    assert "attention calls: 12 on cpu" in fast.stderr
    assert "keep_attention served 6 calls of attention" in fast.stderr
    assert re.search(r"fuse served .*\d+ calls of FluxSingleTransformerBlock", fast.stderr)
    assert re.search(r"graphs served nothing\n  not \d+ of FluxTransformer2DModel: ", fast.stderr)


def test_the_report_says_when_a_feature_found_nothing(run):
    result = run("--fuse", "--keep-attention", "train.py", train="")
    assert result.stderr.count("served nothing\n  no ") == 2
    assert "graphs" not in result.stderr
