import faulthandler
import os
import sys
import zlib

import pytest
import torch
from hypothesis import HealthCheck, Phase, register_random, settings

import anyattn
from anyattn._attention.explain import cpu_targets
from anyattn._keeping import scopes as keeping
from anyattn._switching import settings as switching
from rigs import FUSED_GPUS, QUANTISED_GPUS, USUAL, cpu_has_int8

settings.register_profile(
    "anyattn", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("anyattn")
if torch.cuda.is_available():  # shrinking a failure would compile kernel after kernel
    settings.register_profile("gpu", settings(), phases=[Phase.explicit, Phase.generate], report_multiple_bugs=False)
    settings.load_profile("gpu")


class TorchRandom:
    """Lets Hypothesis seed torch for each example, so that a failure repeats while it shrinks."""

    seed = staticmethod(torch.manual_seed)
    getstate = staticmethod(torch.get_rng_state)
    setstate = staticmethod(torch.set_rng_state)


TORCH_RANDOM = TorchRandom()  # Hypothesis keeps only a weak reference
register_random(TORCH_RANDOM)

# Parallel workers share the cores.
torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # else inductor starts a process for each core

UNCAPTURED_STDERR = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--every-rig", action="store_true", help="run the kernels' tests on every GPU rig, not a share")
    parser.addoption("--gpu-timeout", type=float, default=90, help="seconds after which a GPU test counts as hung")


def pytest_configure(config):
    config.stash[UNCAPTURED_STDERR] = os.dup(2)


def pytest_generate_tests(metafunc):
    if "rig" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("rigs")
    rigs = (*marker.args, *marker.kwargs["in_turn"]) if marker else USUAL
    if metafunc.config.getoption("every_rig"):
        precisions = {rig.precision for rig in rigs}
        rigs = (*rigs, *(rig for rig in (*FUSED_GPUS, *QUANTISED_GPUS) if rig.precision in precisions))
    rigs = dict.fromkeys(rigs)
    cases = [pytest.param(rig, id=str(rig), marks=[pytest.mark.gpu] if rig.device == "cuda" else []) for rig in rigs]
    metafunc.parametrize("rig", cases, indirect=True)


def rig_of(item):
    return item.callspec.params.get("rig") if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leaves out the rigs whose turn it is not, and puts each GPU rig's tests together.

    Parallel workers take runs of tests, so few of them then compile the same kernel at the same time.
    """

    def has_turn(item):
        rig, marker = rig_of(item), item.get_closest_marker("rigs")
        if marker is None or rig in marker.args or config.getoption("every_rig"):
            return True
        (names, cases), given = item.get_closest_marker("parametrize").args, item.callspec.params
        case = cases.index(given[names] if isinstance(names, str) else tuple(given[name] for name in names))
        return rig == marker.kwargs["in_turn"][case % len(marker.kwargs["in_turn"])]

    def place(item):
        gpus = (*FUSED_GPUS, *QUANTISED_GPUS)
        return gpus.index(rig_of(item)) if rig_of(item) in gpus else -1

    items[:] = sorted(filter(has_turn, items), key=place)


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(crashitem):
    print(f"\n{crashitem} hung, crashed or left CUDA unusable", file=sys.stderr, flush=True)


@pytest.fixture
def rig(request, monkeypatch):
    target, architecture = request.param.cpu_target, request.param.architecture
    if target is not None:
        if target not in cpu_targets():
            pytest.skip(f"this processor has no {target}")
        monkeypatch.setenv("ANYATTN_CPU_TARGET", target)
    if architecture is not None:
        monkeypatch.setenv("ANYATTN_EMULATE_ARCH", str(architecture))
    if request.param.precision and request.param.device == "cpu" and not cpu_has_int8():
        pytest.skip("this instruction set has no VNNI here")
    return request.param


@pytest.fixture
def seen_options(monkeypatch):
    """The options of each forward that is counted."""
    seen = []
    monkeypatch.setattr("anyattn._stats.reporter", lambda *_: None)
    monkeypatch.setattr("anyattn._attention.passes._reason", lambda call, *_: seen.append(call.options) or "")
    return seen


@pytest.fixture(autouse=True)
def _fresh_state(request):
    torch.manual_seed(zlib.crc32(request.node.nodeid.encode()))
    anyattn.stats(reset=True)
    yield
    switching.change(remove=switching.stack().blocks)
    keeping.blocks.clear()


@pytest.fixture(autouse=True)
def _watch_the_gpu(request):
    """A process cannot recover from a hung or faulting kernel, so it ends, and pytest-xdist starts another."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)):
        pytest.skip("needs an sm_90 GPU")
    stderr = request.config.stash[UNCAPTURED_STDERR]
    faulthandler.dump_traceback_later(request.config.getoption("gpu_timeout"), exit=True, file=stderr)
    yield
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # parallel workers share the card
    except RuntimeError as error:
        os.write(stderr, f"\n{request.node.nodeid}: {error}\n".encode())
        os._exit(1)
    faulthandler.cancel_dump_traceback_later()
