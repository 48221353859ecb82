"""What each command does. It returns the exit status."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tensordict_consolidate.cli import _diff, _report
from tensordict_consolidate.common.errors import show_key
from tensordict_consolidate.common.files import local_path
from tensordict_consolidate.registry import (
    FORMATS,
    Attributes,
    Format,
    Stored,
    format_for,
    open_stored,
)

_ATTRIBUTES_NAMED = 5


def format_named(name: str) -> Format:
    """Parse the argument of ``--to``."""
    rows = {row.name: row for row in FORMATS if row.write is not None}
    if name not in rows:
        raise ArgumentTypeError(f"{name!r} is none of {', '.join(rows)}")
    return rows[name]


def inspect(arguments: Namespace) -> int:
    """Print the tree."""
    with open_stored(
        arguments.path, allow_pickle=arguments.allow_pickle, outline_only=True
    ) as stored:
        facts = _report.report(stored)
    _print([json.dumps(facts, indent=2)] if arguments.json else _report.lines(facts))
    return 0


def verify(arguments: Namespace) -> int:
    """Check all that can be checked."""
    with open_stored(arguments.path, allow_pickle=arguments.allow_pickle) as stored:
        facts = _report.report(stored)
        if arguments.require_checksums and not facts["checksums"]:
            raise ValueError(f"{stored.name} holds no checksums of its data.")
        with _bar("verifying", facts["nbytes"]) as bar:
            stored.verify_checksums(bar.update)
            _report.read_through(stored.opened.td, None if facts["checksums"] else bar.update)
    verified = f"OK, {facts['tensors']} tensor(s) match their checksums"
    unverified = "the metadata is OK; the data has no checksums and was not verified"
    _print([f"{stored.name}: {verified if facts['checksums'] else unverified}"])
    return 0


def convert(arguments: Namespace) -> int:
    """Write the data in another format."""
    target, row = _target(arguments)
    options: dict[str, Any] = {}
    for option in ("checksum", "portable", "allow_pickle"):
        if getattr(arguments, option) and option in row.options:
            options[option] = True
        elif getattr(arguments, option) and option != "allow_pickle":
            raise ValueError(f"The format {row.name} has no such choice: leave out --{option}.")
    with open_stored(arguments.path, allow_pickle=arguments.allow_pickle) as stored:
        total = _report.report(stored)["nbytes"]
        kept, lost = _sort_attributes(stored, row)
        if lost and os.path.realpath(target) == os.path.realpath(arguments.path):
            raise ValueError(f"{lost} They would go with {target}: choose another target.")
        if kept:
            options["attributes"] = kept
        # Damage must not pass into a file that no longer shows it.
        if stored.opened.has_checksums:
            with _bar("verifying", total) as bar:
                stored.verify_checksums(bar.update)
        with _bar("writing", total) as bar, _as_private_as(arguments.path):
            assert row.write is not None
            row.write(stored.opened.td, target, progress=bar.update, **options)
    if lost:
        print(f"tensordict: {lost}", file=sys.stderr)
    return 0


def diff(arguments: Namespace) -> int:
    """List the keys that differ."""
    with (
        open_stored(arguments.path, allow_pickle=arguments.allow_pickle) as first,
        open_stored(arguments.other, allow_pickle=arguments.allow_pickle) as second,
        _bar("comparing", _report.report(first)["nbytes"]) as bar,
    ):
        comparison = _diff.Comparison(arguments.rtol, arguments.atol, bar.update)
        found = list(comparison.entries(first.opened.td, second.opened.td, ()))
    if arguments.json:
        facts = {"first": first.name, "second": second.name, "differences": found}
        _print([json.dumps(facts, indent=2, allow_nan=False)])
    else:
        _print(_diff.line(difference, first.name, second.name) for difference in found)
    return 1 if found else 0


def _target(arguments: Namespace) -> tuple[str, Format]:
    target = local_path(arguments.target)
    source = Path(arguments.path).resolve()
    if os.path.exists(target) and source in Path(target).resolve().parents:
        raise ValueError(f"{target} is a part of {arguments.path}: choose a target outside it.")
    if Path(target).resolve() in source.parents:
        raise ValueError(f"{arguments.path} is a part of {target}: choose a target outside it.")
    row = arguments.to or format_for(target)
    if row is None:
        raise ValueError(f"The name {target} does not tell a format: give --to.")
    is_empty_folder = os.path.isdir(target) and not os.listdir(target)
    if os.path.lexists(target) and not is_empty_folder and not arguments.force:
        raise FileExistsError(f"{target} exists: give --force to replace it.")
    return target, row


@contextlib.contextmanager
def _as_private_as(source: str) -> Iterator[None]:
    """Close new files to the group, or to others, if they cannot read the source."""
    mode = os.stat(source).st_mode if os.path.exists(source) else 0o777
    old = os.umask(0o077)
    os.umask(old | (0 if mode & stat.S_IRGRP else 0o070) | (0 if mode & stat.S_IROTH else 0o007))
    try:
        yield
    finally:
        os.umask(old)


def _sort_attributes(stored: Stored, row: Format) -> tuple[Attributes, str]:
    """Return the attributes that a format can store, and a sentence about the others."""
    kept: dict[Any, dict[str, Any]] = {}
    lost = []
    for key, attributes in stored.opened.attributes.items():
        for name, value in attributes.items():
            if row.keeps_attribute(key, value):
                kept.setdefault(key, {})[name] = value
            else:
                lost.append(f"{name!r} of {show_key(key)}")
    named = ", ".join(lost[:_ATTRIBUTES_NAMED]) + ", ..." * (len(lost) > _ATTRIBUTES_NAMED)
    sentence = f"The format {row.name} cannot keep {len(lost)} attribute(s) of metadata: {named}."
    return kept, sentence if lost else ""


def _bar(label: str, total: int) -> Any:
    """Return a progress bar of bytes, which draws only on a terminal."""
    units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    return tqdm(desc=label, total=total, leave=False, disable=None, **units)


def _print(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))
