"""anyattn-run.pth imports this in each Python of a run, as one with a ._pth file or with -I ignores PYTHONPATH."""

import os
import sys

# Python imports sitecustomize from here once it has read every .pth file.
if os.path.dirname(__file__) not in sys.path:
    sys.path.insert(0, os.path.dirname(__file__))
