"""`anyattn bench`: its checker, its timers, and the command from end to end."""

import errno
import functools
import itertools
import json
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from PIL import Image

import anyattn
from anyattn import benchmark
from anyattn._measure import check, timing
from anyattn._measure.cases import CPU_CASES, GPU_CASES, Case, make_call, make_inputs
from anyattn._measure.check import Checker
from anyattn._measure.criterion import EIGHT_BIT_LIMITS, RESULTS
from anyattn._measure.memory import peak_bytes
from anyattn._measure.packages import PACKAGES
from anyattn._measure.peers import PEERS
from anyattn._measure.precompile import Job, compile_all
from anyattn._measure.timing import GraphTimer, median_seconds
from anyattn.cli import main
from rigs import needs_vnni

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
PLAIN = Case("plain", 2, 3, 150, 77, 40)
MASKED = Case("masked", 2, 2, 90, 120, 72, hidden=(30, 110))
CAUSAL = Case("causal", 1, 2, 100, 130, 64, causal=True)
TINY = ["bench", "--device", "cpu", "--shape", "1,2,64,77,40", "--rounds", "1"]


def exact(query, key, value, attn_mask=None, is_causal=False, scale=None):
    scores = query.double() @ key.double().mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    return (scores.softmax(-1) @ value.double()).to(query.dtype)


def test_inputs_are_laid_out_as_diffusers_does():
    inputs = make_inputs(MASKED, torch.bfloat16, "cpu")
    assert inputs.query.shape == (2, 2, 90, 72)
    assert inputs.value.transpose(1, 2).is_contiguous()
    assert inputs.mask.shape == (2, 1, 1, 120)
    assert inputs.mask[1, 0, 0].tolist() == [True] * 30 + [False] * 80 + [True] * 10


def test_cpu_cases_keep_the_head_sizes_and_masks():
    for name, case in CPU_CASES.items():
        assert (case.head_size, case.hidden is None) == (GPU_CASES[name].head_size, GPU_CASES[name].hidden is None)


def test_flops_count_visible_scores():
    assert MASKED.flops(backward=False) == 4 * 4 * 90 * 40 * 72
    assert CAUSAL.flops(backward=True) == 14 * 2 * 5050 * 64


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", [PLAIN, MASKED, CAUSAL], ids=lambda case: case.name)
def test_checker_accepts_right_results_over_several_blocks(case, dtype, monkeypatch):
    monkeypatch.setitem(check._BLOCK_SCORES, "cpu", 37 * case.keys)
    inputs = make_inputs(case, dtype, "cpu")
    verdict = Checker(inputs)(make_call(exact, inputs, backward=True)())
    assert verdict.ok, verdict
    assert tuple(verdict.shares) == RESULTS


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index", range(4), ids=RESULTS)
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[-1, -1, -1].zero_(), lambda x: x.mul_(1.03), lambda x: x[0, 1, 5, 3].fill_(torch.nan)],
    ids=["last row lost", "3% bias", "one NaN"],
)
def test_checker_catches_a_wrong_tensor(spoil, index, dtype, monkeypatch):
    monkeypatch.setitem(check._SAMPLED_SCORES, "cpu", 0)  # only the first and last head, as in the largest cases
    inputs = make_inputs(PLAIN, dtype, "cpu")
    results = make_call(exact, inputs, backward=True)()
    spoil(results[index])
    verdict = Checker(inputs)(results)
    assert not verdict.ok
    assert RESULTS[index] in str(verdict)


@pytest.mark.parametrize("case", [MASKED, CAUSAL], ids=lambda case: case.name)
def test_checker_catches_a_dropped_mask(case):
    inputs = make_inputs(case, torch.bfloat16, "cpu")
    assert not Checker(inputs)([exact(inputs.query, inputs.key, inputs.value)]).ok


@pytest.mark.parametrize(("precision", "limits"), EIGHT_BIT_LIMITS.items(), ids=list(EIGHT_BIT_LIMITS))
@pytest.mark.parametrize("index", range(4), ids=RESULTS)
def test_checker_holds_each_head_to_the_limits_of_8_bits(precision, limits, index):
    inputs = make_inputs(Case("long", 1, 2, 600, 600, 16), torch.float32, "cpu")
    checker = Checker(inputs)
    for share in (0.9, 1.1):
        results = make_call(exact, inputs, backward=True)()
        results[index][0, 1] *= 1 + share * limits[index] / 100
        assert checker(results, precision).shares[RESULTS[index]] == pytest.approx(share, abs=0.01)
    results = make_call(exact, inputs, backward=True)()
    results[index][0, 0, 5, 3] += results[index][0, 0].abs().max() / 3
    assert not checker(results, precision).ok


