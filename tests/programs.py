"""Random functions of our operations, which can also run on plain torch as a reference."""

from functools import partial
from math import prod
from types import SimpleNamespace

import numpy as np
import torch

import einfuse as ef

ROUNDINGS_PER_STEP = 8
"""A step has a few pointwise operations, each of which is off by an ulp or two."""


def _scatter_add(values, indices, size):
    rows = values.reshape(indices.numel(), *values.shape[indices.ndim :])
    return rows.new_zeros((size, *rows.shape[1:])).index_add(0, indices.reshape(-1), rows)


def _updated(x, key, value):
    x = x * 1
    x[key] = value
    return x


TORCH = SimpleNamespace(
    **{
        name: getattr(torch, name)
        for name in [
            "einsum",
            "exp",
            "sin",
            "cos",
            "tanh",
            "sigmoid",
            "maximum",
            "where",
            "stack",
            "concat",
            "abs",
        ]
    },
    sum=lambda x, axis, keepdims: x.sum(axis, keepdims),
    mean=lambda x, axis, keepdims: x.mean(axis, keepdims),
    max=lambda x, axis, keepdims: x.amax(axis, keepdims),
    transpose=torch.permute,
    gather=lambda x, indices: x[torch.tensor(indices).long()],
    scatter_add=lambda values, indices, size: _scatter_add(
        values, torch.tensor(indices).long(), size
    ),
    sparse=torch.tensor,
    inv=torch.linalg.inv,
    det=torch.linalg.det,
    constant=torch.tensor,
)
OURS = SimpleNamespace(
    **{name: getattr(ef, name) for name in vars(TORCH)} | {"constant": np.asarray}
)


