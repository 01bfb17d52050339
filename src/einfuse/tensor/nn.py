"""Just enough to hold parameters, and to load them from other libraries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from einfuse import dtypes
from einfuse.errors import ArgumentError, DTypeError, EinfuseError, ShapeError
from einfuse.ops.contractions import linear, tensordot
from einfuse.tensor.creation import asarray
from einfuse.tensor.tensor import Tensor


class Parameter(Tensor):
    """A variable that a Module lists. It shares a Tensor's memory, and copies anything else."""

    def __init__(self, data: Any, dtype: Any = None) -> None:
        self._view = asarray(data, dtype, copy=None if isinstance(data, Tensor) else True)._view
        self._as_variable()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Parameter, (self.detach(),)


class LoadedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Finds parameters and other modules in its attributes, and in lists, tuples and dicts of them."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        # Otherwise the name would quietly stop being trained.
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise ArgumentError(f"{name} is a Parameter; assign another, or write to it with copy_")
        super().__setattr__(name, value)

    def state_dict(self) -> dict[str, Tensor]:
        """Each parameter's values, not copied, by dotted name."""
        return {name: parameter.detach() for name, parameter in _walk(self, "", ())}

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each parameter once, under the first name that it has."""
        first = {parameter: name for name, parameter in reversed(list(_walk(self, "", ())))}
        return [
            (name, parameter) for name, parameter in _walk(self, "", ()) if first[parameter] == name
        ]

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def load_state_dict(
        self,
        state: Mapping[str, Any] | Iterable[tuple[str, Any]],
        strict: bool = True,
        copy: bool = True,
    ) -> LoadedKeys:
        """Set the parameters from arrays of any kind. If it raises, none has changed.

        Args:
            state: Arrays by name, such as a torch module's `state_dict()` or `named_parameters()`.
            strict: Whether a missing or an unexpected name is an error.
            copy: False shares the arrays' memory, so that training here changes them too.
        """
        own, given = dict(_walk(self, "", ())), dict(state)
        reached = {own[name] for name in given if name in own}
        keys = LoadedKeys(
            [name for name in own if own[name] not in reached],
            [name for name in given if name not in own],
        )
        if strict and any(keys):
            raise ArgumentError(
                f"the state lacks {keys.missing_keys}, and has the unexpected {keys.unexpected_keys}"
            )
        values = {
            own[name]: _checked(name, given[name], own[name], copy) for name in given if name in own
        }
        for parameter, value in values.items():
            # Any graph that used the old values is now out of date.
            parameter._view.storage.writes += 1
            parameter._view = value._view
            parameter._as_variable()
        return keys


def _checked(name: str, source: Any, parameter: Parameter, copy: bool) -> Tensor:
    try:
        value = asarray(source, copy=None if copy else False).detach()
        if value.shape != parameter.shape:
            raise ShapeError(
                f"its shape is {value.shape}, and the parameter's is {parameter.shape}"
            )
        if not dtypes.can_cast(value._view.dtype, parameter._view.dtype, "same_kind"):
            raise DTypeError(f"its type is {value.dtype}, and the parameter's is {parameter.dtype}")
        return asarray(value, parameter.dtype, parameter.device, copy)
    except EinfuseError as error:
        raise type(error)(f"cannot load {name!r}: {error}") from None


def _walk(item: Any, name: str, within: tuple[int, ...]) -> Iterator[tuple[str, Parameter]]:
    if isinstance(item, Parameter):
        yield name, item
    elif isinstance(item, Module | dict | list | tuple) and id(item) not in within:
        children = (
            vars(item)
            if isinstance(item, Module)
            else item
            if isinstance(item, dict)
            else dict(enumerate(item))
        )
        for key, child in children.items():
            yield from _walk(child, f"{name}.{key}" if name else str(key), (*within, id(item)))


class Linear(Module):
    """`x @ weight.T + bias`, with torch's shapes and initial spread. It is float32 unless told."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, dtype: Any = "float32"
    ) -> None:
        bound = 1 / sqrt(max(in_features, 1))
        # NumPy's global generator, so that `numpy.random.seed` makes a run repeatable.
        self.weight = Parameter(
            np.random.uniform(-bound, bound, (out_features, in_features)), dtype
        )
        self.bias = (
            Parameter(np.random.uniform(-bound, bound, out_features), dtype) if bias else None
        )

    def forward(self, x: Any) -> Any:
        if self.bias is None:
            return tensordot(x, self.weight, (-1, -1))
        return linear(x, self.weight, self.bias)
