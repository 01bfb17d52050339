"""Runs a function's source text plain and fused, and says how the two runs differ."""

import os
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from textwrap import indent
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch

import einfuse as ef
from einfuse.tracing import runner
from tests.fuzz.arrays import ARRAYS, Holder, helpers, memory, namespace, new, walk

ROUNDINGS = 4000
"""The generator keeps no statement that moves a value by more than so many, when each earlier value has
been moved by a few. So this bounds the effect of rounding, in units of the case's coarsest type."""
GRADIENT_ROUNDINGS = 10 * ROUNDINGS
"""A gradient is a sum of products of such values, and the generator does not measure it."""


@dataclass(frozen=True)
class Case:
    library: str
    setup: tuple[str, ...]
    """Statements that make the globals."""
    arguments: tuple[str, ...]
    """The globals that are passed, under the same names."""
    statements: tuple[str, ...]
    epsilon: float = 2.0**-52
    always_traces: bool = True
    is_impatient: bool = False
    """Whether positions are kept out of kernels, as they are once earlier calls have kept changing them."""
    transform: str = ""
    """JAX's "jit" or "grad"."""

    @property
    def definition(self):
        return f"def body({', '.join(self.arguments)}):\n" + indent(
            "\n".join(self.statements), "    "
        )

    def __str__(self):
        settings = [self.library, self.transform, "EINFUSE_ALWAYS_TRACE=1" * self.always_traces]
        settings.append("PATIENCE=0" * self.is_impatient)
        return "\n".join([f"# {' '.join(filter(None, settings))}", *self.setup, self.definition])


@cache
def compiled(source):
    return compile(source, "<case>", "exec")


@contextmanager
def quietly():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def difference(case):
    """The first one, or None."""
    always = {"EINFUSE_ALWAYS_TRACE": str(int(case.always_traces))}
    patience = (0, 0) if case.is_impatient else runner.PATIENCE
    with (
        quietly(),
        mock.patch.dict(os.environ, always),
        mock.patch.object(runner, "PATIENCE", patience),
    ):
        names = namespace(case.library)
        exec(case.definition, names)
        fused = ef.fuse(body := names["body"])
        # By default, a first call may teach the function to run plain.
        for _ in range(1 if case.always_traces else 2):
            plain = _Run(case, names, body)
            if "written(" in case.definition:
                plain.witness = _Run(case, names, body, tells=True)
            if found := next(plain.differences(_Run(case, names, fused)), None):
                return found
    return None


def shrunk(case):
    """With as few statements as still give a difference in the same respect."""

    def respect(case):
        return (difference(case) or "").partition(" of ")[0]

    wanted = respect(case)
    for n in range(1, len(case.statements))[::-1]:
        fewer = replace(case, statements=case.statements[:n] + case.statements[n + 1 :])
        if respect(fewer) == wanted:
            case = fewer
    return case


