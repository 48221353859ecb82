"""HDF5 files, through h5py: groups are containers and datasets are leaves."""

from tensordict_consolidate.hdf5._persistent import (
    PersistentTensorDict,
    allocate_h5,
    from_h5,
    h5_format,
    to_h5,
)
from tensordict_consolidate.hdf5._write import write_h5

__all__ = ["PersistentTensorDict", "allocate_h5", "from_h5", "h5_format", "to_h5", "write_h5"]
