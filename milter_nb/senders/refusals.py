"""Recognises outgoing mail that asks for no answer: unsubscribe requests and responses to invitations."""

import re

from milter_nb.message.excerpt import split_sections
lazy from milter_nb.message.reader import Message

_MAX_SEARCH_BYTES = 128 << 10
_MAX_REQUEST_BYTES = 200
_UNSUBSCRIBE_ADDRESS = re.compile(
    rb"unsubscribe|(?<![a-z])(?:unsub|opt-?out|signoff)(?![a-z])|[-+](?:leave|remove)[-+@]|^(?:leave|remove)[-+]"
)
# The whole first sentence or line, so that "Unsubscribe link is broken" and "Stop by at noon" do not match.
_UNSUBSCRIBE_REQUEST = re.compile(
    rb"\s*+(?:please,? )?(?:(?:unsubscribe|remove|take) (?:me|us) (?:from|off)\b"
    rb".*\b(?:lists?|mailings?|newsletters?)\b"
    rb"|unsubscribe(?: me\b| from\b|[:_=-]| \S++\s*+$)"
    rb"|(?:unsubscribe|remove(?: me)?|opt[ -]?out|stop)(?:,? please)? ?(?:[.!\r\n>]|$|on .* wrote:))"
)
# The calendar part may be in base64, but its Content-Type repeats the method (RFC 6047, section 2.4).
_CALENDAR_REPLY = re.compile(
    rb"\n(?:method:reply\b|content-type:\s{0,80}+text/calendar(?:[^\n]|\n[ \t]){0,300}?method=\"?reply)"
)


def is_unsubscribe_address(address: bytes) -> bool:
    return bool(_UNSUBSCRIBE_ADDRESS.search(address))


def is_refusal(message: Message) -> bool:
    """Return whether `message` is an unsubscribe request or a calendar's response to an invitation.

    An acceptance counts too, because some calendars send one without asking the user.
    """
    subject = message.subject[:_MAX_REQUEST_BYTES].lower()
    text = split_sections(message.excerpt).text[:_MAX_REQUEST_BYTES].lower()
    return bool(
        subject.startswith(b"declined:")
        or _UNSUBSCRIBE_REQUEST.match(subject)
        or _UNSUBSCRIBE_REQUEST.match(text)
        or _CALENDAR_REPLY.search(b"\n" + message.raw[:_MAX_SEARCH_BYTES].lower())
    )
