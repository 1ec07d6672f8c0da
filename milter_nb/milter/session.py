"""The state machine for one MTA connection. It takes bytes, and produces replies and complete messages."""

import re
from collections.abc import Sequence
from functools import lru_cache
from io import BytesIO
from typing import NamedTuple

import numpy as np

from milter_nb.errors import ProtocolError
from milter_nb.milter import codec, content
from milter_nb.milter.codec import (
    ABORT,
    BODY,
    CONNECT,
    CONTINUE,
    END_OF_HEADERS,
    END_OF_MESSAGE,
    HEADER,
    HELO,
    MACROS,
    MAIL,
    MAX_PACKET_BYTES,
    NEGOTIATE,
    NO_REPLY,
    QUIT,
    QUIT_AND_RECONNECT,
    RCPT,
)
from milter_nb.native.keywords import build_keyword_table

MAX_RECIPIENTS = 1000  # Postfix's smtpd_recipient_limit.
# Translation table: Postfix replaces these bytes with "?" in its Received header.
_RECEIVED_TRANSLATION = bytes(63 if byte <= 32 or byte in b'<>()\\";@\x7f' else byte for byte in range(256))
_MAX_FIELD_BYTES = 2048  # Postfix's line_length_limit.
_MAX_ADDRESS_BYTES = 320
# Limit on (deletions of one name) * (header count). Postfix rescans the headers for each deletion, and defers
# a message after about ten thousand deletions.
_MAX_DELETION_COST = 2_000_000
_TRUNCATED_BYTES = 64 << 10
_SCRATCH_BYTES = 128 << 10  # Larger than one socket read.
_CONTENT_COMMANDS = HEADER, END_OF_HEADERS, BODY  # In the order of their counts in `content`.
# The commands whose macros are used. `gather_content` skips the macros of content commands, so those must not
# be listed.
_MACRO_STAGES = frozenset((MAIL, codec.DATA, END_OF_MESSAGE))
_TLS_MACRO = re.compile(rb"\{tls_version\}\0[^\0]")
# Overrides milter_helo_macros. Without this macro, all mail would seem to arrive without TLS.
_HELO_MACRO_REQUEST = codec.SMFIM_HELO.to_bytes(4) + b"{tls_version}\0"
_unpack_packet_header = codec.PACKET_HEADER.unpack_from


class IncomingMessage(NamedTuple):
    """A complete message and its envelope. `limit` names the limit that it exceeded, if any."""

    raw: bytes  # Starts with the Return-Path and Received headers that delivery will add.
    start: int  # Offset of the original message in `raw`, after those two headers.
    queue_id: bytes
    limit: str | None
    sender: bytes  # Envelope sender, without angle brackets. Empty for a bounce.
    recipients: list[bytes]  # The first MAX_RECIPIENTS, without angle brackets.
    login: bytes  # SASL login name. Empty if the client is not authenticated.


class _NegotiatedOptions(NamedTuple):
    """The result of option negotiation with the MTA."""

    reply: bytes
    reply_commands: frozenset[int]  # The commands that require a reply.
    space: bytes  # Prefix for header values. If empty, the MTA strips and adds the space itself.
    may_add: bool
    may_delete: bool
    may_hold: bool


class SessionConfig:
    """Settings and scratch buffers shared by the sessions of one listener.

    Headers named in `our_headers` are deleted from every message. Content beyond `max_bytes` is discarded.
    `over_tcp` selects the protocol flags for a TCP socket.
    """

    def __init__(self, our_headers: Sequence[str], max_bytes: int, *, over_tcp: bool) -> None:
        self.names = [name.encode() for name in our_headers]
        self.watched = build_keyword_table({name.lower(): index for index, name in enumerate(our_headers)})
        self.max_bytes = max_bytes
        self.text = bytearray(_SCRATCH_BYTES)
        self.counts = np.zeros(content.WATCHED + len(our_headers), np.int64)
        self.flags = sum(NO_REPLY.values()) | codec.SMFIP_NOEOH | codec.SMFIP_NOUNKNOWN
        self.flags |= codec.SMFIP_HDR_LEADSPC
        # Over TCP, an unanswered DATA leaves Postfix's small writes waiting 40 ms for a delayed ACK.
        self.flags ^= NO_REPLY[codec.DATA] if over_tcp else codec.SMFIP_NODATA


class _MessageBuffer:
    """A partly received message. Defaults are class attributes, because most are never reassigned."""

    has_begun = in_body = False
    start = header_count = 0
    queue_id = sender = resolved_sender = login = b""
    limit: str | None = None
    forged_counts: Sequence[int] = ()  # Number of headers to delete, per name in `SessionConfig.names`.

    def __init__(self) -> None:
        self.text = BytesIO()
        self.recipients: list[bytes] = []


