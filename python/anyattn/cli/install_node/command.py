"""Writes the file through which ComfyUI finds the node. The node stays in the package, and is updated with it."""

import argparse
import sys
from pathlib import Path

from anyattn.cli.errors import UsageError

_NAME = "anyattn_node.py"
_LINE = b"from anyattn.integrations.comfyui import *"
# What `echo` adds to the line in one shell or another: quotation marks, and UTF-16's marks and zeros.
_ECHO_ADDS = b"\"'\xff\xfe\xef\xbb\xbf\0"


def add_to(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "add the anyattn node to ComfyUI; run this with ComfyUI's own Python"
    parser = subcommands.add_parser("install-node", help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument(
        "folder", nargs="?", type=Path,
        help="ComfyUI's folder, the one above it, or custom_nodes (default: the current one, else beside this Python)",
    )  # fmt: skip


def run(arguments: argparse.Namespace) -> int:
    path = _custom_nodes(arguments.folder) / _NAME
    if path.exists() and path.read_bytes().translate(None, _ECHO_ADDS).strip() not in (_LINE, b""):
        raise UsageError(f"{path} holds something else; move it away first")
    path.write_bytes(_LINE + b"\n")
    print(f"Wrote {path}. Restart ComfyUI, which must run in {sys.executable}, and add the node 'anyattn attention'.")
    return 0


def _custom_nodes(given: Path | None) -> Path:
    # The portable ComfyUI lies beside its Python's folder.
    roots = [given.absolute()] if given else [Path.cwd(), Path(sys.prefix).parent]
    for root in roots:
        for folder in root, root / "custom_nodes", root / "ComfyUI" / "custom_nodes":
            if folder.name == "custom_nodes" and folder.is_dir():
                return folder
    raise UsageError(f"there is no custom_nodes in {' or '.join(map(str, roots))}; name ComfyUI's folder")
