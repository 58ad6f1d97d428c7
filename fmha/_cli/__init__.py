"""The command line. Each module here without a leading underscore is a subcommand.

A subcommand's docstring is its help. It defines ``add_arguments(parser)`` and ``run(arguments)``,
which returns the exit status. A `ValueError` from `run` is shown as a usage error.
"""

from __future__ import annotations

import argparse
import importlib
import pkgutil
from collections.abc import Sequence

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
        return arguments._run(arguments)
    except ValueError as error:
        arguments._parser.exit(2, f"{arguments._parser.prog}: error: {error}\n")
        raise
