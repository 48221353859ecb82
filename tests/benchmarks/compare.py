"""Times this project beside the PyPI release and each job's baseline, and prints the ratios.

The two run in two processes on one core and take turns. Ratios are taken round by round, and each
figure is the median over the rounds.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from support.pypi_release import install

# The jobs of these groups have too little in common for a mean.
ASIDES = ("fusing/", "rivals/")

VARIANTS = {
    "plain": "ten leaves of 32 rows, or 1,000 small leaves, or 128 MiB",
    "leaves": "ten times the leaves",
    "bytes": "ten times the bytes",
    "named": "named dimensions and a set device",
}


def seconds_per_call(work, budget=0.004):
    calls = 1
    while True:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        spent = time.perf_counter() - start
        if spent >= budget:
            return spent / calls
        calls = max(calls * 2, int(calls * budget / max(spent, 1e-7)) + 1)


def serve():
    """Answer each job name on standard input with the times of its work and of its baseline."""
    import torch

    is_every = "--every" in sys.argv
    jobs = importlib.import_module("support.every_container" if is_every else "support.jobs").JOBS
    torch.set_grad_enabled(not is_every)
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    usable = [name for name in jobs if torch.cuda.is_available() or not name.startswith("cuda/")]
    print(json.dumps(usable), flush=True)
    built = {}
    for name in map(str.strip, sys.stdin):
        if name not in built:
            torch.manual_seed(0)
            built.clear()
            try:
                built[name] = jobs[name]()
                for work in filter(None, built[name]):
                    work()
            except Exception:  # The PyPI release lacks some operations on some containers.
                built[name] = None, None
        print(json.dumps([work and seconds_per_call(work) for work in built[name]]), flush=True)


class Runner:
    def __init__(self, env, variant):
        env = {**env, "OMP_NUM_THREADS": "1", "BENCHMARK_VARIANT": variant}
        command = [sys.executable, "-W", "ignore", __file__, "--serve", *sys.argv[1:]]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env)
        self.jobs = self.read()

    def read(self):
        return json.loads(self.process.stdout.readline() or sys.exit("A timing process stopped."))

    def time(self, name):
        print(name, file=self.process.stdin, flush=True)
        return self.read()


def measure(ours, release, name, rounds):
    """Return our time, the release's time over ours, and ours over the baseline's if it has one."""
    runs = []
    for _ in range(rounds):
        (mine, baseline), (theirs, _) = ours.time(name), release.time(name)
        if mine is None:
            sys.exit(f"{name} fails here.")
        runs.append((mine, theirs and theirs / mine, baseline and mine / baseline))
    return [None if None in column else statistics.median(column) for column in zip(*runs)]


def summarise(rows):
    """Return for each group the mean and the least speed-up, and the mean cost over baselines."""
    groups = {}
    for name, row in rows.items():
        groups.setdefault(name.partition("/")[0], []).append(row)
    summary = {}
    for group, members in groups.items():
        gains, costs = [row[1] for row in members], [row[2] for row in members if row[2]]
        cost = statistics.geometric_mean(costs) if costs else None
        summary[group] = (statistics.geometric_mean(gains), min(gains), cost)
    return summary


def chart(summary):
    """Return an SVG with a bar for each group's speed-up, on a logarithmic scale."""
    left, decade, pitch = 80, 220, 26
    height = pitch * len(summary) + 30
    marks = ['<rect width="100%" height="100%" fill="white"/>']
    for tick in (1, 2, 5, 10, 20, 50, 100, 200):
        x = round(left + decade * math.log10(tick))
        marks.append(f'<path d="M{x} 4V{height - 22}" stroke="#ddd"/>')
        marks.append(f'<text x="{x}" y="{height - 6}" text-anchor="middle">{tick}x</text>')
    for row, (group, (gain, _, _)) in enumerate(summary.items()):
        y, end = 8 + row * pitch, round(left + decade * math.log10(gain))
        marks.append(f'<path d="M{left} {y + 8}H{end}" stroke="#2b6cb0" stroke-width="16"/>')
        marks.append(f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{group}</text>')
        marks.append(f'<text x="{max(end, left) + 6}" y="{y + 13}">{gain:.1f}x</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" width="660" height="{height}"'
    return "\n".join([f'<svg {frame} font-family="sans-serif" font-size="13">', *marks, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="groups or jobs; by default, all")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--every", action="store_true", help="every operation on every container")
    parser.add_argument("--variant", choices=VARIANTS, default="plain", help=str(VARIANTS))
    parser.add_argument("--chart", type=Path, help="write the groups' speed-ups here, as SVG")
    args = parser.parse_args()

    ours, release = Runner(os.environ, args.variant), Runner(install().env, args.variant)
    names = [name for name in ours.jobs if not args.only or {*name.split("/")} & {*args.only}]
    if not names:
        parser.error(f"no job that can run here matches {args.only}")
    print(f"{'job':38}{'microseconds':>14}{'speed-up':>10}{'of baseline':>13}")
    rows = {}
    for name in names:
        seconds, gain, cost = measure(ours, release, name, args.rounds)
        if gain is None:
            continue
        rows[name] = seconds, gain, cost
        print(
            f"{name:38}{seconds * 1e6:14.2f}{gain:10.2f}{f'{cost:.2f}' if cost else '':>13}",
            flush=True,
        )
    summary = summarise({name: row for name, row in rows.items() if not name.startswith(ASIDES)})
    print(f"\n{'group (geometric mean)':38}{'worst':>14}{'speed-up':>10}{'of baseline':>13}")
    for group, (gain, worst, cost) in summary.items():
        print(f"{group:38}{worst:14.2f}{gain:10.2f}{f'{cost:.2f}' if cost else '':>13}")
    if args.chart:
        args.chart.write_text(chart(summary))


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
