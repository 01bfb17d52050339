"""Checks einsum on real contractions, and times it against the fastest installed peer on each."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import tracemalloc
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import einfuse as ef
from benchmarks import cases, unseen
from einfuse.cli import peers
from einfuse.cli.contest import contest
from einfuse.execute import launcher


def peak_bytes(call):
    """The most that one call holds at once, its scratch included."""
    launcher.spare_scratch[0] = None
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure(case, compiled):
    arrays = case.operands()
    ours = {"numpy": partial(ef.einsum, case.subscripts, *arrays)}
    if find_spec("torch"):
        import torch

        ours["torch"] = partial(ef.einsum, case.subscripts, *map(torch.from_numpy, arrays))
    outcome = contest(case, arrays, ours, compiled=compiled)
    for name, reason in outcome.left_out.items():
        print(f"{case.name}: {name} is left out: {reason}", file=sys.stderr)
    mine, theirs, peer = outcome.ours, outcome.theirs, outcome.peer
    return {
        "name": case.name,
        "family": case.family,
        "seconds": mine,
        "peer": peer,
        "peer_seconds": theirs[peer],
        "ratios": {interface: theirs[peer] / seconds for interface, seconds in mine.items()},
        "first_call": outcome.first_call,
        "result_bytes": ours["numpy"]().nbytes,
        "peak_bytes": peak_bytes(ours["numpy"]),
        "numpy_peak_bytes": peak_bytes(next(peers.LIBRARIES["numpy"](case, arrays))[1]),
    }


def ratios_text(ratios):
    return "".join(f"{ratio:7.2f}x" for ratio in ratios).ljust(16)


def print_row(row):
    megabytes = "".join(
        f"{row[key] / 1e6:8.1f}" for key in ("result_bytes", "peak_bytes", "numpy_peak_bytes")
    )
    print(
        f"{row['name']:33}{row['seconds']['numpy'] * 1e3:8.3f}{row['peer_seconds'] * 1e3:9.3f} "
        f"{row['peer'].split(',')[0]:14}{ratios_text(row['ratios'].values())}"
        f"{row['first_call']:8.2f}{megabytes}",
        flush=True,
    )


def print_summary(rows):
    groups = {}
    for row in rows:
        groups.setdefault(row["family"], []).append(row)
    if {"fem", "small_batched"} <= groups.keys():
        groups["fem and small_batched"] = groups["fem"] + groups["small_batched"]
    print(f"\n{'':24}{'geometric mean':>16}{'worst':>16}")
    for name, group in (groups | {"all": rows}).items():
        columns = list(zip(*(row["ratios"].values() for row in group), strict=True))
        means, worst = map(statistics.geometric_mean, columns), map(min, columns)
        print(f"{name:24}{ratios_text(means)}{ratios_text(worst)}")
    print(f"\nmedian first call: {statistics.median(row['first_call'] for row in rows):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="families, or parts of case names (default: all)")
    parser.add_argument("--perturb", type=int, metavar="SEED", help="change the sizes")
    parser.add_argument(
        "--random", type=int, metavar="SEED", help="100 random contractions instead"
    )
    parser.add_argument("--torch-compile", action="store_true", help="race torch.compile too")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    chosen = cases.load(options.names, options.perturb)
    chosen = chosen if options.random is None else unseen.draw(options.random, 100)

    print(f"{ef.get_num_threads()} threads. Ratios are the fastest peer's time over ours.\n")
    print(f"{'':33}{'time, ms':>17}{'':15}{'ratio through':>16}{'first':>8}{'peak memory, MB':>24}")
    print(
        f"{'case':33}{'ours':>8}{'peer':>9} {'fastest peer':14}{'NumPy':>8}{'torch':>8}"
        f"{'call, s':>8}{'result':>8}{'ours':>8}{'NumPy':>8}"
    )
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        # An empty cache, so that first calls really compile.
        os.environ["EINFUSE_CACHE_DIR"] = folder
        for case in chosen:
            rows.append(measure(case, options.torch_compile))
            print_row(rows[-1])
    print_summary(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
