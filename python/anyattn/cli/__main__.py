"""`python -m anyattn.cli`."""

import sys

from anyattn.cli import main

sys.exit(main())
