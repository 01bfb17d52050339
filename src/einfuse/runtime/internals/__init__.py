"""Every name of another library's that it does not promise to keep: one module for each library.

Each comes with a slower, public way to the same answer, or else raises a clear error once it is needed.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NoReturn

from einfuse.errors import CompatibilityError
from einfuse.lazy import load


class Library:
    def __init__(self, name: str) -> None:
        self.name = name
        self.found: dict[str, bool] = {}
        """Each path that has been asked for, and whether it was there."""

    def find(self, path: str, otherwise: Any = None) -> Any:
        """What a path such as `"torch._C:_is_tracing"` names."""
        module, _, attribute = path.partition(":")
        try:
            item = attrgetter(attribute)(load(module))
        except (ImportError, AttributeError):
            item = None
        self.found[path] = item is not None
        if item is not None:
            return item
        return self.refusal(path) if otherwise is None else otherwise

    def require(self, path: str) -> Any:
        """As `find`, for one that is needed at once."""
        item = self.find(path)
        return item if self.found[path] else item()

    def refusal(self, path: str) -> Callable[..., NoReturn]:
        def refuse(*_: object, **__: object) -> NoReturn:
            raise CompatibilityError(
                f"this needs {path.replace(':', '.')}, which {self.name} "
                f"{load(self.name).__version__} does not have; update einfuse, or use another "
                f"release of {self.name}"
            )

        return refuse
