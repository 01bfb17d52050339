"""The contractions that are timed. Each names the public code or report that it comes from."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

from einfuse.cli.case import Case as Contraction

STRUCTURAL_EXTENT = 16
"""Extents up to this come from the mathematics (3 dimensions, 2 spins), and are moved by 1 at most."""


@dataclass(frozen=True)
class Case(Contraction):
    name: str
    family: str
    source: str = ""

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
