"""Scans a header block in one pass: locates the fields that the parser needs, and copies the feature fields.

The copy is the same in transit and after delivery, and omits fields that filters and mail clients add. No
trust decision is made here, since a sender could equally have omitted any line that the copy omits.
`trace_headers` decides which lines this site wrote.

Bounds: indices are checked against `end`, and copying stops when the output buffer is full.
"""

import numpy as np
from numpy.typing import NDArray

from milter_nb.message import limits
from milter_nb.message.trace_headers import LOOPBACK_LITERALS
from milter_nb.native.jit import constant, helper, kernel
from milter_nb.native.keywords import (
    UNKNOWN,
    KeywordTable,
    build_grouped_table,
    build_keyword_table,
    look_up_keyword,
)
from milter_nb.native.libc import find_byte, find_text, has_prefix
from milter_nb.native.octets import (
    NEWLINE,
    RETURN,
    SPACE,
    TAB,
    append_byte,
    append_span,
    get_item,
    is_digit,
    is_letter,
    set_item,
    skip_whitespace,
)

# Indices into the `header_index` that `scan_headers` fills. The value of a field is raw[header_index[FIELD] :
# header_index[FIELD + 1]].
CONTENT_TYPE, ENCODING, DISPOSITION, SUBJECT, FROM, TO, DATE, MESSAGE_ID, RECEIVED = range(0, 18, 2)
IN_REPLY_TO, REFERENCES, LIST_POST = range(18, 24, 2)
# The body offset, the size of the copy, and the numbers of all fields, From fields and status fields.
BODY_START, COPIED_SIZE, FIELD_COUNT, FROM_COUNT, STATUS_COUNT = range(24, 29)
# Bit i is set if SINGLETON_NAMES[i] is present, and in the second mask if it occurs more than once.
SINGLETON_MASK, DUPLICATE_MASK = range(29, 31)
_INDEX_SIZE = 31
# The fields that RFC 5322 (section 3.6) allows once, and those that decide how the body is displayed.
SINGLETON_NAMES = (
    *("date", "from", "sender", "reply-to", "to", "cc", "bcc", "message-id", "in-reply-to", "references"),
    *("subject", "content-type", "content-transfer-encoding", "content-disposition"),
)
_RESERVED_BYTES = 2 * limits.MAX_HEADER_VALUE_BYTES + 32  # Space for one more field, and then for From.
_OPAQUE, _OTHER_DATE, _IGNORED, _STATUS = range(30, 34)


@constant
def _build_field_kinds() -> KeywordTable:
    """Map field names to their kinds. _IGNORED fields are added in or after delivery."""
    delivery = "delivered-to x-original-to x-delivered-to envelope-to x-envelope-to x-envelope-from"
    delivery += " delivery-date bcc resent-bcc content-length lines x-sieve x-sieve-redirected-from"
    client = "x-uid x-uidl x-keywords x-imap x-imapbase x-account-key x-label x-gmail-labels x-gm-thrid"
    client += " x-tuid x-folder x-filename"
    checks = "authentication-results arc-authentication-results received-spf dkim-filter dmarc-filter"
    checks += " x-original-subject old-subject x-relay-countries x-relay-country"
    return build_grouped_table(
        {
            CONTENT_TYPE: "content-type",
            ENCODING: "content-transfer-encoding",
            DISPOSITION: "content-disposition",
            SUBJECT: "subject",
            FROM: "from",
            TO: "to",
            DATE: "date",
            MESSAGE_ID: "message-id",
            RECEIVED: "received",
            IN_REPLY_TO: "in-reply-to",
            REFERENCES: "references",
            LIST_POST: "list-post",
            _IGNORED: f"{delivery} {client} {checks}",
        }
    )


@constant
def _build_name_word_kinds() -> KeywordTable:
    """Map the hyphen-separated words of other field names to kinds. Only the name of _OPAQUE is copied."""
    filters = "spam antispam spamd rspamd rspam spamassassin spamcheck spamscore spamtest spambayes bogosity"
    filters += " crm114 dspam bayes junk razor pyzor dcc greylist mailscanner amavis scanned miltered"
    filters += " virus antivirus barracuda proofpoint ironport forefront quarantine milter"
    return build_grouped_table(
        {
            _IGNORED: f"{filters} score probability flag mozilla evolution kmail",
            _STATUS: "status",
            _OTHER_DATE: "date originalarrivaltime",
            _OPAQUE: "signature seal gm google exchange forwarded face autocrypt osg index hash",
        }
    )


