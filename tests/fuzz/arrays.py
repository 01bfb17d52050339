"""What a random function can name, and ways to look at the arrays of any library."""

import copy
import pickle
from functools import partial

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import torch

import einfuse as ef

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

    The two runs that are compared do not do so, since a fused function has to cope by itself.
    """
    torch.autograd.graph.increment_version(tensor)


def helpers(library, *, is_fused=False, tells=False):
    """In a fused function, a temporary from `ef.full` is as one from the arguments' own library."""

    def full(shape, value, dtype):
        return _FROM_NUMPY[library](np.full(shape, value, dtype))

    return {"written": _written if tells else id, "full": ef.full if is_fused else full}


def namespace(library):
    names = {"np": np, "torch": torch, "jax": jax, "jnp": jnp, "ef": ef, "Holder": Holder}
    return names | {
        "new": partial(new, library),
        **helpers(library, tells=True),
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
