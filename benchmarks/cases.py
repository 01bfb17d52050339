"""The contractions that are timed. Each names the public code or report that it comes from."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

STRUCTURAL_EXTENT = 16
"""Extents up to this come from the mathematics (3 dimensions, 2 spins), and are moved by 1 at most."""


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    subscripts: str
    sizes: dict
    dtype: str
    source: str = ""

    @property
    def terms(self):
        return self.subscripts.split("->")[0].split(",")

    def operands(self):
        generator = np.random.default_rng(0)

        def draw(term):
            shape = [self.sizes[label] for label in term]
            values = generator.standard_normal(shape)
            if "complex" in self.dtype:
                values = values + 1j * generator.standard_normal(shape)
            return values.astype(self.dtype)

        return [draw(term) for term in self.terms]

    def perturbed(self, seed):
        """The same expression at other sizes. Labels that were equally long still are."""
        generator = random.Random(f"{seed} {self.name}")
        extents = list(self.sizes.values())

        def move(extent):
            if extent > STRUCTURAL_EXTENT:
                return round(extent * generator.uniform(0.75, 1.25))
            # Moving an extent that many labels share would change the size many times over.
            if extent < 3 or extents.count(extent) > 6:
                return extent
            return extent + generator.choice((-1, 0, 1))

        moved = {extent: move(extent) for extent in sorted(set(extents))}
        return replace(self, sizes={label: moved[n] for label, n in self.sizes.items()})


def load(names=(), seed=None):
    """The cases whose family or name contains one of `names`; by default all."""
    rows = json.loads(Path(__file__).with_name("workloads.json").read_text())
    cases = [Case(**row) for row in rows]
    for name in names:
        if not any(_matches(case, name) for case in cases):
            raise SystemExit(f"no family or case matches {name!r}")
    cases = [case for case in cases if not names or any(_matches(case, name) for name in names)]
    return cases if seed is None else [case.perturbed(seed) for case in cases]


def _matches(case, name):
    return name in case.family or name in case.name
