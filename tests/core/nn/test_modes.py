"""Blocks that change how modules behave, for the process or for one thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    TensorDictModule,
    TensorDictModuleBase,
    composite_lp_aggregate,
    interaction_type,
    set_composite_lp_aggregate,
    set_interaction_type,
    set_skip_existing,
    skip_existing,
)

MODES = pytest.mark.parametrize(
    ("block", "read", "default", "value"),
    [
        (set_interaction_type, interaction_type, None, InteractionType.MEAN),
        (set_composite_lp_aggregate, composite_lp_aggregate, False, True),
        (set_skip_existing, skip_existing, False, True),
    ],
)


def in_another_thread(read):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read).result()


@MODES
def test_a_block_is_undone_also_after_an_error(block, read, default, value):
    reused = block(value)
    with pytest.raises(ZeroDivisionError), reused, reused:
        assert read() is in_another_thread(read) is value
        raise ZeroDivisionError
    assert read() is default


@MODES
def test_a_thread_keeps_its_own_blocks_to_itself(block, read, default, value):
    with block(default, thread_local=True), block(value):
        assert (read(), in_another_thread(read)) == (value, default)
    assert read() is default


def test_a_decorated_generator_has_the_mode_only_while_it_runs():
    @set_interaction_type("MODE")
    def echo():
        sent = yield interaction_type()
        yield sent, interaction_type()

    steps = echo()
    assert (next(steps), interaction_type()) == ("mode", None)
    assert steps.send(1) == (1, "mode")
    assert list(steps) == []
    assert set_interaction_type("mean")(interaction_type)() == "mean"


def test_a_decorated_generator_gets_what_is_thrown_into_it():
    closed_under = []

    @set_interaction_type("mode")
    def careful():
        try:
            yield
        except ValueError:
            yield interaction_type()
        finally:
            closed_under.append(interaction_type())

    steps = careful()
    next(steps)
    assert steps.throw(ValueError()) == "mode"
    steps.close()
    assert (closed_under, interaction_type()) == (["mode"], None)


def test_a_mode_can_be_set_without_a_block():
    mode = set_composite_lp_aggregate(True)
    mode.set()
    was = composite_lp_aggregate()
    mode.unset()
    assert (was, composite_lp_aggregate()) == (True, False)


def test_an_unknown_interaction_type_is_refused():
    assert InteractionType.from_str("Median") is InteractionType.MEDIAN
    with pytest.raises(ValueError, match="greedy"):
        set_interaction_type("greedy")


@pytest.mark.parametrize(
    ("mode", "out_key", "runs"),
    [
        (True, "old", False),
        (True, "new", True),
        (True, "a", True),
        (False, "old", True),
        ([("old",)], "old", False),
        (["other"], "old", True),
    ],
)
def test_a_module_is_skipped_only_if_it_has_nothing_to_add(mode, out_key, runs):
    with set_skip_existing(mode):
        result = TensorDictModule(lambda a: a + 1, "a", out_key)(TensorDict(a=1, old=0))
    assert (result[out_key] == 2) == runs


def test_a_decorated_forward_skips_by_itself():
    class Constant(TensorDictModuleBase):
        reads, writes = [], ["x"]

        @set_skip_existing(True, "reads", "writes")
        def forward(self, tensordict):
            return tensordict.set("x", 1)

    assert (Constant()(TensorDict(x=0))["x"], Constant()(TensorDict())["x"]) == (0, 1)
    with pytest.raises(RuntimeError, match="decorator only"), set_skip_existing(None):
        pass
