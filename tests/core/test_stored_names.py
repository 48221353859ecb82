"""The names that stored pickles hold are found, wherever their objects have moved."""

import pickle
import pkgutil
import sys

import pytest
import torch

from tensordict_core import _stored_names
from tensordict_core._stored_names import MOVED, SAFE_TO_CALL


def load_name(name):
    return pickle.loads("c{0}\n{2}\n.".format(*name.rpartition(".")).encode())


def test_every_row_leads_to_its_object():
    for old, new in MOVED.items():
        assert load_name(old) is pkgutil.resolve_name(new) or new.endswith(".Unused"), old
    allowed = {entry[1] for entry in torch.serialization.get_safe_globals() if type(entry) is tuple}
    for name in SAFE_TO_CALL:
        function = load_name(name)
        assert f"{function.__module__}.{function.__qualname__}" == name
        assert {name, *(old for old, new in MOVED.items() if new == name)} <= allowed


def test_a_row_stands_in_for_a_folder_that_is_gone(monkeypatch):
    old = "tensordict_core._gone.deeper.find"
    with pytest.raises(ModuleNotFoundError):
        load_name(old)
    monkeypatch.setitem(MOVED, old, "tensordict_core._stored_names.moved_names")
    try:
        assert load_name(old) is _stored_names.moved_names
        with pytest.raises(AttributeError, match="other"):
            load_name("tensordict_core._gone.deeper.other")
    finally:
        del sys.modules["tensordict_core._gone"], sys.modules["tensordict_core._gone.deeper"]
