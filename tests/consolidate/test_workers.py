"""map and map_iter, on real worker processes."""

import multiprocessing
import operator
import os
import signal
import time

import pytest
import torch

from support.disk import content, rows
from tensordict import NonTensorStack, TensorDict, lazy_stack

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
FORK = {"num_workers": 2, "mp_start_method": "fork"}


def doubled(chunk):
    return chunk * 2


def grid():
    words = NonTensorStack._of(list("abcdefghijklmno"), torch.Size([3, 5]))
    return TensorDict(x=torch.arange(15).view(3, 5), word=words, batch_size=[3, 5])


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize(
    "split", [{}, {"chunksize": 0}, {"chunksize": 2}, {"num_chunks": 9}], ids=str
)
def test_results_are_joined_in_order(dim, split):
    assert content(grid().map(doubled, dim, **split, **FORK)) == content(grid() * 2)


def test_tensors_nothing_and_no_rows():
    assert rows().map(lambda row: row["a"] + 1, chunksize=0, **FORK).tolist() == [1, 2, 3, 4]
    assert rows().map(lambda chunk: None, **FORK) is None
    assert content(rows(0).map(doubled, **FORK)) == content(rows(0))


@pytest.mark.parametrize("storage", ["shared", "anonymous", "directory"])
def test_workers_write_in_place_without_a_copy(tmp_path, storage):
    td = rows(9)
    td.share_memory_() if storage == "shared" else td.memmap_(
        tmp_path if storage == "directory" else None
    )
    td.map(lambda chunk: chunk.add_(1) is None or None, chunksize=2, **FORK)
    assert content(td) == content(rows(9) + 1)


def relabel(chunk):
    chunk[0] = {"x": -1, "word": "new", ("n", "tag"): "other"}
    return chunk


def labelled():
    words = NonTensorStack(*"abcd")
    return TensorDict(x=torch.arange(4), word=words, n={"tag": "same"}, batch_size=[4])


def as_rows(td):
    return [(int(row["x"]), row["word"], row["n", "tag"]) for row in td.unbind(0)]


@pytest.mark.parametrize(
    "storage", ["memory", "lazy", "block", "shared", "directory", "private", "tensors"]
)
def test_a_row_that_a_worker_writes_is_whole(tmp_path, storage):
    td = labelled()
    if storage in ("shared", "directory"):
        td["n", "tag"] = td.get(("n", "tag")).maybe_to_stack()
    td = {
        "memory": lambda: td,
        "lazy": lambda: lazy_stack([row.clone() for row in td.unbind(0)]),
        "block": td.consolidate,
        "shared": td.share_memory_,
        "tensors": lambda: td.set("x", td["x"].share_memory_()),
        "directory": lambda: td.memmap(tmp_path),
        "private": lambda: (td.save(tmp_path), TensorDict.load(tmp_path))[1],
    }[storage]()
    new, old = (-1, "new", "other"), as_rows(labelled())
    assert as_rows(td.map(relabel, chunksize=2, **FORK)) == [new, old[1], new, old[3]]
    is_seen = storage in ("shared", "directory", "tensors")
    assert as_rows(td) == ([new, old[1], new, old[3]] if is_seen else old)


def test_rows_are_whole_after_an_error_and_untouched_by_a_shuffle():
    td = labelled()
    td["x"].share_memory_()
    assert len(list(td.map_iter(relabel, chunksize=2, shuffle=True, **FORK))) == 2
    assert as_rows(td) == as_rows(labelled())
    with pytest.raises(KeyError) as caught:
        td.map(lambda chunk: relabel(chunk)["none"], num_chunks=1, **FORK)
    assert "in <lambda>" in str(caught.value.__cause__)
    assert as_rows(td) == [(-1, "new", "other"), *as_rows(labelled())[1:]]


@pytest.mark.parametrize("storage", ["memory", "mapped", "objects", "h5"])
def test_out(tmp_path, storage):
    td = grid() if storage == "objects" else rows(5)
    out = td.flip(0).clone()
    if storage in ("mapped", "objects"):
        out.memmap_()
    if storage == "h5":
        td, out = td.to_h5(tmp_path / "in.h5"), out.to_h5(tmp_path / "out.h5")
    assert td.map(doubled, out=out, chunksize=2, **FORK) is out
    assert content(out) == content(td * 2)


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("fn", "kind", "text"),
    [
        (lambda chunk: chunk["none"], KeyError, "none"),
        (lambda chunk: fail(TwoArguments(1, 2)), RuntimeError, "TwoArguments: 1 and 2"),
        (lambda chunk: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "died"),
        (lambda chunk: fail(SystemExit(0)), RuntimeError, "SystemExit"),
    ],
    ids=["plain", "unpicklable", "killed", "exit"],
)
def test_a_failure_reaches_the_caller_and_no_worker_stays(fn, kind, text):
    before = set(multiprocessing.active_children())
    with pytest.raises(kind, match=text):
        rows().map(fn, **FORK)
    assert set(multiprocessing.active_children()) <= before


