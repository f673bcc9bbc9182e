"""What each Python process of a run does at its start and its exit. It leaves importing torch to the program."""

import atexit
import functools
import json
import os
import sys
from typing import Any, NamedTuple

import anyattn
from anyattn import _stats
from anyattn._imports import TorchMissing, after_import
from anyattn.cli.run.report import Ledger
from anyattn.compat import provide

VARIABLE = "ANYATTN_RUN"
OWNER_VARIABLE = "ANYATTN_RUN_OWNER"  # the outermost Python process


class Run(NamedTuple):
    options: dict[str, Any]  # of `enable`
    packages: list[str]
    folder: str | None  # of the report, unless the run is quiet
    program: int | None  # its process ID, where that is known
    features: list[str]
    always_graphs: bool  # else only where the host is the limit


@functools.cache  # PYTHONPATH and anyattn-run.pth may each bring a sitecustomize
def start() -> None:
    if VARIABLE not in os.environ:
        return
    run = Run(*json.loads(os.environ[VARIABLE]))
    if run.packages:
        provide(*run.packages)
    _stats.quiet = run.folder is None
    if run.folder is not None:
        ledger = Ledger(run.folder, run.features, int(os.environ.setdefault(OWNER_VARIABLE, str(os.getpid()))))
        _stats.reporter = ledger.add
        atexit.register(lambda: ledger.finish(is_program=os.getpid() == run.program))
        if hasattr(os, "fork"):
            os.register_at_fork(after_in_child=ledger.start_again)
    after_import("torch", lambda: _switch(run))


def _switch(run: Run) -> None:
    try:
        anyattn.enable(**run.options)
    except TorchMissing as error:
        sys.stderr.write(f"anyattn: the program runs without it: {error}\n")
        return
    if "keep_attention" in run.features:
        anyattn.keep_attention()
    if "fuse" in run.features or "graphs" in run.features:
        after_import("diffusers.models.modeling_utils", lambda: _watch_models(run))


def _watch_models(run: Run) -> None:
    from anyattn._finding import watch  # it imports torch

    watch(fuse="fuse" in run.features, graphs="graphs" in run.features, only_if_host_bound=not run.always_graphs)
