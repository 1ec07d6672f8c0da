"""Packets, and the constants of libmilter's mfdef.h. A packet is a length, a command byte and its data."""

import struct
from collections.abc import Sequence

VERSION = 6
MAX_PACKET_BYTES = 2 << 20  # Postfix sends at most 64 KiB.

NEGOTIATE, MACROS, CONNECT, HELO, MAIL, RCPT, DATA, HEADER, END_OF_HEADERS, BODY = b"ODCHMRTLNB"
END_OF_MESSAGE, ABORT, QUIT, QUIT_AND_RECONNECT, UNKNOWN = b"EAQKU"

SMFIF_ADDHDRS, SMFIF_CHGHDRS, SMFIF_QUARANTINE, SMFIF_SETSYMLIST = 0x01, 0x10, 0x20, 0x100
SMFIM_HELO = 1

SMFIP_NOEOH, SMFIP_NOUNKNOWN, SMFIP_NODATA, SMFIP_HDR_LEADSPC = 0x40, 0x100, 0x200, 0x100000
# The SMFIP_NR_* flag by which the MTA agrees not to wait for a reply to each command.
NO_REPLY = {
    CONNECT: 0x1000,
    HELO: 0x2000,
    MAIL: 0x4000,
    RCPT: 0x8000,
    DATA: 0x10000,
    UNKNOWN: 0x20000,
    HEADER: 0x80,
    END_OF_HEADERS: 0x40000,
    BODY: 0x80000,
}

PACKET_HEADER = struct.Struct("!IB")
OPTIONS = struct.Struct("!III")  # Version, actions, protocol flags.


def encode_packet(command: int, data: bytes = b"") -> bytes:
    return PACKET_HEADER.pack(len(data) + 1, command) + data


CONTINUE = encode_packet(ord("c"))


def encode_header_insertions(headers: Sequence[tuple[bytes, bytes]], space: bytes) -> list[bytes]:
    """Encode packets that insert `headers` at index 0, above the MTA's Received header.

    Each insertion pushes the earlier ones down, so the order is reversed. `space` precedes each value.
    """
    overhead_bytes = len(b"i\0\0\0\0\0\0" + space)
    return [
        b"%bi\0\0\0\0%b\0%b%b\0" % ((len(name) + len(value) + overhead_bytes).to_bytes(4), name, space, value)
        for name, value in reversed(headers)
    ]


def encode_quarantine(reason: bytes) -> bytes:
    return encode_packet(ord("q"), reason + b"\0")


def encode_header_deletion(name: bytes, occurrence: int) -> bytes:
    return encode_packet(ord("m"), b"%s%s\0\0" % (occurrence.to_bytes(4), name))
