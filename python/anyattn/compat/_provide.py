"""`provide`: the stand-ins under the names of the packages that they stand in for."""

import dis
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# The release whose interface each one follows. Programs read these as three integers.
PACKAGES = {"xformers": "0.0.35", "flash_attn": "2.8.4", "flash_attn_interface": "3.0.0", "sageattention": "2.2.0"}
_FLASH_3 = "flash_attn_3"  # flash_attn_interface's distribution, and the module by which diffusers detects it
_PREFIX = "anyattn.compat."
# These call flash-attn's compiled module if they find the package, so they are imported without seeing the stand-in.
_NEED_THE_REAL_ONE = ("xformers.ops.fmha", "mslk.attention.fmha")


def provide(*names: str) -> ExitStack:
    """Makes each of `PACKAGES` that is named import as its stand-in.

    That holds even if the real package is installed, which then supplies the names that the stand-in lacks. Call it
    before importing the libraries that look for them. In a `with` statement, it withdraws them at the end of the block.
    """
    if not names:
        raise ValueError(f"provide needs one or more of {', '.join(PACKAGES)}")
    for name in names:
        if name not in PACKAGES:
            raise ValueError(f"there is no stand-in for {name!r}; choose from {', '.join(PACKAGES)}")
        if sys.modules.get(name) is not None and sys.modules[name].__name__ != _PREFIX + name:
            raise RuntimeError(f"{name} is already imported; call provide before that, or use anyattn run --provide")
    new = set(names) - {finder.package for finder in sys.meta_path if isinstance(finder, _Finder)}
    if new and "diffusers" in sys.modules:
        message = "diffusers looks for attention packages as it is imported, so call provide before importing it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    undo = ExitStack()
    for finder in map(_Finder, sorted(new)):
        sys.meta_path.insert(0, finder)
        undo.callback(finder.withdraw)
    return undo


class _Finder:
    """Finds one package's modules, and the metadata from which diffusers and transformers read its version."""

    def __init__(self, package: str) -> None:
        self.package = package
        self._distribution = _FLASH_3 if package == "flash_attn_interface" else package
        self._installed = importlib.util.find_spec(package) is not None
        self._real: dict[str, ModuleType] = {}  # the installed package's modules, as far as they were needed
        self._aside = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._aside:
            return None
        ours = ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore[arg-type]
        # An import goes on to exec_module, which can say why it fails. importlib.util.find_spec must not raise.
        importing = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if name.partition(".")[0] != self.package:
            hide = importing and name in _NEED_THE_REAL_ONE and self.package.startswith("flash_attn")
            return ours if hide or (name == self._distribution and not self._installed) else None
        if importing or _stand_in(name):
            return ours
        if self._installed:
            with suppress(Exception), self._real_package():
                return importlib.util.find_spec(name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever is then in sys.modules, so both names give one module, with one set of classes."""
        name = module.__name__
        if name.partition(".")[0] != self.package:
            if name in _NEED_THE_REAL_ONE:
                del sys.modules[name]
                with self._real_package():
                    importlib.import_module(name)
        elif not _stand_in(name):
            sys.modules[name] = self._import_real(name)
        else:
            sys.modules[name] = importlib.import_module(_PREFIX + name)
            for own, stand_in in _modules(_PREFIX + self.package).items():
                vars(stand_in)["__getattr__"] = functools.partial(self._get, own.removeprefix(_PREFIX))

    def find_distributions(self, context: importlib.metadata.DistributionFinder.Context) -> list["_Distribution"]:
        wanted = context.name and re.sub(r"[-_.]+", "_", context.name).lower()
        found = wanted in (None, self._distribution) and not self._aside
        return [_Distribution(self._distribution, self.package)] if found else []

    def withdraw(self) -> None:
        sys.meta_path.remove(self)
        for name in _modules(self.package) | _modules(self._distribution):
            del sys.modules[name]
        sys.modules.update(self._real)
        for stand_in in _modules(_PREFIX + self.package).values():
            vars(stand_in).pop("__getattr__", None)

    def _get(self, module: str, name: str) -> Any:
        """A name that the stand-in for `module` lacks."""
        if name.startswith("__"):
            raise AttributeError(f"anyattn's stand-in for {module} has no attribute {name!r}")
        try:
            return self._import_real(module, name)
        except ModuleNotFoundError as error:
            # `from ... import` makes an AttributeError into an ImportError, which `except ModuleNotFoundError` misses.
            caller = sys._getframe(1)
            if caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]:
                raise
            raise AttributeError(error.msg) from error.__cause__

    def _import_real(self, module: str, *attribute: str) -> Any:
        name = ".".join((module, *attribute))
        lack = f"anyattn's stand-in has no {name}, and the real {self.package}"
        if not self._installed:
            raise ModuleNotFoundError(f"{lack} is not installed", name=name)
        try:
            with self._real_package():
                __import__(module, fromlist=attribute)
                return functools.reduce(getattr, attribute, sys.modules[module])
        except Exception as error:  # a build for another torch fails in many ways
            raise ModuleNotFoundError(f"{lack} does not supply it: {error}", name=name) from error

    @contextmanager
    def _real_package(self) -> Iterator[None]:
        """Gives the package's name back to it for a block, so that its modules import one another and not ours."""
        before = {name: sys.modules.pop(name) for name in _modules(self.package)}
        sys.modules.update(self._real)
        self._aside = True
        try:
            yield
        finally:
            self._aside, self._real = False, _modules(self.package)
            for name in self._real:
                if _stand_in(name):
                    del sys.modules[name]
            sys.modules.update(before)


def _stand_in(name: str) -> bool:
    path = Path(__file__).parent.joinpath(*name.split("."))
    return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()


def _modules(package: str) -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.copy().items() if f"{name}.".startswith(f"{package}.")}


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str, package: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {PACKAGES[package]}\nSummary: anyattn's stand-in\n"
        self._files = {"METADATA": metadata, "top_level.txt": "\n".join({name, package})}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
