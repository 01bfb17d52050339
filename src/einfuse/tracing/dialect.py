"""What tracing needs to know of an array library. The others' dialects are loaded by name."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np

from einfuse import dtypes
from einfuse.caches import budgeted
from einfuse.execute import constants
from einfuse.execute.frameworks import Framework
from einfuse.lazy import load
from einfuse.memory import layouts
from einfuse.memory.borrow import MAX_KNOWN_TYPES
from einfuse.ops.table import Operation, spellings
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.standins import stand_in_class
from einfuse.tracing.values import Form, StandIn, form_of

if TYPE_CHECKING:
    from einfuse.tracing.reach import Reach


_DIALECTS = {
    ("numpy", "ndarray"): "einfuse.frameworks.numpy",
    ("numpy", "generic"): "einfuse.frameworks.numpy",
    ("torch", "Tensor"): "einfuse.frameworks.torch.dialect",
    ("jax", "Array"): "einfuse.frameworks.jax.dialect",
    ("cupy", "ndarray"): "einfuse.frameworks.cupy.dialect",
    ("einfuse", "Tensor"): "einfuse.tensor.dialect",
}
"""For the module and name of an array class, the module that defines its `DIALECT`."""
_EXPORTS = ("__dlpack__", "__arrow_c_array__", "__cuda_array_interface__")


class Answer(NamedTuple):
    """What a library gave for a call."""

    form: Form | None
    relation: Literal["first", "view"] | None
    """Whether it is the first operand itself, or a view of any."""


@dataclass
class Scope:
    """A library's state during one trace."""

    trace: Any = field(repr=False)
    is_modal: ClassVar[bool] = False
    """Whether it has any of the three contexts below."""

    def __post_init__(self) -> None:
        """Notes the state that the body starts in."""

    def mode(self) -> Hashable:
        """Whatever, beyond its operands, decides an operation's outcome now. None leaves it to the library."""
        return True

    def admit(self, reach: Reach) -> bool:
        """Whether the body can be given stand-ins for this library's arrays, going by what it can reach."""
        return True

    def shows_values(self) -> bool:
        """Whether Python may branch on what a kernel gives."""
        return True

    def may_wrap(self) -> bool:
        """Whether an array that the library has just made can have a stand-in."""
        return True

    def running(self) -> AbstractContextManager[object]:
        """Surrounds the body."""
        return nullcontext()

    def flushing(self) -> AbstractContextManager[object]:
        """Undoes any change of mode that the body has made since the work was recorded."""
        return nullcontext()

    def aside(self) -> AbstractContextManager[object]:
        """Surrounds a call of the library's own."""
        return nullcontext()

    def note_launch(self, operands: Sequence[Any], result: Any) -> None:
        """Told of each result of a kernel that needs a gradient."""

    def spare(self, array: Any) -> None:
        """An array is about to be written, so copy it for any kernel that saved it for a gradient."""


