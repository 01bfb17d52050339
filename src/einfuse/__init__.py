"""einfuse compiles tensor contractions into fused kernels, and runs them on borrowed memory."""

from einfuse.creation import asarray, empty, from_dlpack, from_pointer, full, ones, zeros
from einfuse.errors import (
    AllocationError,
    ArgumentError,
    CopyError,
    DeviceError,
    DTypeError,
    EinfuseError,
    ElementError,
    ExchangeError,
    GradientError,
    IndexingError,
    NotationError,
    OperandError,
    ReadOnlyError,
    ShapeError,
    TargetError,
)
from einfuse.functions import einsum
from einfuse.kernel import Kernel, compile
from einfuse.memory.storage import memory_stats
from einfuse.runtime.kernels import cache_stats
from einfuse.runtime.pool import get_num_threads, set_num_threads
from einfuse.tensor import Tensor, WeakTensor

__version__ = "0.1.0"

__all__ = [
    "AllocationError",
    "ArgumentError",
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
    "OperandError",
    "ReadOnlyError",
    "ShapeError",
    "TargetError",
    "Tensor",
    "WeakTensor",
    "asarray",
    "cache_stats",
    "compile",
    "einsum",
    "empty",
    "from_dlpack",
    "from_pointer",
    "full",
    "get_num_threads",
    "memory_stats",
    "ones",
    "set_num_threads",
    "zeros",
]
