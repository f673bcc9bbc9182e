"""What is planned where NVRTC cannot serve the card, with mocks of it and of the driver."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from anyattn import _native

MOCKS = Path(__file__).with_name("mocks")
UP_TO_HOPPER = "75,80,86,87,89,90"
KNOWN = {1108: UP_TO_HOPPER, 1201: UP_TO_HOPPER, 1204: UP_TO_HOPPER, 1208: UP_TO_HOPPER + ",100,101,120"}
KNOWN[1300] = UP_TO_HOPPER + ",88,100,103,110,120,121"

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds mocks with cc")


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    program, library = tmp_path_factory.mktemp("planner") / "plan", Path(_native.__file__).parent
    flags = f"-I{MOCKS.parents[2] / 'include'}", f"-L{library}", "-lanyattn", f"-Wl,-rpath,{library}"
    subprocess.run(["cc", MOCKS / "plan.c", "-o", program, *flags], check=True)
    return program


@pytest.mark.parametrize(
    ("card", "nvrtc", "driver", "plan", "detail"),
    [
        (103, 1300, 13000, "fused int8_fp8", "-arch=sm_103 "),
        (103, 1208, 13000, "fused int8_fp8", "-arch=sm_100 "),
        (121, 1208, 13000, "fused int8_fp8", "-arch=sm_120 "),
        (88, 1208, 12080, "fused int8", "-arch=sm_86 "),
        (87, 1208, 12080, "fused int8", "-arch=sm_87 "),
        (89, 1204, 12040, "fused int8_fp8", "-arch=sm_89 "),
        (89, 1201, 12010, "fused int8", "int8_fp8 means int8"),
        (120, 1204, 13000, "sliced exact", "cannot compile for sm_120"),
        (90, 1108, 12040, "sliced exact", "is NVRTC 11.8"),
        (86, 1300, 12080, "sliced exact", "a driver for CUDA 12 cannot load"),
        (86, None, 12080, "sliced exact", "pip install nvidia-cuda-nvrtc"),
    ],
)
def test_the_plan_is_one_that_compiles(planner, tmp_path, card, nvrtc, driver, plan, detail):
    def build(source, name, *definitions):
        subprocess.run(["cc", "-shared", "-fPIC", MOCKS / source, "-o", tmp_path / name, *definitions], check=True)

    build("driver.c", "libcuda.so.1", f"-DCARD={card}", f"-DVERSION={driver}")
    if nvrtc:
        build("nvrtc.c", "nvrtc.so", f"-DKNOWN={KNOWN[nvrtc]}", f"-DVERSION={nvrtc}")
    places = {"LD_LIBRARY_PATH": tmp_path, "ANYATTN_CACHE_DIR": tmp_path, "ANYATTN_NVRTC": tmp_path / "nvrtc.so"}
    printed = subprocess.check_output([planner], env={**os.environ, **places}, text=True)
    assert printed.splitlines()[0] == plan, printed
    assert detail in printed
    assert ("nvrtc: error: " in printed) == plan.startswith("sliced")
