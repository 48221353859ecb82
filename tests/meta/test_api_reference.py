"""The manual's API reference leaves out no public function, class or operation."""

import pkgutil

import pytest

import tensordict
from support import public_api


@pytest.fixture(scope="module")
def listed():
    return public_api.listed_names()


def test_every_operation_is_listed(listed):
    operations = public_api.public_members(tensordict.TensorDictBase)
    assert [name for name in operations if f"tensordict.TensorDictBase.{name}" not in listed] == []


@pytest.mark.parametrize("module", ["tensordict", "tensordict.nn", "tensordict_keys"])
def test_every_function_and_class_is_listed(listed, module):
    documented = []
    for owner, _, name in (dotted.rpartition(".") for dotted in listed):
        documented.append(getattr(pkgutil.resolve_name(owner), name))
    exported = {
        name: obj
        for name, obj in public_api.public_objects().items()
        if name.rpartition(".")[0] == module and callable(obj) and public_api.is_ours(obj)
    }
    assert exported
    assert [name for name, obj in exported.items() if obj not in documented] == []
