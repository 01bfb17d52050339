"""einfuse compiles tensor contractions into fused kernels, and runs them on borrowed memory."""

import sys as _sys

import threadpoolctl as _threadpoolctl

from einfuse.api import cuda
from einfuse.api import pickles as _pickles
from einfuse.api.creation import empty, full, ones, zeros
from einfuse.api.functions import einsum, sparse
from einfuse.api.functions import public as _public
from einfuse.api.fuse import fuse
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
from einfuse.runtime.kernels import cache_stats
from einfuse.runtime.limits import Controller as _Controller
from einfuse.runtime.pool import get_num_threads, set_num_threads
from einfuse.tensor import nn
from einfuse.tensor.creation import asarray, from_dlpack, from_pointer
from einfuse.tensor.tensor import Tensor, WeakTensor

abs = _public("abs")
concat = _public("concat")
conj = _public("conj")
contract = _public("contract")
cos = _public("cos")
det = _public("det")
exp = _public("exp")
gather = _public("gather")
inv = _public("inv")
inv_det = _public("inv_det")
log = _public("log")
matmul = _public("matmul")
max = _public("max")
maximum = _public("maximum")
mean = _public("mean")
minimum = _public("minimum")
scatter_add = _public("scatter_add")
sigmoid = _public("sigmoid")
sin = _public("sin")
sqrt = _public("sqrt")
stack = _public("stack")
sum = _public("sum")
tanh = _public("tanh")
tensordot = _public("tensordot")
transpose = _public("transpose")
where = _public("where")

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
_pickles.register(_sys.modules[__name__])
