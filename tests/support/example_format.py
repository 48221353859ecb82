"""A small format, made as "Add a format" in CONTRIBUTING.md says: a mark, and then JSON."""

import json

import torch

from support.formats import Writer
from tensordict_consolidate.common import checks, dtypes, errors, files, sources, values
from tensordict_consolidate.registry import Format, Opened
from tensordict_core.backend import Kind, Level, build, class_name, is_dense_tensor, split

MARK, VERSION = b"TREE\n", 1


def encode(entry, key):
    if is_dense_tensor(entry):
        dtypes.check_storable(entry, key)
        return values.encode_value(entry.detach().as_subclass(torch.Tensor), key)
    level, parts = split(entry, compact=True)
    fields = values.encode_value(list(level._replace(cls=level.cls and class_name(level.cls))), key)
    if level.kind in Kind.OBJECTS:
        return [fields, values.encode_value(list(parts["cells"]), key)]
    return [fields, [[name, encode(part, (*key, name))] for name, part in parts.items()]]


def decode(node, source, key):
    if type(node) is dict:
        return values.decode_value(node, source, key)
    level = Level(*values.decode_value(node[0], source, key))
    if level.kind in Kind.OBJECTS:
        return build(level, {"cells": values.decode_value(node[1], source, key)})
    parts = {name: decode(part, source, (*key, name)) for name, part in node[1]}
    for name, part in parts.items() if level.kind == Kind.DENSE else ():
        if is_dense_tensor(part):
            checks.check_batch(part.shape, level.batch_size, source, (*key, name))
    return build(level, parts)


def write(data, path, progress=None):
    text = MARK + json.dumps({"version": VERSION, "root": encode(data, ())}).encode()
    with files.replacing(path) as draft:
        draft.write_bytes(text)
    if progress is not None:
        progress(len(text))


def read_source(source):
    if source.read_at(0, len(MARK)) != MARK:
        raise errors.ForeignDataError(source.name, "it is not a tree")
    document = checks.parse_json(source.read_at(len(MARK), source.size), source.name)
    checks.check_version(document.get("version"), VERSION, source.name)
    return decode(document["root"], source.name, ())


def read(path):
    with sources.open_source(path) as source:
        return read_source(source)


ROW = Format(
    "tree",
    (".tree",),
    recognise=lambda request: request.has(MARK),
    open=lambda request: Opened(read_source(request.source), VERSION),
    verify=None,
    write=write,
)
WRITER = Writer("tree", ".tree", write, read)
