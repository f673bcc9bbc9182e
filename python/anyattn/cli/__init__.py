"""The `anyattn` command."""

import argparse
import sys
from collections.abc import Sequence

from anyattn.cli.bench import command as bench
from anyattn.cli.doctor import command as doctor
from anyattn.cli.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and gives its exit status."""
    parser = argparse.ArgumentParser(prog="anyattn", description="Fused attention for diffusion models.")
    subcommands = parser.add_subparsers(dest="command", required=True)
    doctor.add_to(subcommands)
    bench.add_to(subcommands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except UsageError as error:
        print(f"anyattn {arguments.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
