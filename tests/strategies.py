"""Random contractions."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from hypothesis import strategies as st

from einfuse import dtypes
from einfuse.planning.cpu.schedules import SCHEDULES
from einfuse.planning.target import TARGETS
from tests.support import LAYOUTS, cramped, laid_out, random_values, shaped_like

COMMON_TYPES = ["float32", "float64"] * 4 + ["complex64", "complex128"] + list(dtypes.BY_NAME)
INEXACT = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
EXTENTS = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 24, 33, 64, 70, 131, 600]
LARGEST_LOOP = 400_000

_targets = st.sampled_from(list(TARGETS)).map(shaped_like)
machines = st.tuples(_targets | _targets.map(cramped), st.sampled_from([None, *SCHEDULES]))
"""A target that runs here, and a schedule to force."""


@dataclass
class Contraction:
    subscripts: str
    shapes: list
    types: list
    layouts: list
    seed: int

    def operands(self):
        generator = np.random.default_rng(self.seed)
        return [
            laid_out(generator, random_values(generator, shape, dtype), layout)
            for shape, dtype, layout in zip(self.shapes, self.types, self.layouts, strict=True)
        ]


def random_contraction(seed, types=COMMON_TYPES, layouts=LAYOUTS, largest=LARGEST_LOOP):
    """Drawn from one seed, because Hypothesis's own draws favour the trivial."""
    generator = np.random.default_rng(seed)

    def pick(options):
        return options[generator.integers(len(options))]

    labels = list("abcdefg"[: pick([1, 2, 3, 3, 4, 4, 5, 5, 6, 7])])
    sizes = {label: pick(EXTENTS) for label in labels}
    while prod(sizes.values()) > largest:
        label = pick(labels)
        sizes[label] = max(sizes[label] // 2, 1)
    if generator.random() < 0.02:
        sizes[pick(labels)] = 0

    terms, shapes = [], []
    for _ in range(pick([1, 2, 2, 2, 3, 3, 4, 5])):
        term = [label for label in generator.permutation(labels) if generator.random() < 0.6]
        if (
            term
            and generator.random() < 0.08
            and prod(sizes[n] for n in term) * sizes[term[0]] < largest
        ):
            term.insert(generator.integers(len(term) + 1), term[0])
        own = {label: 1 if generator.random() < 0.04 else sizes[label] for label in term}
        terms.append("".join(term))
        shapes.append(tuple(own[label] for label in term))
    output = [
        n
        for n in generator.permutation(labels)
        if n in "".join(terms) and generator.random() < 0.55
    ]

    dtype, mixed, plain = pick(types), generator.random() < 0.15, generator.random() < 0.5
    return Contraction(
        f"{','.join(terms)}->{''.join(output)}",
        shapes,
        [pick(types) if mixed else dtype for _ in terms],
        ["C" if plain else pick(layouts) for _ in terms],
        seed,
    )


def contractions(**options):
    return st.integers(0, 2**32).map(lambda seed: random_contraction(seed, **options))


def _batched(case):
    inputs, output = case.subscripts.split("->")
    subscripts = ",".join(f"z{term}" for term in inputs.split(",")) + f"->z{output}"
    return replace(case, subscripts=subscripts, shapes=[(70, *shape) for shape in case.shapes])


def batches_of_small_problems(**options):
    return contractions(largest=24, **options).map(_batched)


def matrix_products(layouts):
    def draw(seed):
        generator = np.random.default_rng(seed)
        sizes = dict(zip("bijkl", generator.choice(EXTENTS[1:14], 5).tolist(), strict=True))
        kinds = [
            ("ik", "kj", "ij"),
            ("bik", "bkj", "bij"),
            ("ikl", "klj", "ij"),
            ("ilk", "kj", "ilj"),
        ]
        *terms, output = ("".join(generator.permutation(list(term))) for term in kinds[seed % 4])
        shapes = [tuple(sizes[label] for label in term) for term in terms]
        types = [str(generator.choice(INEXACT))] * 2
        return Contraction(
            f"{','.join(terms)}->{output}",
            shapes,
            types,
            generator.choice([x for x in layouts if x != "broadcast"], 2).tolist(),
            seed,
        )

    return st.integers(0, 2**32).map(draw)
