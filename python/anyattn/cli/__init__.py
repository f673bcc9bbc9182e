"""The `anyattn` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from anyattn.cli.errors import UsageError

_COMMANDS = ("doctor", "bench", "run")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and gives its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="anyattn", description="Fused attention for diffusion models.")
    subcommands = parser.add_subparsers(dest="command", required=True)
    # Only the command named is loaded, as `run` has no use for torch.
    for name in [argv[0]] if argv and argv[0] in _COMMANDS else _COMMANDS:
        importlib.import_module(f"anyattn.cli.{name}.command").add_to(subcommands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (UsageError, OSError) as error:
        print(f"anyattn {arguments.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
