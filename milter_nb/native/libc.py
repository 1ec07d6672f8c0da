"""Intrinsics that search and copy with the C library's vectorized routines. Only kernels can call them.

A `text` argument must be a string literal. Searches read nothing outside buffer[start:end], and accept an
empty or reversed span. Each function has two implementations: LLVM IR, and bounds-checked Python.
"""

import re
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from milter_nb.native.jit import IS_BOUNDS_CHECKED, compiled_as

_INDEX_TYPE = types.intp


def _emit_address(context: Any, builder: Any, buffer_type: Any, buffer: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(buffer_type)(context, builder, buffer).data, [offset])


def _emit_bounds_check(
    context: Any, builder: Any, buffer_type: Any, buffer: Any, start: Any, end: Any
) -> None:
    """Emit the equivalent of `_check_bounds`: NUMBA_BOUNDSCHECK does not cover the C library's reads."""
    if IS_BOUNDS_CHECKED:
        length = context.make_array(buffer_type)(context, builder, buffer).nitems
        is_out_of_bounds = builder.or_(
            builder.icmp_signed("<", start, start.type(0)), builder.icmp_signed(">", end, length)
        )
        with builder.if_then(builder.and_(builder.icmp_signed("<", start, end), is_out_of_bounds)):
            context.call_conv.return_user_exc(builder, IndexError, ("span outside its buffer",))


def _emit_search(
    context: Any, builder: Any, signature: Any, args: Any, emit_call: Callable[[Any, Any], Any]
) -> Any:
    """Emit `emit_call(start_pointer, count)`, and convert the pointer that it returns to an index."""
    buffer, _, start, end = args
    _emit_bounds_check(context, builder, signature.args[0], buffer, start, end)
    start_pointer = _emit_address(context, builder, signature.args[0], buffer, start)
    count = builder.select(builder.icmp_signed("<", start, end), builder.sub(end, start), start.type(0))
    match = emit_call(start_pointer, count)
    offset = builder.sub(builder.ptrtoint(match, start.type), builder.ptrtoint(start_pointer, start.type))
    return builder.select(cgutils.is_null(builder, match), end, builder.add(start, offset))


def _emit_call(builder: Any, name: str, *args: Any) -> Any:
    signature = ir.FunctionType(cgutils.voidptr_t, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _define_find_byte(_: Any, buffer: Any, byte: Any, start: Any, end: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def emit_memchr(start_pointer: Any, count: Any) -> Any:
            return _emit_call(builder, "memchr", start_pointer, args[1], count)

        return _emit_search(context, builder, signature, args, emit_memchr)

    return _INDEX_TYPE(buffer, types.int32, _INDEX_TYPE, _INDEX_TYPE), generate_code


def _define_find_text(_: Any, buffer: Any, text: Any, start: Any, end: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def emit_memmem(start_pointer: Any, count: Any) -> Any:
            needle = context.insert_const_string(builder.module, text.literal_value)
            return _emit_call(
                builder, "memmem", start_pointer, count, needle, count.type(len(text.literal_value))
            )

        return _emit_search(context, builder, signature, args, emit_memmem)

    return _INDEX_TYPE(buffer, text, _INDEX_TYPE, _INDEX_TYPE), generate_code


def _define_has_prefix(_: Any, buffer: Any, start: Any, end: Any, text: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        _emit_bounds_check(context, builder, buffer, *args[:3])
        prefix = text.literal_value.encode()
        matches = cgutils.alloca_once_value(builder, cgutils.false_bit)
        with builder.if_then(
            builder.icmp_signed(">=", builder.sub(args[2], args[1]), args[1].type(len(prefix)))
        ):
            start_pointer, is_equal = (
                _emit_address(context, builder, buffer, args[0], args[1]),
                cgutils.true_bit,
            )
            for index, expected_byte in enumerate(prefix):
                byte = builder.load(builder.gep(start_pointer, [args[1].type(index)]))
                byte = builder.or_(byte, byte.type(32 * chr(expected_byte).isalpha()))
                is_equal = builder.and_(is_equal, builder.icmp_unsigned("==", byte, byte.type(expected_byte)))
            builder.store(is_equal, matches)
        return builder.load(matches)

    return types.boolean(buffer, _INDEX_TYPE, _INDEX_TYPE, text), generate_code


def _define_memcpy(_: Any, target: Any, size: Any, source: Any, start: Any, count: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        _emit_bounds_check(context, builder, target, args[0], args[1], builder.add(args[1], args[4]))
        _emit_bounds_check(context, builder, source, args[2], args[3], builder.add(args[3], args[4]))
        target_pointer = _emit_address(context, builder, target, args[0], args[1])
        cgutils.raw_memcpy(
            builder, target_pointer, _emit_address(context, builder, source, args[2], args[3]), args[4], 1
        )
        return context.get_dummy_value()

    return types.none(target, _INDEX_TYPE, source, _INDEX_TYPE, _INDEX_TYPE), generate_code


def _define_prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        _emit_bounds_check(context, builder, array, args[0], args[1], builder.add(args[1], args[1].type(1)))
        address = builder.bitcast(_emit_address(context, builder, array, *args), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hints = map(cgutils.int32_t, (0, 2, 1))  # For reading, into the second-level cache, as data.
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], signature),
            [address, *hints],
        )
        return context.get_dummy_value()

    return types.none(array, _INDEX_TYPE), generate_code


def _check_bounds(buffer: Any, start: int, end: int) -> None:
    if start < end and (start < 0 or end > len(buffer)):
        raise IndexError("span outside its buffer")


def _find_bytes(buffer: bytes | bytearray, needle: bytes, start: int, end: int) -> int:
    _check_bounds(buffer, start, end)
    match = re.compile(re.escape(needle)).search(buffer, start, end) if start < end else None
    return match.start() if match else end


@compiled_as(_define_find_byte)
def find_byte(buffer: bytes | bytearray, byte: int, start: int, end: int) -> int:
    """Return the first index of `byte` in buffer[start:end], or `end`."""
    return _find_bytes(buffer, bytes([byte]), start, end)


@compiled_as(_define_find_text)
def find_text(buffer: bytes | bytearray, text: str, start: int, end: int) -> int:
    """Return the first index of `text` in buffer[start:end], or `end`. The search is case-sensitive."""
    return _find_bytes(buffer, text.encode(), start, end)


@compiled_as(_define_has_prefix)
def has_prefix(buffer: bytes | bytearray, start: int, end: int, text: str) -> bool:
    """Return whether buffer[start:end] starts with the lowercase `text`, ignoring ASCII case."""
    _check_bounds(buffer, start, end)
    return (
        bool(end - start >= len(text)) and bytes(buffer[start : start + len(text)]).lower() == text.encode()
    )


@compiled_as(_define_memcpy)
def memcpy(target: bytearray, size: int, source: Any, start: int, count: int) -> None:
    """Copy source[start:start + count] to target[size:]. The two must not overlap."""
    _check_bounds(target, size, size + count)
    _check_bounds(source, start, start + count)
    memoryview(target)[size : size + count] = memoryview(source)[start : start + count]


@compiled_as(_define_prefetch)
def prefetch(array: Any, index: int) -> None:
    """Start loading array[index] into the CPU cache."""
    _check_bounds(array, index, index + 1)
