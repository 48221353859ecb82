"""Python objects beside the tensors."""

import pickle
import weakref

import numpy as np
import pytest
import torch

import tensordict
from support.containers import grid
from tensordict import MetaData, NonTensorData, NonTensorStack, TensorDict, lazy_stack


def labelled():
    return TensorDict(x=grid(4), word=NonTensorStack(*"abcd"), batch_size=[4])


@pytest.mark.parametrize(
    "view",
    [
        lambda td: td[1:],
        lambda td: td.view(2, 2)[:, 1],
        lambda td: td.chunk(4)[1],
        lambda td: td.detach()[1:2],
        lambda td: td.contiguous()[1:],
    ],
)
def test_a_write_through_a_view_reaches_objects_and_tensors_alike(view):
    td = labelled()
    view(td)[0] = {"x": 9.0, "word": "z"}
    assert (td["x"].tolist(), td["word"]) == ([0, 9, 2, 3], ["a", "z", "c", "d"])


def test_a_row_writes_through_as_its_tensors_do():
    td = labelled()
    td[2].update_(td[0])
    td.unbind(0)[3].set_("word", "z")
    assert td["word"] == ["a", "b", "a", "z"]


@pytest.mark.parametrize(
    "make_copy",
    [
        lambda td: td[[0, 0]],
        lambda td: td.repeat(2),
        lambda td: torch.stack([td[0]] * 2),
        lambda td: td[:1].expand(2).contiguous(),
        lambda td: td.double(),
    ],
)
def test_the_rows_of_a_copy_are_independent(make_copy):
    td = labelled()
    twin = make_copy(td)
    others = twin["word"][1:]
    twin[0] = td[3]
    assert twin["word"] == ["d", *others]
    assert td["word"] == list("abcd")


def test_rows_that_overlap_are_read_before_they_are_written():
    words = NonTensorStack(*"abc")
    words[1:] = words[:-1]
    assert words.tolist() == ["a", "a", "b"]


def test_clone_copies_mutable_objects():
    td = TensorDict(rows=NonTensorStack([1], [2]), shared=NonTensorData({"k": 1}), batch_size=[2])
    twin = td.clone()
    twin["rows"][0].append(5)
    twin["shared"]["k"] = 2
    assert (td["rows"], td["shared"]) == ([[1], [2]], {"k": 1})


def test_the_list_of_a_column_writes_through():
    td = labelled().view(2, 2)
    td["word"][1][0] = "z"
    assert td["word"] == [["a", "b"], ["z", "d"]]
    assert type(pickle.loads(pickle.dumps(td["word"]))) is list


def test_a_shared_object_stays_one_until_rows_differ():
    td = TensorDict(mode="train", batch_size=[2])
    td[0] = {"mode": "train"}
    assert torch.cat([td, td])[1:].reshape(3, 1)["mode"] == "train"
    assert torch.cat([td, TensorDict(mode="test", batch_size=[1])])["mode"] == [
        "train",
        "train",
        "test",
    ]
    assert torch.stack([td[0], td[1]])["mode"] == ["train", "train"]
    td.set_at_("mode", {"a": 1}, 1)
    assert td["mode"] == ["train", {"a": 1}]


def test_meta_data_stays_one_when_rows_are_added():
    config = {"lr": 1}
    td = TensorDict(config=MetaData(config), batch_size=[2])
    assert torch.stack([td, td]).unsqueeze(0)["config"] is config
    assert isinstance(torch.stack([td, td.clone()]).get("config"), NonTensorStack)
    with pytest.raises(TypeError, match="int"):
        MetaData[int]("one")


def test_lists_of_unequal_lengths_join_as_objects():
    rows = [TensorDict(words=["a", "b"]), TensorDict(words=["c"])]
    assert torch.stack(rows)["words"] == [["a", "b"], ["c"]]
    assert torch.cat([row.unsqueeze(0) for row in rows])["words"] == [["a", "b"], ["c"]]
    td = TensorDict(batch_size=[2])
    td[0] = TensorDict(words=NonTensorStack("a", "b"))
    assert td["words"] == [["a", "b"], None]


