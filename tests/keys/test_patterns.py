"""Patterns mean the same in nested dicts, flat dicts and tensordicts."""

import pickle
import re
import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import REPOSITORY
from tensordict_keys import (
    KeyPattern,
    exclude_keys,
    flatten_keys,
    rename_keys,
    select_keys,
    unflatten_keys,
)

torch, tensordict = pytest.importorskip("torch"), pytest.importorskip("tensordict")
TensorDict, lazy_stack = tensordict.TensorDict, tensordict.lazy_stack

NAMES = ["scale", "wte.w", "h.0.attn.w", "h.0.attn.b", "h.0.mlp.w", "h.1.attn.w", "h.1.mlp.b"]
FLAT = {name: position for position, name in enumerate(NAMES)}


class Dicts:
    select, exclude, rename = map(staticmethod, (select_keys, exclude_keys, rename_keys))

    @staticmethod
    def read(tree):
        return {key: value for key, value in flatten_keys(tree).items() if value != {}}


class Tensordicts:
    select, exclude = staticmethod(TensorDict.select), staticmethod(TensorDict.exclude)
    rename = staticmethod(TensorDict.rename_keys)

    @staticmethod
    def read(td):
        return {key: value.item() for key, value in td.flatten_keys().items()}


@pytest.fixture(params=["flat", "nested", "flat tensordict", "nested tensordict"])
def form(request):
    tree = dict(FLAT) if "flat" in request.param else unflatten_keys(FLAT)
    if "tensordict" in request.param:
        return Tensordicts, TensorDict(tree), "flat" in request.param
    return Dicts, tree, "flat" in request.param


@pytest.mark.parametrize(
    ("text", "positions"),
    [
        ("h", [2, 3, 4, 5, 6]),
        ("h.**", [2, 3, 4, 5, 6]),
        ("h.*.attn", [2, 3, 5]),
        ("h.{n}.mlp.w", [4]),
        ("**.b", [3, 6]),
        ("*.w", [1]),
        ("**.scale.**", [0]),
        ("**.0.**.w", [2, 4]),
        ("**", [0, 1, 2, 3, 4, 5, 6]),
        ("*.*.*.*", [2, 3, 4, 5, 6]),
    ],
)
def test_select_and_exclude_part_the_tree(form, text, positions):
    api, tree, _ = form
    chosen = {NAMES[position]: position for position in positions}
    assert api.read(api.select(tree, KeyPattern(text))) == chosen
    assert api.read(api.exclude(tree, KeyPattern(text))) == dict(FLAT.items() - chosen.items())


@pytest.mark.parametrize(
    ("old", "new", "expression", "replacement"),
    [
        ("h.{n}.attn", "blocks.{n}.self_attn", r"^h\.(\d)\.attn", r"blocks.\1.self_attn"),
        ("h.{n}.{part}", "{part}.{n}", r"^h\.(\d)\.(\w+)", r"\2.\1"),
        ("**.w", "**.weight", r"\.w$", ".weight"),
        ("h.*.mlp.*", "mlp.*.*", r"^h\.(\d)\.mlp", r"mlp.\1"),
        ("**", "module.**", r"^", "module."),
        ("h.**", "**", r"^h\.", ""),
        ("wte.**", "**.wte", r"^wte\.w", "w.wte"),
    ],
)
def test_rename_keeps_the_form_of_the_tree(form, old, new, expression, replacement):
    api, tree, is_flat = form
    renamed = api.rename(tree, {KeyPattern(old): KeyPattern(new)})
    expected = {re.sub(expression, replacement, name): value for name, value in FLAT.items()}
    assert api.read(renamed) == expected
    assert set(renamed.keys()) == set(expected if is_flat else unflatten_keys(expected))
    assert api.read(tree) == FLAT


@pytest.mark.parametrize(
    ("moves", "error", "words"),
    [
        ({"h.*.attn": "attn"}, ValueError, "destination more than once, for .*0.* and .*1"),
        ({"h.0.attn": "h.1.attn"}, ValueError, "already present"),
        ({"h.{n}": "a.{n}", "h.*.mlp": "b.*"}, ValueError, "source"),
        ({"attn": "x"}, KeyError, r"KeyPattern\('attn'\) matches no key"),
        ({"h.{n}": "h.{m}"}, ValueError, r"\{m\}"),
        ({"h.*.*": "h.*"}, ValueError, "as often"),
        ({"{n}.{n}": "{n}"}, ValueError, "under one name"),
    ],
)
def test_a_bad_rename_is_refused(form, moves, error, words):
    api, tree, _ = form
    with pytest.raises(error, match=words):
        api.rename(tree, {KeyPattern(old): KeyPattern(new) for old, new in moves.items()})
    assert api.read(tree) == FLAT


