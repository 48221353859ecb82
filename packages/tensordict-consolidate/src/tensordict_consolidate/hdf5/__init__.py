"""HDF5 files, through h5py."""

from tensordict_consolidate.hdf5._file import Hdf5File

__all__ = ["Hdf5File"]
