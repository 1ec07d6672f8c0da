"""The `blocked_extensions` setting: finds such a file among a message's attachments and zip archives."""

import re
from collections.abc import Iterator

from milter_nb.errors import ConfigError
from milter_nb.message.charsets import decode_header
from milter_nb.message.limits import Budget
from milter_nb.message.mime import MESSAGE_TYPES, Part, list_filenames
from milter_nb.message.reader import Message
from milter_nb.message.transfer_encoding import decode_transfer_encoding

_ZIP_TYPES = (b"application/zip", b"application/x-zip", b"application/x-zip-compressed")
# A central directory record, up to the name. `zipfile` has no entry limit, and refuses a damaged archive.
_ZIP_ENTRY = re.compile(rb"PK\x01\x02.{24}(..).{16}", re.DOTALL)
_DOCUMENT_TYPES = (b"image/", b"text/", b"application/pdf", b"application/vnd.o")
_EXECUTABLE_SIGNATURE = b"MZ"
_ZIP_ENTRY_COST = 10_000
_MAX_NAME_BYTES = 100
# Windows drops dots and spaces at the end of a name, and mail clients drop control and format characters.
_IGNORED_CHARACTERS = re.compile("[\0-\x1f\x7f\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_TRAILING_CHARACTERS = ". \xa0\u3000'\""
_EXTENSION = re.compile(r"\*?\.?(\w[\w.+-]*)")


class BlockedExtensions:
    """Raises ConfigError if one of `entries` is not an extension."""

    def __init__(self, entries: tuple[str, ...]) -> None:
        self._suffixes = tuple(map(_parse_entry, entries))

    def find_filename(self, message: Message) -> str | None:
        """Return the first file name in `message` that has a blocked extension."""
        budget = Budget()  # Not the message's, which a sender can exhaust with an earlier part.
        for raw, part in message.named_parts if self._suffixes else ():
            if part.media_type in MESSAGE_TYPES:  # Its name is a subject, and it opens as a message.
                continue
            names = [_normalize_name(decode_header(name, None)) for name in list_filenames(part, budget)]
            if part.media_type in _ZIP_TYPES or any(name.endswith(".zip") for name in names):
                names += map(_normalize_name, _iterate_zip_names(raw, part, budget))
            for name in names:
                if name.endswith(self._suffixes) and not _is_domain_name(name, raw, part):
                    return name
        message.limit = message.limit or budget.limit
        return None


def _normalize_name(name: bytes) -> str:
    text = _IGNORED_CHARACTERS.sub("", name.decode(errors="replace"))
    return text.rstrip(_TRAILING_CHARACTERS)[-_MAX_NAME_BYTES:].lower()


def _is_domain_name(name: str, raw: bytes, part: Part) -> bool:
    """Return whether `name` ends in .com only because it was made from a title, an address or a URL."""
    if not (name.endswith(".com") and part.media_type.startswith(_DOCUMENT_TYPES)):
        return False
    start = decode_transfer_encoding(raw, part.start, min(part.start + 100, part.end), part.encoding)
    return not start.startswith(_EXECUTABLE_SIGNATURE)


def _iterate_zip_names(raw: bytes, part: Part, budget: Budget) -> Iterator[bytes]:
    if budget.spend_steps(part.end - part.start):
        data = decode_transfer_encoding(raw, part.start, part.end, part.encoding)
        for entry in _ZIP_ENTRY.finditer(data):
            if not budget.spend_steps(_ZIP_ENTRY_COST):
                return
            end = entry.end() + int.from_bytes(entry[1], "little")
            if not data.startswith(b"__MACOSX/", entry.end()):  # Metadata, also of directories.
                yield data[max(entry.end(), end - _MAX_NAME_BYTES) : end]


def _parse_entry(entry: str) -> str:
    if not (match := _EXTENSION.fullmatch(entry.strip().lower())):
        raise ConfigError(
            f'the blocked_extensions entry {entry!r} is not an extension. Write one per entry, such as "exe".'
        )
    return f".{match[1]}"
