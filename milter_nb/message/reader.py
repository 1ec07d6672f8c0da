"""Parses a raw message into a `Message` with its excerpt."""

import re
from collections.abc import Sequence
from functools import lru_cache

from milter_nb.message import header_scanner, limits
from milter_nb.message.body import BodyExtractor
from milter_nb.message.charsets import decode_header, find_first_codec
from milter_nb.message.connection import build_connection_annotations, is_public_connection
from milter_nb.message.documents.limits import LIMIT_NAME
from milter_nb.message.excerpt import join_sections
from milter_nb.message.header_fields import Header, normalize_address, parse_single_address
from milter_nb.message.identity import normalize_subject
from milter_nb.message.limits import Budget
from milter_nb.message.mime import MAX_SMTP_LINE_BYTES, MultipartSplitter, Part, build_part, rejoin_long_lines
from milter_nb.message.status_header import FIRST_KEY, NO_RESULTS, AuthenticationResults, Status
from milter_nb.message.trace_headers import Hop, Trace, parse_hop, parse_trace
lazy from milter_nb.message.documents.annotations import build_document_annotations
lazy from milter_nb.message.documents.client import parse_documents
lazy from milter_nb.message.documents.content import Content

GTUBE = b"XJS*C4JDBQADN1.NSBN3*2IDNEN*GTUBE-STANDARD-ANTI-UBE-TEST-EMAIL*C.34X"
_SUBJECT_TAG = re.compile(
    rb"^spam: |(?:[*?]{2,9}+|[\[{(<]) ?(?:(?:possible|probable|suspected|likely) )?"
    rb"(?:spam|junk|unsure|unchecked)(?:\?(?!\?))?"
    rb"(?:[ :=]{0,2}+\(?-?[\d./]{1,12}+\)?)? ?(?:[*?]{2,9}+|[\]})>]):? ?",
    re.IGNORECASE,
)
_TAG_WORD = re.compile(rb"spam|junk|unsure|unchecked")  # A prefilter, much faster than _SUBJECT_TAG.
# postsrsd rewrites the envelope sender after the milter has seen it. Both reduce to the original address.
_SRS_RETURN_PATH = re.compile(
    rb"\A(Return-Path: <)SRS(?:0|1[=+-][^=\n]*+=[^=\n]*+=)[=+-][^=\n]*+=[^=\n]*+=([^=\n]*+)=([^@\n]*+)@.*"
)
_WARM_UP_MESSAGE = (
    b"Subject: =?utf-8?b?w6k=?=\nContent-Type: multipart/related\n\n--\nContent-Type: text/html\n\nb"
)
_NO_TRACE = Trace()
_MAX_HOP_BYTES = 5000
_MAX_ENCODED_SUBJECT_BYTES = 64 << 10


class Message:
    """A parsed message. Its `authentication` is verified live, or read from our status header.

    `header_index` is the result of `scan_headers` on `raw`, and `root_part` is the top-level MIME entity. If
    `trace` is None, it is parsed on first use.
    """

    __slots__ = (
        "_author",
        "_trace",
        "authentication",
        "budget",
        "connection",
        "copied_headers",
        "decoded_subject",
        "documents",
        "excerpt",
        "header_index",
        "limit",
        "named_parts",
        "raw",
        "root_part",
        "subject",
    )

    budget: Budget
    copied_headers: bytearray  # The header section of the excerpt.
    documents: Sequence[bytes]  # The attached PDF and Office files that are not in the excerpt yet.
    excerpt: bytes
    named_parts: list[tuple[bytes, Part]]  # The parts that may have a file name, each with its buffer.
    subject: bytes
    decoded_subject: bytes  # An input of the message digest, so its computation must never change.
    authentication: AuthenticationResults

    def __init__(
        self, raw: bytes, header_index: list[int], root_part: Part, limit: str | None, trace: Trace | None
    ) -> None:
        self.raw, self.header_index, self.root_part, self._trace = raw, header_index, root_part, trace
        self.limit = limit  # The name of a limit that the message exceeded.
        self._author: bytes | None = None
        self.connection: Hop | None = None  # Set if it came from a public client.

    def get_raw_field(self, field_index: int) -> bytes:
        """Return the first raw value of `field_index`, a `header_scanner` constant, without a search."""
        return self.raw[self.header_index[field_index] : self.header_index[field_index + 1]]

    @property
    def digest_subject(self) -> bytes:
        """The normalized subject that the message digest covers."""
        return normalize_subject(self.decoded_subject)

    @property
    def header(self) -> Header:
        return Header(self.raw, self.root_part.start)

    @property
    def author(self) -> bytes:
        """The normalized From address that verifiers and rules share. Empty unless there is exactly one."""
        if self._author is None:
            start, end = self.header_index[header_scanner.FROM : header_scanner.FROM + 2]
            # `rejoin_long_lines` may have changed a field this long, and with it the address that was signed.
            is_long = end - self.raw.rfind(b"\n", 0, start) - 1 >= MAX_SMTP_LINE_BYTES
            is_ambiguous = is_long or self.header_index[header_scanner.FROM_COUNT] != 1
            self._author = (
                b"" if is_ambiguous else normalize_address(parse_single_address(self.raw[start:end]) or b"")
            )
        return self._author

    @property
    def has_duplicate_field(self) -> bool:
        """Whether one of `SINGLETON_NAMES` occurs twice. DKIM reads the last, clients the first."""
        return bool(self.header_index[header_scanner.DUPLICATE_MASK])

    def has_field(self, name: str) -> bool:
        """Return whether the header has the field `name`, which is one of `SINGLETON_NAMES`."""
        return bool(
            self.header_index[header_scanner.SINGLETON_MASK] >> header_scanner.SINGLETON_NAMES.index(name) & 1
        )

    @property
    def trace(self) -> Trace:
        """The trace fields that this site added to stored mail. Empty for incoming and attached mail."""
        if self._trace is None:
            self._trace = parse_trace(self.raw)
        return self._trace

    @property
    def status(self) -> Status | None:
        """The status header that this filter added, or None if it is absent or may be forged."""
        may_have_status = (
            self.header_index[header_scanner.STATUS_COUNT]
            and self.raw.find(FIRST_KEY, 0, self.root_part.start) > 0
        )
        return self.trace.status if may_have_status else None


