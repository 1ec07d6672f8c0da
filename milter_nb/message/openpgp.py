"""Removes ASCII armour from text, and reads an OpenPGP message that is only signed (RFC 9580).

Only lines that really are radix-64 are removed, so that a sender cannot hide text between armour lines.
"""

import binascii
import re
import zlib
from contextlib import suppress

from milter_nb.message import limits
from milter_nb.message.limits import Budget

ARMOR_PREFIX = b"-----BEGIN "
_BREAK = rb"(?:[> \t\r\n]|<br ?/?>){1,40}+"  # A line end, with any quoting or HTML around it.
_ARMOR = re.compile(
    rb"-----BEGIN (?:PGP SIGNED MESSAGE-----(?:%(break)sHash: [\w, ]{1,40}+)?+|"
    rb"([A-Z0-9 ]{1,40}+)-----%(break)s"
    rb"(?:(?:Version|Comment|Charset|Hash|MessageID): [^\r\n<]{0,80}+%(break)s){0,3}+"
    rb"((?:[A-Za-z0-9+/]{40,}+={0,2}+%(break)s)++)"
    rb"(?:([A-Za-z0-9+/]{1,39}+={0,2}+%(break)s)?(?:=[A-Za-z0-9+/]{4}%(break)s)?"
    rb"-----END [A-Z0-9 ]{1,40}+-----)?)" % {b"break": _BREAK}
)
_LINE_BREAK_TAG = re.compile(rb"<br ?/?>")
_COMPRESSED_DATA, _LITERAL_DATA = 8, 11
_SIGNATURE_TAGS = (2, 4, 10)  # A signature, a one-pass signature, and the marker packet.
_WINDOW_BITS = {b"\x01": -15, b"\x02": 15}  # ZIP and ZLIB.
_BYTE_COST, _PACKET_COST = 10, 1500


def remove_armor(text: bytes, budget: Budget) -> tuple[bytes, bool]:
    """Return `text` with each armoured block replaced by its content, and whether one is encrypted."""
    is_encrypted = False

    def replace_block(block: re.Match[bytes]) -> bytes:
        nonlocal is_encrypted
        if block[1] != b"PGP MESSAGE":
            return b"\n"
        content = None
        with suppress(binascii.Error, zlib.error):
            encoded = _LINE_BREAK_TAG.sub(b"", block[2] + (block[3] or b""))
            content = _read_literal_data(binascii.a2b_base64(encoded + b"=="), budget)
        is_encrypted |= content is None
        return b"\n%s\n" % (content or b"")

    if not budget.spend_steps(_BYTE_COST * len(text) + _PACKET_COST * text.count(ARMOR_PREFIX)):
        return text, False
    return _ARMOR.sub(replace_block, text), is_encrypted


def _read_literal_data(data: bytes, budget: Budget) -> bytes | None:
    """Return the start of the literal text in the packets `data`, or None if it cannot be read."""
    while len(data) > 1 and budget.spend_steps(_PACKET_COST + len(data)):
        tag, body, data = _split_packet(data, budget)
        if tag == _LITERAL_DATA and len(body) > 1:  # A format byte, a file name and a date come first.
            return body[6 + body[1] :].decode(errors="replace").encode()
        if tag == _COMPRESSED_DATA and body[:1] in _WINDOW_BITS:
            if not budget.spend_steps(_BYTE_COST * limits.MAX_TEXT_BYTES):
                break
            data = zlib.decompressobj(_WINDOW_BITS[body[:1]]).decompress(body[1:], limits.MAX_TEXT_BYTES)
        elif tag not in _SIGNATURE_TAGS:
            break
    return None


def _split_packet(data: bytes, budget: Budget) -> tuple[int, bytes, bytes]:
    """Return the tag and the body of the first packet in `data`, and the remaining data."""
    if not data[0] & 0x40:  # The legacy format. A length of 8 bytes stands for the rest of the data.
        start = 1 + (1 << (data[0] & 3)) % 8
        end = start + int.from_bytes(data[1:start]) if start > 1 else len(data)
        return data[0] >> 2 & 15, data[start:end], data[end:]
    chunks, position, is_partial = [], 1, True
    while is_partial and position < len(data) and budget.spend_steps(_PACKET_COST):
        first = data[position]
        is_partial = 224 <= first < 255
        start = position + (5 if first == 255 else 2 if 192 <= first < 224 else 1)
        rest = int.from_bytes(data[position + 1 : start])
        if is_partial:
            length = 1 << (first & 31)
        else:
            length = first if first < 192 else rest if first == 255 else (first - 192 << 8) + rest + 192
        position = start + length
        chunks.append(data[start:position])
    return data[0] & 63, b"".join(chunks), data[position:]