class Session:
    """One MTA connection, with the settings in `config`. The caller does all I/O.

    If `ready_message` is set after `feed` or `accept_message`, no more input is parsed until that message is
    accepted.
    """

    def __init__(self, config: SessionConfig) -> None:
        self.ready_message: IncomingMessage | None = None
        self.is_closed = False
        self._config = config
        self._options: _NegotiatedOptions | None = None
        self._input = bytearray()
        self._required_bytes = 0  # Buffered bytes required to complete the next packet.
        self._connect = self._helo = b""
        self._has_tls = False
        self._message: _MessageBuffer | None = None

    @property
    def has_negotiated(self) -> bool:
        return self._options is not None

    @property
    def in_message(self) -> bool:
        return self._message is not None and self._message.has_begun

    def get_buffered_bytes(self) -> int:
        return len(self._input) + (self._message.text.tell() if self._message else 0)

    def truncate_message(self) -> None:
        """Truncate the buffered message to _TRUNCATED_BYTES, to relieve memory pressure."""
        if (message := self._message) and not self.ready_message and message.text.tell() > _TRUNCATED_BYTES:
            message.text.truncate(message.text.seek(_TRUNCATED_BYTES))
            message.limit = "memory"

    def feed(self, data: bytes) -> bytes:
        """Parse `data`, which may be split at any byte, and return the replies to send."""
        if self._input or self.ready_message:
            if self.ready_message or len(self._input) + len(data) < self._required_bytes:
                self._input += data
                return b""
            data = b"".join((self._input, data))
            self._input.clear()
        replies = bytearray()
        options, position, end = self._options, 0, len(data)
        while position < end and not self.is_closed:
            length, command = _unpack_packet_header(data, position) if position + 5 <= end else (1, 0)
            if not 0 < length <= MAX_PACKET_BYTES:
                raise ProtocolError(f"invalid packet length {length}")
            start, position = position + 5, position + 4 + length
            if position > end:
                self._required_bytes, position = 4 + length, start - 5
                break
            if command == NEGOTIATE:
                self._options = options = _negotiate_options(
                    data[start:position][: codec.OPTIONS.size], self._config.flags
                )
                replies += options.reply
            elif options is None:
                raise ProtocolError("the first packet does not negotiate")
            elif command in _CONTENT_COMMANDS:
                position = self._gather_content(data, start - 5, length, options, replies)
            elif command in NO_REPLY:
                self._record_envelope(command, data[start:position][:_MAX_FIELD_BYTES])
                if command in options.reply_commands:
                    replies += CONTINUE
            elif command == MACROS:
                if length > 1 and data[start] in _MACRO_STAGES:
                    self._record_macros(data[start], data[start + 1 : position])
                elif length > 1 and data[start] == HELO:
                    self._has_tls = bool(_TLS_MACRO.search(data, start, position))
            elif command == END_OF_MESSAGE:
                self._end_message(data[start:position])
                self._required_bytes = 0
                break
            elif command == QUIT:
                self.is_closed = True
            elif command in (ABORT, QUIT_AND_RECONNECT):
                self._message = None
            else:
                raise ProtocolError(f"unknown command {command:#04x}")
        if position < end:
            self._input += memoryview(data)[position:]
        return bytes(replies)

    def accept_message(self, headers: Sequence[tuple[bytes, bytes]], hold_reason: bytes = b"") -> bytes:
        """Return the replies that accept the ready message, delete forged headers and prepend `headers`.

        With a `hold_reason`, they also quarantine it, which in Postfix means the hold queue.
        """
        message, options, replies = self._message, self._options, []
        if not (message and options):
            raise ProtocolError("no message is ready")
        if message.forged_counts and options.may_delete:
            for name, count in zip(self._config.names, message.forged_counts, strict=True):
                # Delete in reverse order, because each deletion renumbers the later occurrences.
                replies += [codec.encode_header_deletion(name, n) for n in range(count, 0, -1)]
        if options.may_add:
            replies += codec.encode_header_insertions(headers, options.space)
        if hold_reason and options.may_hold:
            replies.append(codec.encode_quarantine(hold_reason))
        self.ready_message = self._message = None
        return b"".join(replies) + CONTINUE + (self.feed(b"") if self._input else b"")

    def _start_message(self) -> _MessageBuffer:
        self._message = _MessageBuffer()
        return self._message

    def _gather_content(
        self, data: bytes, position: int, length: int, options: _NegotiatedOptions, replies: bytearray
    ) -> int:
        """Buffer the consecutive content packets at `position`, and return the position after them."""
        config, message = self._config, self._message or self._start_message()
        counts, capacity = config.counts, length + content.MAX_EXPANSION_BYTES
        text = config.text if capacity <= _SCRATCH_BYTES else bytearray(capacity)
        stop, size, header_count, message.in_body, is_forged = content.gather_content(
            data, position, not options.space, message.in_body, config.watched, counts, text
        )
        if stop == position:
            raise ProtocolError("a header packet has no name")
        message.header_count += header_count
        if is_forged:
            message.forged_counts = (counts[content.WATCHED :] + (message.forged_counts or 0)).tolist()
        # An older MTA waits for a reply to each packet.
        if not options.reply_commands.isdisjoint(_CONTENT_COMMANDS):
            replies += CONTINUE * sum(
                int(counts[index])
                for index, command in enumerate(_CONTENT_COMMANDS)
                if command in options.reply_commands
            )
        self._append_content(message, memoryview(text)[:size])
        return stop

    def _append_content(self, message: _MessageBuffer, text: bytes | memoryview) -> None:
        message.has_begun = True
        if not message.limit:
            message.text.write(text)
            if message.text.tell() > self._config.max_bytes:
                message.limit = "size"

    def _record_macros(self, stage: int, data: bytes) -> None:
        message = self._message
        if not message or (stage == MAIL and message.has_begun):  # These macros start the next message.
            message = self._start_message()
        fields = iter(data.split(b"\0", 200))
        for name, value in zip(fields, fields, strict=False):
            if name in (b"i", b"{i}"):
                message.queue_id = value[:40]
            elif name == b"{mail_addr}":
                message.resolved_sender = value[:_MAX_FIELD_BYTES]
            elif name == b"{auth_authen}" and value:
                message.login = value[:_MAX_ADDRESS_BYTES]

    def _record_envelope(self, command: int, data: bytes) -> None:
        if command == CONNECT:
            self._connect, self._helo, self._has_tls = data, b"", False
        elif command == HELO:
            self._helo = data.partition(b"\0")[0]
        elif command == MAIL:
            message = self._message
            if not message or message.has_begun:  # The previous message may lack both an end and an abort.
                message = self._start_message()
            sender = data.partition(b"\0")[0].lstrip(b"<").rstrip(b">.")
            if b"@" not in sender:  # Postfix will add its own domain. The macro shows it, but in lower case.
                sender += b"".join(message.resolved_sender.partition(b"@")[1:])
            message.sender, message.has_begun = sender.translate(None, b"\r\n"), True
            protocol = b"ESMTP" + b"S" * self._has_tls + b"A" * bool(message.login)
            message.start = message.text.write(
                _build_trace_headers(message.sender, self._helo, self._connect, protocol)
            )
        elif command == RCPT:
            recipients = (self._message or self._start_message()).recipients
            if len(recipients) < MAX_RECIPIENTS:
                recipients.append(data.partition(b"\0")[0].strip(b"<>")[:_MAX_ADDRESS_BYTES])

    def _end_message(self, last_chunk: bytes) -> None:
        message = self._message or self._start_message()
        message.has_begun = True
        if last_chunk:
            self._append_content(message, last_chunk if message.in_body else b"\r\n" + last_chunk)
        if message.forged_counts and max(message.forged_counts) > (
            max_deletions := _MAX_DELETION_COST // message.header_count + 1
        ):
            message.forged_counts = [min(count, max_deletions) for count in message.forged_counts]
            message.limit = message.limit or "forged"
        self.ready_message = IncomingMessage(
            message.text.getvalue(),
            message.start,
            message.queue_id,
            message.limit,
            message.sender,
            message.recipients,
            message.login,
        )


