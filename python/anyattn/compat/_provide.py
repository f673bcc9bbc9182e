"""`provide`: the stand-ins under the names of the packages that they stand in for."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

# The release whose interface each one follows.
PACKAGES = {"xformers": "0.0.35+anyattn", "flash_attn": "2.8.4+anyattn", "sageattention": "2.2.0+anyattn"}
_PREFIX = "anyattn.compat."


def provide(*names: str) -> ExitStack:
    """Makes each of "xformers", "flash_attn" and "sageattention" that is named import as its stand-in.

    That holds even if the real package is installed. Call it before importing the libraries that look for them. Used in
    a `with` statement, it withdraws the names at the end of the block.
    """
    if not names:
        raise ValueError(f"provide needs one or more of {', '.join(PACKAGES)}")
    for name in names:
        if name not in PACKAGES:
            raise ValueError(f"there is no stand-in for {name!r}; choose from {', '.join(PACKAGES)}")
        if sys.modules.get(name) is not None and sys.modules[name].__name__ != _PREFIX + name:
            raise RuntimeError(f"{name} is already imported; call provide before that, or use anyattn run --provide")
    provided = {name for finder in sys.meta_path if isinstance(finder, _Finder) for name in finder.names}
    finder = _Finder(set(names) - provided)
    if finder.names and "diffusers" in sys.modules:
        message = "diffusers looks for attention packages as it is imported, so call provide before importing it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    sys.meta_path.insert(0, finder)
    undo = ExitStack()
    undo.callback(finder.withdraw)
    return undo


class _Finder:
    """Finds the modules, and the metadata from which diffusers and transformers read a package's version."""

    def __init__(self, names: set[str]) -> None:
        self.names = names

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        real = importlib.util.find_spec(_PREFIX + name) if name.partition(".")[0] in self.names else None
        if real is None:
            return None
        spec = ModuleSpec(name, self, origin=real.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever is then in sys.modules, so both names give one module, with one set of classes."""
        sys.modules[module.__name__] = importlib.import_module(_PREFIX + module.__name__)

    def find_distributions(self, context: importlib.metadata.DistributionFinder.Context) -> list["_Distribution"]:
        wanted = context.name and re.sub(r"[-_.]+", "_", context.name).lower()
        return [_Distribution(name) for name in sorted(self.names) if wanted in (None, name)]

    def withdraw(self) -> None:
        sys.meta_path.remove(self)
        for name in [name for name in sys.modules if name.partition(".")[0] in self.names]:
            del sys.modules[name]


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {PACKAGES[name]}\n",
            "top_level.txt": f"{name}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
