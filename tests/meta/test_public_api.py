"""Programs keep working: no recorded name disappears, and no recorded call changes meaning."""

import pytest

from support import public_api
from support.public_api import breaks, describe


def test_nothing_in_the_snapshot_is_broken():
    recorded = public_api.recorded()
    assert "select" in recorded["tensordict.TensorDict"]
    problems = public_api.breaks_in(public_api.public_objects(), recorded)
    assert not problems, "\n".join([*problems, "If that is intended, run `hatch run snapshot`."])


def test_only_what_the_user_docs_show_is_recorded():
    names = public_api.documented_objects()
    assert {"tensordict.TensorDict", "tensordict.nn.dispatch", "tensordict_keys.key_path"} <= {
        *names
    }
    assert "tensordict_typed.ValidationError" in names
    assert [name for name in names if ".backend." in name or ".compat." in name] == []


def test_the_short_form_loses_nothing():
    api = describe(public_api.documented_objects())
    assert public_api.expand(public_api.shorten(api)) == api


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda a: 0, lambda a, b=1, *more, c=None, **options: 0),
        (lambda a, b: 0, lambda a, b=2: 0),
        (lambda a, /: 0, lambda renamed: 0),
        (lambda *, a=1, b=2: 0, lambda b=2, *, a=1: 0),
        (lambda *keys, **kwargs: 0, lambda *names, strict=True, **options: 0),
    ],
)
def test_a_compatible_change_is_not_a_break(old, new):
    assert breaks(describe({"f": old}), describe({"f": new, "added": new})) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda a: 0, lambda renamed: 0),
        (lambda a: 0, lambda a, b: 0),
        (lambda a: 0, lambda a, *, b: 0),
        (lambda a: 0, lambda a, /: 0),
        (lambda a: 0, lambda *, a: 0),
        (lambda a, b: 0, lambda b, a: 0),
        (lambda a=1: 0, lambda a=2: 0),
        (lambda a=1: 0, lambda a: 0),
        (lambda *, a=1: 0, lambda: 0),
        (lambda *keys: 0, lambda first=None, *keys: 0),
        (lambda **options: 0, lambda: 0),
        (lambda: 0, "no longer callable"),
    ],
)
def test_an_incompatible_change_is_a_break(old, new):
    (problem,) = breaks(describe({"f": old}), describe({"f": new}))
    assert problem.startswith("f changed from")


def test_a_lost_name_or_member_is_a_break():
    old = {"f": "()", "C": {"kept": "()", "lost": "attribute"}}
    assert breaks(old, {"C": {"kept": "()", "new": "()"}}) == ["f is gone", "C.lost is gone"]


def test_dropping_an_override_is_not_a_break():
    class Rows(list):
        pass

    old = {"Rows": {"append": "(row)", "shuffle": "()"}}
    assert public_api.breaks_in({"Rows": Rows}, old) == ["Rows.shuffle is gone"]
