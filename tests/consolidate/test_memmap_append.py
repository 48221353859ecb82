"""Appending to a directory: every kind of entry, refusals, kills, readers and other appenders."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from support.disk import content, die_at_call, files_in, in_fork
from tensordict import (
    MetaData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    append_memmap,
    lazy_stack,
    load_memmap,
)

pytestmark = [
    pytest.mark.usefixtures("unsynced"),
    pytest.mark.filterwarnings("ignore:.*nested tensors"),
]


class Pose(TensorClass):
    angle: torch.Tensor
    frame: str


def steps(start, stop):
    numbers, size = range(start, stop), [stop - start]
    ramp, points = torch.arange(start, stop), [torch.full((n % 3, 2), n / 2) for n in numbers]
    entries = {
        "step": ramp,
        "a/b": {"shape": ramp[:, None].repeat(1, 3).half(), "none": torch.zeros(*size, 0)},
        "pose": Pose(angle=ramp.float(), frame="base", batch_size=size),
        "note": NonTensorStack(*(f"é{n}" if n % 4 else None for n in numbers)),
        "jagged": torch.nested.nested_tensor(points, layout=torch.jagged),
        "strided": torch.nested.nested_tensor(points),
        "robot": MetaData("r2"),
        "gain": UnbatchedTensor(torch.ones(7)),
    }
    return TensorDict(entries, size, names=["time"])


@pytest.mark.parametrize("sync", [False, True])
def test_every_kind_of_entry_grows_with_its_checksum(tmp_path, sync):
    earlier = steps(0, 2).save(tmp_path, checksum=True)
    for start, stop in [(2, 3), (3, 12), (12, 101)]:
        append_memmap(tmp_path, steps(start, stop), sync=sync)
        assert content(load_memmap(tmp_path, verify=True)) == content(steps(0, stop))
    assert content(earlier) == content(steps(0, 2))
    assert content(earlier.memmap_refresh_()) == content(steps(0, 101))


def test_a_log_starts_empty_and_takes_rows_in_any_form(tmp_path):
    jagged = torch.nested.nested_tensor_from_jagged(torch.zeros(0), torch.zeros(1).long())
    TensorDict(points=jagged, task="pick", batch_size=[0]).save(tmp_path)

    def row(count, task):
        return TensorDict(points=torch.ones(count), task=task)

    append_memmap(tmp_path, row(2, "pick").unsqueeze(0))
    assert load_memmap(tmp_path)["task"] == "pick"
    append_memmap(tmp_path, lazy_stack([row(0, "pick"), row(3, "place")]))
    holes = torch.nested.nested_tensor_from_jagged(
        torch.ones(9), torch.tensor([1, 4, 9]), torch.tensor([1, 4])
    )
    append_memmap(tmp_path, TensorDict(points=holes, task="rest", batch_size=[2]))
    loaded = load_memmap(tmp_path)
    assert loaded["task"] == ["pick", "pick", "place", "rest", "rest"]
    assert loaded["points"].offsets().tolist() == [0, 2, 2, 5, 6, 10]


def test_a_wide_tensorclass_and_further_batch_dimensions_grow(tmp_path):
    wide = TensorDict({f"k{n}": torch.rand(2, 3) for n in range(60)}, [2, 3])
    wide["s"] = NonTensorStack.from_list([list("abc"), list("def")])
    pose = Pose(angle=torch.ones(2), frame="base", batch_size=[2])
    for name, td in {"wide": wide, "pose": pose}.items():
        td.save(tmp_path / name)
        append_memmap(tmp_path / name, td)
        assert content(load_memmap(tmp_path / name)) == content(torch.cat([td, td]))


@pytest.mark.parametrize("index", [0, slice(None)])
def test_a_handle_from_before_an_append_changes_only_its_own_rows(tmp_path, index):
    td = TensorDict(x=torch.zeros(1), task="old", batch_size=[1])
    earlier = td.expand(2).memmap(tmp_path)
    append_memmap(tmp_path, td)
    earlier[index] = {"task": "new"}
    assert load_memmap(tmp_path)["task"] == ["new", "old" if index == 0 else "new", "old"]


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("call", ["memmap_", "memmap", "save"])
def test_a_handle_from_before_an_append_does_not_save_itself_over_it(tmp_path, call, typed):
    first, more = (td["pose"] if typed else td for td in (steps(0, 2), steps(2, 5)))
    earlier = first.save(tmp_path)
    stale = [earlier, earlier.copy(), TensorDict.load(tmp_path)]
    append_memmap(tmp_path, more)
    for td in stale:
        with pytest.raises(RuntimeError, match="grown to 5 rows"):
            getattr(td, call)(tmp_path, checksum=True)
    getattr(earlier.memmap_refresh_(), call)(tmp_path, checksum=True)
    assert len(load_memmap(tmp_path, verify=True)) == 5
    append_memmap(tmp_path, more)
    load_memmap(tmp_path)[:1].save(tmp_path)
    assert len(load_memmap(tmp_path)) == 1


def test_a_level_grows_alone_only_if_it_has_rows_of_its_own(tmp_path):
    td = TensorDict(train={"x": torch.zeros(2)}, batch_size=[2])
    td.save(tmp_path / "batch"), td.save(tmp_path / "batch/unrelated")
    TensorDict(train=td).save(tmp_path / "splits")
    with pytest.raises(ValueError, match="shares its rows with the rest"):
        append_memmap(tmp_path / "batch/train", td["train"])
    append_memmap(tmp_path / "batch/unrelated", td)
    append_memmap(tmp_path / "splits/train", td)
    assert len(load_memmap(tmp_path / "batch/unrelated")) == 4
    assert len(load_memmap(tmp_path / "splits")["train"]) == 4


MISFITS = {
    "'step'": lambda td: td.set("step", torch.zeros(2)),
    "'shape'": lambda td: td.set(("a/b", "shape"), torch.zeros(2, 4).half()),
    "'angle'": lambda td: td.set(("pose", "angle"), torch.zeros(2, 1)),
    "'extra'": lambda td: td.set("extra", torch.zeros(2)),
    "'note'": lambda td: td.exclude("note"),
    "'a/b'": lambda td: td.set("a/b", torch.zeros(2)),
    "'pose'": lambda td: td.set("pose", "text"),
    "'jagged'": lambda td: td.set("jagged", td["jagged"].double()),
    "'strided'": lambda td: td.set("strided", torch.zeros(2, 1)),
    "'robot'": lambda td: td.set("robot", MetaData("other")),
    "'gain'": lambda td: td.set("gain", UnbatchedTensor(torch.zeros(7))),
    "batch size": lambda td: td[0],
}


@pytest.mark.parametrize("key", MISFITS)
def test_rows_that_do_not_fit_are_refused_by_key_and_change_nothing(tmp_path, key):
    steps(0, 2).save(tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=key):
        append_memmap(tmp_path, MISFITS[key](steps(2, 4)))
    assert files_in(tmp_path) == before


def test_rows_whose_dimensions_have_other_names_are_refused(tmp_path):
    rows = TensorDict(x=torch.eye(2), batch_size=[2, 2], names=["time", "env"])
    rows.save(tmp_path)
    with pytest.raises(ValueError, match="time"):
        append_memmap(tmp_path, rows.transpose(0, 1))
    append_memmap(tmp_path, rows.rename(None, None))
    assert TensorDict.load(tmp_path).batch_size == (4, 2)


def test_what_cannot_grow_is_refused(tmp_path):
    td = TensorDict(x=torch.zeros(2), batch_size=[2])
    td.save(tmp_path / "a.tdz"), lazy_stack([td[0], td[1]]).save(tmp_path / "lazy")
    td.save(tmp_path / "linked")
    os.link(tmp_path / "linked/x.memmap", tmp_path / "backup")
    causes = {
        "none": "not a dir",
        "a.tdz": "not a dir",
        "": "no meta",
        "lazy": "grow",
        "linked": "link",
    }
    before = files_in(tmp_path)
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            append_memmap(tmp_path / name, td)
    assert files_in(tmp_path) == before


def test_after_a_kill_at_every_step_appends_are_whole_and_the_next_goes_on(tmp_path):
    steps(0, 1).save(tmp_path, checksum=True)
    count, outcomes = 1, set()
    for step in itertools.count(1, 2):
        # Appends of unequal sizes, so that what one leaves behind does not suit the next.
        new = steps(count, count + 1 + step % 3)
        code = in_fork(lambda: (die_at_call(step), append_memmap(tmp_path, new)))  # noqa: B023
        loaded = load_memmap(tmp_path, verify=True)
        outcomes.add(len(loaded) > count)
        assert len(loaded) in (count, count + len(new))
        count = len(loaded)
        assert content(loaded) == content(steps(0, count))
        if code != -signal.SIGKILL:
            break
    assert code == 0 and outcomes == {False, True}


def test_a_full_disk_leaves_the_rows_that_were_there(tmp_path):
    resource = pytest.importorskip("resource")
    steps(0, 2).save(tmp_path, checksum=True)

    def append():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(OSError, match="memmap"):
            append_memmap(tmp_path, steps(2, 600))

    assert in_fork(append) == 0
    append_memmap(tmp_path, steps(2, 4))
    assert content(load_memmap(tmp_path, verify=True)) == content(steps(0, 4))


@pytest.mark.parametrize("width", [0, 60], ids=["small", "metadata_over_a_page"])
def test_two_appenders_take_turns_and_a_reader_sees_whole_appends(tmp_path, width):
    def block(number):
        entries = {f"k{n}": torch.zeros(3) for n in range(width)}
        td = TensorDict(entries | {"x": torch.full((3,), number)}, [3])
        return td.set("n", {"s": NonTensorStack(*[str(number)] * 3)})

    def append(first):
        for number in range(first, first + 25):
            append_memmap(tmp_path, block(number))

    block(0).save(tmp_path)
    appenders = [threading.Thread(target=append, args=(first,)) for first in (1, 26)]
    for appender in appenders:
        appender.start()
    is_running = True
    while is_running:
        is_running = any(appender.is_alive() for appender in appenders)
        loaded = TensorDict.load(tmp_path)
        assert len(loaded) % 3 == 0 and loaded["n", "s"] == list(map(str, loaded["x"].tolist()))
    assert sorted(loaded["x"].view(-1, 3).tolist()) == [[number] * 3 for number in range(51)]


def test_the_example_of_the_robot_logger():
    script = Path(__file__).parents[2] / "docs/examples/robot_logger.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "whole and in order" in done.stdout


def test_an_append_from_a_signal_handler_does_not_wait_for_its_own_thread(tmp_path, monkeypatch):
    steps(0, 2).save(tmp_path)
    with monkeypatch.context() as patch:
        module = sys.modules[append_memmap.__module__]
        patch.setattr(
            module, "write_file", lambda *args, **kwargs: append_memmap(tmp_path, steps(9, 10))
        )
        with pytest.raises(OSError, match="in the middle of writing"):
            append_memmap(tmp_path, steps(2, 3))
    append_memmap(tmp_path, steps(2, 4))
    assert content(load_memmap(tmp_path)) == content(steps(0, 4))
