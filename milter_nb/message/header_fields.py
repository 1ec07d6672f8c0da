"""Splits a header into fields and parses addresses, without Numba. `header_scanner` is the fast path.

Lines may end in LF or CRLF. As in Postfix, the header ends at the first line that is not a field.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from milter_nb.domain_names import encode_domain
from milter_nb.message.limits import MAX_HEADER_FIELDS, MAX_SEARCHED_HEADER_BYTES

MAX_FIELD_VALUES = 100  # Per field name.
_MAX_ADDRESS_FIELD_BYTES = 2000
_MAX_ADDRESS_BYTES = 320

_NAME, _VALUE = rb"[!-9;-~]++", rb"[^\n]*+(?:\n[ \t][^\n]*+)*+"
_FIELD = re.compile(rb"(%s)[ \t]*+:(%s)\n?" % (_NAME, _VALUE))
_HEADER_END = re.compile(rb"\n(?![ \t]|%s[ \t]*+:)" % _NAME)
_DELIMITER = re.compile(rb'(\\.|[()"])', re.DOTALL)
_PLAIN_QUOTED = re.compile(rb"[\w./@-]*")
_PLAIN_QUOTED_IN_ADDRESS = re.compile(rb'[\w./@-]*+|[^\s<>,;:@"()\\]*+')
_SPACED_SEPARATOR = re.compile(rb"(?:(?<!\s)\s++)?([@.])\s*+")
# A display name may hold an unquoted comma or "@", but with both it is a list of addresses.
_SINGLE_MAILBOX = re.compile(rb"(?:[^<@]*+|[^<,]*+)<([^<>@]++@[^<>@,]++)>|([^<>@,]++@[^<>@,]++)")
_SIMPLE_MAILBOX = re.compile(rb'\s*+(?:"[^"\\]*+"\s*+|[^<@("\\]*+)<([\w.+=-]++@[\w.-]++)>\s*+')


class Field(NamedTuple):
    """One header field."""

    name: bytes
    value: bytes  # Unmodified, from after the colon to the line ending.
    end: int  # The offset of the next line.


def split_fields(raw: bytes, start: int = 0) -> Iterator[Field]:
    """Yield the fields of `raw` from offset `start`. There may be millions, so consume it lazily."""
    while field := _FIELD.match(raw, start):
        start = field.end()
        yield Field(field[1], field[2].removesuffix(b"\r"), start)


def find_header_end(raw: bytes) -> int:
    """Return the offset in `raw` of the line after the last header field."""
    if not _FIELD.match(raw):
        return 0
    match = _HEADER_END.search(raw)
    return match.end() if match else len(raw)


class Header:
    """Case-insensitive field lookup in the header raw[:end]. All values are untrusted."""

    __slots__ = ("_end", "_raw")

    def __init__(self, raw: bytes, end: int | None = None) -> None:
        self._raw, self._end = raw, find_header_end(raw) if end is None else end

    def get_values(self, name: bytes) -> list[bytes]:
        """Return up to MAX_FIELD_VALUES values of `name`, in order, unfolded and stripped but not decoded."""
        return [*islice(self._iter_values(name, self._end), MAX_FIELD_VALUES)]

    def get_first_value(self, name: bytes) -> bytes:
        """Return the first value of the field `name`, or b"" if MAX_SEARCHED_HEADER_BYTES have none."""
        return next(self._iter_values(name, min(self._end, MAX_SEARCHED_HEADER_BYTES)), b"")

    def get_first_values(self, names: tuple[bytes, ...]) -> dict[bytes, bytes]:
        """Return the first value of each field in `names` that is present, by lowercase name, in one pass.

        Only the first MAX_SEARCHED_HEADER_BYTES are searched.
        """
        end = min(self._end, MAX_SEARCHED_HEADER_BYTES)
        first_line_pattern, later_line_pattern = _compile_field_patterns(*names)
        fields = [
            first_line_pattern.match(self._raw, 0, end),
            # The scanner's limit, so that no field that it reads is missed.
            *islice(later_line_pattern.finditer(self._raw, 0, end), MAX_HEADER_FIELDS),
        ]
        return {
            match[1].lower(): match[2].translate(None, b"\r\n").strip() for match in fields[::-1] if match
        }

    def _iter_values(self, name: bytes, end: int) -> Iterator[bytes]:
        first_line_pattern, later_line_pattern = _compile_field_patterns(name)
        if match := first_line_pattern.match(self._raw, 0, end):
            yield match[2].translate(None, b"\r\n").strip()
        for match in later_line_pattern.finditer(self._raw, 0, end):
            yield match[2].translate(None, b"\r\n").strip()


@lru_cache(maxsize=256)
def _compile_field_patterns(*names: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Compile patterns for a field in `names` on the first line, and on any later line.

    Searching for a line feed is several times faster than searching for `^`.
    """
    field = rb"((?i:%s))[ \t]*+:(%s)" % (b"|".join(map(re.escape, names)), _VALUE)
    return re.compile(field), re.compile(rb"\n" + field)


def parse_single_address(value: bytes) -> bytes | None:
    """Return the lowercase address in the field `value`, or None unless there is exactly one."""
    if len(value) > _MAX_ADDRESS_FIELD_BYTES:
        return None
    if simple_match := _SIMPLE_MAILBOX.fullmatch(value):
        return simple_match[1].lower()
    mailbox = _SINGLE_MAILBOX.fullmatch((strip_comments_and_quotes(value, is_address=True) or b"").strip())
    if not mailbox:
        return None
    # A fold is CRLF on the wire and LF in stored mail, and both must give the same address.
    return b" ".join(strip_separator_spaces(mailbox[1] or mailbox[2]).lower().split())


def strip_separator_spaces(text: bytes) -> bytes:
    """Remove whitespace around "@" and "." in `text`. RFC 5322 allows it, and comments, there."""
    return _SPACED_SEPARATOR.sub(rb"\1", text)


def normalize_address(address: bytes) -> bytes:
    """Return `address` in lowercase, without quotes, and with its domain in IDNA form."""
    # Keep the end: truncating the domain would let a sender choose the domain that remains.
    address = address.replace(b'"', b"")[-_MAX_ADDRESS_BYTES:].lower()
    if not address.isascii():
        local, at, domain = address.rpartition(b"@")
        with suppress(UnicodeError):
            local = local.decode().lower().encode()
        address = local + at + encode_domain(domain)
    return address.rstrip(b".")


def strip_comments_and_quotes(value: bytes, *, strict: bool = True, is_address: bool = False) -> bytes | None:
    """Remove comments from `value` and empty its quoted strings, so that neither is parsed as syntax.

    A quoted plain word is kept. With `is_address`, that is any word that is a valid unquoted local part. If a
    comment or quoted string is unterminated, return None if `strict`, else the text before it.
    """
    plain_quoted = _PLAIN_QUOTED_IN_ADDRESS if is_address else _PLAIN_QUOTED
    output: list[bytes] = []
    depth = 0
    quoted: list[bytes] | None = None
    for token in _DELIMITER.split(value):
        if quoted is not None:
            if token == b'"':
                text = b"".join(quoted)
                output.append(b'"%s"' % (text if plain_quoted.fullmatch(text) else b""))
                quoted = None
            else:
                quoted.append(token.removeprefix(b"\\"))
        elif token == b"(":
            depth += 1
            output.append(b" ")
        elif depth:
            depth -= token == b")"
        elif token == b'"':
            quoted = []
        else:
            output.append(token)
    return None if strict and (depth or quoted is not None) else b"".join(output)
