"""Seeded random contractions, so that speed can be measured on what nobody has tuned for."""

import random
from math import log2, prod

import numpy as np
import opt_einsum

from benchmarks.cases import Case

TYPES = ["float64"] * 9 + ["float32"] * 9 + ["complex64", "complex128"]
OPERANDS = [1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 5]
FLOPS_PER_BYTE = 4
"""A size counts bytes, and flops at this rate."""
SMALLEST, LARGEST = 1e6, 1.5e8


def draw(seed, count):
    return [_case(random.Random(f"{seed} {n}"), n) for n in range(count)]


def _case(generator, number):
    while True:
        terms, output = _expression(generator)
        subscripts, dtype = f"{','.join(terms)}->{output}", generator.choice(TYPES)
        wanted = SMALLEST * (LARGEST / SMALLEST) ** generator.random()
        if sizes := _sizes(generator, subscripts, np.dtype(dtype).itemsize, wanted):
            family = ("random, one operand", "random, two", "random, more")[min(len(terms), 3) - 1]
            return Case(subscripts, sizes, dtype, f"{number} {subscripts}", family)


def _expression(generator):
    """Each label is in one to three operands, or in all. One that is in only one is seldom summed."""
    count = generator.choice(OPERANDS)
    terms, output = [[] for _ in range(count)], []
    for label in "abcdefghij"[: generator.randint(2, count + 4)]:
        holders = generator.sample(terms, min(generator.choice([1, 1, 2, 2, 2, 3, count]), count))
        for term in holders:
            term.append(label)
        if generator.random() < (0.6 if count == 1 else 0.9 if len(holders) == 1 else 0.3):
            output.append(label)
    for labels in (*terms, output):
        if generator.random() < 0.5:
            generator.shuffle(labels)
    if not all(terms) or terms == [output]:
        return _expression(generator)
    return ["".join(term) for term in terms], "".join(output)


def _sizes(generator, subscripts, element, wanted):
    """Some labels are short. The others grow together, until the contraction is of the size wanted."""
    labels = sorted(set(filter(str.isalpha, subscripts)))
    short = {n: generator.randint(2, 9) for n in labels if generator.random() < 0.45}
    weights = {n: 2 ** generator.uniform(0, 3) for n in labels if n not in short}
    # Powers of two are common, and are hard on caches.
    settle = (lambda size: 2 ** round(log2(size))) if generator.random() < 0.3 else round
    for step in range(4, 80) if weights else ():
        sizes = short | {label: settle(weight * 1.2**step) for label, weight in weights.items()}
        shapes = [[sizes[n] for n in term] for term in subscripts.replace("->", ",").split(",")]
        _, plan = opt_einsum.contract_path(subscripts, *shapes[:-1], shapes=True, optimize="dp")
        size = element * (sum(map(prod, shapes)) + float(plan.opt_cost) / (8 * FLOPS_PER_BYTE))
        if size >= wanted:
            return sizes if size < 3 * wanted else None
    return None
