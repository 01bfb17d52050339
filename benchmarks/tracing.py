"""Times what `fuse` itself costs: for an operation, a tiny call, a write and a first call."""

import os
import time
import timeit
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

import einfuse as ef

STEPS = {
    "x + y": lambda x, y, lib: x + y,
    "x * 0.5": lambda x, y, lib: x * 0.5,
    "tanh(x)": lambda x, y, lib: lib.tanh(x),
    "x @ y": lambda x, y, lib: x @ y,
    "x - x.sum(0)": lambda x, y, lib: x - x.sum(0),
    "x.T[::1] * y": lambda x, y, lib: x.T[::1] * y,
}


def microseconds(call):
    call()
    call()
    count = max(int(0.01 / min(timeit.repeat(call, number=1, repeat=3))), 1)
    return min(timeit.repeat(call, number=count, repeat=15)) / count * 1e6


def repeated(step, count, lib):
    def body(x, y):
        for _ in range(count):
            x = step(x, y, lib)
        return x

    return body


def each_operation(lib, matrices):
    """The difference between a longer body and a shorter, which leaves out what each call costs once."""
    for name, step in STEPS.items():
        counts = (2, 10) if "@" in name else (4, 24)
        short, long = (repeated(step, count, lib) for count in counts)
        with patch.dict(os.environ, EINFUSE_ALWAYS_TRACE="1"):
            ours = [microseconds(partial(ef.fuse(body), *matrices)) for body in (short, long)]
        plain = [microseconds(partial(body, *matrices)) for body in (short, long)]
        mine, theirs = ((b - a) / (counts[1] - counts[0]) for a, b in (ours, plain))
        print(
            f"  {name:16}{mine:6.2f} µs, {mine / theirs:4.1f} times {lib.__name__}'s {theirs:.2f}"
        )
    print(f"  and once a call {ours[0] - counts[0] * mine:6.1f} µs")


def compare(name, function, *arguments):
    ours, plain = (microseconds(partial(f, *arguments)) for f in (ef.fuse(function), function))
    print(f"  {name:34}{ours:6.2f} µs, {ours / plain:4.1f} times the plain {plain:.2f}")


def write_row(table, row, position):
    table[position] = row


def write_elements(x):
    out = ef.zeros((len(x), 10, 10))
    for i in range(10):
        for j in range(10):
            out[:, i, j] = x[:, i] * x[:, j] + i
    return out


def chain(x):
    for _ in range(1000):
        x = np.sin(x) + 0.5
    return x


def recurrence(inputs, weights):
    state = inputs[0] * 0
    for row in inputs:
        state = np.tanh(state @ weights + row)
    return state


def first_calls():
    """Run it with an empty EINFUSE_CACHE_DIR."""
    for name, function, *shapes in [
        ("100 writes of a column", write_elements, (10_000, 10)),
        ("a chain of 2,000 operations", chain, (10_000,)),
        ("50 steps of a recurrence", recurrence, (50, 256, 64), (64, 64)),
    ]:
        arrays, before, start = list(map(np.ones, shapes)), ef.cache_stats(), time.perf_counter()
        ef.fuse(function)(*arrays)
        seconds, kernels = time.perf_counter() - start, ef.cache_stats().compiled - before.compiled
        print(f"  {name:34}{seconds:6.2f} s, {kernels} kernels")


def main():
    matrices = np.random.default_rng(0).random((2, 4, 4)) / 4
    for lib, arrays in ((np, list(matrices)), (torch, list(map(torch.from_numpy, matrices)))):
        print(f"tracing an operation of {lib.__name__}")
        each_operation(lib, arrays)
    print("calls with default settings")
    for size in (3, 1000):
        x, y = np.ones((2, size))
        compare(f"1 operation on {size} elements", lambda x, y: x + y, x, y)
        compare(f"4 operations on {size} elements", lambda x, y: np.exp(-x * y) + 1, x, y)
    compare("4 operations on torch", lambda x, y: torch.exp(-x * y) + 1, *torch.ones(2, 3))
    compare("writing a row of a table", write_row, np.zeros((20_000, 512)), np.ones(512), 3)
    print("first calls")
    first_calls()


if __name__ == "__main__":
    main()
