"""What ``python -m fmha run`` does inside each process of a program, once that has imported torch.

Until then it imports neither: programs set variables such as OMP_NUM_THREADS first.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

import wrapt


def _after_torch(_: object) -> None:
    if "fmha" not in sys.modules:  # Otherwise it is fmha that imports torch.
        importlib.import_module("fmha")


def _after_fmha(_: object) -> None:
    importlib.import_module("fmha._cli._startup").start()


def _run_hidden_namesake() -> None:
    others = [x for x in sys.path if x != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


wrapt.register_post_import_hook(_after_fmha, "fmha")
wrapt.register_post_import_hook(_after_torch, "torch")
_run_hidden_namesake()
