"""Byte access for kernels. Indices are checked only in tests: callers must keep them inside the buffer."""

from typing import Any

import numpy as np

from milter_nb.native.jit import IS_BOUNDS_CHECKED, inlined
from milter_nb.native.libc import memcpy

TAB, NEWLINE, RETURN, SPACE = b"\t\n\r "


@inlined
def get_item(buffer: Any, index: int) -> int:
    """Return buffer[index] as a signed integer, without Numba's wraparound for a negative `index`."""
    if IS_BOUNDS_CHECKED and not 0 <= index < len(buffer):  # Python and Numba would accept a negative index.
        raise IndexError
    return np.int64(buffer[np.uint64(index)])  # type: ignore[return-value]


@inlined
def set_item(buffer: Any, index: int, value: int) -> None:
    if IS_BOUNDS_CHECKED and not 0 <= index < len(buffer):
        raise IndexError
    buffer[np.uint64(index)] = value


@inlined
def to_lower(byte: int) -> int:
    return byte | (((byte >= 65) & (byte <= 90)) << 5)


@inlined
def is_digit(byte: int) -> bool:
    return (byte >= 48) & (byte <= 57)


@inlined
def is_letter(byte: int) -> bool:
    return (byte | 32 >= 97) & (byte | 32 <= 122)


@inlined
def parse_hex_digit(byte: int) -> int:
    """Return the value of the hexadecimal digit `byte`, or at least 16 if it is not one."""
    return byte - 48 if is_digit(byte) else to_lower(byte) - 87 if is_letter(byte) else 16


@inlined
def skip_whitespace(buffer: bytes | bytearray, start: int, end: int) -> int:
    """Return the first index in buffer[start:end] that is not a space or a control byte, or `end`."""
    while start < end and get_item(buffer, start) <= SPACE:
        start += 1
    return start


@inlined
def append_span(source: Any, start: int, end: int, target: bytearray, size: int) -> int:
    """Append source[start:end] to target[:size], as far as it fits. Return the new size."""
    count = min(end - start, len(target) - size)
    if count <= 0:
        return size
    memcpy(target, size, source, start, count)
    return size + count


@inlined
def append_byte(target: bytearray, size: int, byte: int) -> int:
    """Append `byte` to target[:size] if it fits. Return the new size."""
    if size >= len(target):
        return size
    set_item(target, size, byte)
    return size + 1
