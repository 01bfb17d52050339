"""Runs Programs with NumPy in place of kernels, so that a random function has nothing to compile."""

from collections import Counter
from contextlib import contextmanager
from functools import reduce
from math import prod
from unittest import mock

import numpy as np

from einfuse.execute.site import Site
from einfuse.program import graph
from einfuse.program.shapes import infer_shapes

counts = Counter()
"""How many calls were interpreted, and how many were left to a kernel."""


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


_AS_IN_NUMPY = """add subtract negative multiply power exp log sqrt sin cos tanh abs maximum minimum where
equal not_equal less less_equal bitwise_and bitwise_or bitwise_xor bitwise_invert"""
_POINTWISE = {name: getattr(np, name) for name in _AS_IN_NUMPY.split()} | {
    "positive": lambda x: x,
    "detach": lambda x: x,
    "conj": lambda x: x.conj(),
    "round_to_float16": lambda x: x.astype(np.float16),
    "divide": lambda a, b, times=1: reduce(np.divide, [b] * times, a),
    "whole_power": np.power,
    "sigmoid": _sigmoid,
    "sigmoid_slope": lambda x: _sigmoid(x) * _sigmoid(-x),
    "direction": np.sign,
}
_REDUCTIONS = {"add": np.add, "maximum": np.maximum}


class UnknownError(Exception):
    """The Program has something that only a kernel can do."""


@contextmanager
def interpreting():
    """All that leads up to a kernel's launch still runs: the checks, the allocation and autograd."""
    launch = Site.execute

    def execute(site, call):
        try:
            result = _execute(site, call)
        except UnknownError:
            counts["compiled"] += 1
            return launch(site, call)
        counts["interpreted"] += 1
        return result

    with mock.patch.object(Site, "execute", execute):
        yield


def _execute(site, call):
    problem = site.check(call)
    with np.errstate(all="ignore"):
        results = evaluate(problem.program, list(map(_memory, call.arrays)))
        if call.out is not None:
            np.copyto(_memory(call.out), results[0].copy(), "unsafe")
            return call.out
    made = []
    for values, layout in zip(results, problem.layouts[len(call.arrays) :], strict=True):
        array, finish = call.framework.allocator(layout)(), call.framework.finisher(layout)
        _memory(array)[...] = values
        made.append(finish(array) if finish else array)
    return made[0] if len(made) == 1 else tuple(made)


def _memory(array):
    return array if isinstance(array, np.ndarray) else array.detach().numpy()


def evaluate(program, inputs):
    shapes = infer_shapes(program, [x.shape for x in inputs])
    values = dict(enumerate(inputs))
    for n in sorted(program.needed - values.keys()):
        node = program.nodes[n]
        value = _value(node, [values[m] for m in node.operands], shapes[n], shapes)
        values[n] = np.broadcast_to(_cast(value, node.dtype), shapes[n])
    return [values[n] for n in program.results]


def _cast(value, dtype):
    """As in a kernel, half precision is held in float32 until it is stored."""
    value = np.asarray(value)
    if value.dtype.kind == "c" and dtype.kind not in ("complex", "bool"):
        value = value.real
    return value.astype(dtype.arithmetic.numpy, copy=False)


def _value(node, operands, shape, shapes):
    match node:
        case graph.Literal():
            return node.value * prod([shapes[n][axis] for n, axis in node.counted])
        case graph.Pointwise() if node.operation in _POINTWISE:
            return _POINTWISE[node.operation](*map(_cast, operands, node.types), *node.parameters)
        case graph.Contraction() if node.reduction in _REDUCTIONS:
            return _contracted(node, [_cast(x, node.dtype) for x in operands], shape)
        case graph.Slice():
            return operands[0][_key(node.window)]
        case graph.Reshape():
            return operands[0].reshape(shape)
        case graph.Assemble():
            whole = np.zeros(shape, node.dtype.arithmetic.numpy)
            for piece, window, adds in zip(operands, node.windows, node.adds, strict=True):
                key, piece = _key(window), _cast(piece, node.dtype)
                whole[key] = whole[key] + piece if adds else piece
            return whole
        case graph.Gather() if not node.batch and _are_within(operands[1], len(operands[0])):
            return operands[0][operands[1]]
        case graph.Scatter() if not node.batch and _are_within(operands[1], shape[0]):
            whole = np.zeros(shape, node.dtype.arithmetic.numpy)
            np.add.at(whole, operands[1], operands[0])
            return whole
    raise UnknownError


def _are_within(indices, size):
    return ((indices >= 0) & (indices < size)).all()


def _key(window):
    return tuple([slice(*entry) if isinstance(entry, graph.Span) else entry for entry in window])


def _contracted(node, operands, shape):
    present = {label for term in node.terms for label in term}
    extents = dict(zip(node.output, shape, strict=True))
    if len(extents) < len(node.output):
        raise UnknownError
    kept = [label for label in node.output if label in present and extents[label] != 1]
    pairs = [item for x, term in zip(operands, node.terms, strict=True) for item in (x, list(term))]
    if node.reduction == "add":
        total = np.einsum(*pairs, kept)
    else:
        every = np.einsum(*pairs, [*kept, *present.difference(kept)])
        total = _REDUCTIONS[node.reduction].reduce(every, tuple(range(len(kept), every.ndim)))
    return np.expand_dims(total, [n for n, label in enumerate(node.output) if label not in kept])
