"""The folders that tests read from, and the path that their child processes import by."""

import os
from pathlib import Path

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
DATA = TESTS / "data"
ROOT = TESTS.parent
PYTHONPATH = os.pathsep.join(map(str, (ROOT, SUPPORT, *filter(None, [os.getenv("PYTHONPATH")]))))
