"""A list of objects is one value of its row, whatever its length and that of the others."""

import pytest
import torch

from tensordict import NonTensorStack, TensorDict, collate, lazy_stack, pad_sequence

LISTS = [
    [["a", "b"], ["c"], ["d", "e", "f"]],
    [[], ["c"], []],
    [["a"], [], ["b"]],
    [["a", "b"], None, "c"],
]
BUFFERS = {
    "dense": lambda: TensorDict(batch_size=[3]),
    "lazy": lambda: lazy_stack([TensorDict() for _ in range(3)]),
}
JOINS = {
    "stack": torch.stack,
    "cat": lambda rows: torch.cat([row.unsqueeze(0) for row in rows]),
    "lazy": lazy_stack,
    "contiguous": lambda rows: lazy_stack(rows).contiguous(),
    "densify": lambda rows: lazy_stack(rows).densify(),
    "collate": collate,
    "collate and pad": lambda rows: collate(rows, pad_keys={"ids": 0}),
    "collate and nest": lambda rows: collate(rows, nested_keys=["ids"]),
    "pad_sequence": pad_sequence,
}


@pytest.mark.parametrize("lists", LISTS, ids=str)
@pytest.mark.parametrize("form", [dict, TensorDict])
@pytest.mark.parametrize("kind", BUFFERS)
def test_a_buffer_gives_back_the_lists_that_it_took(kind, form, lists):
    buffer = BUFFERS[kind]()
    for order in (lists, lists[1:] + lists[:1]):
        for at, tools in enumerate(order):
            buffer[at] = form(step=at, tools=tools)
    assert buffer["tools"] == order


def test_a_row_from_a_buffer_equals_the_one_written():
    buffer, row = TensorDict(batch_size=[2]), TensorDict(tools=["a", "b"])
    buffer[0] = row
    assert (buffer[0] == row).all()
    assert not (buffer[0] == TensorDict(tools=["a", "c"])).all()


def test_a_refused_row_leaves_the_empty_lists_as_they_were():
    buffer = TensorDict(tools=torch.zeros(2, 0), x=torch.zeros(2, 2), batch_size=[2])
    before = buffer["tools"]
    with pytest.raises(RuntimeError, match="'x'"):
        buffer[0] = {"tools": ["a"], "x": torch.zeros(3)}
    assert buffer["tools"] is before


@pytest.mark.parametrize("lists", LISTS, ids=str)
@pytest.mark.parametrize("join", JOINS)
def test_a_join_keeps_each_list(join, lists):
    batch = JOINS[join]([TensorDict(ids=[1, 2], tools=tools) for tools in lists])
    assert batch["tools"] == lists
    assert join == "lazy" or type(batch) is TensorDict


@pytest.mark.parametrize("form", [dict, TensorDict])
def test_lists_that_are_dimensions_take_only_their_own_length(form, make):
    td = make(TensorDict(x=torch.zeros(2), tools=[["a", "b"], ["c", "d"]], batch_size=[2]))
    td[0] = form(x=1.0, tools=["e", "f"])
    for tools in (["g"], ["g", "h", "i"], []):
        with pytest.raises(RuntimeError, match=r"'tools'.*NonTensorStack"):
            td[1] = form(x=1.0, tools=tools)
    found = td.to_tensordict()
    assert (found["x"].tolist(), found["tools"]) == ([1, 0], [["e", "f"], ["c", "d"]])


def test_the_way_out_takes_any_length():
    td = TensorDict(tools=NonTensorStack(["a", "b"], ["c", "d"]), batch_size=[2])
    td[1] = TensorDict(tools=["g"])
    assert td["tools"] == [["a", "b"], ["g"]]


@pytest.mark.parametrize("lengths", [(2, 0), (0, 2)])
def test_an_episode_without_steps_joins_the_others(lengths):
    episodes = [TensorDict(r=torch.ones(n), say=["a", "b"][:n], batch_size=[n]) for n in lengths]
    padded = [["a", "b"] if n else [None, None] for n in lengths]
    assert torch.cat(episodes)["say"] == ["a", "b"]
    assert pad_sequence(episodes)["say"] == padded
    assert lazy_stack(episodes).to_padded_tensor()["say"] == padded


@pytest.mark.parametrize("other", [[["e"], ["f"]], [["e"], ["f", "g", "h"]]], ids=str)
def test_where_takes_each_list_whole(other):
    td = TensorDict(tools=[["a", "b"], ["c", "d"]], batch_size=[2])
    chosen = td.where(torch.tensor([True, False]), TensorDict(tools=other, batch_size=[2]))
    assert chosen["tools"] == [["a", "b"], other[1]]


def test_a_dictionary_is_read_by_the_member_that_takes_it():
    stack = lazy_stack([TensorDict(answer=0.0), TensorDict(answer="unknown")])
    stack[1] = {"answer": [4, 2]}
    assert stack[1]["answer"] == [4, 2]
