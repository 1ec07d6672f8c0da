"""Exits with an error unless every accessor raises IndexError for an out-of-bounds index."""

from milter_nb.native import libc, octets
from milter_nb.native.jit import helper, kernel


@helper
def access_buffer(accessor, buffer, index):
    if accessor == 0:
        return octets.get_item(buffer, index)
    if accessor == 1:
        octets.set_item(buffer, index, 0)
    elif accessor == 2:
        return libc.find_byte(buffer, 1, index, index + 1)
    elif accessor == 3:
        return libc.find_text(buffer, "a", index, index + 1)
    elif accessor == 4:
        return int(libc.has_prefix(buffer, index, index + 1, "a"))
    elif accessor == 5:
        libc.memcpy(buffer, index, buffer, 0, 1)
    elif accessor == 6:
        libc.memcpy(buffer, 0, buffer, index, 1)
    else:
        libc.prefetch(buffer, index)
    return 0


@kernel
def run_accessor(accessor, buffer, index):
    return access_buffer(accessor, buffer, index)


for accessor in range(8):
    run_accessor(accessor, bytearray(4), 3)
    for index in (-1, 4):
        try:
            run_accessor(accessor, bytearray(4), index)
        except IndexError:
            continue
        raise SystemExit(f"accessor {accessor} accepted index {index}")
