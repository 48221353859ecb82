"""Arguments, the three commands, and one line for each failure."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tensordict_consolidate.cli import _stored
from tensordict_consolidate.cli._progress import progress_bar
from tensordict_consolidate.cli._report import lines, report


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the ``tensordict`` command.

    Args:
        argv: The arguments. By default, those of the process.

    Returns:
        The exit status: 0, 1 for bad data or a failed write, or 130 after an interrupt.

    Raises:
        SystemExit: With status 2 for bad arguments, or 0 after ``--help``.
    """
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As under ``| head``. Python would flush again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        text = "".join(char if char.isprintable() else " " for char in str(error))
        print(f"tensordict: {text}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("tensordict: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tensordict", description="Look at, check and convert stored tensordicts."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    inspect = commands.add_parser("inspect", help="print the tree, without reading the tensors")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    verify = commands.add_parser("verify", help="check the metadata, and the data's checksums")
    verify.add_argument(
        "--require-checksums", action="store_true", help="fail if the data has no checksums"
    )
    convert = commands.add_parser("convert", help="write the data in another format")
    for command, run in ((inspect, _inspect), (verify, _verify), (convert, _convert)):
        command.add_argument("path", help="a file, or a memmap directory")
        command.add_argument(
            "--allow-pickle", action="store_true", help="load pickles, which can run any code"
        )
        command.set_defaults(run=run)
    convert.add_argument("target", help="the file or directory to write")
    convert.add_argument(
        "--to", choices=_stored.FORMATS, help="the format, if the target's suffix does not say"
    )
    convert.add_argument("--checksum", action="store_true", help="store checksums of the data")
    convert.add_argument("--force", action="store_true", help="replace a target that exists")
    return parser


def _inspect(arguments: argparse.Namespace) -> None:
    with _stored.open_stored(arguments.path, allow_pickle=arguments.allow_pickle) as stored:
        facts = report(stored)
    text = json.dumps(facts, indent=2) if arguments.json else "\n".join(lines(facts))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _verify(arguments: argparse.Namespace) -> None:
    path, allow_pickle = arguments.path, arguments.allow_pickle
    with _stored.open_stored(path, allow_pickle=allow_pickle) as stored:
        facts = report(stored)
        if stored.has_checksums:
            with progress_bar("verifying", facts["nbytes"]) as progress:
                _stored.verify_checksums(stored, progress, allow_pickle=allow_pickle)
            print(f"{path}: OK, {facts['tensors']} tensor(s) match their checksums")
        elif arguments.require_checksums:
            raise ValueError(f"{path} holds no checksums of its data.")
        else:
            print(f"{path}: the metadata is OK; the data has no checksums and was not verified")


def _convert(arguments: argparse.Namespace) -> None:
    path, target, allow_pickle = arguments.path, arguments.target, arguments.allow_pickle
    if not target:  # As from an unset shell variable. It would mean the current directory.
        raise ValueError("The target is an empty name.")
    if os.path.exists(target) and Path(path).resolve() in Path(target).resolve().parents:
        raise ValueError(f"{target} is a part of {path}: choose a target outside it.")
    kind = arguments.to or _stored.SUFFIXES.get(Path(target).suffix.lower())
    if kind is None and (target.endswith(("/", os.sep)) or os.path.isdir(target)):
        kind = _stored.MEMMAP
    if kind is None:
        raise ValueError(f"The name {target} does not tell a format: give --to.")
    if kind == _stored.SAFETENSORS and arguments.checksum:
        raise ValueError("A safetensors file has no checksums: leave out --checksum.")
    is_empty_folder = os.path.isdir(target) and not os.listdir(target)
    if os.path.lexists(target) and not is_empty_folder and not arguments.force:
        raise FileExistsError(f"{target} exists: give --force to replace it.")
    with _stored.open_stored(path, allow_pickle=allow_pickle) as stored:
        total = report(stored)["nbytes"]
        if stored.has_checksums:  # Damage must not pass into a file that no longer shows it.
            with progress_bar("verifying", total) as progress:
                _stored.verify_checksums(stored, progress, allow_pickle=allow_pickle)
        with progress_bar("writing", total) as progress:
            _stored.write(stored, target, kind, arguments.checksum, progress)