@constant
def _build_singleton_bits() -> KeywordTable:
    return build_keyword_table({name: 1 << index for index, name in enumerate(SINGLETON_NAMES)})


@constant
def _build_loopback_literals() -> KeywordTable:
    return build_grouped_table({0: " ".join(LOOPBACK_LITERALS)})


def create_header_index() -> NDArray[np.int64]:
    return np.zeros(_INDEX_SIZE, np.int64)


@kernel
def scan_headers(
    raw: bytes, start: int, end: int, output: bytearray, header_index: NDArray[np.int64]
) -> None:
    """Scan the header in raw[start:end]. Fill `header_index`, and copy the feature fields to `output`."""
    for index in range(_INDEX_SIZE):
        header_index[index] = 0
    size = 0
    while True:
        name_start, name_end, colon, stop, start = _parse_field(raw, start, end)
        if colon == end:
            break
        value_start = skip_whitespace(raw, colon + 1, stop)
        kind = _classify_field(raw, name_start, name_end)
        bit = look_up_keyword(_build_singleton_bits(), raw, name_start, name_end, True)
        if bit != UNKNOWN:
            header_index[DUPLICATE_MASK] |= header_index[SINGLETON_MASK] & bit
            header_index[SINGLETON_MASK] |= bit
        header_index[FROM_COUNT] += kind == FROM
        header_index[STATUS_COUNT] += kind == _STATUS
        if kind in (_IGNORED, _STATUS):
            continue
        if 0 <= kind < BODY_START and not header_index[kind]:
            header_index[kind], header_index[kind + 1] = value_start, stop
        header_index[FIELD_COUNT] += 1
        if kind == RECEIVED:
            value_start, stop = _trim_received_value(raw, value_start, stop)
            if stop == value_start:
                continue
        is_over_limit = header_index[
            FIELD_COUNT
        ] > limits.MAX_HEADER_FIELDS or size + name_end - name_start + _RESERVED_BYTES > len(output)
        if kind == SUBJECT or (is_over_limit and value_start != header_index[FROM]):
            continue
        size = _copy_field(
            raw,
            name_start,
            name_end,
            value_start,
            value_start if kind == _OPAQUE else stop,
            kind,
            output,
            size,
        )
    header_index[BODY_START], header_index[COPIED_SIZE] = _find_body_start(raw, start, end), size


@kernel
def index_fields(
    raw: bytes, start: int, end: int, spans: NDArray[np.int64], signatures: NDArray[np.int64]
) -> tuple[int, int, int]:
    """Locate the exact bytes of each field in raw[start:end], for DKIM. Stop when `spans` is full.

    A row of `spans` holds the start and end of a name and of its value. A row of `signatures` holds the index
    of a DKIM-Signature in `spans`, and the span of its value. Return the field count, the body offset and the
    signature count.
    """
    field_count = signature_count = 0
    while field_count < len(spans):
        name_start, name_end, colon, stop, start = _parse_field(raw, start, end)
        if colon == end:
            break
        stop -= get_item(raw, stop - 1) == RETURN
        spans[field_count, 0], spans[field_count, 1], spans[field_count, 2], spans[field_count, 3] = (
            name_start,
            name_end,
            colon + 1,
            stop,
        )
        if name_end - name_start == len("dkim-signature") and has_prefix(
            raw, name_start, end, "dkim-signature"
        ):
            if signature_count < len(signatures):
                (
                    signatures[signature_count, 0],
                    signatures[signature_count, 1],
                    signatures[signature_count, 2],
                ) = field_count, colon + 1, stop
            signature_count += 1
        field_count += 1
    return field_count, _find_body_start(raw, start, end), signature_count


@helper
def _find_body_start(raw: bytes, start: int, end: int) -> int:
    return start + (
        2 if has_prefix(raw, start, end, "\r\n") else 1 if has_prefix(raw, start, end, "\n") else 0
    )


@helper
def _parse_field(raw: bytes, start: int, end: int) -> tuple[int, int, int, int, int]:
    """Parse the field at `start`. Return its name's start and end, its colon, its end and the next line.

    The colon offset is `end` if no field starts there.
    """
    name_end = colon = _find_colon(raw, start, end)
    if colon == end:
        return start, start, end, start, start
    while get_item(raw, name_end - 1) <= SPACE:
        name_end -= 1
    stop = _find_field_end(raw, colon, end)
    return start, name_end, colon, stop, min(stop + 1, end)


