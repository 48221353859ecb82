"""State dicts keep everything, load whole or not at all, and match the PyPI release's."""

import collections

import pytest
import torch

from support.containers import assert_holds, grid, sample
from tensordict import MetaData, NonTensorStack, TensorClass, TensorDict, TensorDictParams


class Shot(TensorClass):
    image: torch.Tensor | None = None
    note: str | None = None


def labelled(word="new", start=0.0):
    objects = {"task": word, "id": NonTensorStack(word, "b"), "info": MetaData(word)}
    return TensorDict({"x": grid(2, start=start), "n": objects, "empty": {}}, [2])


@pytest.mark.parametrize("flatten", [True, False])
def test_round_trip(make, flatten):
    if make.kind == "params":
        pytest.skip("its state dict is that of a module")
    state = make(sample(2, 3, start=1)).state_dict(flatten=flatten)
    assert set(state) == ({"x", "n.y", "n.d.z"} if flatten else {"x", "n"})
    target = make(sample(2, 3))
    assert target.load_state_dict(state) is target
    assert_holds(target, sample(2, 3, start=1))


@pytest.mark.parametrize("flatten", [True, False])
def test_objects_survive_a_file(tmp_path, flatten):
    torch.save(labelled().state_dict(flatten=flatten), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    assert_holds(labelled("old", 5).load_state_dict(state), labelled())
    assert_holds(labelled("old", 5).lock_().load_state_dict(state), labelled())
    fresh = TensorDict().load_state_dict(state, strict=False)
    assert_holds(fresh, labelled())
    assert type(fresh.get(("n", "info"))) is MetaData


def test_tensorclass_fields():
    saved = Shot(image=grid(2), note="kept", batch_size=[2]).state_dict()
    loaded = Shot(batch_size=[2]).load_state_dict(saved)
    assert (loaded.image.tolist(), loaded.note) == ([0, 1], "kept")
    assert loaded.load_state_dict(Shot(image=grid(2), batch_size=[2]).state_dict()).note is None


def test_copy_or_assign():
    leaf = torch.nn.Parameter(grid(2))
    td, state = TensorDict({"w": leaf}), {"w": grid(2, start=1).double()}
    assert td.load_state_dict(state)["w"] is leaf
    assert leaf.tolist() == [1, 2]
    assert not td.state_dict()["w"].requires_grad
    assert td.state_dict(keep_vars=True)["w"] is leaf
    assert td.load_state_dict(state, assign=True)["w"] is state["w"]
    assert TensorDict().load_state_dict(state, strict=False)["w"] is not state["w"]


def test_the_batch_size_is_restored():
    assert_holds(sample(4, 1).load_state_dict(sample(2).state_dict(), assign=True), sample(2))
    flat = TensorDict({"n": {"x": grid(2)}})
    legacy = {"n": {"x": grid(2), "__batch_size": [2], "__device": None}, "__batch_size": [2]}
    assert flat.load_state_dict(legacy)["n"].batch_size == flat.batch_size == (2,)


def test_prefix_and_destination():
    state = collections.OrderedDict(other=1)
    assert sample(2).state_dict(state, prefix="td.") is state
    assert list(state) == ["other", "td.x", "td.n.y", "td.n.d.z"]
    assert list(state._metadata) == ["td", "td.n", "td.n.d"]


def test_keys_may_have_dots():
    td = TensorDict({"a.b": {"c.d": 1}, "": 2})
    assert_holds((td * 0).load_state_dict(td.state_dict()), td)
    assert_holds(TensorDict().load_state_dict(td.state_dict(), strict=False), td)
    for clash in ({"a.b": 1, "a": {"b": 2}}, {"a.b": 1, "a": {"b": {}}}):
        with pytest.raises(KeyError, match="flatten=False"):
            TensorDict(clash).state_dict()


def test_from_flatten_says_what_a_dot_means():
    state = {"a.b": grid(1)}
    assert ("a", "b") in TensorDict().load_state_dict(state, False, from_flatten=True)
    assert "a.b" in TensorDict().load_state_dict(state, False)
    with pytest.raises(RuntimeError, match="key sets"):
        TensorDict({"a": {"b": grid(1)}}).load_state_dict(state, from_flatten=False)


def test_the_state_dict_of_a_module_loads():
    first, second = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()) for _ in range(2))
    TensorDict.from_module(first).load_state_dict(second.state_dict())
    assert torch.equal(first[0].weight, second[0].weight)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"extra": grid(2)}, {}, "Only the state dict has ..extra"),
        ({"n.y": grid(2, 1)}, {}, r"\('n', 'y'\).*\[2, 5\].*\[2, 1\]"),
        ({"n.y": grid(3)}, {"assign": True}, "batch dimension"),
        ({"n.y": {"deeper": grid(2)}}, {"strict": False}, "one side only"),
        ({"n.y.z": grid(2)}, {"from_flatten": True}, "a leaf above"),
    ],
)
def test_a_refused_load_changes_nothing(change, options, message):
    td, state = sample(2), sample(2, start=1).state_dict()
    state.update(change)
    with pytest.raises(RuntimeError, match=message):
        td.load_state_dict(state, **options)
    assert_holds(td, sample(2))


def test_other_refusals():
    with pytest.raises(RuntimeError, match=r"only the tensordict has \['x'\]"):
        sample(2).load_state_dict(sample(2).exclude("x").state_dict())
    with pytest.raises(RuntimeError, match="locked"):
        sample(2).lock_().load_state_dict(sample(2).state_dict(), assign=True)
    with pytest.raises(TypeError, match="mapping"):
        sample(2).load_state_dict("state.pt")


def test_state_dicts_pass_to_and_from_the_pypi_release(pypi_release, tmp_path):
    torch.save(labelled().state_dict(), tmp_path / "ours.pt")
    code = """
import sys, torch
from tensordict import MetaData, NonTensorStack, TensorDict
objects = {"task": "old", "id": NonTensorStack("new", "b"), "info": MetaData("old")}
td = TensorDict({"x": torch.ones(2), "n": objects, "empty": {}}, [2])
td.load_state_dict(torch.load(sys.argv[1] + "/ours.pt"))
torch.save([td.state_dict(), td.state_dict(flatten=False)], sys.argv[1] + "/theirs.pt")
"""
    pypi_release.run(code, str(tmp_path))
    for state in torch.load(tmp_path / "theirs.pt"):
        target = labelled("old", 5).set(("n", "id"), NonTensorStack("new", "b"))
        assert_holds(target.load_state_dict(state), labelled())


def test_a_plain_dict_takes_the_tensors_and_refuses_to_lose_objects():
    owner = torch.nn.Module()
    owner.extra = TensorDictParams({"n": {"w": grid(2)}})
    assert list(owner.state_dict(destination={})) == ["extra.n.w"]
    destination = {}
    with pytest.raises(TypeError, match=r"'n\.task'"):
        labelled().state_dict(destination)
    assert not destination


def test_typed_metadata_loads_back():
    source, target = (TensorDict(task=MetaData[str](word)) for word in ("lift", "push"))
    assert target.load_state_dict(source.state_dict()).get("task").data == "lift"


def test_an_unknown_key_is_a_key_error_too():
    with pytest.raises(KeyError, match="extra"):
        TensorDict(a=1).load_state_dict({"a": torch.tensor(2), "extra": torch.tensor(3)})


def test_tied_views_stay_tied_in_their_copy():
    part = torch.arange(4.0)[:2]
    state = TensorDict(a=part, n={"b": part}).state_dict()
    assert state["a"] is state["n.b"]
    assert state["a"].untyped_storage().nbytes() == 8