def test_bad_arguments():
    for options in ({"chunksize": 1, "num_chunks": 1}, {"chunksize": -1}, {"num_chunks": 0}):
        with pytest.raises(ValueError, match="chunk"):
            rows().map_iter(doubled, **options)
    with pytest.raises(ValueError, match="num_workers"):
        rows().map(doubled, num_workers=0)
    with pytest.raises(ValueError, match="out must"):
        rows().map(doubled, out=rows(3))
    with pytest.raises(IndexError):
        rows().map(doubled, 1)


def test_each_worker_has_its_own_seed_and_thread_count():
    def draws():
        return rows().map(
            lambda row: torch.tensor([torch.randint(10**9, ()), torch.get_num_threads()]),
            chunksize=0,
            max_tasks_per_child=1,
            worker_threads=3,
            num_workers=1,
            generator=torch.Generator().manual_seed(1),
            mp_start_method="fork",
        )

    first = draws()
    assert len(first[:, 0].unique()) == 4 and first[:, 1].tolist() == [3] * 4
    assert torch.equal(first, draws())


def test_map_iter_in_order_or_shuffled(capsys):
    td = rows(40).memmap()
    ordered = td.map_iter(doubled, chunksize=3, pbar=True, **FORK)
    assert content(torch.cat(list(ordered))) == content(td * 2)
    assert "14/14" in capsys.readouterr().err
    shuffled = torch.cat(list(td.map_iter(doubled, shuffle=True, chunksize=7, **FORK)))["a"]
    assert shuffled.tolist() != sorted(shuffled.tolist()) == (td["a"] * 2).tolist()


def test_a_spawned_pool_of_the_caller_is_used_and_left_open(tmp_path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for td in (rows().memmap(), rows().memmap(tmp_path)):
            td.map(operator.methodcaller("zero_"), num_chunks=2, pool=pool)
            assert not td["a"].any()
        with rows().to_h5(tmp_path / "held.h5") as held:
            assert content(pool.apply(TensorDict.to_tensordict, (held,))) == content(rows())


@pytest.mark.parametrize("storage", ["memory", "shared", "objects", "h5"])
def test_out_may_show_other_rows_of_the_source(tmp_path, storage):
    td = TensorDict(x=torch.arange(12), word=list("abcdefghijkl"), batch_size=[12])
    td = {
        "memory": lambda: td,
        "shared": td.exclude("word").share_memory_,
        "objects": lambda: td.select("word"),
        "h5": lambda: td.to_h5(tmp_path / "a.h5"),
    }[storage]()
    expected = td.clone()[[0, *range(11)]]
    td[:11].map(TensorDict.clone, chunksize=1, out=td[1:], **FORK)
    assert (td.clone() == expected).all()


def test_a_pool_takes_no_option_for_making_one():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for name, value in {"num_workers": 2, "generator": torch.Generator()}.items():
            with pytest.raises(ValueError, match=name):
                rows(2).map(TensorDict.clone, pool=pool, **{name: value})


def test_leaving_map_iter_early_lets_a_started_chunk_finish_and_skips_the_rest():
    def mark(chunk):
        chunk["started"].fill_(1)
        time.sleep(0.1)
        chunk["done"].fill_(1)
        return TensorDict(large=torch.zeros(1, 50_000), batch_size=[1])

    td = TensorDict(started=torch.zeros(20), done=torch.zeros(20), batch_size=[20]).share_memory_()
    results = td.map_iter(mark, chunksize=1, **FORK)
    next(results)
    results.close()
    assert torch.equal(td["started"], td["done"])
    assert td["done"].sum() < 20


def test_workers_do_not_run_the_parent_s_handler_when_they_are_ended(tmp_path):
    def clean_up(*_):
        (tmp_path / "cleaned").touch()
        os._exit(0)

    previous = signal.signal(signal.SIGTERM, clean_up)
    try:
        for _ in range(5):
            grid().map(doubled, num_chunks=1, num_workers=4, mp_start_method="fork")
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert not (tmp_path / "cleaned").exists()
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
