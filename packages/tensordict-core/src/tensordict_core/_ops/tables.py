"""Tables, with one row for each row of the batch. ``tensordict_consolidate`` does the work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self, cast

import torch

from tensordict_core._arguments import DeviceLike, SizeLike
from tensordict_core._convert.build import Batching, strict_batching
from tensordict_core._ops.admission import Admission
from tensordict_core._upward import consolidate_package
from tensordict_keys import NestedKey


class Tables(Admission):
    """Converts to and from pandas, Parquet, CSV and JSON."""

    def to_pandas(self, *, separator: str | None = None) -> Any:
        """Return a ``pandas.DataFrame`` with a copy of each leaf as a column.

        Args:
            separator: Joins nested keys. Without it, a nested tensorclass is a column of objects.

        Raises:
            ValueError: If a row has more than one number in a leaf, there are several batch
                dimensions, or a nested tensordict comes with no ``separator``.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> td = TensorDict(arm={"id": torch.arange(2)}, batch_size=[2])
            >>> td.to_pandas(separator=".")["arm.id"].tolist()
            [0, 1]
        """
        return consolidate_package().to_frame(self, separator)

    @classmethod
    def from_pandas(
        cls,
        dataframe: Any,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: SizeLike | None = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        nulls: str = "keep",
    ) -> Self:
        """Build a tensordict from a copy of the columns of a data frame, without its index.

        Numbers become tensors, categories their codes, and timestamps ``int64`` nanoseconds. Any
        other column gives one object for each row.

        Args:
            dataframe: The ``pandas.DataFrame``.
            auto_batch_size: Give each level the longest shape that its entries start with.
            batch_dims: Do so, with at most this many dimensions.
            device: Where the tensors are moved to.
            batch_size: The batch size, in place of those two. By default, the number of rows.
            separator: Splits the names of the columns into nested keys.
            dtype: What to cast the numbers and booleans to. Timestamps stay as they are.
            nulls: As in :func:`~tensordict.from_arrow`. By default they become NaN or ``None``.

        Raises:
            TypeError: If the batch size is asked for in two ways.
            ValueError: If two columns would have one key, there is a null that is refused, or
                a number does not fit in an integer ``dtype``.
        """
        how = strict_batching(batch_size, auto_batch_size, batch_dims)
        td = consolidate_package().read_frame(dataframe, _options(separator, dtype, nulls))
        return cast(Self, cast(Any, cls)._constructed(_batched(td, how, device)))

    def to_parquet(self, path: Any, *, separator: str | None = None, **kwargs: Any) -> None:
        """Write the table of :func:`~tensordict.to_arrow` to a Parquet file, with checksums.

        Of several batch dimensions, the first gives the rows.

        Args:
            path: A path, which is replaced once the file is whole, or an open file.
            separator: Joins nested keys, for readers that take no structs.
            **kwargs: Options of ``pyarrow.parquet.write_table``, such as ``compression="zstd"``.

        Raises:
            ValueError: If an entry has no column. The message names it.

        Examples:
            >>> import torch
            >>> from tensordict import TensorDict
            >>> TensorDict(x=torch.ones(2, 3), y=["a", "b"], batch_size=[2]).to_parquet("t.parquet")
            >>> TensorDict.from_parquet("t.parquet", columns=["x"])
            TensorDict(batch_size=[2], fields={x: f32[3]})
        """
        consolidate_package().write_parquet(self, path, separator, **kwargs)

    @classmethod
    def from_parquet(  # noqa: D417
        cls,
        path: Any,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: SizeLike | None = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        columns: Sequence[NestedKey] | None = None,
        nulls: str = "keep",
        **kwargs: Any,
    ) -> Self:
        """Read a Parquet file as :func:`~tensordict.from_arrow` reads a table.

        Timestamps, and the arguments that are not listed, are as in :meth:`from_pandas`.

        Args:
            path: A path, a URL, an open file, or a local directory of such files.
            columns: The keys to read, which may be nested. The others are not fetched.
            **kwargs: Options of ``pyarrow.parquet.read_table``, such as ``filters``.

        Raises:
            FormatError: If the file is damaged.
            ValueError: If it lacks one of the ``columns``.
        """
        how = strict_batching(batch_size, auto_batch_size, batch_dims)
        options = _options(separator, dtype, nulls)
        td = consolidate_package().read_parquet(path, options, columns, **kwargs)
        return cast(Self, cls._adopt(_batched(td, how, device)))

    @classmethod
    def iter_parquet(
        cls,
        path: Any,
        rows: int = 65536,
        *,
        device: DeviceLike | None = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        columns: Sequence[NestedKey] | None = None,
        nulls: str = "keep",
    ) -> Iterator[Self]:
        """Act as :meth:`from_parquet` on one file, but yield ``rows`` rows at a time.

        Raises:
            ValueError: If ``rows`` is not positive.
        """
        if rows < 1:
            raise ValueError(f"rows must be at least 1, got {rows}.")
        options = _options(separator, dtype, nulls)
        batches = consolidate_package().iterate_parquet(path, options, columns, rows)
        return (cls._adopt(td if device is None else td.to(device)) for td in batches)

    def to_csv(self, path: Any, *, separator: str | None = None, **kwargs: Any) -> None:
        """Write the columns of :meth:`to_pandas` to a CSV file.

        Text that a spreadsheet would take for a formula, a number or a date gets an apostrophe
        before it, which :meth:`from_csv` takes off.

        Args:
            path: A path, which is replaced once the file is whole, or an open file.
            separator: Joins nested keys.
            **kwargs: ``sep``, ``encoding``, ``compression`` and ``mode``, or any option of
                ``pandas.DataFrame.to_csv``.

        Raises:
            ValueError: As :meth:`to_pandas`, or if an object is neither text, number nor date.

        Examples:
            >>> from tensordict import TensorDict
            >>> TensorDict(code=["007", "=1+1"], batch_size=[2]).to_csv("codes.csv")
            >>> TensorDict.from_csv("codes.csv")["code"]
            ['007', '=1+1']
        """
        consolidate_package().write_csv(self, path, separator, **kwargs)

    @classmethod
    def from_csv(  # noqa: D417
        cls,
        path: Any,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: SizeLike | None = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        nulls: str = "keep",
        **kwargs: Any,
    ) -> Self:
        """Read a CSV file. Its separator, its header and its decimal mark are found out.

        The arguments that are not listed are those of :meth:`from_pandas`.

        Args:
            path: A path, a URL or an open file.
            **kwargs: ``sep``, ``decimal``, ``skiprows``, ``skipfooter``, ``names``, ``usecols``,
                ``nrows``, ``encoding`` and ``compression``. With any other option of
                ``pandas.read_csv``, pandas parses the file.

        Raises:
            FormatError: If it is malformed, or can be read in two ways. The message says which
                option decides.
        """
        how = strict_batching(batch_size, auto_batch_size, batch_dims)
        td = consolidate_package().read_csv(path, _options(separator, dtype, nulls), **kwargs)
        return cast(Self, cls._adopt(_batched(td, how, device)))

    def to_json(
        self, path: Any, *, separator: str | None = None, lines: bool = False, **kwargs: Any
    ) -> None:
        """Write a JSON array with one record for each row. Features and jagged rows are lists.

        Args:
            path: A path, which is replaced once the file is whole, or an open file.
            separator: Joins nested keys. Without it, records are nested.
            lines: Write one record on each line, and no array.
            **kwargs: ``indent``, ``force_ascii``, ``compression`` and ``mode``. With any other
                option of ``pandas.DataFrame.to_json``, pandas writes :meth:`to_pandas`.

        Raises:
            ValueError: If there are several batch dimensions, or JSON cannot hold an entry.
        """
        consolidate_package().write_json(self, path, separator, lines, **kwargs)

    @classmethod
    def from_json(  # noqa: D417
        cls,
        path: Any,
        *,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: DeviceLike | None = None,
        batch_size: SizeLike | None = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        lines: bool = False,
        nulls: str = "keep",
        **kwargs: Any,
    ) -> Self:
        """Read a JSON array of records, or an object of columns.

        Lists of numbers become features if they have one length, and else jagged rows. The
        arguments that are not listed are those of :meth:`from_pandas`.

        Args:
            path: A path, a URL or an open file.
            lines: Read one record from each line.
            **kwargs: ``encoding`` and ``compression``. With any other option of
                ``pandas.read_json``, pandas parses the file.

        Raises:
            FormatError: If it is not JSON, or holds no table.
        """
        how = strict_batching(batch_size, auto_batch_size, batch_dims)
        options = _options(separator, dtype, nulls)
        td = consolidate_package().read_json(path, options, lines, **kwargs)
        return cast(Self, cls._adopt(_batched(td, how, device)))


def _options(separator: str | None, dtype: torch.dtype | None, nulls: str) -> dict[str, Any]:
    return {"separator": separator, "dtype": dtype, "nulls": nulls}


def _batched(td: Any, how: Batching, device: DeviceLike | None) -> Any:
    if how.is_auto:
        td.auto_batch_size_(how.max_dims)
    elif how.size is not None:
        td.batch_size = how.size
    return td if device is None else td.to(device)
