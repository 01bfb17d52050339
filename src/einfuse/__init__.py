"""einfuse compiles tensor contractions into fused kernels, and runs them on borrowed memory."""

from einfuse.errors import (
    AllocationError,
    ArgumentError,
    DTypeError,
    EinfuseError,
    GradientError,
    NotationError,
    OperandError,
    ReadOnlyError,
    ShapeError,
    TargetError,
)
from einfuse.functions import einsum
from einfuse.kernel import Kernel, compile
from einfuse.runtime.kernels import cache_stats
from einfuse.runtime.pool import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "AllocationError",
    "ArgumentError",
    "DTypeError",
    "EinfuseError",
    "GradientError",
    "Kernel",
    "NotationError",
    "OperandError",
    "ReadOnlyError",
    "ShapeError",
    "TargetError",
    "cache_stats",
    "compile",
    "einsum",
    "get_num_threads",
    "set_num_threads",
]
