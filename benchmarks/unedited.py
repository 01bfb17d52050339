"""Races `fuse` on the everyday programs against NumPy, and other compilers on the same text."""

import argparse
import time
import warnings
from functools import partial
from importlib import import_module
from statistics import geometric_mean, median
from types import FunctionType

import jax
import numpy as np
import torch

import einfuse as ef
from benchmarks import everyday, ports
from einfuse.cli import timing


def with_jax(function, arguments):
    names = function.__globals__ | {"np": jax.numpy}
    jitted = getattr(ports, function.__name__, jax.jit(FunctionType(function.__code__, names)))
    values = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in arguments]
    return lambda: jax.block_until_ready(jitted(*values))


def with_torch(function, arguments):
    torch.compiler.reset()
    return partial(torch.compile(function, dynamic=False), *arguments)


def with_numba(function, arguments):
    return partial(import_module("numba").njit(function, parallel=True), *arguments)


def with_loops(function, arguments):
    return partial(getattr(import_module("benchmarks.loops"), function.__name__), *arguments)


PEERS = {"jax": with_jax, "torch.compile": with_torch, "numba": with_numba, "loops": with_loops}


def race(function, arguments, peers):
    """Our first call's seconds, our warm call's, and those of each peer that takes it and is right."""
    ours, start = partial(ef.fuse(function), *arguments), time.perf_counter()
    found = ours()
    first_call, expected = time.perf_counter() - start, function(*arguments)
    everyday.check(found, expected)
    rivals = {"numpy": partial(function, *arguments)}
    for name in peers:
        try:
            with warnings.catch_warnings(action="ignore"):
                everyday.check((call := PEERS[name](function, arguments))(), expected)
        except Exception:
            continue
        rivals[name] = call
    mine, theirs = timing.race({"einfuse": ours}, rivals)
    return first_call, mine["einfuse"], theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(everyday.PROGRAMS))
    parser.add_argument("--work", type=float, default=1, help="as a multiple of the usual")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["jax", "torch.compile"])
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    columns, rows = ["numpy", *options.peers], []
    print(
        f"{'ms; - is refused or wrong':26}", *[f"{x:>13}" for x in ("einfuse", *columns, "ratio")]
    )
    for name in options.names:
        function, make = everyday.PROGRAMS[name]
        arguments = make(np.random.default_rng(0), options.work)
        first_call, ours, theirs = race(function, arguments, options.peers)
        # Loops written by hand are a floor, and no peer.
        ratio = min(seconds for peer, seconds in theirs.items() if peer != "loops") / ours
        rows.append((ratio, theirs["numpy"] / ours, first_call))
        cells = [f"{theirs[x] * 1e3:13.3f}" if x in theirs else f"{'-':>13}" for x in columns]
        print(f"{name:26} {ours * 1e3:13.3f}", *cells, f"{ratio:13.2f}", flush=True)
    *ratios, firsts = zip(*rows, strict=True)
    for against, own in zip(("the fastest peer", "NumPy"), ratios, strict=True):
        print(f"against {against}: {geometric_mean(own):.2f}, and at worst {min(own):.2f}")
    print(f"first calls: {median(firsts):.2f} s, and at worst {max(firsts):.2f}")


if __name__ == "__main__":
    main()
