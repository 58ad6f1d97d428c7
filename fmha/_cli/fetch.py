"""Obtain the composable_kernel headers that the ck backend for AMD GPUs is compiled from.

pip downloads the pinned wheel from your package index. Its checksum is verified, and the headers
alone go into the cache; nothing is installed. To use a copy that you already have, set
FMHA_CK_INCLUDE instead.
"""

import argparse
import sys
from pathlib import Path

from fmha.native import _composable_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pinned = f"{_composable_kernel.DISTRIBUTION} {_composable_kernel.VERSION}"
    parser.add_argument("--wheel", type=Path, help=f"the wheel of {pinned}, to download nothing")


def run(arguments: argparse.Namespace) -> int:
    if arguments.wheel is not None and not arguments.wheel.is_file():
        raise ValueError(f"--wheel is {str(arguments.wheel)!r}; needs the path of a file")
    try:
        folder = _composable_kernel.fetch(arguments.wheel)
    except _composable_kernel.FetchError as error:
        print(error, file=sys.stderr)
        return 1
    print(f"The composable_kernel headers are in {folder}.")
    return 0
