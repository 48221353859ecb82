"""Tensordicts as tables: Arrow, Parquet, pandas, CSV and JSON.

The methods of a tensordict that call these functions document their arguments.
"""

from tensordict_consolidate.tables._columns import to_arrow
from tensordict_consolidate.tables._csv_reading import read_csv
from tensordict_consolidate.tables._csv_writing import write_csv
from tensordict_consolidate.tables._entries import from_arrow
from tensordict_consolidate.tables._frames import read_frame, to_frame
from tensordict_consolidate.tables._json import read_json, write_json
from tensordict_consolidate.tables._parquet import iterate_parquet, read_parquet, write_parquet
from tensordict_consolidate.tables._stored import open_parquet, read_ipc, write_ipc

__all__ = [
    "from_arrow",
    "iterate_parquet",
    "open_parquet",
    "read_csv",
    "read_frame",
    "read_ipc",
    "read_json",
    "read_parquet",
    "to_arrow",
    "to_frame",
    "write_csv",
    "write_ipc",
    "write_json",
    "write_parquet",
]
