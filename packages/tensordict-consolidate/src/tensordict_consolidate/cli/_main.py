"""The arguments, and one line for each failure. Only a command that runs imports torch."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NoReturn

_DISTRIBUTIONS = ("tensordict", "tensordict-consolidate", "tensordict-core")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> NoReturn:
        for name in _DISTRIBUTIONS:
            for found in list(metadata.distributions(name=name))[:1]:
                print(name, found.version)
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the ``tensordict`` command.

    Args:
        argv: The arguments. By default, those of the process.

    Returns:
        The exit status: 0, 1 for bad data or a failed write, or 130 after an interrupt. ``diff``
        gives 1 for data that differs, and 2 for a failure.

    Raises:
        SystemExit: With status 2 for bad arguments, or 0 after ``--help`` and ``--version``.
    """
    arguments = _parser().parse_args(argv)
    try:
        status: int = getattr(_commands(), arguments.command)(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As under ``| head``. Python would flush again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:  # Python would exit with 1, which from diff means "different".
        text = "".join(char if char.isprintable() else " " for char in str(error) or repr(error))
        print(f"tensordict: {text}", file=sys.stderr)
    except KeyboardInterrupt:
        print("tensordict: interrupted", file=sys.stderr)
        return 130
    return 2 if arguments.command == "diff" else 1


def _commands() -> Any:
    return importlib.import_module("._commands", __package__)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tensordict", description="Look at, check, convert and compare stored tensordicts."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the versions and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        added.add_argument("path", help="a file, a directory or the URL of a file")
        _flag(added, "--allow-pickle", "load and write pickles, which can run any code")
        return added

    inspect = command("inspect", "print the tree, without reading the tensors")
    _flag(inspect, "--json", "print JSON")

    verify = command("verify", "read all the data, and compare it with its checksums")
    _flag(verify, "--require-checksums", "fail if the data has no checksums")

    convert = command("convert", "write the data in another format")
    convert.add_argument("target", help="the file or directory to write")
    convert.add_argument(
        "--to",
        metavar="FORMAT",
        type=lambda name: _commands().format_named(name),
        help="such as consolidated, memmap, h5 or safetensors, if the target's suffix does not say",
    )
    _flag(convert, "--checksum", "store checksums of the data")
    _flag(convert, "--portable", "write format version 1, which the PyPI release reads")
    _flag(convert, "--force", "replace a target that exists")

    diff = command("diff", "list the keys at which two stored tensordicts differ")
    diff.add_argument("other", help="the data to compare it with")
    for name, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        summary = f"the {kind} tolerance, as in torch.isclose (default: 0)"
        diff.add_argument(name, type=tolerance, default=0.0, help=summary)
    _flag(diff, "--json", "print JSON")
    return parser


def _flag(parser: argparse.ArgumentParser, name: str, summary: str) -> None:
    parser.add_argument(name, action="store_true", help=summary)


def tolerance(text: str) -> float:
    """Parse a number from 0 up. argparse puts the name of this function in its message."""
    if not 0 <= float(text) < float("inf"):
        raise ValueError(text)
    return float(text)
