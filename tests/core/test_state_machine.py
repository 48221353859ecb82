"""Chains of reads and writes on every container, beside a model of cloned tensors and lists.

Each write either gives what the model gives, or is refused and changes nothing. The model reads a
source before it writes, and keeps the objects of a row with its tensors.
"""

import operator

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support.containers import BLOCKS, KINDS, build
from tensordict import NonTensorStack, TensorDict, lazy_stack
from tensordict_core.backend import ORDINARY

ROWS, COLUMNS = SIZE = (4, 2)
TENSORS = [("x",), ("y",), ("n", "z"), ("n", "count")]
OBJECTS = [("word",), ("n", "tag")]
FLOATS = TENSORS[:3]
REFUSALS = (IndexError, KeyError, RuntimeError, TypeError, ValueError)
# Their objects lie in a file that is not written again, so a write that changes one is refused.
FIXED_OBJECTS = ["consolidated_file"]

VIEWS = [0, -1, slice(1, 3), slice(None, None, 2), (slice(None), 1), (2, 0), slice(None)]
PICKS = [
    [3, 1],
    [2, 2, 0],
    [-1, 3],
    torch.tensor([3, 2, 1, 0]),
    torch.tensor([True, False, False, True]),
    (torch.tensor([0, 3]), torch.tensor([1, 1])),
]
OUT_OF_RANGE = [4, [0, 4], torch.tensor([-5]), (0, 2), (torch.tensor([0]), torch.tensor([2]))]
# Rows to write, and other rows of the same size that overlap them.
SHIFTS = [
    (slice(1, None), slice(None, -1)),
    (slice(None, -1), slice(1, None)),
    (slice(None), [3, 2, 1, 0]),
    ([3, 2, 1, 0], slice(None)),
    ((slice(None), 0), (slice(None), 1)),
    (0, 3),
]
views, indices = st.sampled_from(VIEWS), st.sampled_from(VIEWS + PICKS)


def numbers(index):
    return torch.arange(ROWS * COLUMNS).view(SIZE)[index]


def rows_of(model, index):
    """Objects are kept as arrays, which take the same positions as the tensors."""
    at = numbers(index)
    return {
        path: value.flatten(0, 1)[at].clone()
        if path in TENSORS
        else np.array(value.reshape(-1)[at.numpy()], dtype=object)
        for path, value in model.items()
    }


def written(model, index, rows):
    """Write row after row, so that of two for one position the later stays."""
    new, at = rows_of(model, ...), numbers(index)
    for path, value in rows.items():
        target = new[path].reshape(ROWS * COLUMNS, *new[path].shape[2:])
        source = value.reshape(at.numel(), *target.shape[1:])
        for position, row in zip(at.reshape(-1).tolist(), source):
            target[position] = row
    return new


def fresh(size, start, one_tag):
    def grid(*features, offset):
        count = torch.Size((*size, *features)).numel()
        return (torch.arange(count) + 100.0 * start + offset).view((*size, *features))

    def words(name):
        names = [f"{name}{start}.{at}" for at in range(torch.Size(size).numel())]
        return np.array(names, dtype=object).reshape(size)

    tensors = [grid(offset=1), grid(offset=20), grid(3, offset=40), grid(offset=70).long()]
    tags = np.full(size, f"tag{start}", dtype=object) if one_tag else words("tag")
    return dict(zip(TENSORS + OBJECTS, [*tensors, words("word"), tags]))


def as_tensordict(rows):
    td = TensorDict(batch_size=rows[("x",)].shape)
    for path, value in rows.items():
        if path in TENSORS:
            td[path] = value.clone()
        elif len(set(value.reshape(-1))) == 1:
            td[path] = value.reshape(-1)[0]
        else:
            td[path] = NonTensorStack.from_list(value.tolist())
    return td


def assert_shows(td, rows):
    assert {path: td._unwrapped().get(path).tolist() for path in TENSORS + OBJECTS} == {
        path: value.tolist() for path, value in rows.items()
    }
    assert len(list(td.keys(True, True))) == len(rows)


