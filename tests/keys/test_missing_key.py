"""The error for a missing key, and its guess."""

import pytest

from tensordict_keys import missing_key_error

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
