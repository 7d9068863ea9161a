"""`python -m latentkv` is the `latentkv` command."""

import sys

from latentkv.cli import main

sys.exit(main())