class RandomFunction:
    """Each step is a function of a library and of the list of values so far."""

    def __init__(self, seed, length=None):
        self.random = generator = np.random.default_rng(seed)
        self.batch = self.pick([1, 3, 9, 21, 70, 133])
        self.inputs = [self.new_array() for _ in range(self.pick([1, 2, 3]))]
        values = list(map(torch.tensor, self.inputs))
        self.steps, self.names = [], []
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")] + [
            self.make_einsum
        ] * 3
        for _ in range(length or self.pick([2, 4, 7, 12])):
            position = (
                len(values) - 1 if generator.random() < 0.6 else generator.integers(len(values))
            )
            maker = self.pick(makers)
            step = maker(position, [tuple(value.shape) for value in values])
            if step and 0 < (value := step(TORCH, values)).numel() <= 20_000 and value.ndim <= 5:
                values.append(value)
                self.steps.append(step)
                self.names.append(f"{maker.__name__[5:]}({position}) {tuple(value.shape)}")
        largest = max(value.numel() for value in values)
        self.roundings = (len(self.steps) + 1) * (ROUNDINGS_PER_STEP + largest**0.5)
        """A sum's roundings add like a random walk, and it has no more terms than a value has."""
        self.results = [
            len(values) - 1,
            *generator.integers(len(values), size=self.pick([0, 0, 1, 2])),
        ]

    def __call__(self, library, *inputs):
        values = list(inputs)
        for step in self.steps:
            values.append(step(library, values))
        return [values[position] for position in self.results]

    def check(self, ours, reference=lambda function, *inputs: function(*inputs), dtype="float64"):
        """Compare with `reference`, which is given this function on torch, and the inputs.

        Each rounding may do as much as one of the result, and as one of the inputs does to it. The
        latter is measured, since it has no bound: the sine of a huge value depends on its last bit.
        """
        epsilon, generator = np.finfo(dtype).eps, np.random.default_rng(0)

        def exact(nudge):
            inputs = [
                x.astype(dtype).astype(float) * (1 + nudge * generator.choice([-1, 1], x.shape))
                for x in self.inputs
            ]
            results = reference(
                partial(self, TORCH), *[torch.tensor(x, requires_grad=True) for x in inputs]
            )
            return [result.numpy(force=True) for result in results]

        for mine, expected, nudged in zip(ours, exact(0), exact(float(epsilon)), strict=True):
            mine = mine.numpy(force=True) if isinstance(mine, torch.Tensor) else np.asarray(mine)
            each = epsilon * (1 + np.abs(expected).max()) + np.abs(nudged - expected).max()
            assert mine.shape == expected.shape
            np.testing.assert_allclose(mine, expected, rtol=0, atol=self.roundings * each)

    def __repr__(self):
        return f"{[x.shape for x in self.inputs]}: {self.names} -> {self.results}"

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def new_array(self):
        shape = [self.pick([1, 2, 3, 3, 4, 6, 8, 10]) for _ in range(self.pick([0, 1, 2, 2, 3]))]
        shape.insert(0 if self.random.random() < 0.8 else len(shape), self.batch)
        return self.random.uniform(-1, 1, shape)

    def key(self, shape):
        def entry(size):
            start = int(self.random.integers(size))
            return self.pick(
                [slice(None)] * 3
                + [start, -1, slice(start, None), slice(None, start + 1), slice(start % 2, None, 2)]
            )

        return tuple(map(entry, shape))

    def make_unary(self, n, _):
        name = self.pick(["sin", "cos", "tanh", "sigmoid"])
        return lambda lib, v: getattr(lib, name)(v[n]) * 1.5 - v[n] ** 2 / 3

    def make_binary(self, n, shapes):
        def broadcasts(shape):
            return all(
                a == b or 1 in (a, b) for a, b in zip(shape[::-1], shapes[n][::-1], strict=False)
            )

        m = self.pick([m for m, shape in enumerate(shapes) if broadcasts(shape)])
        return self.pick(
            [
                lambda lib, v: v[n] + v[m],
                lambda lib, v: v[n] * v[m],
                lambda lib, v: v[m] / (2 + v[n] * v[n]),
                lambda lib, v: lib.where(v[n] > 0.123, v[m], -v[n]),
                lambda lib, v: lib.maximum(v[n], v[m] * 0.5 + 0.123),
            ]
        )

    def make_einsum(self, n, shapes):
        others = [n, *self.random.integers(len(shapes), size=self.pick([0, 1, 1, 2]))]
        terms = [[f"{size}{self.pick('aaab')}" for size in shapes[m]] for m in others]
        constant = None
        if self.random.random() < 0.6:
            small = [
                label
                for label in terms[0] + terms[-1]
                if int(label[:-1]) <= 10 and self.random.random() < 0.6
            ]
            terms.append([*dict.fromkeys(small[:2]), f"{self.pick([2, 5, 8])}c"])
            constant = self.random.uniform(-1, 1, [int(label[:-1]) for label in terms[-1]])
            constant *= self.random.random(constant.shape) < 0.5
        letters = {
            label: chr(97 + k)
            for k, label in enumerate(dict.fromkeys(x for term in terms for x in term))
        }
        output = [
            x for x in letters if self.random.random() < (0.85 if x == f"{self.batch}a" else 0.5)
        ]
        if prod(int(label[:-1]) for label in letters) > 2_000_000:
            return None
        text = "->".join(
            ",".join("".join(letters[x] for x in term) for term in side)
            for side in (terms, [output])
        )
        kind, scale = (
            self.pick(["constant", "sparse"]),
            prod(int(x[:-1]) for x in letters if x not in output) ** -0.5,
        )
        return lambda lib, v: (
            scale
            * lib.einsum(
                text,
                *[v[m] for m in others],
                *([] if constant is None else [getattr(lib, kind)(constant)]),
            )
        )

    def make_reduction(self, n, shapes):
        name, keep = self.pick(["sum", "mean", "mean"]), self.pick([False, True])
        axis = int(self.random.integers(len(shapes[n]) or 1))
        return shapes[n] and (lambda lib, v: getattr(lib, name)(v[n], axis, keepdims=keep))

    def make_max(self, n, shapes):
        axis = int(self.random.integers(len(shapes[n]) or 1))
        # Breaks ties, which rounding would break differently in each library.
        noise = self.random.uniform(0, 1, shapes[n])
        scale = self.random.uniform(1, 2, shapes[n]) if self.random.integers(2) else None

        def operand(lib, v):
            untied = v[n] + lib.constant(noise)
            return untied if scale is None else untied * lib.constant(scale)

        return shapes[n] and (lambda lib, v: lib.max(operand(lib, v), axis, keepdims=False))

    def make_slice(self, n, shapes):
        key = (*self.key(shapes[n]), *self.pick([(), (), (None,)]))
        return lambda lib, v: v[n][key]

    def make_update(self, n, shapes):
        key = self.key(shapes[n])
        return shapes[n] and self.pick(
            [
                lambda lib, v: _updated(v[n], key, lib.sin(v[n][key])),
                lambda lib, v: _updated(v[n], key, 0.5),
            ]
        )

    def make_transpose(self, n, shapes):
        axes = self.random.permutation(len(shapes[n])).tolist()
        return lambda lib, v: lib.transpose(v[n], axes)

    def make_reshape(self, n, shapes):
        kept = shapes[n][: self.pick([0, 1, 1])]
        rest = prod(shapes[n][len(kept) :])
        divisor = self.pick([d for d in range(1, 13) if rest % d == 0])
        return lambda lib, v: v[n].reshape(*kept, -1, divisor)

    def make_join(self, n, shapes):
        m = self.pick([m for m, shape in enumerate(shapes) if shape == shapes[n]])
        name, axis = self.pick(["concat", "stack"]), self.pick([0, -1, -1])
        return shapes[n] and (lambda lib, v: getattr(lib, name)([v[n], lib.cos(v[m]), v[m]], axis))

    def make_gather(self, n, shapes):
        shape = self.pick([(self.batch,), (self.batch, 3), (5,), ()])
        indices = np.asarray(
            self.random.integers(shapes[n][0] if shapes[n] else 1, size=shape),
            self.pick(["int32", "int64"]),
        )
        return shapes[n] and (lambda lib, v: lib.gather(v[n], indices))

    def make_scatter(self, n, shapes):
        size = self.pick([1, 4, self.batch, 90])
        indices = np.asarray(self.random.integers(size, size=shapes[n][: self.pick([1, 1, 2])]))
        return lambda lib, v: lib.scatter_add(v[n], indices, size) * 0.25

    def make_inverse(self, n, shapes):
        size, name = shapes[n][-1] if shapes[n] else 99, self.pick(["inv", "det"])

        def step(lib, v):
            matrices = lib.tanh(v[n])[..., None] * lib.cos(v[n])[..., None, :] / (2 * size)
            return getattr(lib, name)(matrices + lib.constant(np.eye(size)[::-1].copy()))

        return size <= 6 and step
