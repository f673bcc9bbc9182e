"""What is planned where NVRTC cannot serve the card, with mocks of it and of the driver."""

import pytest

from mocked_card import MockedCard, needs_cc

pytestmark = needs_cc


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
def test_the_plan_is_one_that_compiles(tmp_path, card, nvrtc, driver, plan, detail):
    printed = MockedCard(tmp_path, card, nvrtc, driver).plan()
    assert printed.splitlines()[0] == plan, printed
    assert detail in printed
    assert ("nvrtc: error: " in printed) == plan.startswith("sliced")
