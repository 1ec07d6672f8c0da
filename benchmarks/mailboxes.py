"""Multiplies labelled mail, and lays it out as each kind of source."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import IO, Any

LabeledMessage = tuple[str, bytes]  # "spam" or "ham", and the message.

LABELS = ("spam", "ham")
_FROM_LINE = re.compile(rb"^(>*From )", re.MULTILINE)
_LARGE_BYTES = 25_000_000


def multiply_mail(mail: Sequence[LabeledMessage], count: int) -> Iterator[LabeledMessage]:
    """Cycle through `mail` for `count` messages. A new Message-ID makes each copy a distinct example."""
    for number in range(count):
        label, raw = mail[number % len(mail)]
        yield label, add_message_id(raw, str(number))


def add_message_id(raw: bytes, name: str) -> bytes:
    return f"Message-ID: <{name}@benchmark.invalid>\n".encode() + raw


def write_files(mail: Iterable[LabeledMessage], get_path: Callable[[str, int], Path]) -> None:
    for number, (label, raw) in enumerate(mail):
        path = get_path(label, number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(raw)


def write_mbox(messages: Iterable[bytes], file: IO[Any]) -> None:
    with file:
        for raw in messages:
            file.write(b"From MAILER-DAEMON Sat Mar  1 00:00:00 2025\n%s\n\n" % _FROM_LINE.sub(rb">\1", raw))


def build_large_messages() -> dict[str, bytes]:
    head = b"From: ann@example.org\nSubject: Large\nContent-Type: "
    parts = b"multipart/mixed; boundary=b\n\n--b\n\nAttached.\n--b\nContent-Type: application/pdf\n"
    attachment = base64.encodebytes(Random(0).randbytes(_LARGE_BYTES * 57 // 77))
    line = b"<p>Here is <b>one more</b> line of the report.</p>\n"
    return {
        "attachment": head + parts + b"Content-Transfer-Encoding: base64\n\n" + attachment + b"--b--\n",
        "HTML": head + b"text/html\n\n" + line * (_LARGE_BYTES // len(line)),
    }
