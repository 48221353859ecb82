"""Batching gives one form, whatever the rows happen to be and however they come."""

import functools

import pytest
import torch
from torch.utils.data import DataLoader

from tensordict import TensorDict, UnbatchedTensor, assert_close, collate, lazy_stack, pad_sequence

LENGTHS = [(1, 3, 2), (2, 2), (3,), (0, 2), (2, 0, 0)]


def dicts(lengths):
    return [{"ids": list(range(1, n + 1)), "text": f"{n} words"} for n in lengths]


def samples(lengths):
    return [TensorDict(sample) for sample in dicts(lengths)]


FORMS = {
    "tensordicts": samples,
    "dicts": dicts,
    "lazy": lambda lengths: lazy_stack(samples(lengths)),
    "jagged": lambda lengths: collate(samples(lengths), nested_keys=["ids"]),
    "densified": lambda lengths: lazy_stack(samples(lengths)).densify(torch.jagged),
}


def expected(lengths, side, mask_key):
    def padded(row, fill):
        gap = [fill] * (max(lengths) - len(row))
        return gap + row if side == "left" else row + gap

    rows = [sample["ids"] for sample in dicts(lengths)]
    return TensorDict(
        {
            "ids": [padded(row, -1) for row in rows],
            "text": [sample["text"] for sample in dicts(lengths)],
            (mask_key, "ids"): [padded([True] * len(row), False) for row in rows],
        },
        [len(lengths)],
    )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_padding_gives_the_same_keys_dtypes_and_masks(form, lengths, side):
    rows, wanted = FORMS[form](lengths), expected(lengths, side, "valid")
    for batch in (
        collate(rows, pad_keys={"ids": -1}, mask_key="valid", padding_side=side),
        pad_sequence(rows, padding_value=-1, return_mask="valid", padding_side=side),
    ):
        assert (type(batch), batch["text"]) == (TensorDict, wanted["text"])
        assert_close(batch, wanted)


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_nesting_gives_a_jagged_leaf_of_the_rows_dtype(form, lengths):
    ids = collate(FORMS[form](lengths), nested_keys=["ids"])["ids"]
    assert (ids.layout, ids.dtype) == (torch.jagged, torch.long)
    assert [row.tolist() for row in ids.unbind()] == [row["ids"] for row in dicts(lengths)]


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("form", ["lazy", "jagged"])
def test_to_padded_tensor_gives_a_dense_batch(form, lengths):
    batch = FORMS[form](lengths).to_padded_tensor(-1)
    assert type(batch) is TensorDict
    assert_close(batch, expected(lengths, "right", "valid").exclude("valid"))


@pytest.mark.parametrize("form", ["lazy", "jagged"])
def test_a_loader_pads_the_rows_of_a_dataset(form):
    pad = functools.partial(collate, pad_keys={"ids": -1}, mask_key="valid")
    batch = next(iter(DataLoader(FORMS[form]((1, 3, 2)), batch_size=2, collate_fn=pad)))
    assert_close(batch, expected((1, 3), "right", "valid"))


@pytest.mark.parametrize("lengths", [(2, 3), (2, 2), (1,)], ids=str)
def test_episodes_get_their_mask_however_long_they_are(lengths):
    episodes = lazy_stack([TensorDict(reward=torch.ones(n), batch_size=[n]) for n in lengths])
    padded = episodes.to_padded_tensor(mask_key="alive")
    assert (type(padded), padded["alive"].sum(1).tolist()) == (TensorDict, list(lengths))


@pytest.mark.parametrize("order", [1, -1])
def test_shards_join_when_the_rows_of_one_are_equally_long(order):
    shards = [(2, 2), (1, 3)][::order]
    rows = torch.cat([FORMS["densified"](lengths) for lengths in shards])["ids"].unbind()
    assert [len(row) for row in rows] == [n for lengths in shards for n in lengths]


def test_a_lazy_batch_joins_one_that_names_its_device():
    lazy = lazy_stack([TensorDict(x=0), TensorDict(x=1)])
    on_cpu = TensorDict(x=[2], batch_size=[1], device="cpu")
    assert torch.cat([lazy, on_cpu])["x"].tolist() == [0, 1, 2]


def test_options_that_no_sample_can_use_are_refused():
    with pytest.raises(KeyError, match="tokens"):
        collate([{"x": torch.ones(1)}], pad_keys={"tokens": 0})
    with pytest.raises(ValueError, match="padding_side"):
        collate(samples((1,)), padding_side="left")


def test_nothing_that_differs_between_the_samples_is_dropped():
    with pytest.raises(KeyError, match="extra"):
        collate([{"x": 1}, {"x": 1, "extra": 2}])
    scaled = [TensorDict(x=torch.ones(n), scale=UnbatchedTensor(n)) for n in (1, 2)]
    with pytest.raises(RuntimeError, match="differ"):
        pad_sequence(scaled)


def test_assert_close_names_the_keys_that_differ_at_every_depth():
    trained = TensorDict(head=1, body={"weight": 1})
    with pytest.raises(KeyError, match=r"\['head'\].*\[\('body', 'mask'\)\]"):
        assert_close(trained, TensorDict(body={"weight": 1, "mask": 1}))


@pytest.mark.parametrize(
    ("dtype", "fill"), [(torch.uint8, -100), (torch.bool, -1), (torch.long, 0.5)]
)
@pytest.mark.parametrize("lengths", [(1, 2), (2, 2)])
def test_a_fill_value_that_its_key_cannot_hold_is_refused(lengths, dtype, fill):
    rows = [{"labels": torch.ones(n, dtype=dtype)} for n in lengths]
    with pytest.raises(ValueError, match="(?s)(?=.*'labels').*does not fit"):
        collate(rows, pad_keys={"labels": fill})


def test_nested_rows_are_promoted_as_padded_ones_are():
    batch = collate([{"x": [1, 2]}, {"x": [1.5]}], nested_keys=["x"])
    assert [row.tolist() for row in batch["x"].unbind()] == [[1, 2], [1.5]]


def test_a_batch_without_rows_is_padded_and_masked():
    none = collate(samples((1, 2)), nested_keys=["ids"])[:0]
    batch = collate(none, pad_keys={"ids": 0}, mask_key="valid")
    assert (batch["ids"].shape, batch["ids"].dtype, batch["text"]) == ((0, 0), torch.long, [])
    assert batch["valid", "ids"].shape == (0, 0)


@pytest.mark.parametrize("width", [1, 100_000])
@pytest.mark.parametrize(
    "padded",
    [
        lambda rows: pad_sequence(rows, padding_value=-100),
        lambda rows: rows[0].pad([0, len(rows[1]) - len(rows[0])], -100),
        lambda rows: lazy_stack(rows).to_padded_tensor(-100),
        lambda rows: lazy_stack(rows).get("pixels", as_padded_tensor=True, padding_value=-100),
    ],
)
def test_a_negative_fill_value_is_not_wrapped(padded, width):
    def rows(*lengths):
        return [TensorDict(pixels=torch.ones(n, width).byte(), batch_size=[n]) for n in lengths]

    with pytest.raises(RuntimeError, match="-100 does not fit"):
        padded(rows(1, 2))
    assert (padded(rows(2, 2)) == 1).all()
