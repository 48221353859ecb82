"""Objects and jagged leaves follow the tensors of their rows, in every view and process."""

import datetime
import multiprocessing
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TensorDictParams,
    UnbatchedTensor,
    collate,
    lazy_stack,
)

WORDS = ["ant", "bee", "cat"]
COLUMNS = {
    "numpy": lambda: np.array(WORDS),
    "numpy objects": lambda: np.array(WORDS, dtype=object),
    "series": lambda: pd.Series(WORDS, index=[7, 8, 9]),
    "index": lambda: pd.Index(WORDS),
    "categorical": lambda: pd.Categorical(WORDS),
    "extension": lambda: pd.array(WORDS, dtype="string"),
    "arrow": lambda: pa.array(WORDS),
    "chunked": lambda: pa.chunked_array([WORDS[:1], WORDS[1:]]),
    "dictionary": lambda: pa.array(WORDS).dictionary_encode(),
}


@pytest.mark.parametrize("column", COLUMNS)
def test_a_column_of_strings_is_one_value_for_each_row(column):
    td = TensorDict(word=COLUMNS[column](), batch_size=[3])
    assert (type(td[1]["word"]), td[[2, 0]]["word"]) == (str, ["cat", "ant"])
    td = TensorDict(word=list("abcd"), batch_size=[4])
    td[1:] = {"word": COLUMNS[column]()}
    assert td["word"] == ["a", *WORDS]
    with pytest.raises(RuntimeError, match="word"):
        td["word"] = COLUMNS[column]()


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table])
def test_a_table_is_a_level_of_its_columns(table):
    td = TensorDict(meta=table({"word": WORDS, "id": [1, 2, 3]}), batch_size=[3])
    assert td[2]["meta"].to_dict(convert_tensors=True) == {"word": "cat", "id": 3}


@pytest.mark.parametrize("column", [lambda rows: pd.array(rows, dtype="Int64"), pa.array])
def test_a_missing_value_does_not_round_the_integers_of_its_column(column):
    assert TensorDict(id=column([2**62 + 1, None]), batch_size=[2])["id"] == [2**62 + 1, None]


def test_times_stay_times():
    days = np.array(["2020-01-01", "2020-01-02"], dtype="datetime64[ns]")
    assert TensorDict(day=days, batch_size=[2])[1]["day"] == days[1]
    assert TensorDict(day=pd.Series(days), batch_size=[2])[1]["day"] == datetime.datetime(
        2020, 1, 2
    )


VIEWS = {
    "slice": lambda td: td[:2],
    "row": lambda td: td[0],
    "piece": lambda td: td.chunk(2)[0],
    "unbound": lambda td: td.unbind(1)[0],
    "transposed": lambda td: td.transpose(0, 1),
    "flat": lambda td: td.view(-1)[:3],
    "detached": lambda td: td.detach()[:1],
    "long chain": lambda td: [td := td[:2] for _ in range(40)][-1],
    "copy by reshape": lambda td: td.transpose(0, 1).reshape(-1),
    "copy by index": lambda td: td[[0, 1]],
}


@pytest.mark.parametrize("rows", [(0, 0), 0, slice(None)])
@pytest.mark.parametrize("view", VIEWS)
def test_an_earlier_result_shows_all_of_a_write_or_none(view, rows):
    td = TensorDict(x=torch.zeros(4, 2), split="train", batch_size=[4, 2])
    earlier = VIEWS[view](td)
    size = td[rows].batch_size
    td[rows] = TensorDict(x=torch.ones(size), split="test", batch_size=size)
    splits = np.array(earlier.get("split").tolist())
    assert (splits == "test").tolist() == earlier["x"].bool().tolist()
    assert bool(earlier["x"].any()) != view.startswith("copy")


def test_views_that_are_gone_are_forgotten():
    td = TensorDict(split="train", batch_size=[4])
    for _ in range(1000):
        td[1:]
    assert len(td.get("split")._views) < 20


def write_a_row(td):
    td[0] = {"score": 9.0, "text": "a much longer text"}


def chats():
    return TensorDict(score=torch.zeros(2), text=["a", "b"], task="chat", batch_size=[2])


