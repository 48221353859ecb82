"""What HDF5 files and Zarr stores share: groups are containers, and arrays are read by rows."""
