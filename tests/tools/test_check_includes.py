"""tools/check_includes.py notices each kind of breach."""

import runpy
from pathlib import Path

import pytest

breaches = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "check_includes.py"))["breaches"]
HEADERS = (
    "src/core/a.hpp",
    "src/attention/a.hpp",
    "src/cuda/kernels/attention/mma/a.hpp",
    "src/cuda/kernels/ptx/a.cuh",
)


@pytest.mark.parametrize(
    ("file", "line", "allowed"),
    [
        ("src/cuda/runtime/b.cpp", '#include "core/a.hpp"', True),
        ("src/cuda/runtime/b.cpp", '#include "attention/a.hpp"', False),
        ("src/core/b.cpp", '#include "../attention/a.hpp"', False),
        ("src/cuda/attention/b.cpp", '#include "cuda/kernels/attention/mma/a.hpp"', True),
        ("src/cuda/attention/b.cpp", '#include "cuda/kernels/ptx/a.cuh"', False),
        ("src/cuda/kernels/attention/hopper/b.cuh", '#include "attention/mma/a.hpp"', False),
        ("src/new/b.cpp", "", False),
        ("python/binding/b.cpp", 'nb::module_::import_("anyattn._layout");', False),
        ("examples/b.py", "from anyattn.benchmark import peak_bytes", True),
        ("examples/b.py", "from anyattn._measure.memory import peak_bytes", False),
        ("tools/b.py", "from anyattn import _native", False),
    ],
)
def test_a_breach_is_named(file, line, allowed, tmp_path):
    for name, text in (dict.fromkeys(HEADERS, "") | {file: line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [breach.split()[0] for breach in breaches(tmp_path)] == ([] if allowed else [file])