class _Run:
    """One call on new arrays, and all that can be seen afterwards."""

    def __init__(self, case, names, function, *, tells=False):
        self.case, self.error, given = case, None, {}
        exec(compiled("\n".join(case.setup)), names, given)
        names.update(
            given, **helpers(case.library, is_fused=function is not names["body"], tells=tells)
        )
        variables = {name: x for name, x in given.items() if name[0] == "m" and _is_tracked(x)}
        try:
            result = _transformed(case.transform, function, [given[x] for x in case.arguments])
        except Exception as error:
            result, self.error = None, error
        everything = {"result": result, **given}
        self.items = {path: x for name in everything for path, x in walk(everything[name], name)}
        self.variables, self.witness = variables, None
        """The witness is a plain run in which torch was told of every write."""

    def differences(self, fused):
        is_ours = (type(self.error), type(fused.error)) == (IndexError, ef.IndexingError)
        if type(self.error) is not type(fused.error) and not is_ours:
            yield f"exception of the call: {self.error!r} plain, {fused.error!r} fused"
        if list(self.items) != list(fused.items):
            yield f"structure of the containers: {self.items.keys() ^ fused.items.keys()} in one"
        for path, x in self.items.items():
            yield from self._compare(path, x, fused.items[path], ROUNDINGS)
        ours, theirs = self.relations, fused.relations
        for relation in sorted(ours ^ theirs):
            yield f"{relation}: only when {'plain' if relation in ours else 'fused'}"
        for paths in self._losses():
            yield from self._compare_gradients(fused, paths)
        if self.case.library == "torch":
            for path in self._tracked():
                # Each pass frees what it has used, which a later one may need.
                if self._fails_backward(path):
                    break
                if error := fused._fails_backward(path):
                    yield f"exception of the backward pass from {path}: {error!r} fused"

    def _compare(self, path, plain, fused, roundings):
        if type(plain) is not type(fused):
            yield f"type of {path}: {type(plain)} plain, {type(fused)} fused"
        elif isinstance(plain, (*ARRAYS, float, complex)):
            ours, theirs = _traits(plain), _traits(fused)
            for trait in ours if roundings == ROUNDINGS else ("dtype", "shape"):
                if ours[trait] != theirs[trait]:
                    yield f"{trait} of {path}: {ours[trait]} plain, {theirs[trait]} fused"
            x, y = memory(plain), memory(fused)
            if roundings != ROUNDINGS or (self.case.transform == "grad" and "result[1]" in path):
                # A derivative may be finite where the library's is not.
                y = np.where(np.isfinite(x), y, x)
            if not are_close(x, y, roundings * self.case.epsilon):
                yield f"values of {path}:\n{x!r} plain,\n{y!r} fused"
        elif isinstance(plain, int | str) and plain != fused:
            yield f"value of {path}: {plain!r} plain, {fused!r} fused"

    @property
    def relations(self):
        """Which things are the same object, and which share memory. Neither shows in what cannot change."""
        things = {
            path: x
            for path, x in self.items.items()
            if isinstance(x, (list, dict, Holder, *ARRAYS))
            and not isinstance(x, np.generic | jax.Array)
        }
        first, found = {}, set()
        for path, x in things.items():
            if first.setdefault(id(x), path) != path:
                found.add(f"identity of {first[id(x)]} and {path}")
        views = {
            path: memory(things[path])
            for path in first.values()
            if isinstance(things[path], ARRAYS)
        }
        for (one, x), (other, y) in combinations(views.items(), 2):
            if np.shares_memory(x, y):
                found.add(f"sharing of {one} and {other}")
        return found

    def _tracked(self):
        first = {id(x): path for path, x in reversed(self.items.items()) if _is_tracked(x)}
        return [path for path in self.items if path in first.values()]

    def _losses(self):
        """One array alone shows what it does not depend on."""
        tracked = [path for path in self._tracked() if path not in self.variables]
        return [tracked[:1], tracked][: len(tracked)]

    def _sources(self):
        """torch can also give the gradient by a result that another was computed from."""
        return self._tracked() if self.case.library == "torch" else list(self.variables)

    def _fails_backward(self, path):
        try:
            self.items[path].backward(torch.ones_like(self.items[path]))
        except RuntimeError as error:
            return error
        return None

    def _compare_gradients(self, fused, paths):
        try:
            if self.witness and not self.witness.error:
                self.witness._gradients(paths)
            expected = self._gradients(paths)
        except (RuntimeError, ef.GradientError):
            # Something that it needs was modified in place, which a fused function may survive.
            return
        try:
            found = fused._gradients(paths)
        except Exception as error:
            yield f"exception of the gradient of {paths}: {error!r} fused"
            return
        for name, x, y in zip(self._sources(), expected, found, strict=True):
            yield from self._compare(f"the gradient of {paths} by {name}", x, y, GRADIENT_ROUNDINGS)

    def _gradients(self, paths):
        arrays, variables = ([self.items[path] for path in x] for x in (paths, self._sources()))
        seeds = [new(self.case.library, n, x.shape, memory(x).dtype) for n, x in enumerate(arrays)]
        if self.case.library == "torch":
            return torch.autograd.grad(
                arrays, variables, seeds, retain_graph=True, allow_unused=True
            )
        for variable in variables:
            variable.grad = None
        for x, seed in zip(arrays, seeds, strict=True):
            x.backward(seed)
        return [variable.grad for variable in variables]


def _transformed(transform, function, arguments):
    if not transform:
        return function(*arguments)

    def arrays(*arguments):
        return [x for _, x in walk(function(*arguments), "") if isinstance(x, jax.Array)]

    def loss(*arguments):
        found = arrays(*arguments)
        return sum([jnp.sin(x).sum() for x in found if x.dtype.kind == "f"], 0.0), found

    if transform == "jit":
        return jax.jit(arrays)(*arguments)
    floats = [n for n, x in enumerate(arguments) if x.dtype.kind == "f"]
    gradients, found = jax.grad(loss, floats, has_aux=True)(*arguments)
    return found, gradients


def _is_tracked(item):
    return isinstance(item, torch.Tensor | ef.Tensor) and item.requires_grad


def _traits(array):
    view = memory(array)
    moving = [axis for axis in range(view.ndim) if view.shape[axis] > 1 and view.size]
    return {
        "dtype": view.dtype,
        "shape": view.shape,
        "order": sorted(moving, key=lambda axis: -abs(view.strides[axis])),
        "writability": view.flags.writeable,
        "requires_grad": _is_tracked(array),
        "weak_type": getattr(array, "weak_type", None),
    }


def are_close(x, y, tolerance):
    """Relative to the largest element, or to the inputs, which are about 1."""
    if x.dtype.kind not in "fc":
        return np.array_equal(x, y)
    if x.shape != y.shape:
        return False
    is_finite = np.isfinite(x)
    bound = tolerance * (1 + np.abs(x[is_finite]).max(initial=0))
    return bool(np.where(is_finite, np.abs(x - y) <= bound, ~np.isfinite(y)).all())
