"""Python objects as the server holds them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from tensordict_consolidate.common.checks import parse_json
from tensordict_consolidate.common.errors import TruncatedError, show_key
from tensordict_consolidate.common.pickles import unpickled
from tensordict_consolidate.common.values import (
    decode_value,
    decode_values,
    encode_value,
    is_plain_json,
)
from tensordict_consolidate.store._records import ObjectLeaf, Path


def encode_row(value: Any, path: Path, allow_pickle: bool) -> str:
    return json.dumps(encode_value(value, path, allow_pickle=allow_pickle))


def encode_base(value: Any, path: Path, allow_pickle: bool) -> tuple[str, str]:
    """Return the name of the plainest encoding that keeps a value, and the value in it."""
    if is_plain_json(value):
        return "json", json.dumps(value)
    return "tagged_json", encode_row(value, path, allow_pickle)


def decode_rows(texts: Sequence[bytes], path: Path, source: str, allow_pickle: bool) -> list[Any]:
    encoded = [parse_json(text, source) for text in texts]
    return decode_values(encoded, source, path, allow_pickle=allow_pickle)


def decode_base(data: bytes | None, leaf: ObjectLeaf, source: str, allow_pickle: bool) -> Any:
    if data is None:
        raise TruncatedError(source, f"the value of {show_key(leaf.path)} is missing")
    if leaf.encoding == "pickle":
        return unpickled(lambda: data, source, leaf.path, allow_pickle)
    value = parse_json(data, source)
    if leaf.encoding == "tagged_json":
        return decode_value(value, source, leaf.path, allow_pickle=allow_pickle)
    return value
