"""A contraction with its sizes and its type, and random operands for it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einfuse import dtypes
from einfuse.errors import ArgumentError, NotationError
from einfuse.execute.binding import require_memory
from einfuse.program.notation import ELLIPSIS, MAX_RANK, parse_string

type Array = NDArray[Any]

_SIZE = re.compile(r"\d{1,3}(,\d{3}){1,8}|\d[\d_]{0,24}|\d{1,9}(\.\d{1,9})?[eE]\+?\d\d?", re.ASCII)
"""A point needs an exponent and a comma needs three digits, so that neither can be misread."""


@dataclass(frozen=True)
class Case:
    subscripts: str
    """With its output written out."""
    sizes: dict[str, int]
    dtype: str

    @staticmethod
    def read(subscripts: str, words: Sequence[str], dtype: str) -> Case:
        """From a command line, whose words are such as `n=1e5` and `i,j=4`."""
        terms, output = parse_string(subscripts)
        if any(ELLIPSIS in term or len(term) > MAX_RANK for term in terms):
            raise NotationError(f"give each axis a label, with no '...' and at most {MAX_RANK}")
        labels = dict.fromkeys(label for term in terms for label in term)
        sizes: dict[str, int] = {}
        text = re.sub(r"\s*=\s*", "=", " ".join(words))
        for word in re.sub(r"(?<=\d),(?=\D)", " ", text).split():
            names, _, number = word.rstrip(",").partition("=")
            size, rest = divmod(
                Fraction(re.sub("[_,]", "", number) if _SIZE.fullmatch(number) else 0), 1
            )
            if not size or rest or not names.strip(","):
                raise ArgumentError(
                    f"{word!r} is not a label and a positive whole size, as in n=100"
                )
            for label in names.replace(",", ""):
                if label not in labels:
                    raise ArgumentError(f"{word!r} gives a size to {label!r}, which no operand has")
                if sizes.setdefault(label, size) != size:
                    raise ArgumentError(f"label {label!r} is given two sizes")
        if missing := [label for label in labels if label not in sizes]:
            raise ArgumentError(
                f"no size is given for {', '.join(missing)}; add {missing[0]}=100, say"
            )
        written = ",".join(map("".join, terms)) + "->" + "".join(output).replace(ELLIPSIS, "")
        if not dtype.isidentifier():
            raise ArgumentError(f"--dtype takes a name such as float32, not {dtype!r}")
        case = Case(written, sizes, dtypes.parse(dtype).name)
        size = dtypes.BY_NAME[case.dtype].size
        shapes = [*case.shapes, [sizes[label] for label in case.output]]
        require_memory(size * sum(map(prod, shapes)), "holding the operands and the result")
        return case

    @property
    def terms(self) -> list[str]:
        return self.subscripts.split("->")[0].split(",")

    @property
    def output(self) -> str:
        return self.subscripts.split("->")[1]

    @property
    def shapes(self) -> list[list[int]]:
        return [[self.sizes[label] for label in term] for term in self.terms]

    def operands(self) -> list[Array]:
        generator, dtype = np.random.default_rng(0), dtypes.BY_NAME[self.dtype]

        def draw(shape: list[int]) -> Array:
            if not dtype.is_inexact:
                return generator.integers(0, 3, shape).astype(dtype.numpy)
            values: Array = generator.standard_normal(shape)
            if dtype.kind == "complex":
                values = values + 1j * generator.standard_normal(shape)
            return np.asarray(values).astype(dtype.numpy)

        return list(map(draw, self.shapes))
