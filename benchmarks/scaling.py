"""Makes each contraction ten times as large, and compares its time and memory with its work."""

import argparse
from dataclasses import replace
from functools import partial
from math import prod

import opt_einsum

import einfuse as ef
from benchmarks import cases
from benchmarks.einsum import peak_bytes
from einfuse.cli import timing

FACTOR = 10


def measure(case):
    """Seconds, bytes held at once, flops, and bytes of operands and result."""
    arrays = case.operands()
    call = partial(ef.einsum, case.subscripts, *arrays)
    size = sum(array.nbytes for array in (*arrays, call()))
    _, plan = opt_einsum.contract_path(case.subscripts, *arrays, optimize="dp")
    return timing.median_seconds(call), peak_bytes(call), float(plan.opt_cost), size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="families, or parts of case names (default: all)")
    print(f"{'growth of':33}{'time':>8}{'memory':>8}{'flops':>8}{'data':>8}")
    for case in cases.load(parser.parse_args().names):
        longest = max(case.output or case.sizes, key=case.sizes.get)
        larger = replace(case, sizes=case.sizes | {longest: FACTOR * case.sizes[longest]})
        if sum(map(prod, larger.shapes)) < 1 << 27:
            pairs = zip(measure(case), measure(larger), strict=True)
            print(
                f"{case.name:33}" + "".join(f"{new / old:8.1f}" for old, new in pairs), flush=True
            )


if __name__ == "__main__":
    main()
