"""The names and module paths that clients import are there, and cost little to import."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import tensordict
from tensordict._exports import ALIASES, EXPORTS

PROMISED = {
    "tensordict": """
        KEY_SEPARATOR LazyStackedTensorDict LazyStackedTensorDictStore MemoryMappedTensor MetaData
        NestedKey NonTensorData NonTensorDataBase NonTensorStack PersistentTensorDict TensorClass
        TensorCollection TensorDict TensorDictBase TensorDictParams TensorDictStore
        TypedTensorDict UnbatchedTensor __version__ as_tensordict_module assert_allclose_td
        assert_close capture_non_tensor_stack cat collate default_is_leaf dense_stack_tds from_any
        from_consolidated from_dataclass from_dict from_h5 from_module from_modules
        from_namedtuple from_pytree from_safetensors from_struct_array from_tuple fromkeys
        get_defaults_to_none get_printoptions is_bool is_floating is_inexact is_integer
        is_leaf_nontensor is_non_tensor is_tensor_collection is_tensorclass lazy_legacy lazy_stack
        list_to_stack load load_memmap make_tensordict maybe_dense_stack memmap merge_tensordicts
        pad pad_sequence save set_capture_non_tensor_stack set_get_defaults_to_none
        set_lazy_legacy set_list_to_stack set_printoptions stack tensorclass to_safetensors
        unpad_sequence unravel_key unravel_key_list unravel_key_to_tuple
    """,
    "tensordict.nn": """
        AddStateIndependentNormalScale CompositeDistribution CudaGraphModule EnsembleModule
        InteractionType NormalParamExtractor OneHotCategorical ProbabilisticTensorDictModule
        ProbabilisticTensorDictSequential TensorDictModule TensorDictModuleBase
        TensorDictModuleWrapper TensorDictParams TensorDictSequential TruncatedNormal WrapModule
        add_custom_mapping as_tensordict_module biased_softplus composite_lp_aggregate dispatch
        interaction_type inv_softplus make_tensordict mappings rand_one_hot
        set_composite_lp_aggregate set_interaction_type set_skip_existing skip_existing
    """,
    "tensordict._pytree": "PYTREE_REGISTERED_TDS",
    "tensordict._tensorcollection": "TensorCollection",
    "tensordict.base": """
        NO_DEFAULT TensorDictBase _ACCEPTED_CLASSES _NESTED_TENSORS_AS_LISTS
    """,
    "tensordict.memmap": "MemoryMappedTensor",
    "tensordict.nn.common": "TensorDictModuleBase",
    "tensordict.nn.distributions": "Delta",
    "tensordict.nn.functional_modules": "_exclude_td_from_pytree",
    "tensordict.nn.probabilistic": """
        InteractionType ProbabilisticTensorDictSequential _use_generator interaction_type
        set_interaction_type
    """,
    "tensordict.nn.utils": """
        _set_dispatch_td_nn_modules _set_skip_existing_None biased_softplus expln inv_softplus
        mappings
    """,
    "tensordict.store": "TensorDictStore",
    "tensordict.tensorclass": """
        NonTensorData NonTensorStack TensorClass from_dataclass is_non_tensor
    """,
    "tensordict.utils": """
        Buffer NestedKey _getitem_batch_size _is_non_tensor _maybe_correct_neg_dim _shape
        _unravel_key_to_tuple expand_as_right expand_right is_non_tensor is_tensorclass logger
        print_directory_tree set_lazy_legacy unravel_key
    """,
}


@pytest.mark.parametrize("path", PROMISED)
def test_promised_names_exist(path):
    module = importlib.import_module(path)
    assert [name for name in PROMISED[path].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("path", EXPORTS)
def test_a_module_has_all_that_it_lists(path):
    module = importlib.import_module(path)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert set(module.__all__) <= set(dir(module))
    assert not hasattr(module, "nothing")
    assert importlib.util.find_spec(path).name == path


def test_each_public_module_has_a_stub_for_type_checkers():
    root = Path(tensordict.__file__).parents[1]
    files = [file.relative_to(root).with_suffix("") for file in root.rglob("*.pyi")]
    stubs = {".".join(file.parts).removesuffix(".__init__") for file in files}
    public = {path for path in EXPORTS if "._" not in path} - {"tensordict.nn.functional_modules"}
    assert stubs - {"tensordict._names"} == public - {"tensordict"}


def test_a_name_is_one_object_at_every_path():
    from tensordict.nn.distributions.continuous import NormalParamExtractor
    from tensordict.nn.sequence import TensorDict
    from tensordict.nn.utils import Buffer
    from tensordict.tensordict import pad

    assert NormalParamExtractor is tensordict.nn.NormalParamExtractor
    assert (TensorDict, pad, Buffer) == (tensordict.TensorDict, tensordict.pad, torch.nn.Buffer)
    assert all(callable(getattr(tensordict.utils, name)) for name in ALIASES)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tensordict.nn.nothing")


def test_the_version_suits_torchrl_and_is_not_the_pypi_release():
    version = Version(tensordict.__version__)
    assert version in SpecifierSet(">=0.15.2,<0.16")
    assert version.local


def test_a_fresh_import_is_light_and_keeps_functions_over_module_paths():
    script = """
import sys
import tensordict
from tensordict import TensorClass, TensorDict
from tensordict.utils import NestedKey, expand_right
print(sorted({"tensordict_consolidate", "tensordict_core.nn"} & set(sys.modules)))
from tensordict.memmap import MemoryMappedTensor
from tensordict.store import TensorDictStore
from tensordict.tensorclass import NonTensorData
print(callable(tensordict.memmap), callable(tensordict.tensorclass))
print(tensordict.utils.__name__, tensordict.base.__name__, tensordict.nn.__name__)
heavy = {"torch._dynamo", "h5py", "redis", "safetensors", "jaxtyping"}
print(sorted(heavy & set(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == [
        "[]",
        "True True",
        "tensordict.utils tensordict.base tensordict.nn",
        "[]",
    ]