class Container(RuleBasedStateMachine):
    def __init__(self, kind, folder, address):
        super().__init__()
        self.kind, self.steps = kind, 0
        self.model = fresh(SIZE, 0, one_tag=True)
        self.td = build(kind, as_tensordict(self.model), folder, address)
        self.views = []

    def teardown(self):
        if self.kind in ("h5", "zarr"):
            self.td.close()

    def new_rows(self, index, one_tag=False):
        self.steps += 1
        return fresh(numbers(index).shape, self.steps, one_tag)

    def expect(self, model, action):
        changes_objects = any((model[path] != self.model[path]).any() for path in OBJECTS)
        if self.kind in FIXED_OBJECTS and changes_objects:
            self.refuse(action)
        else:
            action()
            self.model = model

    def refuse(self, action):
        with pytest.raises(REFUSALS):
            action()

    @invariant()
    def it_and_its_views_show_the_model(self):
        # Looking at a block itself would make all its leaves.
        is_lazy = self.kind in ("unread_block", "partly_read_block", "cloned_block")
        shown = self.td.clone() if is_lazy else self.td
        assert_shows(shown, self.model)
        for view, index in self.views:
            assert_shows(view, rows_of(self.model, index))

    # Writes that are taken

    @rule(index=indices, one_tag=st.booleans(), lazily=st.booleans())
    def write_rows(self, index, one_tag, lazily):
        rows = self.new_rows(index, one_tag)
        source = as_tensordict(rows)
        source = source.to_lazystack(0) if lazily and source.ndim else source
        self.expect(written(self.model, index, rows), lambda: self.td.__setitem__(index, source))

    @rule(index=indices, path=st.sampled_from(FLOATS))
    def write_rows_of_one_leaf(self, index, path):
        rows = {path: torch.full_like(rows_of(self.model, index)[path], -1)}
        self.expect(written(self.model, index, rows), lambda: self.td.set_at_(path, -1.0, index))

    @rule(one_tag=st.booleans(), method=st.sampled_from(["update_", "copy_"]))
    def overwrite(self, one_tag, method):
        rows = self.new_rows(..., one_tag)
        self.expect(rows, lambda: getattr(self.td, method)(as_tensordict(rows)))

    @precondition(lambda self: self.views)
    @rule(which=st.integers(0, 2), one_tag=st.booleans())
    def write_through_a_view(self, which, one_tag):
        view, index = self.views[which % len(self.views)]
        rows = self.new_rows(index, one_tag)
        self.expect(written(self.model, index, rows), lambda: view.update_(as_tensordict(rows)))

    # Sources that overlap their target

    @rule(shift=st.sampled_from(SHIFTS))
    def write_its_own_rows(self, shift):
        to, origin = shift
        model = written(self.model, to, rows_of(self.model, origin))
        self.expect(model, lambda: self.td.__setitem__(to, self.td[origin]))

    @rule(method=st.sampled_from(["update_", "update"]))
    def reverse_its_rows(self, method):
        options = {"inplace": True} if method == "update" else {}
        update, order = getattr(self.td, method), [3, 2, 1, 0]
        if self.kind not in FIXED_OBJECTS or method == "update_":
            self.expect(rows_of(self.model, order), lambda: update(self.td[order], **options))

    @rule(method=st.sampled_from(["update_", "update"]), as_dict=st.booleans())
    def swap_two_leaves(self, method, as_dict):
        source = {"x": self.td["y"], "y": self.td["x"]}
        source = source if as_dict else TensorDict(source, SIZE)
        options = {"inplace": True} if method == "update" else {}
        model = {**self.model, ("x",): self.model[("y",)], ("y",): self.model[("x",)]}
        self.expect(model, lambda: getattr(self.td, method)(source, **options))

    @rule(name=st.sampled_from(["add", "sub"]))
    def combine_with_one_of_its_leaves(self, name):
        count = self.model["n", "count"].clone()
        model = dict(self.model)
        for path in TENSORS:
            operand = count[..., None] if path == ("n", "z") else count
            model[path] = getattr(operator, name)(model[path], operand)
        # The leaf that is read comes first.
        part = self.td.select(("n", "count"), ("n", "z"), "x", "y", as_tensordict=True)
        target = self.td if self.td._reads_are_copies() or self.kind == "view" else part
        self.expect(model, lambda: getattr(target, f"{name}_")(self.td["n", "count"]))

    @rule()
    def subtract_its_leaves_crosswise(self):
        def crossed(read):
            return {("x",): read(("y",)), ("y",): read(("x",))} | {p: read(p) for p in TENSORS[2:]}

        other = crossed(self.model.get)
        model = self.model | {path: self.model[path] - other[path] for path in TENSORS}
        self.expect(model, lambda: self.td.sub_(TensorDict(crossed(self.td.get), SIZE)))

    @rule()
    def apply_in_place_with_one_of_its_leaves(self):
        first, x = self.td["x"], self.model[("x",)]
        model = self.model | {path: self.model[path] - x for path in TENSORS[:2]}

        def shift(key, leaf):
            return leaf - first if key in ("x", "y") else None

        if not self.kind.startswith(("lazy", "typed_lazy")):  # There, the function sees members.
            self.expect(model, lambda: self.td.apply_(shift, named=True))

    # Writes that are refused

    @rule(index=indices, fault=st.sampled_from(["shape", "kind", "meta"]))
    def write_rows_with_one_bad_entry(self, index, fault):
        source = as_tensordict(self.new_rows(index))
        size = source.batch_size
        del source["n", "count"]
        source["n", "count"] = {
            "shape": torch.ones((*size, 7), dtype=torch.long),
            "kind": "text",
            "meta": torch.ones(size, dtype=torch.long, device="meta"),
        }[fault]
        self.refuse(lambda: self.td.__setitem__(index, source))

    @rule(index=st.sampled_from(OUT_OF_RANGE))
    def go_out_of_range(self, index):
        self.refuse(lambda: self.td.__setitem__(index, as_tensordict(self.new_rows((0, 0)))))
        self.refuse(lambda: self.td.select(("n", "tag"), as_tensordict=True)[index])

    @rule(method=st.sampled_from(["update_", "add_", "mul_"]), extra_key=st.booleans())
    def combine_with_one_bad_leaf(self, method, extra_key):
        source = as_tensordict(self.new_rows(...)).exclude(*OBJECTS)
        source["n", "more" if extra_key else "z"] = torch.ones(*SIZE, 7)
        self.refuse(lambda: getattr(self.td, method)(source))

    @rule(method=st.sampled_from(["add_", "div_"]))
    def give_fractions_to_integers(self, method):
        self.refuse(lambda: getattr(self.td, method)(0.5))

    @rule()
    def apply_in_place_with_one_bad_result(self):
        self.refuse(
            lambda: self.td.apply_(
                lambda t: t + 1 if t.is_floating_point() else t[:1, None].expand(5, *t[:1].shape, 7)
            )
        )

    # Reads

    @precondition(lambda self: "store" not in self.kind)  # Its rows are copies.
    @rule(index=views)
    def take_a_view(self, index):
        self.views = [*self.views[-2:], (self.td[index], index)]

    @rule(index=indices)
    def read_rows(self, index):
        assert_shows(self.td[index], rows_of(self.model, index))

    @rule()
    def rearrange(self):
        assert_shows(self.td.flip(0), rows_of(self.model, [3, 2, 1, 0]))
        assert_shows(torch.cat([self.td[2:], self.td[:1]]), rows_of(self.model, [2, 3, 0]))
        assert_shows(self.td.transpose(0, 1)[1], rows_of(self.model, (slice(None), 1)))
        assert_shows(self.td.pad([1, 0])[1:], self.model)

    @rule(how=st.sampled_from(["clone", "to_tensordict", "flip"]))
    def write_into_a_copy(self, how):
        copy = self.td.flip(1) if how == "flip" else getattr(self.td, how)()
        copy[1] = as_tensordict(self.new_rows(1))

    @rule(method=st.sampled_from(["select", "exclude"]))
    def remove_from_a_selection(self, method):
        selection = getattr(self.td, method)("n" if method == "select" else "x")
        del selection["n", "z"]

    @rule(how=st.sampled_from(["contiguous", "to_tensordict", "clone", "fill", "update"]))
    def stack_with_a_row_that_has_another_key(self, how):
        last = self.td[3].to_tensordict().set("bonus", torch.ones(COLUMNS))
        stack = lazy_stack([self.td[0].to_tensordict(), last])
        result = TensorDict(batch_size=[2, COLUMNS])
        try:
            if how == "fill":
                result[:] = stack
            else:
                result = result.update(stack) if how == "update" else getattr(stack, how)()
        except RuntimeError as error:
            assert "bonus" in str(error)
            assert result.is_empty()
        else:
            assert "bonus" in result[1].keys()


@pytest.mark.parametrize("kind", [*KINDS, *BLOCKS, "shared", "consolidated_file"])
def test_every_container_keeps_to_the_model(kind, tmp_path, request):
    address = request.getfixturevalue("redis_address") if "store" in kind else None
    examples = max(settings.default.max_examples // 12, 4)
    run_state_machine_as_test(
        lambda: Container(kind, tmp_path, address),
        settings=settings(max_examples=examples, stateful_step_count=30),
    )


@pytest.mark.parametrize("kind", ["dense", "lazy", "tensorclass"])
def test_the_general_path_keeps_to_the_same_model(kind, tmp_path, request):
    """With no class of tensor taken as ordinary, every write is planned entry by entry."""
    classes = set(ORDINARY)
    ORDINARY.clear()
    try:
        test_every_container_keeps_to_the_model(kind, tmp_path, request)
    finally:
        ORDINARY.update(classes)
