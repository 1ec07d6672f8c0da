"""Computes the structural features that `fact_names` defines, and hashes of the sender and relays.

Nothing here is used for trust decisions. Bounds: all spans come from searches inside the excerpt, and a row
has a column for every index used.
"""

import numpy as np
from numpy.typing import NDArray

from milter_nb.features import fact_names as fact
from milter_nb.features.spans import (
    Sections,
    Span,
    contains_word,
    find_address,
    find_last_label,
    find_next_host,
    find_registrable_domain,
    is_within_domain,
)
from milter_nb.features.tokenizer import Hash, hash_span
from milter_nb.native.jit import constant, helper, inlined
from milter_nb.native.keywords import (
    UNKNOWN,
    KeywordTable,
    build_grouped_table,
    build_keyword_table,
    look_up_keyword,
)
from milter_nb.native.libc import find_byte, find_text, has_prefix
from milter_nb.native.octets import NEWLINE, SPACE, get_item, is_digit, is_letter

StructuralRow = NDArray[np.int64]
# A row has a column per structural feature, followed by: hashes of the From domain and address, the span of
# its top-level domain, hashes of the first relaying clients, and the value span of each field below.
SENDER_HASH, ADDRESS_HASH, TLD_START, TLD_END, RELAY_HASHES = range(
    fact.STRUCTURAL_FEATURE_COUNT, fact.STRUCTURAL_FEATURE_COUNT + 5
)
MAX_RELAYS = 3
_FIRST_FIELD = RELAY_HASHES + MAX_RELAYS
COLUMN_COUNT = _FIRST_FIELD + 32
(
    _RETURN_PATH,
    _REPLY_TO,
    _SENDER,
    _MESSAGE_ID,
    _TO,
    _FROM,
    _CONTENT_TYPE,
    _UNSUBSCRIBE,
    _REFERENCES,
    _DKIM_SIGNATURE,
    _MAILER,
    _RECEIVED,
    _DECODED_NAME,
    _ATTACHMENT,
    _TLS,
    _CLIENT_NAME,
) = range(_FIRST_FIELD, COLUMN_COUNT, 2)
_TEXT_PREFIX_BYTES = 2000
_MAX_LINK_BYTES = 1024  # The oldest training examples stored no more than this.
_TLD_ID_COUNT = fact.VALUE_ID_COUNT - len(fact.VALUE_NAMES)


@constant
def _build_field_columns() -> KeywordTable:
    return build_grouped_table(
        {
            _RETURN_PATH: "return-path",
            _REPLY_TO: "reply-to",
            _SENDER: "sender",
            _MESSAGE_ID: "message-id",
            _TO: "to",
            _FROM: "from",
            _CONTENT_TYPE: "content-type",
            _UNSUBSCRIBE: "list-unsubscribe",
            _REFERENCES: "in-reply-to references",
            _DKIM_SIGNATURE: "dkim-signature",
            _MAILER: "x-mailer user-agent",
            _RECEIVED: "received",
        }
    )


@constant
def _build_annotation_columns() -> KeywordTable:
    return build_keyword_table(
        {"from-name": _DECODED_NAME, "attachment": _ATTACHMENT, "tls": _TLS, "client-name": _CLIENT_NAME}
    )


@constant
def _build_media_type_values() -> KeywordTable:
    return build_keyword_table({name: index + 1 for index, name in enumerate(fact.MEDIA_TYPES)})


@constant
def _build_original_tlds() -> KeywordTable:
    return build_grouped_table({1: "com net org edu gov mil int example"})


