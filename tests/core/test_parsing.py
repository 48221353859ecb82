"""Reading a printed tensordict back, and the small helpers beside that."""

import json

import numpy as np
import pytest
import torch

from tensordict import TensorDict, lazy_stack, parse_tensor_dict_string, set_printoptions, utils


def sample(device):
    inner = TensorDict({"done": torch.ones(3, 2, 1, dtype=torch.bool), "none": {}}, [3, 2])
    entries = {"a b, c": torch.ones(3).bfloat16(), "next": inner, "ids": torch.ones(3, 0).long()}
    return TensorDict({**entries, "far": torch.ones(3, 4, device="meta")}, [3], device)


@pytest.mark.parametrize("compact", [True, False])
@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_printed_tensordict_is_read_back_as_zeros(compact, device, lazy):
    td = lazy_stack([sample(device)] * 2) if lazy else sample(device)
    with set_printoptions(compact=compact):
        parsed = parse_tensor_dict_string(repr(td))
        assert repr(parsed) == repr(td.to_tensordict())
    assert parsed["next", "done"].is_meta or not parsed["next", "done"].any()


@pytest.mark.parametrize("compact", [True, False])
def test_other_text_is_refused(compact):
    with set_printoptions(compact=compact):
        whole = repr(sample(None))
        others = [repr(TensorDict(a="text")), repr(lazy_stack([TensorDict(a=1), TensorDict(b=1)]))]
    for text in [*others, whole + "x", *[whole[:end] for end in range(0, len(whole), 7)]]:
        with pytest.raises(ValueError, match="cannot read"):
            parse_tensor_dict_string(text)


@pytest.mark.parametrize(
    "index",
    [..., 0, (0, ...), (None, ..., 1), (..., None), (..., torch.ones(3, 4, dtype=torch.bool))],
)
def test_an_ellipsis_is_spelt_out(index):
    values = torch.arange(24).view(2, 3, 4)
    spelt = utils.convert_ellipsis_to_idx(index, values.shape)
    assert torch.equal(values[spelt], values[index])
    assert spelt == 0 or all(item is not Ellipsis for item in spelt)


@pytest.mark.parametrize("index", [(..., ...), (0, ..., 0)])
def test_an_ellipsis_that_does_not_fit(index):
    with pytest.raises(RuntimeError, match=r"one ellipsis|Not enough"):
        utils.convert_ellipsis_to_idx(index, [2])


def test_the_dtype_tables_agree_with_torch():
    for numpy_dtype, dtype in utils.NUMPY_TO_TORCH_DTYPE_DICT.items():
        assert torch.from_numpy(np.zeros(1, numpy_dtype)).dtype == dtype
        assert utils.TORCH_TO_NUMPY_DTYPE_DICT[dtype] == numpy_dtype


def test_json_is_the_only_backend():
    utils.set_json_backend("json")
    assert utils.get_json_backend() is json
    with pytest.raises(ValueError, match="orjson"):
        utils.set_json_backend("orjson")
