"""The `anyattn` command."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from anyattn._imports import OLDEST_TORCH, TorchMissing, require_torch
from anyattn.cli.errors import UsageError

_COMMANDS = ("doctor", "bench", "tune", "run", "install-node")
_WITHOUT_TORCH = ("run", "install-node")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and gives its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="anyattn", description="Fused attention for diffusion models.")
    subcommands = parser.add_subparsers(dest="command", required=True)
    # Only the command named is loaded, as torch takes seconds.
    for name in [argv[0]] if argv and argv[0] in _COMMANDS else _COMMANDS:
        try:
            if name not in _WITHOUT_TORCH:
                require_torch()
        except TorchMissing as error:
            if argv and argv[0] == name:
                parser.exit(2, f"anyattn {name}: error: {error}\n")
            subcommands.add_parser(name, help=f"needs torch {OLDEST_TORCH} or newer")
        else:
            importlib.import_module(f"anyattn.cli.{name.replace('-', '_')}.command").add_to(subcommands)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows a pipe has a code page, which lacks most letters
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (UsageError, OSError) as error:
        print(f"anyattn {arguments.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