@helper
def compute_structural_features(text: bytes, sections: Sections, row: StructuralRow) -> None:
    """Fill `row` for the excerpt at `sections` in `text`. Each feature's column gets its value ID."""
    for column in range(COLUMN_COUNT):
        row[column] = 0
    if sections.subject - 1 <= sections.headers:  # Text without headers has no structural features.
        return
    _find_fields(text, sections.headers, sections.subject - 1, row)
    _find_annotations(text, sections.annotations, sections.next_excerpt - 1, row)
    mailbox, at_sign, end = find_address(text, row[_FROM], row[_FROM + 1])
    host = min(at_sign + 1, end)
    domain = find_registrable_domain(text, host, end), end
    label = domain[0], find_byte(text, ord("."), domain[0], end)
    row[SENDER_HASH], row[ADDRESS_HASH] = (
        _hash_or_zero(text, domain[0], end),
        _hash_or_zero(text, mailbox, end),
    )
    row[TLD_START], row[TLD_END] = find_last_label(text, host, end), end
    row[fact.TOP_LEVEL_DOMAIN] = (_hash_or_zero(text, row[TLD_START], end) >> 40) % _TLD_ID_COUNT
    row[fact.DEPTH] = _find_bin(_count_byte(text, ord("."), host, domain[0]), fact.DEPTH_BINS)
    row[fact.DOMAIN_LENGTH] = _find_bin(label[1] - label[0], fact.DOMAIN_BINS)
    row[fact.DOMAIN_HYPHEN] = find_byte(text, ord("-"), label[0], label[1]) < label[1]
    row[fact.DOMAIN_DIGIT] = _count_digits(text, label[0], label[1]) > 0
    row[fact.MAILBOX_DIGITS] = _find_bin(_count_digits(text, mailbox, at_sign), fact.DIGIT_BINS)
    for index in range(fact.TO + 1 - fact.RETURN_PATH):
        value = row[_RETURN_PATH + 2 * index], row[_RETURN_PATH + 2 * index + 1]
        row[fact.RETURN_PATH + index] = _compare_address(text, value, (mailbox, end), domain)
    _compute_name_features(text, (mailbox, at_sign), label, row)
    _compute_link_features(text, sections, domain, row)
    _compute_header_features(text, sections, row)
    _compute_text_features(text, sections, label, row)
    _compute_connection_features(text, domain, row)
    if row[TLD_START] < end:
        is_original = look_up_keyword(_build_original_tlds(), text, row[TLD_START], end, True) != UNKNOWN
        row[fact.TLD_CLASS] = 1 if is_original else 2 if end - row[TLD_START] == 2 else 3
    for column in range(fact.STRUCTURAL_FEATURE_COUNT):
        row[column] = fact.UNKNOWN_ID if row[column] < 0 else row[column] + fact.FIRST_VALUE_ID[column]


@helper
def _compute_connection_features(text: bytes, from_domain: Span, row: StructuralRow) -> None:
    """Set the connection columns of `row`, to -1 where unknown.

    With an annotation present, the first Received field is the entry hop: `from HELO (NAME [ADDRESS])`.
    """
    for column in fact.CONNECTION_COLUMNS:
        row[column] = -1
    if not (row[_TLS] or row[_CLIENT_NAME]):
        return
    start, end = row[_RECEIVED], row[_RECEIVED + 1]
    helo_start = start + len("from ") * has_prefix(text, start, end, "from ")  # A long HELO lost its start.
    helo = helo_start, find_byte(text, SPACE, helo_start, end)
    name_start = min(helo[1] + len(" ("), end)
    name = name_start, find_byte(text, SPACE, name_start, end)
    if name[1] > name_start and get_item(text, name[1] - 1) == ord("."):
        name = name_start, name[1] - 1
    if find_byte(text, ord("."), helo[0], helo[1]) < helo[1] and is_letter(get_item(text, helo[1] - 1)):
        row[fact.HELO] = 0 if is_within_domain(text, helo, from_domain) else 1
    else:
        row[fact.HELO] = 2
    if row[_TLS]:
        row[fact.TLS] = not has_prefix(text, row[_TLS], row[_TLS + 1], "yes")
    if row[_CLIENT_NAME] and not has_prefix(text, row[_CLIENT_NAME], row[_CLIENT_NAME + 1], "verified"):
        row[fact.CLIENT_NAME], row[fact.CLIENT_DOMAIN] = 3, 1
    elif row[_CLIENT_NAME]:
        row[fact.CLIENT_DOMAIN] = not is_within_domain(text, name, from_domain)
        if not is_within_domain(text, helo, (find_registrable_domain(text, name[0], name[1]), name[1])):
            row[fact.CLIENT_NAME] = 2
        else:
            row[fact.CLIENT_NAME] = not (
                is_within_domain(text, helo, name) and is_within_domain(text, name, helo)
            )


