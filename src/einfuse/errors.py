"""The errors that einfuse raises. Each also derives from the builtin that NumPy would raise."""


class EinfuseError(Exception):
    """Base of every error that einfuse raises."""


class NotationError(EinfuseError, ValueError):
    """Subscripts are malformed, or do not fit the operands."""


class ShapeError(EinfuseError, ValueError):
    """Sizes disagree."""


class ArgumentError(EinfuseError, ValueError):
    """An argument has a value that cannot be used."""


class NumberError(ArgumentError, OverflowError):
    """A Python integer does not fit the type that it is to take."""


class PathError(ArgumentError, RuntimeError):
    """An order of contraction does not fit the operands."""


class ReadOnlyError(EinfuseError, ValueError):
    """A write was asked of read-only memory."""


class DTypeError(EinfuseError, TypeError):
    """An element type is unsupported, or a cast is not allowed."""


class OperandError(EinfuseError, TypeError):
    """An operand is of a kind that cannot be used, alone or with the others."""


class GradientError(EinfuseError, RuntimeError):
    """Going on would lose a gradient."""


class TargetError(EinfuseError, RuntimeError):
    """Code cannot be made for a target, or run on this machine."""


class CompatibilityError(EinfuseError, RuntimeError):
    """The installed release of another library lacks something that einfuse needs."""


class AllocationError(EinfuseError, MemoryError):
    """A result or its scratch space does not fit in memory."""


class IndexingError(EinfuseError, IndexError):
    """An index or an axis is out of range, or is of a kind that is not supported."""


class ExchangeError(EinfuseError, BufferError):
    """Memory cannot be borrowed or lent as asked."""


class CopyError(ExchangeError, ValueError):
    """A copy is needed, and `copy=False` forbids it."""


class ElementError(ExchangeError, DTypeError):
    """Memory cannot be exchanged because of its element type."""


class TracingError(EinfuseError, TypeError):
    """A function cannot be frozen, or cannot be fused as strictly as was asked."""


class DeviceError(EinfuseError, RuntimeError):
    """Memory is on a device where it cannot be used."""