@needs_vnni
@pytest.mark.parametrize(("forcing", "ran"), [([], "exact"), (["--backend", "cpu"], "int8")])
def test_each_precision_gets_rows_that_say_what_ran(forcing, ran, tmp_path, capsys):
    options = ["--dtypes", "bf16", "--peers", "flash", "--passes", "training", "--precision", "exact", "int8_fp8"]
    outputs = ["--json", str(tmp_path / "b.json"), "--plot", str(tmp_path / "b.svg")]
    assert main([*TINY, *options, *forcing, *outputs]) == 0
    first, second = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert (first["precision"], second["allowed_precision"], second["precision"]) == ("exact", "int8_fp8", ran)
    assert second["speedup_over_exact"] == pytest.approx(second["speedup"] / first["speedup"])
    assert re.search(f"bfloat16 with int8_fp8.*vs exact.* cpu +{ran} ", capsys.readouterr().out, re.DOTALL)


def test_compiling_ahead_covers_the_calls_and_skips_the_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path))
    jobs = [Job(MASKED, dtype, False, "hopper", "int8") for dtype in ("float32", "float16")]
    compile_all(jobs, torch.device("cpu"), 90)
    compiled, inputs = set(tmp_path.iterdir()), make_inputs(MASKED, torch.float16, "cpu")
    tensors = inputs.query, inputs.key, inputs.value, inputs.mask
    assert "quantise" in benchmark.precompile(*tensors, architecture=90, **jobs[1].options)
    assert set(tmp_path.iterdir()) == compiled


def test_candidates_take_turns_and_give_medians():
    order = []

    class Scripted:
        def __init__(self, name, samples):
            self.name, self.samples = name, iter(samples)

        def sample(self):
            order.append(self.name)
            return next(self.samples)

    timers = {"a": Scripted("a", [9, 1, 2]), "b": Scripted("b", [4, 6, None])}
    assert median_seconds(timers, rounds=3) == {"a": 2, "b": 5}
    assert "".join(order) == "abbaab"


def test_cpu_peak_memory_sees_temporaries():
    def work():
        torch.empty(3 << 20, dtype=torch.uint8)
        return torch.empty(1 << 20, dtype=torch.uint8)

    assert peak_bytes(work, torch.device("cpu")) == 3 << 20


def test_command_reports_every_candidate(tmp_path, capsys):
    results, plot = tmp_path / "new" / "bench.json", tmp_path / "bench.png"
    options = ["--dtypes", "fp32", "bfloat16", "--peers", "flash", "math", "cudnn"]
    assert main([*TINY, *options, "--json", str(results), "--plot", str(plot)]) == 0
    document = json.loads(results.read_text())
    assert document["machine"]["torch"] == torch.__version__
    assert document["machine"]["threads"] == torch.get_num_threads()
    assert len(document["rows"]) == 4
    for row in document["rows"]:
        ours, flash, math, cudnn = row["candidates"].values()
        assert (row["backend"], ours["status"], cudnn["status"]) == ("cpu", "ok", "refuses")
        assert len(ours["errors"]) == (1 if row["pass"] == "forward" else 4)
        assert ours["peak_bytes"] >= 2 * 64 * 40 * 2
        assert row["speedup"] == pytest.approx(min(flash["seconds"], math["seconds"]) / ours["seconds"])
    table = capsys.readouterr().out
    assert "bfloat16, forward + backward" in table
    assert "…" not in table
    with Image.open(plot) as image:
        assert image.format == "PNG"


def test_other_packages_are_checked_or_say_why_they_did_not_run(tmp_path, monkeypatch):
    def sageattn(*tensors, is_causal, smooth_k):
        return exact(*tensors, is_causal=is_causal)

    monkeypatch.setitem(sys.modules, "sageattention", types.SimpleNamespace(sageattn=sageattn))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    assert main([*TINY, "--dtypes", "fp32", "--peers", "sage", "flash4", "--json", str(tmp_path / "b.json")]) == 0
    forward, training = (row["candidates"] for row in json.loads((tmp_path / "b.json").read_text())["rows"])
    assert (forward["sage"]["status"], training["sage"]["status"]) == ("ok", "refuses")
    assert "not installed" in forward["flash4"]["detail"]


