"""The small tools of ``tensordict.utils``."""

import pytest
import torch

from tensordict_core import TensorDict
from tensordict_core.utils import (
    expand_as_right,
    expand_right,
    logger,
    print_directory_tree,
    timeit,
)


@pytest.fixture
def logged(caplog):
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


def test_expanding_to_the_right_copies_nothing():
    flags = torch.tensor([[True], [False]])
    expanded = expand_as_right(flags, torch.zeros(2, 3, 4))
    assert (expanded.shape, expanded.data_ptr()) == ((2, 3, 4), flags.data_ptr())
    assert expanded[0].all() and not expanded[1].any()
    assert expand_right(TensorDict(a=flags, batch_size=[2]), (2, 5))["a"].shape == (2, 5, 1)


@pytest.mark.parametrize("shape", [(3,), (2, 3, 1)])
def test_a_shape_that_does_not_lead_is_refused(shape):
    with pytest.raises(RuntimeError, match="incompatible"):
        expand_as_right(torch.zeros(shape), torch.zeros(2, 3))


def test_a_directory_is_listed_with_its_size(tmp_path, logged):
    (tmp_path / "run" / "b").mkdir(parents=True)
    (tmp_path / "run" / "a").write_bytes(bytes(1000))
    (tmp_path / "run" / "b" / "c").write_bytes(bytes(24))
    text = print_directory_tree(tmp_path / "run")
    assert text == "Directory size: 1,024 bytes\nrun/\n    a\n    b/\n        c"
    assert logged.messages[-1] == text
    assert print_directory_tree(tmp_path / "run" / "b", "> ", False) == "> b/\n>     c"
    with pytest.raises(FileNotFoundError):
        print_directory_tree(tmp_path / "nothing")


def test_timeit_counts_runs_by_name(logged):
    step = timeit("step")(lambda: 1)
    with timeit("all"):
        assert step() + step() == 2
    timeit.print("run:")
    lines = list(dict.fromkeys(logged.messages))
    assert [line.split()[:2] for line in lines] == [["run:", "all"], ["run:", "step"]]
    assert "(2 runs" in lines[1]
    timeit.erase()
    logged.clear()
    timeit.print()
    assert not logged.messages
