"""Plans a call from C, on mocks of the CUDA driver and of NVRTC."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from anyattn import _native

MOCKS = Path(__file__).with_name("cuda") / "mocks"
UP_TO_HOPPER = "75,80,86,87,89,90"
KNOWN = {1108: UP_TO_HOPPER, 1201: UP_TO_HOPPER, 1204: UP_TO_HOPPER, 1208: UP_TO_HOPPER + ",100,101,120"}
KNOWN[1300] = UP_TO_HOPPER + ",88,100,103,110,120,121"

needs_cc = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds mocks with cc")


class MockedCard:
    def __init__(self, folder, card, nvrtc=1300, driver=13000):
        def build(source, name, *flags):
            subprocess.run(["cc", MOCKS / source, "-o", folder / name, *flags], check=True)

        self.folder, library = folder, Path(_native.__file__).parent
        build(
            "plan.c", "plan", f"-I{MOCKS.parents[2] / 'include'}", f"-L{library}", "-lanyattn", f"-Wl,-rpath,{library}"
        )
        build("driver.c", "libcuda.so.1", "-shared", "-fPIC", f"-DCARD={card}", f"-DVERSION={driver}")
        if nvrtc:
            build("nvrtc.c", "nvrtc.so", "-shared", "-fPIC", f"-DKNOWN={KNOWN[nvrtc]}", f"-DVERSION={nvrtc}")

    def plan(self, *arguments):
        """What plan.c prints, after anything on stderr."""
        folder = self.folder
        places = {"LD_LIBRARY_PATH": folder, "ANYATTN_CACHE_DIR": folder, "ANYATTN_NVRTC": folder / "nvrtc.so"}
        command = [folder / "plan", *map(str, arguments)]
        return subprocess.check_output(command, env={**os.environ, **places}, stderr=subprocess.STDOUT, text=True)
