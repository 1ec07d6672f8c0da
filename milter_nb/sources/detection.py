"""Detects whether a file is one message, an mbox or not mail, and yields its messages."""

import re
from collections.abc import Iterator

from milter_nb.sources import mbox
from milter_nb.sources.decoding import CorruptFileError, ReadFunction, decode_stream
from milter_nb.sources.folder import MAX_READ_BYTES, Mail, NotMail

_HEADER_FIELD = re.compile(rb"[A-Za-z][-\w]{1,100}:(?:[ \t]|[ -~]{0,998}\r?\n)")
_SAMPLE_BYTES = 8192
# Control bytes, except whitespace and those that ISO 2022 text uses.
_CONTROL_BYTES = bytes([*range(1, 9), *range(16, 27), *range(28, 32)])
_BINARY_SIGNATURES = (b"%PDF-", b"%!PS", b"GIF87a", b"GIF89a", b"\x89PNG", b"\xff\xd8\xff", b"PK\3\4")


def read_file_messages(
    read: ReadFunction, source: str, *, is_named: bool = False, is_single_message: bool = False
) -> Iterator[Mail | NotMail]:
    """Yield the messages of the file that `read` reads, labeled with `source`.

    `is_named` means that the user named this file itself. `is_single_message` disables mbox splitting.
    """
    try:
        head, remaining_chunks = decode_stream(read, source)
        if first_from_line := mbox.match_first_from_line(head):
            if not is_single_message:
                yield from _read_mbox_messages(first_from_line, remaining_chunks, source, is_named)
                return
            head = head[first_from_line.end() :]
        yield classify_content(source, _join_chunks(head, remaining_chunks), is_named)
    except CorruptFileError as error:
        yield NotMail(source, str(error))


def classify_content(source: str, raw: bytes, is_standalone: bool) -> Mail | NotMail:
    """Return `raw` as Mail, or as NotMail if it is empty or binary.

    Content that starts with a header field is always mail. `source` and `is_standalone` are copied to the
    result.
    """
    if not _HEADER_FIELD.match(raw):
        if not raw or raw.isspace():
            return NotMail(source, "it is empty")
        if _is_binary(raw[:_SAMPLE_BYTES]):
            return NotMail(source, "it is binary")
    return Mail(source, raw, is_standalone)


def _is_binary(sample: bytes) -> bool:
    control_count = len(sample) - len(sample.translate(None, _CONTROL_BYTES))
    return b"\0" in sample or control_count > len(sample) / 25 or sample.startswith(_BINARY_SIGNATURES)


def _join_chunks(head: bytes, remaining_chunks: Iterator[bytes]) -> bytes:
    chunks, remaining_bytes = [head], MAX_READ_BYTES - len(head)
    for chunk in remaining_chunks:
        chunks.append(chunk[:remaining_bytes])
        remaining_bytes -= len(chunk)
        if remaining_bytes <= 0:
            break
    return b"".join(chunks)


def _read_mbox_messages(
    first_from_line: re.Match[bytes], remaining_chunks: Iterator[bytes], source: str, is_named: bool
) -> Iterator[Mail | NotMail]:
    for message_number, (raw, is_last) in enumerate(
        mbox.split_messages(first_from_line, remaining_chunks), 1
    ):
        is_only_message = (
            is_last and message_number == 1
        )  # A single saved message often keeps its From_ line.
        is_standalone = is_named and is_only_message
        if not (mbox.is_folder_data(raw) or (mbox.is_deleted(raw) and not is_standalone)):
            yield classify_content(
                source if is_only_message else f"{source}:{message_number}", raw, is_standalone
            )
