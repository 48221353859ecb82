"""Times Arrow and Parquet, in and out, beside pyarrow used by hand and the PyPI release.

``python tests/benchmarks/compare_tables.py [ROWS ...]`` prints our time over theirs. Each figure
is the least CPU time of a few rounds.
"""

import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import tensordict
from tensordict import NonTensorStack, TensorDict


def least(job, rounds):
    times = []
    for _ in range(rounds):
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return min(times)


def table_by_hand(columns):
    return pa.table({k: c if isinstance(c, list) else c.numpy() for k, c in columns.items()})


def columns_by_hand(table):
    return {
        name: column.to_pylist() if name == "word" else torch.from_numpy(column.to_numpy())
        for name, column in zip(table.column_names, table.columns)
    }


def measure(rows, with_text, by_hand):
    """Return the seconds of each job, and then those of the same by hand."""
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    torch.manual_seed(0)
    columns = {f"x{n}": torch.rand(rows) for n in range(3)}
    columns |= {"id": torch.arange(rows), "done": torch.rand(rows) < 0.1}
    td = TensorDict(columns, [rows])
    if with_text:
        columns["word"] = [f"word {n % 50_000}" for n in range(rows)]
        td["word"] = NonTensorStack(*columns["word"])
    table = table_by_hand(columns)
    with tempfile.TemporaryDirectory() as folder:
        stored, new = Path(folder, "stored.parquet"), Path(folder, "new.parquet")
        pq.write_table(table, stored)
        jobs = {
            "to_arrow": (lambda: tensordict.to_arrow(td), lambda: table_by_hand(columns)),
            "from_arrow": (lambda: tensordict.from_arrow(table), lambda: columns_by_hand(table)),
            "to_parquet": (
                lambda: (td.to_parquet(new), new.unlink()),
                lambda: (pq.write_table(table_by_hand(columns), new), new.unlink()),
            ),
            "from_parquet": (
                lambda: TensorDict.from_parquet(stored),
                lambda: columns_by_hand(pq.read_table(stored)),
            ),
        }
        rounds = 1 if with_text and not by_hand else 3
        return {
            name: [least(job, rounds if "parquet" in name or with_text else 20) for job in pair]
            for name, both in jobs.items()
            for pair in [both if by_hand else both[:1]]
        }


def main(sizes):
    sys.path.insert(0, os.fspath(Path(__file__).parents[1]))
    from support.pypi_release import install

    release = install()
    child = (
        f"import json, runpy, sys; measure = runpy.run_path({__file__!r})['measure'];"
        "print(json.dumps(measure(*json.loads(sys.argv[1]), False)))"
    )
    print(f"{'rows':>10} {'columns':8} {'job':13} {'ms':>9} {'/ by hand':>10} {'/ release':>10}")
    for rows in sizes:
        for with_text in (False, True):
            # The release makes an object of some hundred bytes for each string.
            is_feasible = not with_text or rows <= 1_000_000
            arguments = json.dumps([rows, with_text])
            theirs = json.loads(release.run(child, arguments)) if is_feasible else {}
            for name, (ours, hand) in measure(rows, with_text, True).items():
                ratio = f"{ours / theirs[name][0]:.3f}" if theirs else "-"
                kind = "and text" if with_text else "numbers"
                figures = f"{ours * 1e3:9.2f} {ours / hand:10.2f} {ratio:>10}"
                print(f"{rows:10} {kind:8} {name:13} {figures}")


if __name__ == "__main__":
    main([int(float(size)) for size in sys.argv[1:]] or [1_000_000, 10_000_000])
