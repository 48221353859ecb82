"""CONTRIBUTING.md lists all that a backend writes. The contract tests run on the small one."""

import re
from pathlib import Path

import pytest

from support.sqlite_backend import SqliteTensorDict
from tensordict import PersistentTensorDict
from tensordict_core.backend import Remote

PAGE = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
SECTION = PAGE.partition("## Add a backend")[2].partition("\n## ")[0]
LISTED = {
    name
    for cell in re.findall(r"^ *\| (.*?) \|", SECTION, re.MULTILINE)
    for name in re.findall(r"`(_\w+)", cell)
}


def test_every_listed_member_exists():
    assert len(LISTED) > 4
    assert {name for name in LISTED if not hasattr(Remote, name)} == {"_batch_size"}


@pytest.mark.parametrize("backend", [SqliteTensorDict, PersistentTensorDict])
def test_a_backend_writes_only_listed_members(backend):
    own = backend.__mro__[: backend.__mro__.index(Remote)]
    names = {name for cls in own for name in vars(cls) if re.match(r"_(?!_|abc_)", name)}
    assert {name for name in names if hasattr(Remote, name)} <= LISTED