@lru_cache(maxsize=8)
def _negotiate_options(offer: bytes, requested_flags: int) -> _NegotiatedOptions:
    if len(offer) < codec.OPTIONS.size:
        raise ProtocolError("the negotiation packet is truncated")
    version, actions, flags = codec.OPTIONS.unpack(offer)
    actions &= codec.SMFIF_ADDHDRS | codec.SMFIF_CHGHDRS | codec.SMFIF_QUARANTINE | codec.SMFIF_SETSYMLIST
    flags &= requested_flags
    reply = codec.OPTIONS.pack(min(version, codec.VERSION), actions, flags)
    return _NegotiatedOptions(
        codec.encode_packet(NEGOTIATE, reply + _HELO_MACRO_REQUEST * bool(actions & codec.SMFIF_SETSYMLIST)),
        frozenset(command for command, flag in NO_REPLY.items() if not flags & flag),
        b" " if flags & codec.SMFIP_HDR_LEADSPC else b"",
        bool(actions & codec.SMFIF_ADDHDRS),
        bool(actions & codec.SMFIF_CHGHDRS),
        bool(actions & codec.SMFIF_QUARANTINE),
    )


def _build_trace_headers(sender: bytes, helo: bytes, connect: bytes, protocol: bytes) -> bytes:
    """Return the Return-Path and Received headers that will be added, as derived from the envelope."""
    name, _, rest = connect.partition(b"\0")  # Then a family byte, a two-byte port and the address.
    address = rest[3:].partition(b"\0")[0].translate(_RECEIVED_TRANSLATION)
    if rest[:1] == b"6" and not address.startswith(b"IPv6:"):
        address = b"IPv6:" + address
    name = b"unknown" if name[:1] == b"[" else name.translate(_RECEIVED_TRANSLATION)
    helo = helo.translate(_RECEIVED_TRANSLATION) or name
    received = b"from %b (%b [%b]) by localhost (Postfix) with %b" % (helo, name, address, protocol)
    return b"Return-Path: <%b>\r\nReceived: %b\r\n" % (sender, received)
