"""Summarizes a message for display, using mail-parser. Too slow for the scoring path."""

import logging
import re
from typing import NamedTuple

import mailparser

# mail-parser takes quadratic time in the length of a header, and loads whole attachments.
_LONG_FIELD = re.compile(rb"^([\w-]{1,80}+:)((?:.|\n[ \t]){2000}).*(?:\n[ \t].*)*", re.MULTILINE)
_MAX_BYTES = 1 << 20
_MAX_LINES = 20_000
_MAX_HOPS = 12


class MessageSummary(NamedTuple):
    """Message details for display. Every field is untrusted text, so escape it before output."""

    sender: str = ""
    subject: str = ""
    date: str = ""
    route: tuple[str, ...] = ()  # First hop first.
    attachments: tuple[str, ...] = ()
    defects: tuple[str, ...] = ()


def summarize_message(raw: bytes) -> MessageSummary:
    """Summarize the message `raw`. A parse failure is reported in `defects`, not raised."""
    logging.getLogger("mailparser").setLevel(logging.CRITICAL + 1)  # It would log message content.
    truncated = b"\n".join(raw[:_MAX_BYTES].split(b"\n", _MAX_LINES)[:_MAX_LINES])
    try:
        mail = mailparser.parse_from_bytes(_LONG_FIELD.sub(rb"\1\2", truncated))
        return MessageSummary(
            ", ".join(f"{name} <{address}>".strip() for name, address in mail.from_ or ()),
            str(mail.subject or ""),
            f"{mail.date:%Y-%m-%d %H:%M} UTC" if mail.date else "",
            tuple(
                f"{hop.get('from', '?')} -> {hop.get('by', '?')}"
                for hop in (mail.received or ())[-_MAX_HOPS:]
            ),
            tuple(f"{file['filename']} ({file['mail_content_type']})" for file in mail.attachments),
            tuple(sorted(mail.defects_categories)) if len(truncated) == len(raw) else ("too large to check",),
        )
    except Exception as error:  # mail-parser raises arbitrary exception types on malformed mail.
        return MessageSummary(defects=(f"unreadable to mail-parser ({type(error).__name__})",))
