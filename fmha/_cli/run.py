"""Run a program, unchanged, on fmha.

`import xformers` resolves to fmha, and the options add other ways in. All of them also act in the
processes that the program starts.

examples:
  python -m fmha run train.py --batch-size 8
  python -m fmha run --sdpa --flash-attn --record records/ train.py
  python -m fmha run -m torch.distributed.run --nproc-per-node 8 train.py
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from fmha._cli import _startup
from fmha.integrations import flash_attn, xformers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sdpa", action="store_true", help="route PyTorch's scaled_dot_product_attention")
    add("--flash-attn", action="store_true", help="make `import flash_attn` resolve to fmha")
    add("--replace-flash-attn", action="store_true", help="the same, hiding a real one")
    add("--replace-xformers", action="store_true", help="hide a real xFormers that is installed")
    add("--record", type=Path, metavar="FOLDER", help="each process leaves its calls here, as JSON")
    add("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as in python -m")
    add("program", nargs=argparse.REMAINDER, metavar="PROGRAM ...", help="and its arguments")


def run(arguments: argparse.Namespace) -> int:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise ValueError("give a script, or -m and a module.")
    aliases_flash = arguments.flash_attn or arguments.replace_flash_attn
    # Whoever asks for another way in may keep a real xFormers.
    keeps_xformers = (
        arguments.sdpa or aliases_flash or arguments.record
    ) and xformers._ALIAS.real_location("xformers")
    try:
        if arguments.replace_xformers or not keeps_xformers:
            xformers.install(replace=arguments.replace_xformers)
        if aliases_flash:
            flash_attn.install(replace=arguments.replace_flash_attn)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    _startup.arrange(arguments.sdpa, arguments.record)
    # A fresh interpreter: programs set variables such as OMP_NUM_THREADS before importing torch.
    command = [sys.executable, *["-m"] * arguments.is_module, *program]
    if os.name != "posix":
        return subprocess.call(command)
    os.execv(sys.executable, command)
