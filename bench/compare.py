#!/usr/bin/env python3
"""Runs spool in turn with its PyTorch peers, or with another build of itself, and prints a Markdown table.

    python3 bench/compare.py [--device cuda] WORKLOAD...
    python3 bench/compare.py [--device cuda] --baseline OTHER/build/bench WORKLOAD...

The workloads are those of `build/bench --help`. A shared machine's speed drifts, so only runs that alternate can be
compared. A time is the median of the rounds, and its spread is their range over that median. A ratio is the other's
time over spool's, so above 1 spool is faster.

On a GPU a peer counts with the better of its calls from Python and their replay as a CUDA graph. spool pays for its
launches, unless --graph replays it too.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BASELINE = "baseline"
Row = dict[str, Any]
Results = dict[tuple[str, str], dict[str, list[Row]]]  # (workload, shape) -> peer -> a row from each round


def rows_from(command: list[str]) -> list[Row]:
    """The JSON lines that a benchmark prints."""
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    for row in rows:
        if "failed" in row:
            print(json.dumps(row), file=sys.stderr)
    if done.returncode < 0 or (done.returncode and not any("failed" in row for row in rows)):
        sys.exit(f"{' '.join(command)} ended with status {done.returncode}")
    return rows


def collect(command: list[str], results: Results, is_baseline: bool = False) -> None:
    for row in rows_from(command):
        if "workload" in row:
            peer = row["peer"].replace("spool", BASELINE) if is_baseline else row["peer"]
            results[row["workload"], row["shape"]][peer].append(row)


def median_ms(rows: list[Row]) -> float | None:
    """None if any round failed."""
    return statistics.median(row["ms"] for row in rows) if rows and not any("failed" in row for row in rows) else None


def cells_of(rows: list[Row]) -> str:
    """The median time, the spread and the peak memory."""
    ms = median_ms(rows)
    if ms is None:
        return f"{'fails' if rows else ''} | |"
    times = [row["ms"] for row in rows]
    mib = max(row["mib"] for row in rows) if "mib" in rows[0] else ""
    return f"{ms:.4g} | {(max(times) - min(times)) / ms:.1%} | {mib}"


def print_table(results: Results) -> None:
    print("| Workload | Shape | Against | Its ms | Spread | MiB | spool's ms | Spread | MiB | Ratio |")
    print("|---" * 10 + "|")
    for (workload, shape), by_peer in results.items():
        for peer, theirs in by_peer.items():
            if peer.startswith("spool"):
                continue
            # "selection alone" and "baseline selection alone" go with "spool selection alone".
            variant = peer.removeprefix(BASELINE).strip()
            ours = by_peer.get(f"spool {variant}") or by_peer.get("spool", [])
            their_ms, our_ms = median_ms(theirs), median_ms(ours)
            ratio = f"{their_ms / our_ms:.3f}" if their_ms and our_ms else ""
            print(f"| {workload} | {shape} | {peer} | {cells_of(theirs)} | {cells_of(ours)} | {ratio} |")


def add_program_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--bench", default=str(HERE.parent / "build" / "bench"), help="spool's program")
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has PyTorch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_program_flags(parser)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the shapes that hold this text")
    parser.add_argument("--peer", default="", metavar="TEXT", help="only the peers whose name holds this text")
    parser.add_argument("--baseline", metavar="BENCH", help="another build's program, in place of the peers")
    parser.add_argument("--graph", action="store_true", help="replay spool's steps as CUDA graphs")
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD")
    args = parser.parse_intermixed_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    flags = ["--device", args.device] + ["--only", args.only] * bool(args.only) + ["--graph"] * args.graph
    peers = [args.python, str(HERE / "peers" / "peers.py"), "--only", args.only, "--only", args.peer]
    other = [args.baseline, *flags] if args.baseline else peers + ["--cpu"] * (args.device == "cpu")
    programs = [([args.bench, *flags], False), (other, bool(args.baseline))]
    results: Results = defaultdict(lambda: defaultdict(list))
    for turn in range(args.rounds):
        print(f"round {turn + 1} of {args.rounds}", file=sys.stderr)
        # They take turns to go first, since a GPU slows as it warms.
        for command, is_baseline in reversed(programs) if turn % 2 else programs:
            collect([*command, *args.workloads], results, is_baseline)
    print_table(results)


if __name__ == "__main__":
    main()
