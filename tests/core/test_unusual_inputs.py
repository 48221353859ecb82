"""Inputs that a shortcut or a conversion could get silently wrong."""

import numpy as np
import pytest
import torch

from tensordict import NonTensorData, TensorDict, UnbatchedTensor, lazy_stack, pad, pad_sequence


def rows():
    return TensorDict({"a": torch.arange(3.0), "n": {"b": torch.arange(3)}}, [3])


def sparse():
    return TensorDict(a=torch.arange(3.0), p=torch.eye(3).to_sparse(), batch_size=[3])


class TestAutograd:
    def test_overwriting_a_row_cuts_only_its_gradient(self):
        weight = torch.ones(3, requires_grad=True)
        td = TensorDict(a=weight * 2, batch_size=[3])
        td[0] = TensorDict(a=torch.tensor(1.0))
        td["a"].sum().backward()
        assert weight.grad.tolist() == [0, 2, 2]

    def test_overwriting_a_leaf_cuts_its_gradient(self):
        weight = torch.ones(3, requires_grad=True)
        td = TensorDict(a=weight * 2, batch_size=[3])
        td.update_(TensorDict(a=torch.zeros(3), batch_size=[3]))
        td["a"].sum().backward()
        assert weight.grad.tolist() == [0, 0, 0]


class TestRollback:
    @staticmethod
    def refuse(td, **entries):
        with pytest.raises(RuntimeError, match="batch dimension mismatch"):
            td.update_atomic({**entries, "bad": torch.zeros(5)}, inplace=True)

    def test_restores_a_sparse_leaf(self):
        td = sparse()
        self.refuse(td, p=td["p"] * 2)
        assert td["p"].to_dense().equal(torch.eye(3))

    def test_restores_the_path_of_gradients(self):
        weight = torch.ones(3, requires_grad=True)
        td = TensorDict(a=weight * 2, batch_size=[3])
        self.refuse(td, a=torch.zeros(3))
        td["a"].sum().backward()
        assert weight.grad.tolist() == [2, 2, 2]

    def test_takes_a_leaf_out_of_the_graph_that_it_joined(self):
        td = rows()
        self.refuse(td, a=torch.ones(3, requires_grad=True))
        assert not td["a"].requires_grad
        assert td["a"].tolist() == [0, 1, 2]

    def test_restores_a_parameter(self):
        td = TensorDict(a=torch.nn.Parameter(torch.ones(3)), batch_size=[3])
        with torch.no_grad():
            self.refuse(td, a=torch.zeros(3))
        assert td["a"].tolist() == [1, 1, 1]
        assert td["a"].is_leaf
        assert td["a"].requires_grad

    def test_restores_an_inference_tensor(self):
        with torch.inference_mode():
            td = rows()
        with pytest.raises(RuntimeError, match="inference tensor"):
            td.update_atomic({"a": torch.ones(3)}, inplace=True)
        assert td["a"].tolist() == [0, 1, 2]


class TestRowWrites:
    def test_a_row_of_a_sparse_leaf_is_refused_whole(self):
        td = sparse()
        with pytest.raises(RuntimeError, match="sparse tensor 'p'"):
            td[0] = sparse()[1]
        assert td["a"].tolist() == [0, 1, 2]

    @pytest.mark.parametrize("row", [np.int64(4), torch.tensor(4), torch.tensor(-5)])
    def test_a_lazy_stack_does_not_wrap_a_position_around(self, row):
        stack = rows().to_lazystack()
        with pytest.raises(IndexError, match="out of bounds"):
            stack[row] = rows()[2]
        assert stack["a"].tolist() == [0, 1, 2]

    def test_stacking_the_members_of_out_in_another_order(self):
        stack = lazy_stack([TensorDict(a=1), TensorDict(a=2)])
        torch.stack([stack[1], stack[0]], out=stack)
        assert stack["a"].tolist() == [2, 1]

    @pytest.mark.parametrize("lazy", [False, True])
    def test_python_floats_keep_their_precision(self, lazy):
        td = TensorDict(n={"a": torch.zeros(3, dtype=torch.float64)}, batch_size=[3])
        td = td.to_lazystack() if lazy else td
        td.update_({"n": {"a": [0.1, 0.2, 0.3]}})
        assert td["n", "a"].tolist() == [0.1, 0.2, 0.3]
        td[2] = {"n": {"a": 0.7}}
        td.set_at_(("n", "a"), [0.4, 0.6], slice(2))
        assert td["n", "a"].tolist() == [0.4, 0.6, 0.7]


@pytest.mark.parametrize(("old", "new"), [(1, True), ([1], [1.0]), ({"k": 0}, {"k": False})])
def test_equal_objects_of_other_types_stay_apart(old, new):
    first, second = (TensorDict(s=NonTensorData(value), batch_size=[2]) for value in (old, new))
    assert repr(torch.cat([first, second]).get("s").tolist()) == repr([old, old, new, new])
    assert (first == second).all()
    first[0] = second[0]
    assert repr(first.get("s").tolist()) == repr([new, old])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("factor", [0.1, 1e-8, 65536.0, 65536])
