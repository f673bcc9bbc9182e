"""Checks torch on its first use, and acts on a module once something else imports it, which takes seconds."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

OLDEST_TORCH = "2.6"


class TorchMissing(ImportError):
    """There is no torch, or it is too old."""


def require_torch() -> None:
    """The package does not ask pip for torch, as pip would replace a tool's CUDA build with its own choice."""
    need = f"anyattn needs torch {OLDEST_TORCH} or newer"
    remedy = "install the build for your GPU, as https://pytorch.org/get-started says"
    try:
        version = importlib.import_module("torch").__version__
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise TorchMissing(f"{need}, and {sys.executable} has none; {remedy}", name="torch") from None
    if _release(version) < _release(OLDEST_TORCH):
        raise TorchMissing(f"{need}, and {sys.executable} has {version}; {remedy}", name="torch")


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def after_import(name: str, action: Callable[[], object]) -> None:
    """Calls `action` once: now if the module is imported, else when it has been."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """Watches our own modules too: the action must wait while one of them, half loaded, is importing `name`."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name = name
        self._action: Callable[[], object] | None = action
        self._loading = 0

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._action is None or not (name == self._name or name.startswith("anyattn.")):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec, self)  # type: ignore[assignment]
                return spec
        return None

    def load(self, loader: Any, module: ModuleType) -> None:
        self._loading += 1
        try:
            loader.exec_module(module)
        finally:
            self._loading -= 1
        if self._loading == 0 and self._name in sys.modules and self._action is not None:
            # The watcher stays in sys.meta_path, which another thread may be going through.
            action, self._action = self._action, None
            action()


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, watcher: _Watcher) -> None:
        self._spec, self._loader, self._watcher = spec, spec.loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._watcher.load(self._loader, module)
