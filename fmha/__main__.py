"""``python -m fmha``."""

import sys

from fmha._cli import main

sys.exit(main())
