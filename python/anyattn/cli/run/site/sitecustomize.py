"""Python imports this at its start, as `anyattn run` puts this folder first in its path."""

import importlib
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    # The environment's own sitecustomize, which this one hides, goes first: it may be what makes anyattn importable.
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)
        _start_anyattn()


def _start_anyattn() -> None:
    try:
        from anyattn.cli.run.startup import start
    except ImportError as error:
        sys.stderr.write(f"anyattn: {sys.executable} runs without it: {error}\n")
    else:
        start()


_start()