@helper
def _find_fields(text: bytes, line: int, end: int, row: StructuralRow) -> None:
    """Record in `row` the field spans, relay hashes and field count of the header text[line:end]."""
    other_field_count = relay_count = last_client = 0
    while line < end:
        stop = find_byte(text, NEWLINE, line, end)
        colon = find_byte(text, ord(":"), line, stop)
        field = look_up_keyword(_build_field_columns(), text, line, colon, True)
        if field != UNKNOWN and not row[field]:
            row[field], row[field + 1] = min(colon + 2, stop), stop
        if field != _RECEIVED:
            other_field_count += 1
        else:
            if last_client and relay_count < MAX_RELAYS:
                row[RELAY_HASHES + relay_count] = last_client
                relay_count += 1
            client = find_byte(text, ord("["), colon, stop)
            last_client = _hash_or_zero(text, client, find_byte(text, ord("]"), client, stop))
        line = stop + 1
    row[fact.HEADERS] = _find_bin(other_field_count, fact.HEADER_BINS)


@helper
def _find_annotations(text: bytes, line: int, end: int, row: StructuralRow) -> None:
    while line < end:
        stop = find_byte(text, NEWLINE, line, end)
        space = find_byte(text, SPACE, line, stop)
        field = look_up_keyword(_build_annotation_columns(), text, line, space, False)
        if field != UNKNOWN:
            row[field], row[field + 1] = min(space + 1, stop), stop
        line = stop + 1


@helper
def _compare_address(text: bytes, value: Span, sender: Span, domain: Span) -> int:
    """Compare the address in `value` with `sender` and its `domain`. Return the index of the value name."""
    if not value[0]:
        return 0
    first, at_sign, end = find_address(text, value[0], value[1])
    if at_sign + 1 >= end:
        return 1
    if end - first == sender[1] - sender[0] and is_within_domain(text, (first, end), sender):
        return 2
    return 3 if is_within_domain(text, (at_sign + 1, end), domain) else 4


@helper
def _compute_name_features(text: bytes, mailbox: Span, label: Span, row: StructuralRow) -> None:
    start, end = row[_FROM], mailbox[0] - 1
    if row[_DECODED_NAME]:
        start, end, row[fact.NAME_ENCODED] = row[_DECODED_NAME], row[_DECODED_NAME + 1], 1
    word_count, name_location, word_start = 0, 3, start
    for index in range(start, end + 1):
        byte = get_item(text, index) if index < end else SPACE
        if not is_letter(byte):
            if contains_word(text, label[0], label[1], (word_start, index)):
                name_location = 1
            elif contains_word(text, mailbox[0], mailbox[1], (word_start, index)):
                name_location = min(name_location, 2)
            word_start = index + 1
        word_count += byte == SPACE and index > start and get_item(text, index - 1) != SPACE
    row[fact.NAME], row[fact.NAME_WORDS] = (
        name_location if word_count else 0,
        _find_bin(word_count, fact.NAME_BINS),
    )


