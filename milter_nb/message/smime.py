"""Extracts the content of an opaque S/MIME message (RFC 8551). No signature is verified.

ASN.1 libraries recurse and join chunks without a bound, so the BER elements are scanned in one flat pass.
"""

import re
from collections.abc import Iterator

from milter_nb.message.limits import Budget

MEDIA_TYPES = (b"application/pkcs7-mime", b"application/x-pkcs7-mime")
_PKCS7 = bytes.fromhex("2a864886f70d0107")
_DATA, _SIGNED_DATA = _PKCS7 + b"\x01", _PKCS7 + b"\x02"
_ENCRYPTED_TYPES = (_PKCS7 + b"\x03", bytes.fromhex("2a864886f70d0109100117"))  # Also AuthEnvelopedData.
_END_OF_CONTENTS, _OCTET_STRING, _OBJECT_IDENTIFIER, _IS_CONSTRUCTED = 0x00, 0x04, 0x06, 0x20
_ELEMENT_COST = 1000
_HEADER_FIELD = re.compile(rb"[!-9;-~]{1,80}:")


def is_encrypted(data: bytes) -> bool:
    """Return whether the CMS structure `data` is encrypted."""
    return any(identifier in data[:32] for identifier in _ENCRYPTED_TYPES)


def extract_signed_entity(data: bytes, budget: Budget) -> bytes | None:
    """Return the MIME entity in the CMS SignedData `data`, or None if it has none."""
    elements = _iterate_primitive_elements(data, budget)
    if (
        next(elements, None) != (_OBJECT_IDENTIFIER, _SIGNED_DATA)
        or (_OBJECT_IDENTIFIER, _DATA) not in elements
    ):
        return None
    chunks = []
    for tag, value in elements:
        if tag == _OCTET_STRING:
            chunks.append(value)
        elif tag != _END_OF_CONTENTS:
            break
    content = b"".join(chunks)
    return content if _HEADER_FIELD.match(content) else None  # A signed file, such as a PDF, is not one.


def _iterate_primitive_elements(data: bytes, budget: Budget) -> Iterator[tuple[int, bytes]]:
    """Yield the tag and value of each primitive element, in order. A truncated value is yielded too."""
    position = 0
    while position + 2 <= len(data) and budget.spend_steps(_ELEMENT_COST):
        tag, length = data[position : position + 2]
        position += 2
        if length > 0x7F:
            start, position = position, position + (length & 0x7F)
            length = int.from_bytes(data[start:position])
        if not tag & _IS_CONSTRUCTED:
            yield tag, data[position : position + length]
            position += length