def test_a_row_that_a_forked_worker_writes_to_shared_memory_arrives_whole():
    shared = chats().share_memory_()
    head = shared[:1]
    worker = multiprocessing.get_context("fork").Process(target=write_a_row, args=(shared,))
    worker.start()
    worker.join()
    assert (shared["score"].tolist(), shared["text"]) == ([9, 0], ["a much longer text", "b"])
    assert head["text"] == ["a much longer text"]


def sent(td):
    """Return what another process would receive."""
    return pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(td))


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)])
def test_objects_in_shared_memory_are_shared_in_both_directions(rows):
    shared = chats().share_memory_()
    theirs = sent(shared[rows])
    for text in ("x", "y" * 100, "z", {"role": "user"}):
        shared[1] = {"text": NonTensorData(text)}
        assert theirs[-1]["text"] == text
    theirs[-1] = {"text": "back"}
    shared.set_("task", "rank")
    assert (shared["text"], theirs["task"]) == (["a", "back"], "rank")
    assert pickle.loads(pickle.dumps(theirs))["text"][-1] == "back"


@pytest.mark.parametrize(
    ("row", "message"),
    [({"task": "rank"}, "maybe_to_stack"), ({"text": NonTensorData(lambda: 0)}, "pickle")],
)
def test_an_object_that_cannot_reach_the_other_process_stops_the_whole_write(row, message):
    shared = chats().share_memory_()
    for td in (shared, sent(shared), sent(shared[:1])):
        with pytest.raises(RuntimeError, match=message):
            td[0] = {"score": 9.0, **row}
    assert shared.to_dict(convert_tensors=True) == chats().to_dict(convert_tensors=True)


def test_rewriting_a_shared_row_takes_no_more_memory():
    shared = chats().share_memory_()
    for step in range(500):
        shared[0] = {"text": "x" * (step % 50)}
    assert shared.get("text")._cells._heap.header()[1] < 1000


def scored_tokens():
    offsets = torch.tensor([0, 2, 5, 6])
    jagged = torch.nested.nested_tensor_from_jagged
    weights = {"weight": jagged(torch.full((6,), 2.0), offsets)}
    return TensorDict(score=jagged(torch.arange(6.0), offsets), n=weights, batch_size=[3])


@pytest.mark.parametrize(
    "operation",
    [
        lambda td: td[[2, 0]],
        lambda td: td[1:],
        lambda td: td[torch.tensor([True, False, True])],
        lambda td: td.flip(0),
        lambda td: td.chunk(3)[1],
        lambda td: td.repeat(2),
        lambda td: td.pad([1, 1]),
        lambda td: torch.cat([td, td[:1]]),
        lambda td: td.where(torch.tensor([True, False, True]), td.flip(0)),
        lambda td: td.clone(),
        lambda td: td.double(),
        lambda td: lazy_stack(td.unbind(0)).densify(torch.jagged),
        lambda td: collate(list(td), nested_keys=["score", ("n", "weight")]),
    ],
)
def test_jagged_leaves_that_share_offsets_go_on_sharing_them(operation):
    result = operation(scored_tokens())
    product = result["score"] * result["n", "weight"]
    assert product.values().equal(result["score"].values() * 2)


@pytest.mark.parametrize("index", [torch.tensor([0, 5]), torch.tensor([-4]), torch.tensor(3), [7]])
@pytest.mark.parametrize(
    "entry", ["train", UnbatchedTensor(torch.ones(5)), {}, torch.ones(3, 0), WORDS]
)
def test_an_index_out_of_range_is_refused_whatever_the_entries_are(entry, index):
    td = TensorDict(x=entry, batch_size=[3])
    with pytest.raises(IndexError):
        td[index]
    with pytest.raises(IndexError):
        td[index] = {}
    with pytest.raises(IndexError):
        td.gather(0, torch.as_tensor(index).view(-1))


@pytest.mark.parametrize("grow", [lambda td: td.unsqueeze(0), lambda td: td.expand(1, 3)])
def test_a_write_through_a_new_dimension_reaches_the_one_object(grow):
    td = TensorDict(x=torch.zeros(3), task="lift", batch_size=[3])
    view = grow(td)
    assert type(view.get("task")) is NonTensorStack
    view[0, 0] = {"x": 1.0, "task": "lift"}
    assert td["task"] == "lift"
    view[0, 1] = {"x": 2.0, "task": "push"}
    td[2] = {"x": 3.0, "task": "pull"}
    assert (td["x"].tolist(), td["task"]) == ([1, 2, 3], ["lift", "push", "pull"])
    assert view["task"] == [td["task"]]