class Dialect:
    prefix: ClassVar[str]
    """Its name in the table's spellings."""
    framework: Framework
    module: ModuleType | None = None
    scope: ClassVar[type[Scope]] = Scope
    is_mutable = True
    has_arithmetic = True
    operators_are_ours = False
    has_known_views = True
    """Whether it makes a view just where NumPy would."""
    zeroes_overwritten = False
    """Whether an array that an assignment wholly overwrites has a gradient of zero, and not none."""
    allows_overlap = True
    """Whether a write may read other elements of the memory that it writes, and finds them as they were."""
    atoms: ClassVar[tuple[type, ...]] = ()
    """Types of results that lead to no array's memory."""
    described: ClassVar[frozenset[str]] = frozenset(
        ["shape", "ndim", "size", "dtype", "itemsize", "nbytes", "device", "__len__"]
    )
    """Attributes that a blank array can answer."""
    attributes: ClassVar[frozenset[str]] = frozenset()
    """Those that are not methods, where their class does not show it."""

    def form(self, array: Any) -> Form | None:
        """None for an array that must stay with its library."""
        raise NotImplementedError

    def array(self, values: np.ndarray[Any, Any], form: Form) -> Any:
        """Some host values, with their strides, as an array of a form's kind and device."""
        raise NotImplementedError

    def blank(self, form: Form) -> Any:
        return self.array(np.broadcast_to(np.zeros((), form.input.dtype.numpy), form.shape), form)

    def miniature(self, form: Form) -> Any:
        """An array that the library treats as it would one of this form, with axes of 3 at the most."""
        # A cross product needs its three.
        shape = tuple([extent if extent <= 3 else 2 for extent in form.shape])
        dtype, _, dense = layouts.dense(form.input.dtype, shape, form.axis_order)
        moves = zip(dense, form.strides, shape, strict=True)
        strides = [step if own or extent < 2 else 0 for step, own, extent in moves]
        memory = np.ones(shape, dtype.numpy)
        return self.array(np.ndarray(shape, dtype.numpy, memory, strides=strides), form)

    def address(self, array: Any) -> int | None:
        """That of its first element, or None if its memory cannot be seen."""
        raise NotImplementedError

    def owner(self, array: Any) -> object:
        """What lives for as long as any view of its memory does."""
        return array

    def copy(self, array: Any) -> Any:
        """With its gradient, and the order of its axes."""
        return array.copy(order="K")

    def permuted(self, array: Any, axes: Sequence[int]) -> Any:
        return array.transpose(axes)

    def adopt(self, result: Any, form: Form) -> Any:
        """What a kernel gave, as the library would have given it."""
        return result

    def of_ours(self) -> Dialect:
        """That of the results which einfuse's own functions give for its arrays."""
        return self

    def kind_of_ours(self, rank: int, dtype: dtypes.DType) -> type:
        raise NotImplementedError

    def ask(self, call: Callable[..., Any], forms: Sequence[Form], *, whole: bool) -> Answer:
        """Make a call on miniatures, or if `whole` on blanks."""
        arrays = [f.dialect and (f.blank if whole else f.dialect.miniature(f)) for f in forms]
        # NumPy has only one True, whatever gave it.
        if (result := call(*arrays)) is arrays[0] and not isinstance(result, np.generic):
            return Answer(describe(result), "first")
        if (found := describe(result)) is None or found.dialect is not self:
            return Answer(found, None)
        pairs = zip(arrays, forms, strict=True)
        owners = [self.owner(x) for x, form in pairs if form.dialect is self and x is not np.True_]
        return Answer(
            found, "view" if any(self.owner(result) is owner for owner in owners) else None
        )

    def names(self, kind: type) -> Iterable[str]:
        """The attributes that its stand-ins are to have."""
        return dir(kind)

    def method_spelling(
        self, name: str, function: Callable[..., Any], *, lends: bool = False
    ) -> Spelling:
        return Spelling(
            f".{name}", function, self.methods.get(name), lends=lends, keywords=self.keywords
        )

    def recording(self, is_on: bool) -> AbstractContextManager[object]:
        """Turns the recording of gradients on or off."""
        return nullcontext()

    def base_class(self, kind: type) -> type:
        """What the stand-ins for a kind of array derive from."""
        return object

    def members(self, kind: type) -> dict[str, Any]:
        """Its stand-ins' part in its library's protocols, and whatever else they do their own way."""
        return {}

    def allocator(self, form: Form) -> Callable[[], Any]:
        """Makes a stand-in, with nothing of ours set."""
        return stand_in_class(self, form.kind)

    def is_unshared(self, stand_in: StandIn) -> bool:
        """Whether a real stand-in is the only way to its array's memory."""
        return False

    def is_abstract(self, array: Any) -> bool:
        """Whether a transformation is following it, and so whatever comes from a kernel that reads it."""
        return False

    def is_constant(self, array: Any) -> bool:
        """Whether nothing can write to its memory."""
        return not self.is_mutable

    keywords: ClassVar[dict[str, str]] = {}
    """The table's names for its keywords, where those differ."""

    @cached_property
    def functions(self) -> dict[Any, Spelling]:
        return {spelling.function: spelling for spelling in self._functions()}

    def _functions(self) -> Iterator[Spelling]:
        for name, operation in spellings(self.prefix):
            if self.module and name[0] != ".":
                try:
                    function = attrgetter(name)(self.module)
                except AttributeError:
                    continue
                yield Spelling(
                    f"{self.module.__name__}.{name}", function, operation, keywords=self.keywords
                )

    @cached_property
    def methods(self) -> dict[str, Operation]:
        return {name[1:]: entry for name, entry in spellings(self.prefix) if name[0] == "."}

    def spelling(self, function: Any, name: str = "") -> Spelling:
        if found := self.functions.get(function):
            return found
        owner = getattr(function, "__module__", None) or self.prefix
        return Spelling(name or f"{owner}.{getattr(function, '__name__', function)}", function)


dialects: dict[type, Dialect | None] = dict.fromkeys(
    [*constants.TYPES, str, list, tuple, dict, type(None)]
)
"""For each type that has been seen."""


def dialect_of(item: object) -> Dialect | None:
    """None for anything that is not an array."""
    if (kind := type(item)) in dialects:
        return dialects[kind]
    found = None
    if issubclass(kind, StandIn):
        return None
    for (module, name), home in _DIALECTS.items():
        # An array cannot exist unless its library has been imported, so this imports none.
        if isinstance(item, getattr(sys.modules.get(module), name, ())):
            found = load(home).DIALECT
            break
    else:
        if any(hasattr(kind, name) for name in _EXPORTS):
            found = load("einfuse.frameworks.standard").dialect_for(item)
    if len(dialects) < 4 * MAX_KNOWN_TYPES:
        dialects[kind] = found
    return found


def describe(item: object) -> Form | None:
    """The form of an array that can be traced."""
    dialect = dialect_of(item)
    return dialect.form(item) if dialect else None


@budgeted(256)
def constant_form(kind: type, described: Any, shape: tuple[int, ...]) -> Form:
    return form_of(None, kind, described, shape, (0,) * len(shape), "", False)


def host_dtype(dtype: np.dtype[Any]) -> dtypes.DType | None:
    """Ours for a type of NumPy's, if our kernels treat it as NumPy does."""
    is_plain = dtype.isnative and dtype.metadata is None
    return dtypes.BY_NAME.get(dtypes.numpy_name(dtype)) if is_plain else None
