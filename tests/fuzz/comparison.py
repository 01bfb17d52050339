"""Runs a function's source text plain and fused, and says how the two runs differ."""

import copy
import os
import pickle
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from textwrap import indent
from unittest import mock

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import torch

import einfuse as ef
from einfuse.tracing import runner

ROUNDINGS = 4000
"""The generator keeps no statement that moves a value by more than so many, when each earlier value has
been moved by a few. So this bounds the effect of rounding, in units of the case's coarsest type."""
GRADIENT_ROUNDINGS = 10 * ROUNDINGS
"""A gradient is a sum of products of such values, and the generator does not measure it."""

_FROM_NUMPY = {
    "numpy": lambda x: x,
    "torch": torch.from_numpy,
    "jax": jnp.asarray,
    "tensor": ef.asarray,
    "standard": array_api_strict.asarray,
}
_STANDARD = type(array_api_strict.asarray(0))
KINDS = {
    "numpy": (np.ndarray, np.generic),
    "torch": torch.Tensor,
    "jax": jax.Array,
    "tensor": ef.Tensor,
    "standard": _STANDARD,
}
ARRAYS = tuple(KINDS.values())


class Holder:
    """An object for a body to read and set attributes of."""

    def __init__(self, **attributes):
        vars(self).update(attributes)


def new(library, seed, shape, dtype):
    """Floats are kept away from zero, and integers are small enough to be indices."""
    random = np.random.default_rng(seed)
    if (kind := np.dtype(dtype).kind) in "fc":
        values = random.uniform(0.3, 1.5, shape) * random.choice([1, 1, (-1) ** seed], shape)
        values = values + 1j * random.uniform(0.3, 1, shape) if kind == "c" else values
    else:
        values = random.integers(0, 2 if kind == "b" else 3, shape)
    return _FROM_NUMPY[library](np.array(values, dtype))


def _written(tensor):
    """Tells torch of a write that it cannot see, so that it refuses a gradient which that would spoil.

    Only the plain run does so, since a fused function has to cope by itself.
    """
    torch.autograd.graph.increment_version(tensor)


def _helpers(library, *, is_fused):
    """In a fused function, a temporary from `ef.full` is as one from the arguments' own library."""

    def full(shape, value, dtype):
        return _FROM_NUMPY[library](np.full(shape, value, dtype))

    return {"written": id, "full": ef.full} if is_fused else {"written": _written, "full": full}


def namespace(library):
    names = {"np": np, "torch": torch, "jax": jax, "jnp": jnp, "ef": ef, "Holder": Holder}
    return names | {
        "new": partial(new, library),
        **_helpers(library, is_fused=False),
        "copy": copy,
        "pickle": pickle,
        "__name__": "case",
    }


def memory(array):
    """A NumPy array over the same memory, where there can be one."""
    if isinstance(array, torch.Tensor):
        return array.detach().resolve_conj().resolve_neg().numpy()
    if isinstance(array, ef.Tensor):
        return array.detach().numpy()
    return np.from_dlpack(array) if isinstance(array, _STANDARD) else np.asarray(array)


def walk(item, path, seen=()):
    """Everything within some containers, themselves included, each with an expression for it."""
    yield path, item
    if id(item) in seen:
        return
    if isinstance(item, list | tuple):
        inner = [(f"{path}[{n}]", x) for n, x in enumerate(item)]
    elif isinstance(item, dict):
        inner = [(f"{path}[{key!r}]", x) for key, x in item.items()]
    else:
        inner = (
            [(f"{path}.{key}", x) for key, x in vars(item).items()] if type(item) is Holder else []
        )
    for name, x in inner:
        yield from walk(x, name, (*seen, id(item)))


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
        plain, fused = _Run(case, names, names["body"]), ef.fuse(names["body"])
        # By default, a first call may teach the function to run plain.
        for _ in range(1 if case.always_traces else 2):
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

    def __init__(self, case, names, function):
        self.case, self.error, given = case, None, {}
        exec(compiled("\n".join(case.setup)), names, given)
        names.update(given, **_helpers(case.library, is_fused=function is not names["body"]))
        variables = {name: x for name, x in given.items() if name[0] == "m" and _is_tracked(x)}
        try:
            result = _transformed(case.transform, function, [given[x] for x in case.arguments])
        except Exception as error:
            result, self.error = None, error
        everything = {"result": result, **given}
        self.items = {path: x for name in everything for path, x in walk(everything[name], name)}
        self.variables = variables

    def differences(self, fused):
        if type(self.error) is not type(fused.error):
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
            if roundings != ROUNDINGS:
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
