"""Model-written mail for the demo and the tests, built from phrases.toml. It cannot measure accuracy."""

import base64
import html
import re
import textwrap
import tomllib
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from importlib.resources import files
from random import Random
from typing import Any
from zlib import crc32

_FIRST_ARRIVAL = datetime(2025, 3, 1, tzinfo=UTC)
_INNERMOST_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_LINK = re.compile(r"https?://\S*\w")


def generate_sample_mail(is_spam: bool, count: int, seed: int = 0) -> list[bytes]:
    """Return `count` distinct spam or ham messages with LF line endings, determined by `seed`."""
    phrases = tomllib.loads(files(__name__).joinpath("phrases.toml").read_text(encoding="utf-8"))
    label = "spam" if is_spam else "ham"
    kinds = phrases[label]
    random = Random(f"{label} {seed}")
    return [
        _MessageBuilder(random, phrases["words"], is_spam).build_message(kinds[n % len(kinds)])
        for n in range(count)
    ]


class _MessageBuilder:
    """Builds one message, in which each named placeholder keeps one value from `words`."""

    def __init__(self, random: Random, words: dict[str, str], is_spam: bool) -> None:
        self._random = random
        self._is_spam = is_spam
        self._words = {name: random.choice(choices.split("|")) for name, choices in words.items()} | {
            "small": str(random.randint(2, 12)),
            "percent": str(random.randrange(30, 95, 5)),
            "price": f"{random.uniform(5, 200):.2f}",
            "number": str(random.randint(1000, 99999)),
        }

    def build_message(self, kind: dict[str, Any]) -> bytes:
        lines = self._random.sample(kind["lines"], self._random.randint(3, 5))
        templates = [kind["opening"], " ".join(lines[:2]), " ".join(lines[2:]), kind["closing"]]
        content = self._build_content(kind, [self._expand_template(template) for template in templates])
        return "\n".join([*self._build_headers(kind), content]).encode()

    def _expand_template(self, template: str) -> str:
        def choose_value(placeholder: re.Match[str]) -> str:
            return (
                self._random.choice(placeholder[1].split("|"))
                if "|" in placeholder[1]
                else self._words[placeholder[1]]
            )

        while "{" in template:
            template = _INNERMOST_PLACEHOLDER.sub(choose_value, template)
        return template

    def _build_headers(self, kind: dict[str, Any]) -> list[str]:
        random = self._random
        name, _, address = self._expand_template(kind["sender"]).removesuffix(">").partition(" <")
        domain = address.lower().partition("@")[2]
        helo = kind.get("relay", f"mail.{domain}")
        if self._is_spam:
            client = f"{random.choice(['unknown', helo])} [203.0.113.{random.randint(1, 254)}]"
        else:
            client = f"{helo} [198.51.100.{crc32(helo.encode()) % 254 + 1}]"
        recipient = f"{self._words['you']}@example.org"
        sent = _FIRST_ARRIVAL + timedelta(seconds=random.randrange(60 * 86400))
        arrived = sent + timedelta(seconds=random.randint(1, 90))
        return [
            f"Received: from {helo} ({client})",
            f"\tby mx.example.org (Postfix) with ESMTP id {random.getrandbits(40):010X}",
            f"\tfor <{recipient}>; {format_datetime(arrived)}",
            f"From: {name} <{address.lower()}>",
            f"To: {recipient}",
            f"Subject: {self._expand_template(kind['subject'])}",
            f"Date: {format_datetime(sent)}",
            f"Message-ID: <{random.getrandbits(96):024x}@{domain}>",
            *(self._expand_template(header) for header in kind.get("headers", [])),
            "MIME-Version: 1.0",
        ]

    def _build_content(self, kind: dict[str, Any], paragraphs: list[str]) -> str:
        match self._random.choice(kind["forms"]):
            case "plain":
                return _build_plain_text(paragraphs)
            case "html":
                return self._build_html(paragraphs)
            case "alternative":
                return self._build_multipart(
                    "alternative", _build_plain_text(paragraphs), self._build_html(paragraphs)
                )
            case _:
                return self._build_multipart(
                    "mixed", _build_plain_text(paragraphs), self._build_attachment(*kind["attachment"])
                )

    def _build_html(self, paragraphs: list[str]) -> str:
        color = self._random.choice(["red", "#ff6600", "blue"] if self._is_spam else ["#222222", "#333333"])
        linked = (_LINK.sub(r'<a href="\g<0>">\g<0></a>', html.escape(text, False)) for text in paragraphs)
        body = "".join(f'<p><font color="{color}">{text}</font></p>\n' for text in linked)
        return f"Content-Type: text/html; charset=utf-8\n\n<html><body>\n{body}</body></html>\n"

    def _build_attachment(self, content_type: str, name: str) -> str:
        filler = base64.encodebytes(self._random.randbytes(300)).decode()
        return (
            f'Content-Type: {content_type}\nContent-Disposition: attachment; filename="{name}"\n'
            f"Content-Transfer-Encoding: base64\n\n{filler}"
        )

    def _build_multipart(self, subtype: str, *parts: str) -> str:
        boundary = f"=_{self._random.getrandbits(64):016x}"
        body = "".join(f"--{boundary}\n{part}\n" for part in parts)
        return f'Content-Type: multipart/{subtype}; boundary="{boundary}"\n\n{body}--{boundary}--\n'


def _build_plain_text(paragraphs: list[str]) -> str:
    lines = "\n\n".join(paragraphs).split("\n")
    body = "\n".join(textwrap.fill(line, 72, break_on_hyphens=False) for line in lines)
    return f"Content-Type: text/plain; charset=utf-8\n\n{body}\n"
