"""The ways that a body can call for an operation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from einfuse.execute.site import Site
from einfuse.ops.table import Operation

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Spelling:
    name: str
    function: Callable[..., Any]
    """Does it on real arrays."""
    operation: Operation | None = None
    writes: bool = False
    """Whether it writes to its first argument."""
    is_ours: bool = False
    """Whether einfuse defines what it does. Otherwise the library is asked."""
    lends: bool = False
    """Whether its result leads to its argument's memory, and must be given out as it is."""
    keywords: Mapping[str, str] | None = None
    """The table's names for its keywords, where those differ."""
    translate: Callable[[tuple[Any, ...], dict[str, Any]], Arguments] | None = None
    """From its arguments to the operation's."""
    site: Site | None = field(init=False)
    """For a call with nothing but operands, if that needs no reading."""

    def __post_init__(self) -> None:
        is_direct = self.operation and not self.writes and not self.translate
        object.__setattr__(
            self, "site", self.operation.site if self.operation and is_direct else None
        )


@dataclass(frozen=True)
class Method:
    name: str

    def __call__(self, array: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, self.name)(*args, **kwargs)


@dataclass(frozen=True)
class Attribute:
    name: str

    def __call__(self, array: Any, /) -> Any:
        return getattr(array, self.name)
