"""Run a program written for xFormers, unchanged, on fmha.

`import xformers` resolves to fmha, in the program and in the processes that it starts.

examples:
  python -m fmha run train.py --batch-size 8
  python -m fmha run -m torch.distributed.run --nproc-per-node 8 train.py
"""

import argparse
import os
import subprocess
import sys

from fmha.integrations import xformers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--replace-xformers", action="store_true", help="hide a real xFormers that is installed")
    add("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as in python -m")
    add("program", nargs=argparse.REMAINDER, metavar="PROGRAM ...", help="and its arguments")


def run(arguments: argparse.Namespace) -> int:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise ValueError("give a script, or -m and a module.")
    try:
        xformers.install(replace=arguments.replace_xformers)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    # A fresh interpreter: programs set variables such as OMP_NUM_THREADS before importing torch.
    command = [sys.executable, *["-m"] * arguments.is_module, *program]
    if os.name != "posix":
        return subprocess.call(command)
    os.execv(sys.executable, command)