def test_a_pattern_without_a_match_and_a_plain_string(form):
    api, tree, _ = form
    for key in (KeyPattern("attn"), "*"):
        with pytest.raises(KeyError):
            api.select(tree, KeyPattern("scale"), key)
        assert api.read(api.select(tree, key, "scale", strict=False)) == {"scale": 0}
        assert api.read(api.exclude(tree, key)) == FLAT
        assert api.read(api.rename(tree, {key: "x"}, strict=False)) == FLAT
    with pytest.raises(TypeError, match="pattern too"):
        api.rename(tree, {"scale": KeyPattern("x")})


def test_a_state_dict_inside_a_level_stays_flat_there():
    tree = {"model": {"h.0.w": 1, "scale": 2}, "step": 3}
    moves = {KeyPattern("model.**"): KeyPattern("model.net.**"), "step": ("run", "step")}
    assert rename_keys(tree, moves) == {"model": {"net": tree["model"]}, "run": {"step": 3}}
    moves = {KeyPattern("model.h.{n}"): KeyPattern("model.blocks.{n}")}
    assert rename_keys(tree, moves) == {"model": {"scale": 2, "blocks.0.w": 1}, "step": 3}
    assert rename_keys(tree, {KeyPattern("**.0"): ("a", "b")})["a"] == {"b.w": 1}


def test_another_separator():
    moves = {KeyPattern("enc/{n}", "/"): KeyPattern("layers.{n}")}
    assert rename_keys({"enc/0/kernel": 1}, moves) == {"layers.0.kernel": 1}


def test_a_match_under_a_key_that_is_no_string_is_not_passed_over():
    state = {"state": {0: {"step": 1}}, "lr": 0.1}
    assert select_keys(state, KeyPattern("**.lr")) == {"lr": 0.1}
    with pytest.raises(KeyError, match="Only NestedKeys"):
        exclude_keys(state, KeyPattern("**.step"))


@pytest.mark.parametrize("text", ["", "a..b", "layer*", "h.{n", "{}", "{1}", "***"])
def test_a_malformed_pattern_is_refused(text):
    with pytest.raises(ValueError, match="has the level"):
        KeyPattern(text)


def test_a_pattern_is_a_value():
    pattern = KeyPattern("a/{n}", "/")
    assert {pickle.loads(pickle.dumps(pattern)), eval(repr(pattern))} == {pattern}
    assert pattern not in (KeyPattern("a.{n}"), "a/{n}")
    assert pattern.match(("a", "1/w")) == {"n": "1"}


@given(
    st.lists(st.sampled_from(["a", "b", "*", "**"]), min_size=1, max_size=6),
    st.lists(st.sampled_from("ab"), min_size=1, max_size=7),
)
def test_matching_agrees_with_a_regular_expression(levels, path):
    expression = "".join({"*": ".", "**": ".*"}.get(level, level) for level in levels)
    found = KeyPattern(".".join(levels)).match(tuple(path))
    assert (found is not None) == bool(re.match(expression, "".join(path)))


def test_many_wildcards_take_no_exponential_time():
    assert KeyPattern("**.a." * 100 + "b").match(("a",) * 500) is None


def test_every_container_selects_by_pattern(make):
    td = TensorDict(a=torch.ones(4, 3), n={"a": torch.ones(4, 3), "b": torch.ones(4, 3)})
    td.batch_size = [4, 3]
    container = make(td)
    assert set(container.select(KeyPattern("**.a")).keys(True, True)) == {"a", ("n", "a")}
    assert set(container.exclude(KeyPattern("**.a")).keys(True, True)) == {("n", "b")}


def test_a_pattern_reaches_keys_that_only_some_members_have():
    stack = lazy_stack([TensorDict(a={"x": 1}, t=0), TensorDict(b={"x": 2}, t=1)])
    assert [list(member.keys()) for member in stack.select(KeyPattern("*.x"))] == [["a"], ["b"]]
    assert stack.rename_keys({KeyPattern("{k}.x"): KeyPattern("x.{k}")})[1]["x", "b"] == 2
    stack.exclude(KeyPattern("*.x"), inplace=True)
    assert [list(member.keys(True, True)) for member in stack] == [["t"], ["t"]]


def test_patterns_in_compiled_code():
    biases = KeyPattern("**.b")
    select = torch.compile(lambda td: td.select(biases) + 1, fullgraph=True, backend="eager")
    assert Tensordicts.read(select(TensorDict(FLAT))) == {"h.0.attn.b": 4, "h.1.mlp.b": 7}


def test_the_example_converts_a_checkpoint_and_notices_a_wrong_rule(capsys):
    example = runpy.run_path(REPOSITORY / "docs" / "examples" / "convert_checkpoint.py")
    assert example["main"]([]) == 0
    assert "15 tensors, now under ['blocks', 'embed', 'norm']" in capsys.readouterr().out
    backward = example["BACKWARD"]
    tokens, positions = KeyPattern("embed.tokens"), KeyPattern("embed.positions")
    backward[tokens], backward[positions] = backward[positions], backward[tokens]
    assert example["main"]([]) == 1
    assert "wte" in capsys.readouterr().out