@helper
def _find_colon(raw: bytes, start: int, end: int) -> int:
    """Return the offset of the colon of the field at `start`, or `end` if no field starts there."""
    index = start
    while index < end and SPACE < get_item(raw, index) < 0x7F and get_item(raw, index) != ord(":"):
        index += 1
    if index == start:
        return end
    while index < end and (get_item(raw, index) == SPACE or get_item(raw, index) == TAB):
        index += 1
    return index if has_prefix(raw, index, end, ":") else end


@helper
def _find_field_end(raw: bytes, start: int, end: int) -> int:
    stop = find_byte(raw, NEWLINE, start, end)
    while stop + 1 < end and (get_item(raw, stop + 1) == SPACE or get_item(raw, stop + 1) == TAB):
        stop = find_byte(raw, NEWLINE, stop + 1, end)
    return stop


@helper
def _classify_field(raw: bytes, start: int, end: int) -> int:
    kind = look_up_keyword(_build_field_kinds(), raw, start, end, True)
    if kind != UNKNOWN:
        return kind
    while start < end:
        hyphen = find_byte(raw, ord("-"), start, end)
        kind = max(kind, look_up_keyword(_build_name_word_kinds(), raw, start, hyphen, True))
        start = hyphen + 1
    return kind


@helper
def _trim_received_value(raw: bytes, start: int, end: int) -> tuple[int, int]:
    """Return the span of the Received value raw[start:end] to use for features: usually up to the date.

    Of the line that the local Postfix will add, the milter knows only `from helo (name [address])`. Stored
    mail does not show which Postfix was the local one, so all Postfix lines are truncated there. The span is
    empty for Postfix's local hops, for mailbox delivery and for SpamAssassin's line.
    """
    if find_text(raw, "(Postfix", start, end) == end:
        local_marker = min(
            find_text(raw, " with LMTP", start, end), find_text(raw, "with SpamAssassin", start, end)
        )
        return start, start if local_marker < end else find_byte(raw, ord(";"), start, end)
    if not has_prefix(raw, start, end, "from"):
        return start, start
    stop, address = start + 5, start
    while stop < end and get_item(raw, stop) != ord(";"):
        if (
            get_item(raw, stop) <= SPACE
            and has_prefix(raw, stop + 1, end - 1, "by")
            and get_item(raw, stop + 3) <= SPACE
        ):
            break
        stop += 1
        if get_item(raw, stop - 1) == ord("["):
            address = stop
        elif get_item(raw, stop - 1) == ord(")") and get_item(raw, stop - 2) == ord("]"):
            if look_up_keyword(_build_loopback_literals(), raw, address, stop - 2, True) != UNKNOWN:
                return start, start
            # Keep the end, so that a long HELO name cannot displace the address.
            return max(start, stop - limits.MAX_HEADER_VALUE_BYTES), stop
    return start, min(stop, end)


@helper
def _copy_field(
    raw: bytes,
    name_start: int,
    name_end: int,
    value_start: int,
    end: int,
    kind: int,
    output: bytearray,
    size: int,
) -> int:
    """Append `Name: value` to output[:size] as one line, with whitespace collapsed. Return the new size."""
    size = append_byte(
        output, append_byte(output, append_span(raw, name_start, name_end, output, size), ord(":")), SPACE
    )
    output_start, output_end, after_space = size, min(size + limits.MAX_HEADER_VALUE_BYTES, len(output)), True
    while value_start < end and size < output_end:
        byte = max(get_item(raw, value_start), SPACE)
        set_item(output, size, byte)
        size += 1 - (after_space & (byte == SPACE))
        after_space = byte == SPACE
        value_start += 1
    if kind in (DATE, _OTHER_DATE):
        _mask_date(output, output_start, size)
    return append_byte(output, max(size - after_space, 0), NEWLINE)


@helper
def _mask_date(output: bytearray, start: int, end: int) -> None:
    """Mask the date in output[start:end], keeping its format and time zone.

    The date itself reflects when the training mail was collected, not whether it is spam.
    """
    for index in range(start, end):
        byte = get_item(output, index)
        if (byte == ord("+") or byte == ord("-")) and get_item(output, index - 1) == SPACE:
            return
        if is_digit(byte) or is_letter(byte):
            set_item(output, index, ord("0") if is_digit(byte) else ord("a"))
