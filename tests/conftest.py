import os
import zlib

import pytest
import torch
from hypothesis import HealthCheck, register_random, settings

import anyattn
from anyattn._explain import cpu_targets
from rigs import all_rigs

settings.register_profile(
    "anyattn", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("anyattn")


class TorchRandom:
    """Lets Hypothesis seed torch for each example, so that a failure repeats while it shrinks."""

    seed = staticmethod(torch.manual_seed)
    getstate = staticmethod(torch.get_rng_state)
    setstate = staticmethod(torch.set_rng_state)


TORCH_RANDOM = TorchRandom()  # Hypothesis keeps only a weak reference
register_random(TORCH_RANDOM)

# Parallel workers share the cores.
torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))


def pytest_generate_tests(metafunc):
    if "rig" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("hopper_dtypes")
        metafunc.parametrize("rig", all_rigs(marker.args if marker else [torch.bfloat16]), indirect=True)


@pytest.fixture
def rig(request, monkeypatch):
    target = request.param.cpu_target
    if target is not None:
        if target not in cpu_targets():
            pytest.skip(f"this processor has no {target}")
        monkeypatch.setenv("ANYATTN_CPU_TARGET", target)
    return request.param


@pytest.fixture(autouse=True)
def _fresh_state(request):
    if request.node.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    ):
        pytest.skip("needs an sm_90 GPU")
    torch.manual_seed(zlib.crc32(request.node.nodeid.encode()))
    anyattn.stats(reset=True)
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # parallel workers share the card
