"""The command line: `einfuse bench`, `explain`, `info` and `cache clear`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import einfuse as ef
from einfuse.cli import commands

_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        try:
            sys.stdout.flush()
        except OSError:
            # Or Python would try again as it ends, and complain.
            with suppress(OSError):
                sys.stdout.close()
        super().exit(status, message)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"einfuse: {' '.join(message.split())}\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser, words = _parser(), sys.argv[1:] if arguments is None else list(arguments)
    options, others = parser.parse_known_args(words or ["--help"])
    # Sizes may follow an option.
    if "sizes" in options and not any(word.startswith("-") for word in others):
        options.sizes += others
    elif others:
        parser.error(f"unrecognised arguments: {' '.join(others)}")
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        parser.exit(_PIPE_CLOSED)
    except (ef.EinfuseError, MemoryError, OSError, UnicodeError) as error:
        parser.error(str(error) or "out of memory")
    except KeyboardInterrupt:
        parser.exit(_INTERRUPTED, "\neinfuse: interrupted\n")


def _parser() -> _Parser:
    parser = _Parser(prog="einfuse", description=ef.__doc__)
    parser.add_argument("--version", action="version", version=f"einfuse {ef.__version__}")
    choices = parser.add_subparsers(dest="command", required=True)
    bench, explain, _, cache = found = [
        choices.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        for run in (commands.bench, commands.explain, commands.info, commands.cache)
    ]
    for name, command in zip(choices.choices, found, strict=True):
        command.set_defaults(run=getattr(commands, name))
    for command in (bench, explain):
        command.add_argument("subscripts", help='in quotes, such as "nij,njk->nik"')
        command.add_argument(
            "sizes", nargs="*", default=[], help="such as n=100000 i=4 j=4 k=4, or i,j,k=4"
        )
        command.add_argument("--dtype", default="float64", help="by default, float64")
    bench.epilog = (
        "For a function, give file.py:name and its arguments: "
        "1500x3 or 1500x for a random array, or any Python expression."
    )
    explain.add_argument("--target", help="such as avx2 or sm_90; by default, this processor")
    explain.add_argument("--source", choices=["llvm", "asm", "ptx"], help="print the code instead")
    cache.add_argument("action", choices=["clear"])
    return parser
