"""Conversions between real element types.

Half-precision numbers are held as 16-bit integers and rounded here, because on many processors
LLVM would call a helper routine that the JIT does not have.
"""

from __future__ import annotations

from einfuse.codegen.builder.ir import F16, F32, F64, I8, I16, I32, I64, Type, Value, integer
from einfuse.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, DType

_REBIAS = (127 - 15) << 23
"""Turns a float16 exponent into a float32 one."""


def held_as(dtype: DType) -> Type:
    """The IR type of one part of an element."""
    return {FLOAT32: F32, FLOAT64: F64}.get(dtype.real) or integer(8 * dtype.size)


def cast(value: Value, source: DType, into: DType) -> Value:
    if source == into:
        return value
    if source != source.arithmetic:
        return cast(_widen_half(value, source), FLOAT32, into)
    if into == BOOL:
        return value.differs(0).cast("zext", I8)
    if into != into.arithmetic:
        if source.size > 2 and source != FLOAT32:
            single = _round_to_odd(cast(value, source, FLOAT64))
        else:
            single = cast(value, source, FLOAT32)
        return _narrow_to_half(single, into)

    type, grows = held_as(into), into.size > source.size
    if source.kind != "float":
        signed = source.kind == "int"
        if into.kind == "float":
            return value.cast("sitofp" if signed else "uitofp", type)
        return value.cast(("sext" if signed else "zext") if grows else "trunc", type)
    if into.kind == "float":
        return value.cast("fpext" if grows else "fptrunc", type)
    # Out of range the result is arbitrary, as in NumPy; freezing stops it being undefined too.
    whole = value.cast("fptosi", I32 if into.size < 4 or into.name == "int32" else I64)
    if into.name == "uint64":
        whole = value.b.select(value < 0, whole, value.cast("fptoui", I64))
    return value.b.emit(whole.type, f"freeze {whole}").cast("trunc", type)


def _widen_half(bits: Value, source: DType) -> Value:
    if source == BFLOAT16:
        return (bits.cast("zext", I32) << 16).cast("bitcast", F32)
    if bits.b.module.converts_half:
        return _fenced(bits.cast("bitcast", F16).cast("fpext", F32))
    b, wide = bits.b, bits.cast("zext", I32)
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    tiny = (magnitude.cast("sitofp", F32) * 2.0**-24).cast("bitcast", I32)
    widened = b.select(magnitude < 0x400, tiny, normal)
    widened = b.select(magnitude >= 0x7C00, normal | 0x7F800000, widened)
    return (widened | ((wide & 0x8000) << 16)).cast("bitcast", F32)


def _narrow_to_half(single: Value, into: DType) -> Value:
    """Round to nearest, and to even in a tie."""
    b, bits = single.b, single.cast("bitcast", I32)
    is_nan = single.differs(single)
    if into == BFLOAT16:
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return (b.select(is_nan, bits | 0x400000, rounded) >> 16).cast("trunc", I16)
    if b.module.converts_half:
        return _fenced(single).cast("fptrunc", F16).cast("bitcast", I16)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # Next to 0.5, a float32 has the spacing of float16's subnormals, so the adder rounds for us.
    tiny = (magnitude.cast("bitcast", F32) + 0.5).cast("bitcast", I32) - 0x3F000000
    half = b.select(magnitude < 113 << 23, tiny, normal)
    half = b.select(is_nan, 0x7E00, b.select(magnitude >= 143 << 23, 0x7C00, half))
    return (half | ((bits >> 16) & 0x8000)).cast("trunc", I16)


def _fenced(single: Value) -> Value:
    """LLVM 22 moves shuffles across x86's half conversions wrongly, and drops half of the lanes."""
    return single.b.intrinsic("arithmetic.fence", single)


def _round_to_odd(double: Value) -> Value:
    """To float32, in the one way that a second rounding cannot make wrong."""
    single = double.cast("fptrunc", F32)
    back = single.cast("fpext", F64)
    overshot = abs(back) > abs(double)
    towards_zero = single.cast("bitcast", I32) - overshot.cast("zext", I32)
    return (towards_zero | back.differs(double).cast("zext", I32)).cast("bitcast", F32)
