"""Holds the C++ and CUDA sources, the examples and the tools to the rules of what may use what.

`make lint` runs it. The rules within the Python package are import-linter's, in pyproject.toml.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNELS = "src/cuda/kernels"
# These are embedded beside the kernels.
_SHARED = ("src/attention/dropout.hpp", "src/attention/mask_steps.hpp", "src/attention/thresholds.hpp")
_COMMON = (f"{KERNELS}/ptx", f"{KERNELS}/common", *_SHARED)
_VISIBILITY, _QUANTISE = f"{KERNELS}/attention/visibility", f"{KERNELS}/attention/quantise"
_HOST = ("include", "src/core")

# A file belongs to the deepest of these folders that holds it, and may include its own folder and those listed.
MAY_INCLUDE = {
    "include": (),
    "src/core": ("include",),
    "src/attention": _HOST,
    "src/cpu/runtime": _HOST,
    "src/cpu/attention": (*_HOST, "src/attention", "src/cpu/runtime"),
    "src/cuda/runtime": _HOST,
    "src/cuda/attention": (*_HOST, "src/attention", "src/cuda/runtime"),
    "src/rowwise": _HOST,
    "src/cuda/rowwise": (*_HOST, "src/rowwise", "src/cuda/runtime"),
    f"{KERNELS}/ptx": (),
    f"{KERNELS}/rowwise": (f"{KERNELS}/ptx", f"{KERNELS}/common"),
    f"{KERNELS}/common": (f"{KERNELS}/ptx",),
    _VISIBILITY: _COMMON,
    _QUANTISE: (*_COMMON, _VISIBILITY),
    f"{KERNELS}/attention": (*_COMMON, _VISIBILITY, _QUANTISE),
    f"{KERNELS}/attention/hopper": (*_COMMON, _VISIBILITY, _QUANTISE, f"{KERNELS}/attention"),
    f"{KERNELS}/attention/mma": (*_COMMON, _VISIBILITY, _QUANTISE, f"{KERNELS}/attention"),
    "src/api": (
        *_HOST,
        *(f"src/{name}" for name in ("attention", "cpu/runtime", "cpu/attention", "cuda/runtime", "cuda/attention")),
        "src/rowwise",
        "src/cuda/rowwise",
    ),
    "python/binding": ("include", "src/attention/thresholds.hpp"),
    "python/aot": ("include",),
    "examples": ("include",),
    "tools": ("include",),
}
# What the files under a folder may not say.
_PRIVATE_IMPORT = r"^\s*(from|import) anyattn(\.cli|\S*\._[a-z]|\S* import .*\b_[a-z]).*"
FORBIDDEN = {"examples": _PRIVATE_IMPORT, "tools": _PRIVATE_IMPORT, "python/binding": r'import_\("anyattn.*'}


def folder_of(path: Path) -> str | None:
    return next((name for parent in path.parents if (name := parent.as_posix()) in MAY_INCLUDE), None)


def is_allowed(folder: str, header: Path) -> bool:
    if folder in ("src/cuda/attention", "src/cuda/rowwise") and header.is_relative_to(KERNELS):
        return header.suffix == ".hpp"  # the kernels' arguments and configs, but no device code
    return folder_of(header) in (folder, *MAY_INCLUDE[folder]) or header.as_posix() in MAY_INCLUDE[folder]


def breaches(root: Path) -> Iterator[str]:
    for top in ("include", "src", "python/binding", "python/aot", "examples", "tools"):
        for file in sorted((root / top).rglob("*")):
            if file.suffix not in (".c", ".h", ".cpp", ".hpp", ".cuh", ".py"):
                continue
            path, text = file.relative_to(root), file.read_text(encoding="utf-8")
            if (folder := folder_of(path)) is None:
                yield f"{path} is in no folder that has a rule"
                continue
            for name in re.findall(r'^\s*#\s*include ["<](.*?)[">]', text, re.MULTILINE):
                places = ((root / base / name).resolve() for base in (path.parent, KERNELS, "src", "include"))
                header = next((place.relative_to(root.resolve()) for place in places if place.is_file()), None)
                if header and not is_allowed(folder, header):
                    yield f"{path} may not include {header}"
            if top in FORBIDDEN and (match := re.search(FORBIDDEN[top], text, re.MULTILINE)):
                yield f"{path} may not use the package's private parts: {match[0].strip()}"


if __name__ == "__main__":
    sys.exit("\n".join(breaches(Path(sys.argv[1]) if sys.argv[1:] else ROOT)) or None)
