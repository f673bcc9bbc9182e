"""`anyattn tune`: its search with made-up times, what the planner makes of its file, and a run on a GPU."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from anyattn import _native
from anyattn._attention.arguments import read_call
from anyattn._measure.cases import Case
from anyattn._measure.measure import Measurement
from anyattn._measure.precompile import PRECISIONS, Job
from anyattn._measure.tuning.search import Search
from anyattn._measure.tuning.store import seal, store
from anyattn._measure.tuning.trials import Tilings, offers_for, on_trial
from anyattn._switching.last_resort import loses_nothing
from anyattn.cli import main
from mocked_card import MockedCard, needs_cc

CPU, ADA = torch.device("cpu"), 89
JOB = Job(Case("mocked", 1, 4, 8192, 8192, 128), "bfloat16", backward=False)  # the call of mocks/plan.c
EXACT, INT8, FP8 = range(3)
CAUSAL, TRAINING, DETERMINISTIC = 1, 8, 32


def search(times, wrong=(), job=JOB):
    """A candidate takes 1 second, times the factor of each pattern that its name matches."""

    def race(candidates, backward):
        found = {name: Measurement("wrong" if name in wrong else "ok", seconds=1.0) for name in candidates}
        for name, measurement in found.items():
            for pattern, factor in times.items():
                measurement.seconds *= factor if re.search(pattern, name) else 1
        return found

    found = Search(race)
    found.run(offers_for(job, PRECISIONS, CPU, ADA) + offers_for(replace(job, backward=True), PRECISIONS[:2], CPU, ADA))
    return found


def tiles(text):
    return re.findall(r"tiles of \d+ queries x \d+ keys|\d+ bytes of shared", text)


def tiles_of(tilings, backward):
    with on_trial():
        tilings.force()
        return tiles(str(replace(JOB, backward=backward).plan(CPU, ADA)))


@pytest.fixture(scope="module")
def mocked(tmp_path_factory):
    card = MockedCard(tmp_path_factory.mktemp("card"), ADA)
    return card, Path(re.search(r"tuning of cuda:0: (.*) has 0 calls", card.plan())[1])


@pytest.fixture
def card(mocked):
    yield mocked[0]
    mocked[1].unlink(missing_ok=True)


@pytest.fixture
def path(mocked, card):
    return mocked[1]


def test_only_a_clear_and_right_winner_counts():
    found = search({"forward tiling 1": 0.98, "forward tiling 2": 0.5}, wrong=["exact with forward tiling 2"])
    assert [winner.tilings for winner in found.winners[:2]] == [Tilings(0), Tilings(2)]
    assert list(found.faults) == ["exact with forward tiling 2"]
    assert "ANYATTN_TUNE_FORWARD" not in os.environ


@needs_cc
def test_the_planner_takes_the_winners_for_near_calls_of_the_same_kind(card, path):
    store(path, search({"forward tiling 4": 0.8, "backward tiling 3": 0.9}).winners)
    usual, tuned = tiles_of(Tilings(), True), tiles_of(Tilings(4, 3), True)
    assert usual[:2] != tuned[:2] and usual[2:] != tuned[2:]
    for tokens in (8192, 7000, 10000):
        assert tiles(card.plan(EXACT, tokens)) == tuned[:2]
        assert tiles(card.plan(EXACT, tokens, TRAINING)) == tuned
    assert "anyattn tune timed 4 heads of 8192 queries x 8192 keys: tiling 4 forward" in card.plan(EXACT)
    for tokens, flags in ((6000, 0), (11000, 0), (8192, CAUSAL), (8192, DETERMINISTIC)):
        assert tiles(card.plan(EXACT, tokens, flags | TRAINING)) == usual


@needs_cc
def test_a_later_run_keeps_other_calls_and_the_nearest_serves(card, path):
    store(path, search({"forward tiling 2": 0.5}).winners)
    store(path, search({"forward tiling 4": 0.5}).winners)
    store(path, search({}, job=replace(JOB, case=Case("longer", 1, 4, 9000, 9000, 128))).winners)
    assert "tiling 4 forward" in card.plan(EXACT, 8400)
    assert "the usual tiling forward" in card.plan(EXACT, 8800)
    assert "has 10 calls" in card.plan()
    assert f"10 calls from {path}" in card.plan()


@needs_cc
@pytest.mark.parametrize(
    ("times", "plans"),
    [
        ({"int8": 0.5, "fp8": 0.5}, ["exact", "int8", "int8_fp8"]),
        ({"int8": 0.5}, ["exact", "int8", "int8"]),
        ({"int8": 1.5}, ["exact", "exact", "exact"]),
        ({"int8": 0.5, "int8.*backward": 3}, ["exact", "exact", "exact"]),
    ],
)
def test_a_precision_is_taken_if_it_pays_and_is_allowed(card, path, times, plans):
    store(path, search(times).winners)
    assert [card.plan(allowed).split()[1] for allowed in (EXACT, INT8, FP8)] == plans
    assert card.plan(INT8, 8192, TRAINING).split()[1] == plans[INT8]


@needs_cc
def test_explain_names_the_torch_that_was_faster(card, path):
    store(path, search({"torch": 0.9, "int8": 0.5}).winners)
    assert f"\nanyattn tune found torch {torch.__version__} faster\n" in card.plan(EXACT)
    assert "found torch" not in card.plan(INT8)


@needs_cc
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda data: b"", "is damaged"),
        (lambda data: data[:16], "is damaged"),
        (lambda data: data[:-9], "is damaged"),
        (lambda data: data.replace(b"8192 4", b"8192 2"), "is damaged"),
        (lambda data: bytes(range(256)), "is damaged"),
        (lambda data: seal([*data.decode().splitlines()[1:], "kind 1 1"]), "is damaged"),
        (lambda data: seal([*data.decode().splitlines()[1:], "kind 0 1 1 0 0 1 -"]), "is damaged"),
        (lambda data: seal(data.decode().replace("sm_89", "sm_86").splitlines()[1:]), "is for another card or version"),
    ],
)
def test_a_bad_file_is_ignored_with_a_line_and_then_replaced(card, path, spoil, fault):
    winners = search({"forward tiling 4": 0.5}).winners
    store(path, winners)
    path.write_bytes(spoil(path.read_bytes()))
    printed = card.plan(EXACT)
    assert printed.startswith(f"anyattn: {path} is ignored, as it {fault}")
    assert printed.count("is ignored") == 3  # and in the reasons and the status
    assert tiles(printed) == tiles_of(Tilings(), False)
    store(path, winners)
    assert "has 5 calls" in card.plan()


@needs_cc
@pytest.mark.parametrize("number", [-1, 99, 2**31 - 1])
def test_a_number_that_is_not_on_offer_keeps_the_usual_tiling(card, path, number):
    store(path, [replace(winner, tilings=Tilings(number, number)) for winner in search({}).winners])
    assert tiles(card.plan(EXACT, 8192, TRAINING)) == tiles_of(Tilings(), True)


@pytest.mark.parametrize(("architecture", "room"), [(75, 64), (80, 163), (86, 99), (90, 227)])
def test_every_offer_fits_the_card(architecture, room):
    for size, mask, dtype in ((40, None, "float16"), (128, "bias", "float16"), (256, None, "float32")):
        job = Job(Case("", 1, 1, 64, 64, size, dense_mask=mask), dtype, backend="mma")
        for offer in offers_for(job, PRECISIONS, CPU, architecture):
            assert max(offer.last) > 0
            for number in range(max(offer.last) + 1):
                with on_trial():
                    Tilings(number, number).force()
                    needs = re.findall(r"(\d+) bytes", str(offer.job.plan(CPU, architecture)))
                assert max(map(int, needs)) <= room * 1024


@pytest.mark.parametrize(
    ("dtype", "trains", "options", "may_leave"),
    [
        (torch.bfloat16, False, {}, True),
        (torch.float32, True, {}, True),
        (torch.bfloat16, True, {}, False),
        (torch.float16, True, {"centre_keys": False}, False),
        (torch.float32, True, {"centre_keys": True}, False),
        (torch.bfloat16, False, {"backend": "mma"}, False),
        (torch.bfloat16, False, {"dropout_p": 0.1}, False),
    ],
)
def test_which_calls_may_be_left_to_torch(dtype, trains, options, may_leave):
    x = torch.zeros(1, 1, 2, 8, dtype=dtype, requires_grad=trains)
    assert loses_nothing(read_call(x, x, x, **options)) == may_leave


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cpu"], "only the kernels for NVIDIA's GPUs"),
        (["--cases", "flax"], "no case matches 'flax'"),
        (["--causal"], "there are none"),
        (["--shape", "1,6,8,8,8", "--group", "4"], "does not divide"),
    ],
)
def test_bad_options_are_named(options, message, capsys):
    assert main(["tune", *options]) == 2
    assert message in capsys.readouterr().err


LATER_PROCESS = """
import anyattn, torch
query = torch.randn(2, 4, 512, 160, dtype=torch.bfloat16, device="cuda")
print(anyattn.explain(query, query, query))
with anyattn.enable():
    for trains in (False, True):
        output = torch.nn.functional.scaled_dot_product_attention(query.requires_grad_(trains), query, query)
        print(*anyattn.stats(reset=True))
"""


@pytest.mark.gpu
def test_tuning_on_a_gpu_serves_a_later_process(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path))
    name = re.search(r"[^/]*\.tuning", _native.cuda_status())[0]
    monkeypatch.setattr("anyattn._measure.tuning.store.path_for", lambda _: tmp_path / name)
    monkeypatch.setattr("anyattn._measure.tuning.search.Winner.loses_to_torch", True)
    assert main(["tune", "--shape", "2,4,512,512,160", "--precision", "exact", "--rounds", "1"]) == 0
    assert re.search(r"forward +exact( +[\d.]+){3}.*\n.*training +exact( +[\d.]+){3}", capsys.readouterr().out)
    printed = subprocess.check_output([sys.executable, "-c", LATER_PROCESS], text=True)
    assert "anyattn tune timed 8 heads of 512 queries x 512 keys" in printed
    assert printed.splitlines()[-2:] == ["('torch', 'exact')", "('hopper', 'exact')"]
