"""The table of operations. Each chapter enters its own as it is imported."""

from einfuse.ops import (
    arranging,
    contractions,
    creation,
    elementwise,
    joining,
    lookups,
    matrices,
    pointwise,
    reductions,
    views,
)

__all__ = [
    "arranging",
    "contractions",
    "creation",
    "elementwise",
    "joining",
    "lookups",
    "matrices",
    "pointwise",
    "reductions",
    "views",
]
