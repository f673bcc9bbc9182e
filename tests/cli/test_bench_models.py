"""`anyattn bench --models`."""

import contextlib
import dataclasses
import json

import pytest
import torch

import anyattn
from anyattn._attention import sliced as _sliced
from anyattn._measure.models import cells, worker
from anyattn._measure.models.architectures import ARCHITECTURES
from anyattn._measure.models.cells import Candidate, Settings, Workload
from anyattn._torch import private
from anyattn.cli import main
from anyattn.cli.bench.models import command

for package in ("diffusers", "peft"):
    pytest.importorskip(package)

from anyattn._measure.models import steps  # noqa: E402

ON_CPU = ["bench", "--device", "cpu", "--steps", "1", "--threads", "1"]


@pytest.fixture(autouse=True)
def _keep_the_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves the seconds that a child takes to import diffusers."""

    class Worker(steps.Bench):
        def measure(self, workload, candidate, seconds):
            return super().measure(workload, candidate)

        def take_turns(self, workload, candidates, seconds):
            return super().take_turns(workload, candidates)

        def close(self):
            pass

    monkeypatch.setattr(command, "Worker", Worker)


def bench(tmp_path, *options):
    status = main([*options, "--json", str(tmp_path / "models.json")])
    return status, json.loads((tmp_path / "models.json").read_text())["rows"]


def statuses(row):
    return {name: cell["status"] for name, cell in row["cells"].items()}


def test_a_crash_costs_one_cell_and_finished_cells_are_on_disk(tmp_path, monkeypatch, capsys):
    measure, on_disk = worker.Worker.measure, []

    def crash_in_unfused(self, workload, candidate, seconds):
        if candidate.kind == cells.UNFUSED:
            self._children[0].process.kill()
        if candidate.kind == cells.SLICING:
            on_disk.append(statuses(json.loads((tmp_path / "models.json").read_text())["rows"][0]))
        return measure(self, workload, candidate, seconds)

    monkeypatch.setattr(worker.Worker, "measure", crash_in_unfused)
    options = "--candidates", "unfused", "anyattn", "slicing", "torch", "--steps", "2"
    status, (row,) = bench(tmp_path, *ON_CPU, "--models", "pixart", "--passes", "training", *options)
    assert (status, on_disk) == (0, [{"unfused": "fails", "anyattn": "ok"}])
    assert statuses(row) == {"anyattn": "ok", "unfused": "fails", "slicing": "ok", "torch": "ok"}
    ours = row["cells"]["anyattn"]
    assert 0 < ours["gap"] < 1e-4
    assert (ours["calls"], ours["wall_steps"]) == ({"cpu exact": 4}, 2)
    assert 0 < ours["peak_bytes"] < row["cells"]["slicing"]["peak_bytes"]
    assert "the process ended with status -9" in capsys.readouterr().out


@pytest.mark.usefixtures("in_this_process")
def test_candidates_take_turns_at_the_timed_steps(tmp_path, monkeypatch):
    order = []

    def clock(self, step):
        anyattn.stats(reset=True)
        step()
        order.append("a" if anyattn.stats() else "t")
        return len(order)

    monkeypatch.setattr(steps.Bench, "_clock", clock)
    options = "--models", "pixart", "--passes", "forward", "--candidates", "anyattn", "torch", "--steps", "3"
    _, (row,) = bench(tmp_path, *ON_CPU, *options)
    assert "".join(order) == "at" + "at" + "attaat"  # alone, untimed, and in turns
    assert [cell["wall_seconds"] for cell in row["cells"].values()] == [8, 7]


@pytest.mark.usefixtures("in_this_process")
def test_turns_that_fail_leave_the_time_of_one_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command.Worker, "take_turns", lambda *_: cells.Cell(cells.OUT_OF_TIME))
    options = "--models", "pixart", "--passes", "forward", "--candidates", "anyattn", "--steps", "3"
    status, (row,) = bench(tmp_path, *ON_CPU, *options)
    assert (status, row["cells"]["anyattn"]["wall_steps"]) == (0, 1)
    assert row["cells"]["anyattn"]["wall_seconds"] > 0
    assert "the wall time is of one step" in capsys.readouterr().out


def test_the_time_limit_ends_the_run(tmp_path):
    options = "--models", "sd15-512", "--steps", "1000000", "--time-limit", "1"
    status, rows = bench(tmp_path, *ON_CPU, *options)
    assert (status, {it for row in rows for it in statuses(row).values()}) == (0, {"out of time"})


@pytest.mark.usefixtures("in_this_process")
def test_running_out_of_memory_costs_one_cell(tmp_path, monkeypatch):
    predict = steps._predict

    def overflow_in_unfused(model, inputs):
        if not torch.backends.cuda.flash_sdp_enabled():
            raise torch.OutOfMemoryError
        return predict(model, inputs)

    monkeypatch.setattr(steps, "_predict", overflow_in_unfused)
    status, rows = bench(tmp_path, *ON_CPU, "--models", "wan", "--skip", "*/sampling/slicing", "*/fast")
    wanted = {"anyattn": "ok", "unfused": "out of memory", "torch": "ok"}
    assert (status, [*map(statuses, rows)]) == (0, [wanted, {**wanted, "slicing": "skipped"}])
    assert [row["cells"]["anyattn"]["calls"]["cpu exact"] for row in rows] == [4, 8]  # Wan is checkpointed


@pytest.mark.usefixtures("in_this_process")
def test_a_wrong_gradient_fails_the_run(tmp_path, monkeypatch):
    def enable_with_a_fault(*_, **__):
        def attend(query, key, value, **options):
            return anyattn.attention(query, key, (value + value.detach()) / 2, **options)

        patch = monkeypatch.context()
        undo = contextlib.ExitStack()
        undo.enter_context(patch).setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
        return undo

    monkeypatch.setattr(anyattn, "enable", enable_with_a_fault)
    status, rows = bench(tmp_path, *ON_CPU, "--models", "sd3", "--candidates", "anyattn", "torch")
    assert (status, [statuses(row)["anyattn"] for row in rows]) == (1, ["ok", "wrong"])


def test_a_training_steps_memory_is_linear_in_length_on_sliced_but_not_with_slicing(monkeypatch):
    monkeypatch.setattr(_sliced, "CPU_SCORES", 1 << 18)  # so that the shorter picture fills a slice too
    measure = steps.Bench(Settings("cpu", steps=1, seed=0, backend="sliced")).measure
    workloads = [Workload("pixart", True, pixels, "float32", cells.TRAINING) for pixels in (256, 512)]
    ours, theirs = ([measure(it, Candidate(kind)) for it in workloads] for kind in (cells.OURS, cells.SLICING))
    assert ours[0].calls == {"sliced exact": 4}
    assert ours[1].peak_bytes <= 4 * ours[0].peak_bytes  # four times the tokens
    assert theirs[1].peak_bytes > 5 * theirs[0].peak_bytes


@pytest.mark.parametrize(
    ("name", "millions"),
    [("sd15-512", 860), ("sd2", 866), ("sdxl", 2567), ("pixart", 611), ("sd3", 2028), ("wan", 1419), ("flux", 11901)],
)
def test_the_full_sizes_are_the_published_ones(name, millions):
    model = ARCHITECTURES[name].build("meta", torch.bfloat16)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == millions


@pytest.mark.usefixtures("in_this_process")
def test_each_candidate_has_only_its_own_help(tmp_path, monkeypatch, capsys):
    predict, hooked = steps._predict, []

    def watch(model, inputs):
        hooked.append(private.has_kernel("aten::scaled_dot_product_attention", "AutogradCPU"))
        return predict(model, inputs)

    monkeypatch.setattr(steps, "_predict", watch)
    options = "--passes", "training", "--candidates", "fast", "anyattn", "torch-graphs", "torch", "--few-blocks"
    status, (row,) = bench(tmp_path, *ON_CPU, "--models", "flux", *options)
    fast, plain, graphs, _ = row["cells"].values()
    assert (status, hooked) == (0, [True] * 6 + [False] * 4)
    assert {feature.partition(":")[0] for feature in fast["features"]} == {"fuse", "keep_attention", "graphs"}
    assert (fast["calls"], plain["calls"], plain["features"]) == ({"cpu exact": 2}, {"cpu exact": 4}, {})
    assert 0 < fast["gap"] < 1e-4
    assert graphs["status"] == "skipped"
    assert "no graph was replayed" in capsys.readouterr().out


def test_few_blocks_keep_their_width():
    model = Workload("flux", False, None, "bfloat16", cells.TRAINING, True).architecture.build("meta", torch.bfloat16)
    assert (len(model.transformer_blocks), len(model.single_transformer_blocks), model.inner_dim) == (4, 8, 3072)


def test_overlapping_kernels_count_once():
    assert steps.covered([(30, 35), (0, 10), (8, 20), (9, 12)]) == 25


@pytest.mark.gpu
def test_a_gpu_gives_device_time_and_memory():
    measure = steps.Bench(Settings("cuda:0", steps=1, seed=0)).measure
    for pass_name in (cells.SAMPLING, cells.TRAINING):
        workload = Workload("sdxl", True, None, "bfloat16", pass_name)
        row = {kind: measure(workload, Candidate(kind)) for kind in cells.CANDIDATES if kind != cells.COMPILED}
        for cell in row.values():
            cell.compare(row[cells.UNFUSED], 0.3)
            assert cell.status == cells.OK, dataclasses.replace(cell, values=[])
            assert cell.device_seconds > 0
            assert cell.peak_bytes > 0
        assert set(row[cells.OURS].calls) == {"hopper exact"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--models", "sd9"], "no model matches 'sd9'"),
        (["--models", "--pixels", "100"], "multiples of 32"),
        (["--models", "--pixels", "65536"], "up to 4096"),
        (["--models", "--no-centre-keys"], "cannot be used with --models"),
        (["--models", "--skip", "wan"], "matches no cell"),
        (["--models", "--host"], "--host cannot be used with --models"),
        ([], "--steps needs --models"),
    ],
)
def test_bad_options_name_the_cause(options, message, capsys):
    assert main([*ON_CPU, *options]) == 2
    assert message in capsys.readouterr().err
