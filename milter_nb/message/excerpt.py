"""Defines the excerpt: the bounded, normalized extract of a message from which features are computed.

A training example stores the excerpt instead of the message. It has six NUL-terminated text sections, which
kernels locate with `features.spans`.
"""

from typing import NamedTuple

SECTION_TERMINATOR = 0
# Prefix of the annotation that holds possibly hidden text, which can only raise the spam score.
POSSIBLY_HIDDEN_PREFIX = b"doubtful "
# Prefixes of the annotations that hold the words and links of attached documents. They too can only raise it.
DOCUMENT_TEXT_PREFIX, DOCUMENT_LINKS_PREFIX = b"document-text ", b"document-links "


class Excerpt(NamedTuple):
    """The sections of an excerpt, in stored order."""

    headers: bytes = b""  # One `Name: value` per line.
    subject: bytes = b""
    text: bytes = b""  # The visible text.
    markup: bytes = b""  # HTML tags.
    links: bytes = b""  # Link targets, one per line.
    annotations: bytes = b""  # Annotations, one per line: a field name, a space and a value.


def join_sections(*sections: bytes | bytearray) -> bytes:
    return b"\0".join((*sections, b""))


def split_sections(excerpt: bytes) -> Excerpt:
    return Excerpt(*excerpt.split(b"\0")[:-1])
