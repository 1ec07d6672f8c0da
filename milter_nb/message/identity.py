"""Normalizes a subject for the message digest, with the same result under every Unicode version.

The first release used Unicode 14. Unicode never changes the normalization of an assigned character, so only
later characters can differ. They are replaced by placeholders during normalization, and so stay unchanged.
"""

import re
import unicodedata
from functools import cache
from pathlib import Path

from milter_nb.message.limits import MAX_SUBJECT_BYTES
from milter_nb.message.normalization import BUFFER_PADDING, write_plain_text

# By UTF-8 length, so that a long subject is truncated at the same index. None has or is a decomposition.
_PLACEHOLDERS = {2: "\xa4", 3: "\uffff", 4: "\U0010ffff"}
_PLACEHOLDER_PATTERN = re.compile(f"[{''.join(_PLACEHOLDERS.values())}]")
_PRINTABLE_ASCII = bytes(range(0x20, 0x7F))


def is_plain_ascii(value: bytes) -> bool:
    """Return whether normalizing the header `value` would only collapse its spaces."""
    return len(value) <= MAX_SUBJECT_BYTES and not value.translate(None, _PRINTABLE_ASCII)


def normalize_subject(subject: bytes) -> bytes:
    """Return the decoded `subject` in NFKC, without invisible characters. The result must never change."""
    if is_plain_ascii(subject):
        return b" ".join(subject.split())
    originals: list[str] = []

    def mask_character(match: re.Match[str]) -> str:
        originals.append(match[0])
        return _PLACEHOLDERS[len(match[0].encode())]

    masked = _compile_mask_pattern().sub(mask_character, subject.decode(errors="surrogateescape"))
    buffer = bytearray(MAX_SUBJECT_BYTES + BUFFER_PADDING)
    size = write_plain_text(masked.encode(errors="surrogateescape"), buffer, 0)
    text = buffer[:size].decode(errors="replace").replace("\u202e", "").replace("\u202c", "")
    remaining = iter(originals)
    normalized = unicodedata.normalize("NFC", text)
    return _PLACEHOLDER_PATTERN.sub(lambda match: next(remaining, match[0]), normalized).encode()


@cache
def _compile_mask_pattern() -> re.Pattern[str]:
    """Match a placeholder, or a character that Unicode 14 lacks and that `write_plain_text` does not drop."""
    table = Path(__file__).with_name("unicode-14.txt").read_text(encoding="ascii")
    ranges = re.findall(r"(\w+)-(\w+)", table)
    assigned = "".join(rf"\U{first:0>8}-\U{last:0>8}" for first, last in ranges)
    return re.compile(rf"[^{assigned}\U000e0000-\U000e0fff]|{_PLACEHOLDER_PATTERN.pattern}")
