"""Decodes a stored file: decompression, byte-order marks, UTF-16 and bare CR line endings."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any
lazy import zlib
lazy from compression import bz2, gzip, lzma, zstd

from milter_nb.sources.folder import create_format_error

ReadFunction = Callable[[int], bytes]  # Returns the requested number of bytes, or fewer at end of file.

CHUNK_BYTES = 2**16
_COMPRESSION_SIGNATURE = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\0)|(?P<zstd>\(\xb5/\xfd)"
)
DBOX_FORMAT = "mdbox or sdbox"  # Both have the same file header and directory layout.
_UNSUPPORTED_FORMATS = {
    DBOX_FORMAT: re.compile(rb"[12] M[0-9a-f]+ C[0-9a-f]+\n"),
    "lz4": re.compile(rb"Dovecot-LZ4\r\*\x9b\xc5"),
    "mail_crypt": re.compile(rb"CRYPTED\x03\x07"),
}
_UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class CorruptFileError(Exception):
    """A compressed file or an mbox cannot be read to its end."""


def decode_stream(read: ReadFunction, source: str) -> tuple[bytes, Iterator[bytes]]:
    """Return the first decoded chunk of the file that `read` reads, and an iterator over the others.

    Memory use is bounded. Raise SourceError, naming `source`, for a storage format that only Dovecot can
    read.
    """
    remaining_chunks: Iterator[bytes] = iter(partial(read, CHUNK_BYTES), b"")
    head = read(CHUNK_BYTES)
    if compression_match := _COMPRESSION_SIGNATURE.match(head):
        remaining_chunks = _decompress_chunks(str(compression_match.lastgroup), _PrefixedStream(head, read))
        head = next(remaining_chunks, b"")
    for format_name, signature in _UNSUPPORTED_FORMATS.items():
        if signature.match(head):
            raise create_format_error(source, format_name)
    if head.startswith(_UTF16_BOMS):
        remaining_chunks = map(
            str.encode, codecs.iterdecode(chain([head], remaining_chunks), "utf-16", "replace")
        )
        head = next(remaining_chunks, b"")
    head = head.removeprefix(codecs.BOM_UTF8)
    if head.find(b"\n") < 0 <= head.find(b"\r", 0, -1):
        return head.replace(b"\r", b"\n"), (chunk.replace(b"\r", b"\n") for chunk in remaining_chunks)
    return head, remaining_chunks


class _PrefixedStream:
    """A stream that returns the already consumed `head` and then calls `read`, since a pipe cannot seek."""

    def __init__(self, head: bytes, read: ReadFunction) -> None:
        self._head, self._read = io.BytesIO(head), read

    def read(self, size: int) -> bytes:
        return self._head.read(size) or self._read(size)


def _decompress_chunks(compression_format: str, file: Any) -> Iterator[bytes]:
    module = {"gzip": gzip, "bzip2": bz2, "xz": lzma, "zstd": zstd}[compression_format]
    try:
        yield from iter(partial(module.open(file).read, CHUNK_BYTES), b"")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if getattr(error, "errno", None):  # An I/O error, not corrupt data.
            raise
        raise CorruptFileError(f"its {compression_format} data is damaged or truncated") from error
