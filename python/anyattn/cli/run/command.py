"""Reads the options, and becomes the program, so that its signals, streams and exit status are its own."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import site
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NoReturn

from anyattn import _native
from anyattn._stats import FEATURES
from anyattn.cli.errors import UsageError
from anyattn.cli.run.report import cancel_report, report_after_exit, report_the_rest
from anyattn.cli.run.startup import OWNER_VARIABLE, VARIABLE, Run
from anyattn.cli.run.windows import wait_for
from anyattn.compat import PACKAGES


def add_to(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run a script and its worker processes with attention routed to anyattn"
    usage = "%(prog)s [options] (script.py | -m module | command) [arguments ...]"
    parser = subcommands.add_parser("run", help=summary, description=summary, usage=usage, allow_abbrev=False)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--precision", choices=_native.PRECISIONS, help="the lowest allowed (default: exact)")
    add("--backend", choices=_native.BACKENDS, help="run every call there, or raise")
    add("--centre-keys", action=argparse.BooleanOptionalAction, help="by default, in float16 and bfloat16")
    add(
        "--provide", type=_read_packages, action="extend", default=[], metavar="A,B",
        help=f"stand in for these packages, even if they are installed: {', '.join(PACKAGES)}",
    )  # fmt: skip
    add("--fuse", action="store_true", help="fuse the norms, rotations and modulation in diffusers' blocks")
    add("--keep-attention", action="store_true", help="do not compute attention again under gradient checkpointing")
    add("--graphs", action="store_true", help="replay diffusers' denoisers from CUDA graphs")
    add("--fast", action="store_true", help="all three, with graphs only where the host is the limit")
    add("--quiet", action="store_true", help="print nothing about the calls")
    add("-m", dest="module", action="store_true", help="the program is a module, as with python -m")
    add("program", nargs=argparse.REMAINDER, help="a script, a module or a command such as torchrun, and its arguments")


def run(arguments: argparse.Namespace) -> NoReturn:
    command = _command(arguments.program, arguments.module)
    _check_that_the_switch_arrives()
    replaces = hasattr(os, "fork")
    folder = None if arguments.quiet else _make_folder()
    options = {"precision": arguments.precision, "backend": arguments.backend, "centre_keys": arguments.centre_keys}
    features = [name for name in FEATURES if arguments.fast or getattr(arguments, name)]
    settings = Run(options, arguments.provide, folder, os.getpid() if replaces else None, features, arguments.graphs)
    path = filter(None, (str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")))
    environment = {**os.environ, VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(path)}
    environment.pop(OWNER_VARIABLE, None)
    try:
        if replaces:
            if folder is not None:
                report_after_exit(folder, features)
            for ignored in signal.SIGPIPE, signal.SIGXFSZ:  # by Python, which a shell script would inherit
                signal.signal(ignored, signal.SIG_DFL)
            os.execve(command[0], command, environment)
        sys.exit(wait_for(command, environment))
    except (OSError, UsageError) as error:
        if folder is not None:
            cancel_report(folder)
        raise UsageError(f"cannot run {command[0]}: {getattr(error, 'strerror', error)}") from None
    finally:
        if folder is not None and not replaces:
            report_the_rest(folder, features)


def _check_that_the_switch_arrives() -> None:
    """A Python with a ._pth file ignores PYTHONPATH, so the switch depends on anyattn-run.pth."""
    if next(Path(sys.executable).parent.glob("*._pth"), None) is None:
        return
    if sys.flags.no_site:
        raise UsageError(
            f"this Python runs no start-up code; add the line 'import site' to the ._pth file in {sys.prefix}"
        )
    if not any(Path(folder, "anyattn-run.pth").exists() for folder in site.getsitepackages()):
        raise UsageError(
            f"this Python ignores PYTHONPATH; install anyattn into it with {sys.executable} -m pip install"
        )


def _make_folder() -> str:
    try:
        return tempfile.mkdtemp(prefix="anyattn-run-")
    except OSError:
        return os.path.join(os.devnull, "none")  # no file can be made there, and each process reports itself


def _read_packages(text: str) -> list[str]:
    names = text.replace("-", "_").split(",")
    for name in names:
        if name not in PACKAGES:
            raise argparse.ArgumentTypeError(f"there is no stand-in for {name!r}; choose from {', '.join(PACKAGES)}")
    return names


def _command(program: list[str], is_module: bool) -> list[str]:
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise UsageError("name a script, a module after -m, or a command")
    name, *rest = program
    python = [sys.executable, *["-s"] * sys.flags.no_user_site]  # as the portable ComfyUI starts its own
    if is_module:
        return [*python, "-m", *program]
    own = os.path.dirname(sys.executable), sysconfig.get_path("scripts")  # the environment need not be activated
    folders = os.pathsep.join((*own, *os.get_exec_path(), os.curdir))
    executable = None if name.endswith(".py") else shutil.which(name, path=folders)
    if executable is None and not os.path.exists(name):
        raise UsageError(f"{name} is neither a file nor a command")
    # A shell script needs neither to be marked as executable nor a #! line.
    line = "" if name.endswith(".py") else _interpreter_line(executable or name)
    if name.endswith((".sh", ".bash")) and not line:
        return [shutil.which("bash") or "/bin/sh", executable or name, *rest]
    if executable is not None:
        return [executable, *rest]
    return [*line.split(None, 1), *program] if line and "python" not in line else [*python, *program]


def _interpreter_line(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.readline(256)).strip() if file.read(2) == b"#!" else ""
    return ""