def test_equality_is_by_row():
    td, other = labelled(), labelled()
    other["word"][1] = "z"
    assert (
        (td == other)["word"].tolist()
        == (~(td != other)["word"]).tolist()
        == [True, False, True, True]
    )
    assert (
        NonTensorStack(np.ones(2), {"a": [np.ones(2)]})
        == NonTensorStack(np.zeros(2), {"a": [np.ones(2)]})
    ).tolist() == [False, True]
    assert list((td == 0).keys()) == ["x"]


def test_building_and_growing_a_column():
    words = NonTensorStack(
        NonTensorStack("a", "b"), NonTensorData("c", batch_size=[2]), stack_dim=1
    )
    assert words.tolist() == [["a", "c"], ["b", "c"]]
    words = NonTensorStack.from_nontensordata(NonTensorData("a", batch_size=[1]))
    assert words.data == "a"
    words.append("c")
    words.insert(1, NonTensorData("b"))
    words.extend(["d"])
    assert [row.data for row in words.tensordicts] == list("abcd")
    with pytest.raises(AttributeError, match="non-unique"):
        words.data


def test_objects_and_tensors_do_not_mix():
    td = labelled()
    with pytest.raises(RuntimeError, match="'x'"):
        td[0] = {"x": "text"}
    with pytest.raises(RuntimeError, match="different kinds"):
        torch.cat([td, td.replace(word=grid(4))])
    with pytest.raises(RuntimeError, match="batch dimension mismatch"):
        td["word"] = ["too", "few"]


@pytest.mark.parametrize(
    ("switch", "mode"),
    [
        (tensordict.set_lazy_legacy, False),
        (tensordict.set_list_to_stack, True),
        (tensordict.set_capture_non_tensor_stack, False),
    ],
)
def test_switches_accept_only_the_current_mode(switch, mode):
    switch(mode).set()
    with switch(mode):
        assert getattr(tensordict, switch.__name__.removeprefix("set_"))() is mode
    with pytest.raises(NotImplementedError, match=switch.__name__):
        switch(not mode)


def test_naming_the_default_leaf_test_lists_tensors_alone():
    assert list(labelled().keys(True, True)) == ["x", "word"]
    assert list(labelled().keys(True, True, is_leaf=tensordict.default_is_leaf)) == ["x"]


def test_only_a_shared_buffer_passes_over_objects_that_it_lacks():
    source = TensorDict({"x": 1.0, "info": {"word": "a"}})
    assert TensorDict(x=0.0).share_memory_().update_(source)["x"] == 1
    assert TensorDict(x=0.0, y=0.0).share_memory_().exclude("y").update_(source)["x"] == 1
    for other in (TensorDict(x=0.0).lock_(), TensorDict(x=torch.zeros(()).share_memory_())):
        for target in (other, other.exclude("y")):
            with pytest.raises(KeyError, match="info"):
                target.update_(source)


def test_a_column_converts_to_a_column():
    assert NonTensorStack("a", "b").to_tensordict().tolist() == ["a", "b"]


def test_a_list_that_changes_length_no_longer_writes_through():
    td = labelled()
    words = td["word"]
    words.pop(0)
    words[0] = "z"
    assert (words.tolist(), td["word"]) == (["z", "c", "d"], list("abcd"))


def test_the_content_is_read_as_a_field_too():
    assert NonTensorData("a").get("data") == "a"
    assert NonTensorStack("a", "b").get("data") == ["a", "b"]
    assert NonTensorData("a").get("other", 1) == 1


def test_histories_of_unequal_lengths_are_read_as_nested_lists():
    chats = lazy_stack(
        [TensorDict(turn=turns, batch_size=[len(turns)]) for turns in (["a"], ["b", "c"])]
    )
    assert chats["turn"] == [["a"], ["b", "c"]]


