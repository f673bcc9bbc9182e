"""Inspects the libraries in the wheels, which is all that can be done for macOS on Linux. `make wheels` runs this."""

import os
import re
import zipfile
from pathlib import Path

import pytest

FOLDER = os.environ.get("ANYATTN_TEST_WHEELS")
WHEELS = sorted(Path(FOLDER).glob("*.whl")) if FOLDER else []
OURS = r"_?(anyattn_\w+|PyInit__native)"


def check_linux(library):
    paths = [getattr(entry, "paths", []) for entry in library.dynamic_entries]
    assert {path for group in paths for path in group} <= {"$ORIGIN"}
    assert all(re.fullmatch(OURS, symbol.name) for symbol in library.exported_symbols)


def check_windows(library):
    needs = r"(kernel32|advapi32|api-ms-win-crt-.*|python3\d*|anyattn)\.dll"
    assert all(re.fullmatch(needs, name.lower()) for name in library.libraries)


def check_macos(library):
    needs = {entry.name for entry in library.libraries if entry.command.name == "LOAD_DYLIB"}
    assert needs <= {"/usr/lib/libSystem.B.dylib", "@rpath/libanyattn.dylib"}
    assert [entry.path for entry in library.rpaths] == ["@loader_path"] * ("@rpath/libanyattn.dylib" in needs)
    assert library.header.cpu_type.name == "ARM64" and library.has_code_signature
    assert all(re.fullmatch(OURS, symbol.name) for symbol in library.exported_symbols)


@pytest.mark.parametrize("wheel", WHEELS, ids=lambda path: path.name)
def test_the_libraries_need_only_the_system_and_export_only_their_own(wheel, tmp_path):
    import lief

    check = check_linux if "manylinux" in wheel.name else check_macos if "macosx" in wheel.name else check_windows
    zipfile.ZipFile(wheel).extractall(tmp_path)
    paths = [path for path in tmp_path.glob("anyattn/*") if path.suffix in (".so", ".dylib", ".dll", ".pyd")]
    assert len(paths) == (3 if check is check_linux else 2)
    python = wheel.name.split("-")[2].removeprefix("cp")
    stable, versioned = {
        check_linux: (".abi3.so", f".cpython-{python}-x86_64-linux-gnu.so"),
        check_windows: (".pyd", f".cp{python}-win_amd64.pyd"),
        check_macos: (".abi3.so", f".cpython-{python}-darwin.so"),
    }[check]
    assert tmp_path / f"anyattn/_native{stable if 'abi3' in wheel.name else versioned}" in paths
    for path in paths:
        check(lief.parse(path))