def test_scaling_in_place_does_not_round_the_factor(dtype, factor):
    leaf = torch.tensor([0, 1e-3, 0.7, 900], dtype=dtype)
    assert TensorDict(a=leaf.clone()).mul_(factor)["a"].equal(leaf.mul_(factor))


class TestKeys:
    @pytest.mark.parametrize("keys", [("a", ("a", "b")), (("a", "b", "c"), ("a", "b"))])
    @pytest.mark.parametrize("step", [1, -1])
    def test_the_constructor_refuses_a_key_inside_a_leaf(self, keys, step):
        with pytest.raises(KeyError, match="is a leaf"):
            TensorDict(dict.fromkeys(keys[::step], torch.zeros(())))

    def test_renaming_between_two_names_of_one_level_keeps_the_entry(self):
        td = rows()
        td["alias"] = td["n"]
        assert td.rename_key_(("alias", "b"), ("n", "b"))["n", "b"].tolist() == [0, 1, 2]

    def test_a_string_is_not_read_letter_by_letter(self):
        td = TensorDict(ab=1, a=1, b=1)
        assert list(td.split_keys("ab")[0].keys()) == ["ab"]
        for update in (td.update, td.update_, td.update_atomic):
            with pytest.raises(TypeError, match="list of keys"):
                update({"ab": 2, "a": 2}, keys_to_update="ab")


def test_a_batch_size_is_not_inferred_from_minus_one():
    with pytest.raises(RuntimeError, match="batch dimension mismatch"):
        TensorDict({"a": torch.zeros(3)}, [-1])


def test_apply_in_place_cannot_change_the_device():
    with pytest.raises(RuntimeError, match="cannot move them to meta"):
        rows().apply(torch.neg, inplace=True, device="meta")
    assert rows().apply(torch.neg, inplace=True, device="cpu")["a"].tolist() == [0, -1, -2]


def test_apply_names_a_level_that_meets_a_leaf():
    with pytest.raises(KeyError, match="'n' is a nested tensordict in one operand"):
        rows().apply(torch.add, TensorDict(a=torch.zeros(3), n=torch.zeros(3), batch_size=[3]))


@pytest.mark.parametrize(
    "call",
    [
        lambda td: td.apply(torch.add, td.to_dict()),
        lambda td: td.apply(torch.neg, out=5),
        lambda td: td.where([True, False, True], 0),
        lambda td: td.masked_select([True, False, True]),
        lambda td: td.gather(0, [0]),
        lambda td: td.update_at_(5, 0),
        lambda td: torch.stack([td, td], out=torch.zeros(2)),
        lambda td: torch.cat([td, td], out=torch.zeros(2)),
        lambda td: pad(td["a"], [1, 1]),
        lambda td: pad_sequence([td["a"]]),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(call):
    with pytest.raises(TypeError, match=r"(must be|Expected) a tensor"):
        call(rows())


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("transform", ["compile", "vmap"])
def test_shifting_rows_under_a_transform(transform, lazy):
    def shifted(leaf):
        td = TensorDict(a=leaf.clone(), batch_size=[4])
        td = td.to_lazystack() if lazy else td
        td[1:] = td[:-1]
        return td["a"]

    if transform == "compile":
        result = torch.compile(shifted, fullgraph=True, backend="eager")(torch.arange(4.0))
    else:
        result = torch.vmap(shifted)(torch.arange(4.0)[None])[0]
    assert result.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("dtype", "run"),
    [
        (torch.float32, lambda td: td.sinh_()),
        (torch.float32, lambda td: td.cosh_()),
        (torch.float32, lambda td: td.sigmoid_()),
        (torch.bfloat16, lambda td: td.sub_(td, alpha=0.99)),
        (torch.float16, lambda td: td.add_(td, alpha=-0.99)),
    ],
)
def test_a_block_gives_the_same_digits_as_separate_leaves(dtype, run):
    values = torch.rand(40, 7, generator=torch.Generator().manual_seed(0)).to(dtype)
    plain = TensorDict({str(at): row.clone() for at, row in enumerate(values)})
    packed = plain.consolidate()
    assert (run(packed) == run(plain)).all()


@pytest.mark.parametrize("step", [1, -1])
def test_rows_are_not_concatenated_with_an_unbatched_tensor(step):
    items = [
        TensorDict(a=a, batch_size=[2]) for a in (torch.ones(2), UnbatchedTensor(torch.ones(5)))
    ]
    with pytest.raises(RuntimeError, match="different kinds"):
        torch.cat(items[::step])


def test_setdefault_keeps_what_some_members_hold():
    stack = lazy_stack([TensorDict(x=torch.tensor(7)), TensorDict()])
    assert stack.setdefault("x", torch.tensor([1, 2])).tolist() == [7, 2]
