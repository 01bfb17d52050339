"""einfuse compiles tensor contractions into fused kernels, and runs them on borrowed memory."""

import numpy as _np
import threadpoolctl as _threadpoolctl

from einfuse.api import cuda
from einfuse.api.gradients import constant, grad, memory_stats, no_grad, variable
from einfuse.api.kernel import Kernel, compile
from einfuse.errors import (
    AllocationError,
    ArgumentError,
    CompatibilityError,
    CopyError,
    DeviceError,
    DTypeError,
    EinfuseError,
    ElementError,
    ExchangeError,
    GradientError,
    IndexingError,
    NotationError,
    NumberError,
    OperandError,
    PathError,
    ReadOnlyError,
    ShapeError,
    TargetError,
    TracingError,
)
from einfuse.functions.contractions import contract, einsum, matmul, tensordot
from einfuse.functions.elementwise import (
    abs,
    conj,
    cos,
    exp,
    log,
    max,
    maximum,
    mean,
    minimum,
    sigmoid,
    sin,
    sqrt,
    sum,
    tanh,
    where,
)
from einfuse.functions.structure import (
    concat,
    det,
    gather,
    inv,
    inv_det,
    scatter_add,
    sparse,
    stack,
    transpose,
)
from einfuse.fused import fuse
from einfuse.runtime.kernels import cache_stats
from einfuse.runtime.limits import Controller as _Controller
from einfuse.runtime.pool import get_num_threads, set_num_threads
from einfuse.tensor import nn
from einfuse.tensor.creation import asarray, empty, from_dlpack, from_pointer, full, ones, zeros
from einfuse.tensor.operators import NUMPY_FUNCTIONS as _NUMPY_FUNCTIONS
from einfuse.tensor.tensor import Tensor, WeakTensor

__version__ = "0.1.0"

__all__ = [
    "AllocationError",
    "ArgumentError",
    "CompatibilityError",
    "CopyError",
    "DTypeError",
    "DeviceError",
    "EinfuseError",
    "ElementError",
    "ExchangeError",
    "GradientError",
    "IndexingError",
    "Kernel",
    "NotationError",
    "NumberError",
    "OperandError",
    "PathError",
    "ReadOnlyError",
    "ShapeError",
    "TargetError",
    "Tensor",
    "TracingError",
    "WeakTensor",
    "abs",
    "asarray",
    "cache_stats",
    "compile",
    "concat",
    "conj",
    "constant",
    "contract",
    "cos",
    "cuda",
    "det",
    "einsum",
    "empty",
    "exp",
    "from_dlpack",
    "from_pointer",
    "full",
    "fuse",
    "gather",
    "get_num_threads",
    "grad",
    "inv",
    "inv_det",
    "log",
    "matmul",
    "max",
    "maximum",
    "mean",
    "memory_stats",
    "minimum",
    "nn",
    "no_grad",
    "ones",
    "scatter_add",
    "set_num_threads",
    "sigmoid",
    "sin",
    "sparse",
    "sqrt",
    "stack",
    "sum",
    "tanh",
    "tensordot",
    "transpose",
    "variable",
    "where",
    "zeros",
]

_threadpoolctl.register(_Controller)
_NUMPY_FUNCTIONS.update(
    {getattr(_np, f.__name__): f for f in (einsum, tensordot, where, sum, mean, max, concat, stack)}
)