def tagged():
    return TensorDict(x=torch.zeros(2, 3), tag="old", batch_size=[2, 3])


def tags_follow_tensors(td):
    return td.get("tag").tolist() == np.where(td["x"].numpy() == 1, "new", "old").tolist()


@pytest.mark.parametrize(
    "result",
    [
        lambda td: td[1],
        lambda td: td[1, 2],
        lambda td: td[:, 1:][1],
        lambda td: td[:],
        lambda td: td[None, :1],
        lambda td: td[:0],
        lambda td: td.unbind(1)[2],
        lambda td: td.split([1, 2], 1)[1],
        lambda td: td.view(-1)[2:5],
        lambda td: td.transpose(0, 1)[0],
        lambda td: td.select("x", "tag")[0],
        lambda td: td.to_lazystack(1)[:, 0],
        lambda td: td[0].contiguous(),
        # These copy the tensors, and so the rows of objects.
        lambda td: td[:, 0].contiguous(),
        lambda td: td.transpose(0, 1).reshape(-1)[:2],
        lambda td: td.flip(0)[0],
        lambda td: td[[0]],
        lambda td: td[0].clone(),
        lambda td: td[:1].expand(4, 3).contiguous()[0],
    ],
)
def test_a_shared_object_is_written_through_exactly_where_the_tensors_are(result):
    td = tagged()
    rows = result(td)
    rows.update_({"x": torch.ones(rows.shape), "tag": "new"})
    assert tags_follow_tensors(td) and tags_follow_tensors(rows)


def test_every_view_on_the_way_sees_a_write_into_a_shared_object():
    td = tagged().lock_()
    twin, first, second = td.copy(), td[0], td[1]
    first[1:][0] = {"x": 1.0, "tag": "new"}
    second[2] = {"x": 1.0, "tag": "new"}
    assert td["tag"] == [["old", "new", "old"], ["old", "old", "new"]]
    assert all(map(tags_follow_tensors, (td, twin, first, second)))


def test_a_view_that_writes_the_same_object_or_all_rows_leaves_it_shared():
    td = tagged()
    td[0].set_("tag", "old")
    td.view(-1).set_("tag", "new")
    assert td["tag"] == "new"


def test_a_long_chain_of_views_writes_through_and_lets_its_links_go():
    td = rows = TensorDict(tag="old", batch_size=[200])
    for step in range(199):
        rows = rows[1:]
        if step == 5:
            early = weakref.ref(rows.get("tag"))
    rows.set_("tag", "new")
    assert td["tag"] == ["old"] * 199 + ["new"]
    assert early() is None


@pytest.mark.parametrize("pick", [lambda td: td, lambda td: td[:, 1:]])
def test_a_failed_atomic_update_leaves_a_shared_object_shared(pick):
    td = tagged()
    rows = pick(td)
    source = {"tag": [list("abc")[: rows.shape[1]]] * 2, "x": torch.ones(7)}
    with pytest.raises(RuntimeError, match="mismatch"):
        rows.update_atomic(source, inplace=True)
    assert td["tag"] == rows["tag"] == "old"


def test_an_entry_with_one_object_takes_others_by_row():
    td = TensorDict(mode="train", batch_size=[2])
    td.get("mode")[0] = "test"
    assert td["mode"] == ["test", "train"]


def test_a_column_is_read_backwards_as_a_list_is():
    assert NonTensorStack(*"abc")[::-1].tolist() == ["c", "b", "a"]


def test_a_tensor_that_is_copied_into_objects_gives_each_row_its_own_part(make_in_memory):
    td = make_in_memory(TensorDict(x=grid(2, 2), note="a", batch_size=[2, 2]))
    td.set_("note", grid(2, 2, 3))
    assert td[1, 0]["note"].tolist() == [6, 7, 8]
