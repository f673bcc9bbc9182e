"""Reads the options, and becomes the program, so that its signals, streams and exit status are its own."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from anyattn import _native
from anyattn.cli.errors import UsageError
from anyattn.cli.run.startup import VARIABLE, Settings
from anyattn.compat import PACKAGES


def add_to(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run a script and its worker processes with attention routed to anyattn"
    usage = "%(prog)s [options] (script.py | -m module | command) [arguments ...]"
    parser = subcommands.add_parser("run", help=summary, description=summary, usage=usage, allow_abbrev=False)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--precision", choices=_native.PRECISIONS, help="the lowest allowed (default: exact)")
    add("--backend", choices=_native.BACKENDS, help="run every call there, or raise")
    add("--centre-keys", action="store_true", help="pass centre_keys=True")
    add(
        "--provide", type=_read_packages, action="extend", default=[], metavar="A,B",
        help=f"stand in for these packages, even if they are installed: {', '.join(PACKAGES)}",
    )  # fmt: skip
    add("--quiet", action="store_true", help="do not print at exit which back ends served the calls")
    add("-m", dest="module", action="store_true", help="the program is a module, as with python -m")
    add("program", nargs=argparse.REMAINDER, help="a script, a module or a command such as torchrun, and its arguments")


def run(arguments: argparse.Namespace) -> NoReturn:
    command = _command(arguments.program, arguments.module)
    replaces = hasattr(os, "fork")  # Windows' exec returns to the shell at once, and splits arguments at spaces
    program = os.getpid() if replaces else None
    settings = Settings(
        arguments.precision, arguments.backend, arguments.centre_keys, arguments.provide, arguments.quiet, program
    )
    path = filter(None, (str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")))
    environment = {**os.environ, VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(path)}
    try:
        if replaces:
            os.execve(command[0], command, environment)
        signal.signal(signal.SIGINT, lambda *_: None)  # the console interrupts the program too
        sys.exit(subprocess.call(command, env=environment))
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None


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
    if is_module:
        return [sys.executable, "-m", *program]
    if not name.endswith(".py"):
        beside_python = os.path.dirname(sys.executable)  # the environment need not be activated
        if executable := shutil.which(name, path=os.pathsep.join((beside_python, *os.get_exec_path()))):
            return [executable, *rest]
    if not os.path.exists(name):
        raise UsageError(f"{name} is neither a file nor a command")
    return [sys.executable, *program]