def test_a_peer_in_8_bits_stands_beside_the_8_bit_rows(tmp_path, monkeypatch):
    def int8_attention(*tensors, attn_mask):
        return 1.02 * exact(*tensors, attn_mask=attn_mask)

    monkeypatch.setitem(sys.modules, "comfy_kitchen", types.SimpleNamespace(int8_attention=int8_attention))
    options = "--dtypes", "bf16", "--peers", "kitchen", "--precision", "exact", "int8"
    assert main([*TINY, *options, "--json", str(tmp_path / "b.json")]) == 0
    rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert [row["candidates"].get("kitchen", {}).get("status") for row in rows] == [None, "ok", None, "refuses"]


def test_the_plot_takes_every_peer(tmp_path, monkeypatch):
    for name in PACKAGES:
        monkeypatch.setitem(PACKAGES, name, lambda: exact)
    plot, options = tmp_path / "b.svg", ["--dtypes", "fp32", "--passes", "forward", "--peers", *PEERS, *PACKAGES]
    assert main([*TINY, *options, "--plot", str(plot)]) == 0
    for label in (*(f"torch {name}" for name in PEERS), *PACKAGES):
        assert f"<!-- {label} -->" in plot.read_text()


def test_command_names_the_back_end_that_served(tmp_path):
    assert main([*TINY, "--dtypes", "fp32", "--peers", "--backend", "sliced", "--json", str(tmp_path / "b.json")]) == 0
    assert {row["backend"] for row in json.loads((tmp_path / "b.json").read_text())["rows"]} == {"sliced"}


@pytest.mark.parametrize(
    ("option", "mode", "value"),
    [
        ("--deterministic", "deterministic", True),
        ("--centre-keys", "centre_keys", True),
        ("--no-centre-keys", "centre_keys", False),
    ],
)
def test_a_mode_reaches_anyattn_and_the_results(option, mode, value, tmp_path, monkeypatch):
    def attention(*tensors, **options):
        assert options.pop(mode) is value
        return exact(*tensors, **options)

    monkeypatch.setattr(anyattn, "attention", attention)
    assert main([*TINY, "--dtypes", "fp32", "--peers", option, "--json", str(tmp_path / "b.json")]) == 0
    assert json.loads((tmp_path / "b.json").read_text())["method"][mode] is value


def test_an_earlier_runs_files_are_kept(tmp_path):
    outputs = ["--json", str(tmp_path / "b.json"), "--plot", str(tmp_path / "b.svg")]
    earlier = {"b.json": "json", "b.svg": "plot", "b.earlier-1.json": "older"}
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    assert main([*TINY, "--dtypes", "fp32", "--peers", "--passes", "forward", *outputs]) == 0
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert json.loads(files.pop("b.json"))["rows"] and "<svg" in files.pop("b.svg")
    assert files == {"b.earlier-1.json": "older", "b.earlier-2.json": "json", "b.earlier-1.svg": "plot"}


