"""The module paths that programs and stored files name, and what each one exports.

To export a name, put it in the ``__all__`` of one of ``HOMES``, and list it here under its paths.
A new public path also gets a one-line ``.pyi`` file like the others, for type checkers.
"""

from typing import Final

# A name comes from the first of these that has it. The last four load only when they are needed.
HOMES: Final = (
    "tensordict_core",
    "tensordict_typed",
    "tensordict_keys",
    "tensordict_core.compat",
    "tensordict_core.utils",
    "tensordict_consolidate",
    "tensordict_core.nn",
    "tensordict_core.nn.compat",
    "tensordict_typed.nn",
)

_FACTORIES = """
    from_csv from_json from_pandas from_parquet
    from_any from_dict from_h5 from_namedtuple from_struct_array from_tuple from_zarr
    get_defaults_to_none set_get_defaults_to_none default_is_leaf is_leaf_nontensor
    is_tensor_collection
"""
_FUNCTIONS = """
    cat from_consolidated from_module from_modules from_pytree fromkeys lazy_stack load load_memmap
    maybe_dense_stack memmap save stack
"""
_FUNCTIONAL = """
    collate dense_stack_tds group_by make_tensordict merge_tensordicts pad pad_sequence
    unpad_sequence
"""
_TENSORCLASS = """
    MetaData NonTensorData NonTensorDataBase NonTensorStack TensorAttrs TensorClass from_dataclass
    is_non_tensor is_tensorclass tensorclass
"""
_UTILITIES = """
    KEY_SEPARATOR KeyPattern NestedKey TensorDictFuture assert_allclose_td assert_close
    capture_non_tensor_stack get_printoptions is_bool is_floating is_inexact is_integer lazy_legacy
    list_to_stack parse_tensor_dict_string set_capture_non_tensor_stack set_lazy_legacy
    set_list_to_stack set_printoptions unravel_key unravel_key_list unravel_key_to_tuple
"""
_MODULES = """
    TensorDictModule TensorDictModuleBase TensorDictModuleWrapper WrapModule as_tensordict_module
    dispatch
"""
_SAMPLING = """
    InteractionType ProbabilisticTensorDictModule ProbabilisticTensorDictSequential
    interaction_type set_interaction_type
"""
_DISTRIBUTIONS = """
    AddStateIndependentNormalScale CompositeDistribution NormalParamExtractor OneHotCategorical
    TruncatedNormal rand_one_hot
"""
_MODES = """
    add_custom_mapping biased_softplus composite_lp_aggregate inv_softplus mappings
    set_composite_lp_aggregate set_skip_existing skip_existing
"""
_TYPED_MODULES = "TensorClassModuleBase TensorClassModuleWrapper"

