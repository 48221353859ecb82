"""The error for a missing key, and its guess."""

import pytest

from tensordict_keys import get_entry, missing_key_error, rename_keys, select_keys

NAMES = ["observation", "reward", "action", "pos", "vel", "x", "log_prob", "layer_10", "layer_11"]


def test_the_message_lists_the_sorted_keys_and_no_guess():
    error = missing_key_error("tine", iter(["time", "arm"]), "TensorDict")
    assert type(error) is KeyError
    assert error.args == ("key \"tine\" not found in TensorDict with keys ['arm', 'time']",)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("obervation", "observation"),
        ("obsrvaton", "observation"),
        ("rewrad", "reward"),
        ("actions", "action"),
        ("pso", "pos"),
        ("X", "x"),
        ("logprob", "log_prob"),
        ("LAYER_11", "layer_11"),
        ("layer11", "layer_11"),
    ],
)
def test_the_closest_key_is_suggested(typed, meant):
    assert missing_key_error(typed, NAMES, "dict").__notes__ == [f'Did you mean "{meant}"?']


@pytest.mark.parametrize("typed", ["y", "", "missing", "drawer", "next", "pos"])
def test_nothing_is_suggested_when_no_other_key_is_close(typed):
    assert not hasattr(missing_key_error(typed, NAMES, "dict"), "__notes__")


def test_the_message_stays_short_for_a_huge_level():
    error = missing_key_error("nope", (f"k{number}" for number in range(100_000)), "dict")
    assert error.args[0].endswith("'k999'] and 99000 more")


def test_very_long_keys_are_compared_only_where_they_differ():
    body = "ab" * 50_000
    error = missing_key_error(f"{body}x{body}", [f"{body}y{body}", f"x{body}{body}"], "dict")
    assert error.__notes__ == [f'Did you mean "{body}y{body}"?']


TREE = {"encoder": {"norm": {"weight": 1}, "h.0": {"bias": 2}}, "head.bias": 3}


@pytest.mark.parametrize("use", [get_entry, select_keys, lambda d, key: rename_keys(d, {key: "z"})])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("encoder.norm.weight", ("encoder", "norm", "weight")),
        (("encoder", "norm.weight"), ("encoder", "norm", "weight")),
        ("encoder.h.0.bias", ("encoder", "h.0", "bias")),
        (("head", "bias"), "head.bias"),
        ("encoder.norm.bias", None),
        ("." * 1000, None),
    ],
    ids=lambda key: str(key)[:30],
)
def test_a_key_with_its_dots_in_other_places_is_suggested(use, typed, meant):
    with pytest.raises(KeyError) as caught:
        use(TREE, typed)
    notes = [note.partition("?")[0] for note in getattr(caught.value, "__notes__", [])]
    assert notes == ([f"Did you mean {meant!r}"] if meant else [])