@pytest.mark.parametrize("writes_that_fit", [0, 1], ids=["from the start", "during the run"])
def test_a_full_disk_costs_no_result(writes_that_fit, tmp_path, monkeypatch, capsys):
    writes, write_bytes = itertools.count(), Path.write_bytes

    def fill_up(path, data):
        if next(writes) < writes_that_fit:
            return write_bytes(path, data)
        write_bytes(path, data[:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "b.json").write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert main([*TINY, "--dtypes", "fp32", "--peers", "--json", str(tmp_path / "b.json")]) == 2
    out, error = capsys.readouterr()
    assert "b.json: No space left" in error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    assert len(json.loads(out[out.index("{") :])["rows"]) == 2 if writes_that_fit else not anyattn.stats()


def test_a_plot_without_matplotlib_is_refused_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main([*TINY, "--plot", str(tmp_path / "b.png")]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err
    assert not anyattn.stats()


def test_compare_checks_and_times_functions_and_peers():
    candidates = {"ours": anyattn.attention, "math": "math", "off": functools.partial(exact, scale=0.2), "no": "cudnn"}
    found = benchmark.compare(MASKED, candidates, torch.float32, "cpu", rounds=1)
    assert [it.status for it in found.values()] == ["ok", "ok", "wrong", "refuses"]
    assert (found["ours"].backend, len(found["ours"].errors), found["math"].seconds > 0) == ("cpu", 4, True)


def test_one_peer_gives_its_own_speed_ups(tmp_path, capsys):
    options = ["--shape", "1,1,32,32,64", "--dtypes", "fp32", "--peers", "flash", "--passes", "forward"]
    assert main([*TINY, *options, "--json", str(tmp_path / "b.json")]) == 0
    first, second = (row["speedups"]["flash"] for row in json.loads((tmp_path / "b.json").read_text())["rows"])
    table = capsys.readouterr().out
    assert "vs flash" in table
    assert f"Against flash: {(first * second) ** 0.5:.2f}x" in table


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_host_mode_times_checked_calls_beside_torch(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "_HOST_CALLS", 3)
    options = ["--host", "--device", device, "--dtypes", "bf16", "--json", str(tmp_path / "b.json")]
    assert main(["bench", *options]) == 0
    rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert [len(row["candidates"]["anyattn"]["errors"]) for row in rows] == [1, 4, 1, 4]
    assert [(row["case"]["name"], row["backend"]) for row in rows[2:]] == [("enable", rows[0]["backend"])] * 2
    assert all(row["speedups"]["torch"] > 0 for row in rows)
    assert "microseconds" in capsys.readouterr().out


@pytest.mark.gpu
def test_an_emulated_card_is_timed_and_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ANYATTN_EMULATE_ARCH", "75")
    options = ["--backend", "mma", "--dtypes", "fp16", "--cases", "sdxl-self-1k", "--rounds", "1"]
    assert main(["bench", *options, "--peers", "flash", "efficient", "--json", str(tmp_path / "b.json")]) == 0
    for row in json.loads((tmp_path / "b.json").read_text())["rows"]:
        assert row["backend"] == "mma"
        assert min(row["speedups"]["flash"], row["speedups"]["efficient"]) > 0
    assert "with the plans for sm_75" in capsys.readouterr().out


@pytest.mark.gpu
def test_float32_on_a_gpu_is_timed_against_efficient(tmp_path):
    options = ["--device", "cuda", "--dtypes", "fp32", "--cases", "pixart-cross-mask", "--rounds", "1"]
    assert main(["bench", *options, "--json", str(tmp_path / "b.json")]) == 0
    for row in json.loads((tmp_path / "b.json").read_text())["rows"]:
        assert row["candidates"]["flash"]["status"] == "refuses"
        assert row["speedups"]["efficient"] > 0


def test_a_wrong_result_fails_the_command_and_gets_no_time(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(anyattn, "attention", lambda *tensors, **options: exact(*tensors, **options, scale=0.2))
    outputs = ["--json", str(tmp_path / "b.json"), "--plot", str(tmp_path / "b.svg")]
    assert main([*TINY, "--dtypes", "bf16", *outputs]) == 1
    for row in json.loads((tmp_path / "b.json").read_text())["rows"]:
        assert (row["candidates"]["anyattn"]["status"], row["speedup"]) == ("wrong", None)
    assert "times the error allowed" in capsys.readouterr().out


def test_an_error_in_anyattn_fails_the_command(capsys):
    assert main([*TINY, "--dtypes", "bf16", "--backend", "hopper"]) == 1
    assert "hopper" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cases", "sd16"], "no case matches 'sd16'"),
        (["--device", "tpu"], "'tpu'"),
        (["--device", "cuda:99"], "CUDA device"),
        (["--plot", "bench.doc"], ".png"),
        (["--json", "."], "is a folder"),
        (["--json", f"{__file__}/b.json"], "cannot write"),
        (["--json", "b" * 300], "too long"),
        (["--shape", "99999,99999,99999,99999,64"], "GiB"),
        (["--shape", "1,1,5000000,5000000,1"], "scores"),
        (["--causal"], "--shape"),
        (["--host", "--cases", "flux"], "--cases"),
        (["--host", "--peers", "flash"], "--peers"),
    ],
)
def test_bad_options_name_the_cause(options, message, capsys):
    assert main(["bench", *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        *(["bench", "--shape", shape] for shape in ("1,2,3", "1,2,0,4,5", "1,2,a,4,5", f"1,2,{10**30},4,5")),
        *(["bench", option, "9" * 23] for option in ("--seed", "--rounds", "--threads", "--time-limit")),
        ["doctor", "--seed", "9" * 23],
    ],
)
def test_bad_numbers_are_refused(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert f"argument {words[1]}" in capsys.readouterr().err


def test_module_runs_as_a_program():
    command = [sys.executable, "-m", "anyattn.cli", "bench", "--list", "--size", "full", "--cases", "flux*"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "60-511" in listing
    assert "sd15" not in listing


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_a_graph_replay_gives_the_checked_results(backward):
    inputs = make_inputs(MASKED, torch.float16, "cuda")
    timer = GraphTimer(make_call(anyattn.attention, inputs, backward))
    assert Checker(inputs)(timer.results).ok
    assert timer.sample() > 0
