"""Single machine operations that numba lacks, for use inside kernels. None of them checks its bounds."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as typed_intrinsic

# An intrinsic is called without its first parameter, which its declared type does not show.
intrinsic: Any = typed_intrinsic


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """A pointer to `array[at]`, given an intrinsic's first two arguments."""
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic
def load_word(_: Any, data: Any, at: Any) -> Any:
    """Load eight bytes from any offset of a byte array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _pointer(context, builder, signature, arguments)
        return builder.load(builder.bitcast(place, ir.IntType(64).as_pointer()), align=1)

    return types.uint64(data, types.int64), emit


@intrinsic
def load_int32(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], cgutils.int32_t.as_pointer()))

    return types.int32(types.int64), emit


@intrinsic
def store_word(_: Any, data: Any, at: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _pointer(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(place, ir.IntType(64).as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(data, types.int64, types.uint64), emit


@intrinsic
def copy_from(_: Any, data: Any, at: Any, address: Any, size_bytes: Any) -> Any:
    """Copy bytes from an address in memory to a place in an array of bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = builder.inttoptr(arguments[2], cgutils.voidptr_t)
        cgutils.raw_memcpy(builder, _pointer(context, builder, signature, arguments), source, arguments[3], 1)
        return context.get_dummy_value()

    return types.void(data, types.int64, types.int64, types.int64), emit


def _prefetch(context: Any, builder: Any, place: Any) -> Any:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [place, *map(cgutils.int32_t, (0, 3, 1))])
    return context.get_dummy_value()


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Begin to fetch an entry into the cache."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _pointer(context, builder, signature, arguments)
        return _prefetch(context, builder, builder.bitcast(place, cgutils.voidptr_t))

    return types.void(array, types.uint64), emit


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _prefetch(context, builder, builder.inttoptr(arguments[0], cgutils.voidptr_t))

    return types.void(types.int64), emit


@intrinsic
def equal_bytes(_: Any, data: Any, at: Any, byte: Any) -> Any:
    """A bit for each of the 64 bytes from `at` on, which is set where it equals `byte`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, places = ir.VectorType(ir.IntType(8), 64), ir.VectorType(cgutils.int32_t, 64)
        place = builder.bitcast(_pointer(context, builder, signature, arguments), kind.as_pointer())
        first = builder.insert_element(kind(None), arguments[2], cgutils.int32_t(0))
        repeated = builder.shuffle_vector(first, first, places(None))
        return builder.bitcast(builder.icmp_unsigned("==", builder.load(place, align=1), repeated), ir.IntType(64))

    return types.uint64(data, types.int64, types.uint8), emit


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The place of the lowest bit that is set, or 64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), emit


@intrinsic
def leading_zeros(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), emit


@intrinsic
def swap_bytes(_: Any, word: Any) -> Any:
    return types.uint64(types.uint64), lambda context, builder, signature, arguments: builder.bswap(arguments[0])
