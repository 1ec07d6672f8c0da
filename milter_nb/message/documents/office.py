"""Extracts the text and external links of Office Open XML and OpenDocument files.

Members are decompressed and parsed in chunks, so the work is bounded whatever sizes the archive declares.
"""

import io
import re
import struct
import zipfile
import zlib
from contextlib import suppress
from typing import IO
from xml.parsers import expat

from milter_nb.message.documents import limits
from milter_nb.message.documents.content import ContentBuilder

_CHUNK_BYTES = 16 << 10
_MEMBER_COST = 20  # In elements, so that empty members are bounded too.
_DIRECTORY_ENTRY_SIGNATURE = b"PK\1\2"
_BOUNDED_METHODS = (
    zipfile.ZIP_STORED,
    zipfile.ZIP_DEFLATED,
)  # zipfile does not bound the others.
_PARSE_ERRORS = (
    zipfile.BadZipFile, zlib.error, struct.error, expat.ExpatError,
    EOFError, LookupError, OverflowError, RuntimeError, ValueError,
)  # fmt: skip
# The groups are in reading order. Relationships come first, so that long text cannot displace the links.
_MEMBER_NAME = re.compile(
    r"(.*\.rels)|(content\.xml|word/document\d*\.xml|xl/sharedstrings\.xml|ppt/slides/[^/]*\.xml)|(.*\.xml)"
)
_TEMPLATE_NAME = re.compile(
    r"docprops/|customxml/|ppt/slide(?:layout|master)s/|\w+/theme/|(?:word|xl)/styles\w*\.xml"
    r"|word/(?:numbering|fonttable)\.xml|xl/calcchain\.xml"
)
_NUMBER = re.compile(r"\d+")
_FIELD_URL = re.compile(r"(?:https?|ftp):[^\s\"]+", re.I)
_FIELD_ELEMENTS = frozenset(("instrText", "f"))  # A Word field, and a spreadsheet formula.
_SEPARATOR_ELEMENTS = frozenset(("p", "h", "si", "c", "tab", "br", "cr", "s", "line-break", "comment"))
_FALSE_VALUES = frozenset(("0", "false", "off"))


def extract_office(data: bytes, builder: ContentBuilder) -> None:
    """Add the zip archive `data` to `builder`, and skip corrupt members."""
    if data.count(_DIRECTORY_ENTRY_SIGNATURE) > limits.MAX_ZIP_MEMBERS:
        builder.exceeds_limit = True
        return
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except _PARSE_ERRORS:
        return
    parser = _MemberParser(builder, is_open_document="content.xml" in archive.namelist())
    for member in _list_xml_members(archive):
        if builder.exceeds_limit:
            break
        with suppress(*_PARSE_ERRORS), archive.open(member) as stream:
            parser.parse_member(stream)


def _list_xml_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """Return the members that may hold text or links, in reading order."""
    keys = {}
    for member in archive.infolist():
        name = member.filename.lower()
        match = _MEMBER_NAME.fullmatch(name)
        if match and member.compress_type in _BOUNDED_METHODS and not _TEMPLATE_NAME.match(name):
            keys[member] = match.lastindex, _NUMBER.sub(lambda number: number[0].zfill(6), name)
    return sorted(keys, key=keys.__getitem__)


def _reject_declaration(*_: object) -> None:
    raise ValueError("an entity or a default attribute could expand without bound")


class _MemberParser:
    """Parses the XML members of one archive. Namespace prefixes are ignored, since a file chooses them."""

    def __init__(self, builder: ContentBuilder, is_open_document: bool) -> None:
        self._builder = builder
        self._text_elements = ("t", "p", "h") if is_open_document else ("t",)
        self._remaining_bytes, self._remaining_elements = limits.MAX_XML_BYTES, limits.MAX_XML_ELEMENTS
        self._field_fragments: list[str] = []

    def parse_member(self, stream: IO[bytes]) -> None:
        self._text_depth = 0
        self._is_in_field = self._is_hidden_run = self._is_string_cell = False
        self._remaining_elements -= _MEMBER_COST
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start_element, self._end_element
        parser.CharacterDataHandler, parser.EntityDeclHandler = self._add_characters, _reject_declaration
        parser.AttlistDeclHandler = _reject_declaration
        try:
            while not self._builder.exceeds_limit and (chunk := stream.read(_CHUNK_BYTES)):
                self._remaining_bytes -= len(chunk)
                parser.Parse(chunk)
                self._builder.exceeds_limit |= min(self._remaining_bytes, self._remaining_elements) < 0
            parser.Parse(b"", True)  # Expat defers a token that spans chunks.
        finally:
            self._end_field()
            self._builder.add_separator()

    def _is_text_element(self, name: str) -> bool:
        return name in self._text_elements or (name == "v" and self._is_string_cell)

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        self._remaining_elements -= 1
        name = name.rpartition(":")[2]
        if self._is_text_element(name):
            self._text_depth += 1
        elif name in _FIELD_ELEMENTS:
            self._is_in_field = True
        elif name == "r":
            self._is_hidden_run = False
        elif name == "vanish":  # Hidden characters could split a word.
            self._is_hidden_run = _FALSE_VALUES.isdisjoint(attributes.values())
        elif name == "c":
            self._is_string_cell = attributes.get("t") == "str"
        elif name == "fldChar":
            self._end_field()
        elif name == "Relationship" and attributes.get("TargetMode") == "External":
            self._builder.add_url(attributes.get("Target", ""))
        for key, value in attributes.items():
            if key.endswith(":href"):
                self._builder.add_url(value)
            elif key.endswith((":instr", ":formula")):
                self._add_field_urls(value)

    def _end_element(self, name: str) -> None:
        name = name.rpartition(":")[2]
        if self._text_depth and self._is_text_element(name):
            self._text_depth -= 1
        elif name in _FIELD_ELEMENTS:
            self._is_in_field = False
            if name == "f":
                self._end_field()
        if name in _SEPARATOR_ELEMENTS:
            self._builder.add_separator()

    def _add_characters(self, text: str) -> None:
        if self._is_in_field:
            self._field_fragments.append(text)
        elif self._text_depth and not self._is_hidden_run:
            self._builder.add_text(text)

    def _end_field(self) -> None:
        """Add the URLs of the current field, whose instruction may be split across runs."""
        self._add_field_urls("".join(self._field_fragments))
        self._field_fragments.clear()

    def _add_field_urls(self, instruction: str) -> None:
        for url in _FIELD_URL.findall(instruction[: 2 * limits.MAX_URL_LENGTH]):
            self._builder.add_url(url)