def test_an_expanded_view_follows_its_source_and_its_copy_does_not():
    td = TensorDict(x=torch.zeros(2), task="lift", batch_size=[2])
    view = td.expand(2, 2)
    copy = view.contiguous()
    td[1] = {"x": 1.0, "task": "push"}
    assert (view["task"], copy["task"]) == ([["lift", "push"]] * 2, [["lift"] * 2] * 2)


@pytest.mark.parametrize("rows", [2, 2000])
def test_a_stack_of_one_object_is_a_column_of_its_own(rows):
    td = TensorDict(x=torch.zeros(rows), task="lift", batch_size=[rows])
    stack = torch.stack([td, td])
    earlier = stack[1]
    stack[1, 1] = {"task": "push"}
    assert type(stack.get("task")) is NonTensorStack
    assert (earlier["task"][:2], stack[0]["task"]) == (["lift", "push"], "lift")
    assert td["task"] == "lift"
    for twin in (pickle.loads(pickle.dumps(stack)), stack.consolidate(), stack.share_memory_()):
        assert twin[:, 1]["task"] == ["lift", "push"]


@pytest.mark.parametrize(
    "take",
    [
        lambda parts: torch.stack(parts)[1],
        lambda parts: torch.stack(parts, 1).unbind(1)[1],
        lambda parts: torch.stack(parts)[torch.tensor([1, 0])].clone().transpose(0, 1)[:, 0],
        lambda parts: torch.cat([part.unsqueeze(0) for part in parts]).chunk(2)[1].squeeze(0),
        lambda parts: torch.stack([torch.stack(parts)] * 2)[0, 1],
        lambda parts: parts[1].expand(2, 3)[0],
    ],
)
def test_an_episode_comes_out_of_a_stack_with_its_one_object(take):
    parts = [TensorDict(task=task, step=torch.arange(3), batch_size=[3]) for task in "ab"]
    assert take(parts)["task"] == "b"
    assert torch.stack(parts)["task"] == [["a"] * 3, ["b"] * 3]


def test_rows_that_happen_to_be_equal_stay_a_list():
    part = TensorDict(word=["same", "same"], batch_size=[2])
    assert torch.stack([part, part])[0]["word"] == ["same", "same"]


@pytest.mark.parametrize("form", [dict, TensorDict])
@pytest.mark.parametrize("lazily", [False, True])
def test_an_expanded_view_refuses_an_object_that_would_not_follow_its_tensors(lazily, form):
    td = TensorDict(x=torch.zeros(2), task="lift", batch_size=[2])
    td = td.to_lazystack() if lazily else td
    view = td.expand(3, 2)
    with pytest.raises(RuntimeError, match=r"'task'.*contiguous"):
        view[0, 0] = form(x=1.0, task="push")
    assert (td["x"].tolist(), view["task"]) == ([0, 0], [["lift"] * 2] * 3)
    view[0, 0] = form(x=1.0, task="lift")
    assert td["x"].tolist() == [1, 0]


def test_params_that_are_on_the_device_already_share_their_objects():
    params = TensorDictParams(TensorDict(x=torch.zeros(2), name=["a", "b"], batch_size=[2]))
    params.to("cpu")[1] = {"x": 1.0, "name": "c"}
    assert (params["x"].tolist(), params["name"]) == ([0, 1], ["a", "c"])


class Turn(TensorClass):
    x: torch.Tensor
    error: str | None = None


def turns(*errors):
    return [Turn(torch.zeros(()), error) for error in errors]


@pytest.mark.parametrize("errors", [(None, "late"), ("late", None)])
def test_an_optional_string_is_joined_with_none(errors):
    assert torch.stack(turns(*errors)).error == list(errors)
    assert torch.cat([turn.unsqueeze(0) for turn in turns(*errors)]).error == list(errors)


@pytest.mark.parametrize("join", [torch.stack, lazy_stack])
@pytest.mark.parametrize("rows", [0, slice(1), [0]], ids=str)
@pytest.mark.parametrize(("old", "new"), [("late", None), (None, "late")])
def test_a_written_row_has_its_own_optional_string(old, new, rows, join):
    batch = join(turns(old, old))
    batch[rows] = Turn(torch.ones(()), new)
    assert [(turn.x.item(), turn.error) for turn in batch] == [(1, new), (0, old)]
