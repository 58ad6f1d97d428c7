"""The command line. Each module here without a leading underscore is a subcommand.

A subcommand's docstring is its help. It defines ``add_arguments(parser)`` and ``run(arguments)``,
which returns the exit status. A `ValueError` from `run` is shown as a usage error, and a refused
call or a failure of the machine (a file, memory) as one line.
"""

import argparse
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence

import torch

from fmha._version import __version__


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fmha", description="Memory-efficient attention: one call, many backends."
    )
    parser.add_argument("--version", action="version", version=f"fmha {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in sorted(found.name for found in pkgutil.iter_modules(__path__)):
        if not name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{name}")
            text = module.__doc__ or ""
            command = commands.add_parser(
                name,
                help=text.partition("\n")[0],
                description=text,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
            module.add_arguments(command)
            command.set_defaults(_run=module.run, _parser=command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser()
    arguments = parser.parse_args(argv)
    if not hasattr(arguments, "_run"):
        parser.print_help()
        return 0
    try:
        status = arguments._run(arguments)
        sys.stdout.flush()  # So that a failure to write shows here.
    except ValueError as error:
        status, message = 2, str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (NotImplementedError, OSError) as error:
        status, message = 1, str(error)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        detail = str(error).partition("\n")[0]
        status, message = 1, f"out of memory; give smaller sizes ({detail})"
    else:
        return status
    return arguments._parser.exit(status, f"{arguments._parser.prog}: error: {message}\n")


def _is_out_of_memory(error: Exception) -> bool:
    """Torch has a class for it only on a GPU."""
    signs = ("can't allocate memory", "not enough memory", "size calculation overflowed")
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or any(sign in str(error) for sign in signs)