EXPORTS: Final = {
    "tensordict": f"""
        LazyStackedTensorDict LazyStackedTensorDictStore MemoryMappedTensor PersistentTensorDict
        TensorCollection TensorDict TensorDictBase TensorDictParams TensorDictStore TypedTensorDict
        PackLayout UnbatchedTensor __version__ as_tensordict_module
        load_checkpoint save_checkpoint
        from_safetensors to_safetensors read_stream write_stream
        from_arrow to_arrow
        append_memmap is_memmap_archive pack_memmap refresh_archive_checksums unpack_memmap
        {_FACTORIES} {_FUNCTIONS} {_FUNCTIONAL} {_TENSORCLASS} {_UTILITIES} {_TYPED_MODULES}
    """,
    "tensordict.base": f"""
        NO_DEFAULT CompatibleType TensorDictBase _ACCEPTED_CLASSES _NESTED_TENSORS_AS_LISTS
        {_FACTORIES}
    """,
    "tensordict.functional": _FUNCTIONAL,
    "tensordict.memmap": "MemoryMappedTensor memmap",
    "tensordict.persistent": "PersistentTensorDict",
    "tensordict.store": """
        LazyStackedTensorDictStore STORE_BACKENDS StoreError StoreUnavailableError TensorDictStore
    """,
    "tensordict.tensorclass": _TENSORCLASS,
    "tensordict.tensordict": """
        LazyStackedTensorDict MemoryMappedTensor NO_DEFAULT NestedKey TensorDict TensorDictBase
        assert_allclose_td dense_stack_tds expand_as_right expand_right is_tensor_collection
        is_tensorclass make_tensordict merge_tensordicts pad pad_sequence
    """,
    "tensordict.typedtensordict": "TypedTensorDict",
    "tensordict.utils": f"""
        Buffer DeviceType IndexType LinkedList NUMPY_TO_TORCH_DTYPE_DICT TORCH_TO_NUMPY_DTYPE_DICT
        convert_ellipsis_to_idx expand_as_right expand_right get_json_backend is_non_tensor
        is_tensorclass isin logger print_directory_tree remove_duplicates set_json_backend timeit
        _LockedSchema _getitem_batch_size _is_non_tensor _maybe_correct_neg_dim _shape
        _unravel_key_to_tuple
        {_UTILITIES}
    """,
    "tensordict.nn": f"""
        CudaGraphModule EnsembleModule TensorDictParams TensorDictSequential functional_vmap
        make_tensordict
        {_MODULES} {_SAMPLING} {_DISTRIBUTIONS} {_MODES} {_TYPED_MODULES}
    """,
    "tensordict.nn.common": _MODULES,
    "tensordict.nn.cudagraphs": "CudaGraphModule",
    "tensordict.nn.distributions": f"""
        Delta InteractionType add_custom_mapping continuous discrete mappings set_interaction_type
        {_DISTRIBUTIONS}
    """,
    "tensordict.nn.distributions.composite": "CompositeDistribution _add_suffix",
    "tensordict.nn.distributions.continuous": """
        AddStateIndependentNormalScale Delta NormalParamExtractor
    """,
    "tensordict.nn.distributions.discrete": "OneHotCategorical rand_one_hot",
    "tensordict.nn.distributions.truncated_normal": "TruncatedNormal TruncatedStandardNormal",
    "tensordict.nn.ensemble": "EnsembleModule functional_vmap",
    "tensordict.nn.functional_modules": "_exclude_td_from_pytree",
    "tensordict.nn.params": "TensorDictParams",
    "tensordict.nn.probabilistic": f"{_SAMPLING} _use_generator",
    "tensordict.nn.sequence": "TensorDictSequential",
    "tensordict.nn.tensorclass_module": _TYPED_MODULES,
    "tensordict.nn.utils": f"{_MODES} expln _set_dispatch_td_nn_modules _set_skip_existing_None",
    "tensordict.prototype": "symbolic_trace",
    "tensordict.prototype.fx": "TDGraphModule symbolic_trace",
    # Private paths, which clients import or the pickles of the PyPI release name.
    "tensordict._C": "_unravel_key_to_tuple unravel_key unravel_key_list",
    "tensordict._lazy": "LazyStackedTensorDict",
    "tensordict._nestedkey": "NestedKey",
    "tensordict._pytree": "PYTREE_REGISTERED_TDS",
    "tensordict._reductions": """
        _H5Backend _OutKeysSelect _StringOnlyDict _SubTensorDict _VmappedMethod _ZarrBackend
        _make_td _rebuild_tensordict_files_consolidated _reconstruct_typed_metadata
    """,
    "tensordict._td": f"TensorDict {_FUNCTIONS}",
    "tensordict._tensorcollection": "TensorCollection",
    "tensordict._unbatched": "UnbatchedTensor",
}

# Names that go by another here, or belong to another library. Every submodule has them.
ALIASES: Final = {
    "Buffer": "torch.nn.Buffer",
    "_default_is_leaf": "tensordict_core.default_is_leaf",
    "_is_leaf_nontensor": "tensordict_core.is_leaf_nontensor",
    "_is_tensor_collection": "tensordict_core.is_tensor_collection",
    "implement_for": "pyvers.implement_for",
    "is_nested_key": "tensordict_keys.is_key",
    "prod": "math.prod",
    "unravel_keys": "tensordict_keys.unravel_key",
}