@helper
def _compute_link_features(text: bytes, sections: Sections, domain: Span, row: StructuralRow) -> None:
    link_count = same_domain_count = domain_count = domain_bits = 0
    targets = sections.links, min(sections.annotations - 1, sections.links + _MAX_LINK_BYTES)
    for start, end in (
        targets,
        (sections.body, min(sections.markup - 1, sections.body + 4 * _TEXT_PREFIX_BYTES)),
    ):
        host, stop = find_next_host(text, start, end)
        while host < end:
            link_count += 1
            same_domain_count += is_within_domain(text, (host, stop), domain)
            bit = 1 << (_hash_or_zero(text, find_registrable_domain(text, host, stop), stop) >> 58)
            domain_count += domain_bits & bit == 0
            domain_bits |= bit
            host, stop = find_next_host(text, stop, end)
    row[fact.SAME_DOMAIN_LINKS] = (
        1
        + int(same_domain_count > 0)
        + int(2 * same_domain_count > link_count)
        + int(same_domain_count == link_count)
        if link_count
        else 0
    )
    row[fact.LINKS], row[fact.LINK_DOMAINS] = (
        _find_bin(link_count, fact.LINK_BINS),
        _find_bin(domain_count, fact.LINK_DOMAIN_BINS),
    )


@helper
def _compute_header_features(text: bytes, sections: Sections, row: StructuralRow) -> None:
    to, to_end = row[_TO], row[_TO + 1]
    if _count_byte(text, ord("@"), to, to_end) > 2:
        row[fact.RECIPIENTS] = 3
    elif to < to_end:
        row[fact.RECIPIENTS] = 1 if to < find_byte(text, ord("<"), to, to_end) < to_end else 2
    if row[_CONTENT_TYPE]:
        type_value = look_up_keyword(
            _build_media_type_values(),
            text,
            row[_CONTENT_TYPE],
            find_byte(text, ord(";"), row[_CONTENT_TYPE], row[_CONTENT_TYPE + 1]),
            True,
        )
        row[fact.LAYOUT] = len(fact.MEDIA_TYPES) + 1 if type_value == UNKNOWN else type_value
    row[fact.UNSUBSCRIBE], row[fact.SIGNATURE] = row[_UNSUBSCRIBE] > 0, row[_DKIM_SIGNATURE] > 0
    row[fact.MAILER] = row[_MAILER] > 0
    row[fact.REPLY] = int(row[_REFERENCES] > 0) + 2 * has_prefix(
        text, sections.subject, sections.body - 1, "re:"
    )


@helper
def _compute_text_features(text: bytes, sections: Sections, label: Span, row: StructuralRow) -> None:
    subject, body, body_end = sections.subject, sections.body, sections.markup - 1
    prefix_end = min(body_end, body + _TEXT_PREFIX_BYTES)
    row[fact.DOMAIN_IN_TEXT] = contains_word(text, subject, prefix_end, label)
    row[fact.HTML] = sections.links - 1 > sections.markup
    row[fact.ATTACHMENT] = row[_ATTACHMENT] > 0
    row[fact.TEXT_SIZE] = _find_bin(body_end - body, fact.TEXT_BINS)
    row[fact.SUBJECT_SIZE] = _find_bin(body - 1 - subject, fact.SUBJECT_BINS)
    row[fact.QUOTATION] = find_text(text, "\n>", body, prefix_end) < prefix_end
    row[fact.EXCLAMATIONS] = _find_bin(
        _count_byte(text, ord("!"), subject, prefix_end), fact.EXCLAMATION_BINS
    )
    for index in range(subject, body - 1):
        row[fact.SUBJECT_SCRIPT] |= get_item(text, index) >> 7


@inlined
def _hash_or_zero(text: bytes, start: int, end: int) -> int:
    """Return a 63-bit hash of text[start:end], or 0 if it is empty."""
    return int(np.int64(hash_span(text, start, end) >> Hash(1))) if start < end else 0


@inlined
def _find_bin(value: int, upper_bounds: tuple[int, ...]) -> int:
    """Return the index of the bin of `value`: the number of `upper_bounds` that it exceeds."""
    bin_index = 0
    for bound in upper_bounds:
        bin_index += value > bound
    return bin_index


@inlined
def _count_byte(text: bytes, byte: int, start: int, end: int) -> int:
    count = 0
    for index in range(start, end):
        count += get_item(text, index) == byte
    return count


@inlined
def _count_digits(text: bytes, start: int, end: int) -> int:
    count = 0
    for index in range(start, end):
        count += is_digit(get_item(text, index))
    return count