class Reader:
    """Parses messages, and accepts any bytes. Not thread-safe: its buffers are reused."""

    def __init__(self) -> None:
        self._headers = bytearray(limits.MAX_HEADER_BYTES)
        self._header_index = header_scanner.create_header_index()
        self._body_extractor = BodyExtractor()

    def read_stored(self, raw: bytes) -> Message:
        """Parse stored mail `raw` as the milter received it, unwrapping a local SpamAssassin report."""
        message = self._parse_header(raw, None)
        may_be_report = message.root_part.media_type == b"multipart/mixed" and raw.find(b"x-spam-type") >= 0
        if may_be_report and message.trace.may_unwrap and (original := self._unwrap_report(message)):
            message = self._parse_header(original, None)
        if (hop := message.trace.entry_hop) and is_public_connection(hop):
            message.connection = hop
        trusted_status = message.status and message.trace.trusted_status
        # The connection features read the first Received field, so a content filter's fields must be removed.
        if trusted_status or (message.connection and len(message.trace.hops) > 1):
            header = message.trace.rebuild_scored_header(message.raw, message.root_part.start)
            header_scanner.scan_headers(header, 0, len(header), self._headers, self._header_index)
            message.copied_headers = self._headers[: self._header_index[header_scanner.COPIED_SIZE]]
        return self.read_body(message, trusted_status.authentication if trusted_status else NO_RESULTS)

    def read_incoming(self, raw: bytes, results: AuthenticationResults = NO_RESULTS) -> Message:
        """Parse `raw` in the milter, with live authentication `results`. No header field is trusted."""
        return self.read_body(self.read_header(raw), results)

    def read_header(self, raw: bytes) -> Message:
        """Parse only the header of the incoming `raw`. Other messages may be parsed before `read_body`."""
        message = self._parse_header(raw, _NO_TRACE)
        # The first Received field is the one that `milter.session` wrote.
        message.connection = _parse_connection(
            message.get_raw_field(header_scanner.RECEIVED)[:_MAX_HOP_BYTES]
        )
        return message

    def read_attached(self, raw: bytes) -> Message:
        """Parse `raw`, which was attached to another message. No header field is trusted."""
        return self.read_body(self._parse_header(raw, _NO_TRACE), NO_RESULTS)

    def _parse_header(self, raw: bytes, trace: Trace | None) -> Message:
        limit = "size" if len(raw) > limits.MAX_MESSAGE_BYTES else None
        raw = rejoin_long_lines(raw)
        end = min(len(raw), limits.MAX_MESSAGE_BYTES)
        header_scanner.scan_headers(raw, 0, end, self._headers, self._header_index)
        header_index = self._header_index.tolist()
        if (
            header_index[header_scanner.FIELD_COUNT] > limits.MAX_HEADER_FIELDS
            or header_index[header_scanner.BODY_START] > limits.MAX_SEARCHED_HEADER_BYTES
        ):
            limit = "headers"
        budget = Budget()
        message = Message(raw, header_index, build_part(raw, header_index, end, budget), limit, trace)
        message.budget, message.copied_headers = (
            budget,
            self._headers[: header_index[header_scanner.COPIED_SIZE]],
        )
        return message

    def read_body(self, message: Message, results: AuthenticationResults) -> Message:
        """Add the excerpt and the authentication `results` to `message`, whose header is already parsed."""
        self.read_body_without_documents(message, results)
        if message.documents:
            self.add_documents(message, parse_documents(message.documents))
        return message

    def add_documents(self, message: Message, contents: Sequence[Content]) -> None:
        """Add `contents`, which `parse_documents` returned for `message.documents`, to the excerpt."""
        normalize_text = self._body_extractor.builder.normalize_document_text
        if annotations := b"\n".join(build_document_annotations(contents, normalize_text)):
            separator = b"" if message.excerpt.endswith(b"\0\0") else b"\n"
            message.excerpt = b"%s%s%s\0" % (message.excerpt[:-1], separator, annotations)
        if any(content.exceeds_limit for content in contents):
            message.limit = message.limit or LIMIT_NAME
        message.documents = ()

    def read_body_without_documents(self, message: Message, results: AuthenticationResults) -> Message:
        """Like `read_body`, but never block. The caller passes `message.documents` to `parse_documents`."""
        raw, header_index, root_part = message.raw, message.header_index, message.root_part
        subject = raw[header_index[header_scanner.SUBJECT] : header_index[header_scanner.SUBJECT + 1]]
        extractor = self._body_extractor
        extractor.extract_body(raw, root_part, find_first_codec(subject), message.budget)
        message.decoded_subject = self._decode_header_value(subject)
        subject = extractor.builder.normalize_header_value(message.decoded_subject)

        annotations = extractor.builder.annotations
        sender = raw[header_index[header_scanner.FROM] : header_index[header_scanner.FROM + 1]]
        if sender.find(b"=?") >= 0 or not sender.isascii():
            decoded_sender = extractor.builder.normalize_header_value(self._decode_header_value(sender))
            annotations.append(b"from-name " + decoded_sender.partition(b"<")[0].strip(b'" '))
        annotations += _build_authentication_annotations(results)
        if message.connection:
            annotations += build_connection_annotations(message.connection)

        text, markup, links = extractor.builder.finish_message()
        copied_headers = message.copied_headers
        if copied_headers.startswith(b"Return-Path: <SRS"):
            copied_headers = bytearray(_SRS_RETURN_PATH.sub(rb"\1\3@\2>", copied_headers))
        message.excerpt = join_sections(copied_headers, subject, text, markup, links, b"\n".join(annotations))
        message.subject, message.authentication = subject, results
        message.limit = message.limit or message.budget.limit or extractor.documents.limit
        message.documents = extractor.documents.pop_documents()
        message.named_parts = extractor.pop_named_parts()
        return message

    def warm_up(self) -> Message:
        """Parse a message that uses every parsing kernel, so that all are compiled or loaded."""
        return self.read_stored(_WARM_UP_MESSAGE)

    def _unwrap_report(self, message: Message) -> bytes | None:
        """Return the original message if `message` is a SpamAssassin report, else None."""
        raw, root_part, splitter = message.raw, message.root_part, MultipartSplitter()
        for start, end in splitter.split_multipart(raw, root_part, Budget())[0][1:2]:
            part = splitter.parse_part(raw, start, end, root_part, message.budget)
            if part.parameters.get(b"x-spam-type") == b"original":
                return raw[part.start : part.end]
        return None

    def _decode_header_value(self, value: bytes) -> bytes:
        value = decode_header(
            b" ".join(value[:_MAX_ENCODED_SUBJECT_BYTES].split()), self._body_extractor.codec
        )
        if _TAG_WORD.search(value.lower()):
            value = _SUBJECT_TAG.sub(b"", value)
        return value


@lru_cache(maxsize=256)
def _parse_connection(received: bytes) -> Hop | None:
    hop = parse_hop(received)
    return hop if is_public_connection(hop) else None


@lru_cache(maxsize=256)
def _build_authentication_annotations(results: AuthenticationResults) -> list[bytes]:
    """An absent result has no annotation, and neither has a DNS failure, so both are no evidence."""
    outcome, _, domain = (results.dkim or "").partition(":")
    spf = "aligned" if results.spf_domain else results.spf
    values = {"dkim": outcome, "dkim-domain": domain, "spf": spf, "dmarc": results.dmarc}
    return [f"{name} {value}".encode() for name, value in values.items() if value and value != "temperror"]
