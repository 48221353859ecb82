"""The key rules run inside compiled code, with no graph break."""

import pytest

import tensordict_keys as keys

torch = pytest.importorskip("torch")


def decide(tensor):
    leaves = {("a",), ("n", "b")}
    known = leaves | {("n",)}
    try:
        raise keys.missing_key_error("absent", ["a", "n"], "dict")
    except KeyError:
        caught = True
    return tensor + 1, [
        caught,
        keys.key_path(("a", ("b", "c"))),
        keys.key_path(("a", "b")),
        keys.unravel_key_list([("a",), ("a", "b")]),
        keys.unravel_key(("a", 0)),
        [keys.is_key(0), isinstance(("a",), keys.NestedKey), isinstance(0, keys.NestedKey)],
        keys.key_tree(["a", ("n", "b"), ("a", "c")]),
        keys.split_keys(keys.join_keys([("n", "b"), ("a",)])),
        keys.plan_renames(
            {"a": "z", ("n", "b"): "n"},
            lambda path: path in known,
            lambda path: path in leaves,
            children=lambda path: ["b"],
        ),
    ]


def test_compiled_code_decides_as_eager_code_does():
    compiled = torch.compile(decide, fullgraph=True, backend="eager")
    assert compiled(torch.zeros(1))[1] == decide(torch.zeros(1))[1]
