"""Examples are looked up by message digest, so the digest must never change between releases."""

import hashlib

import pytest

from milter_nb.dataset.parsing import parse_mail


@pytest.mark.parametrize(
    ("subject", "digest"),
    [
        ("plain  one", "c7ffc7c356681779d1bc2c5b01ed753e"),
        ("*** SPAM *** =?utf-8?q?W=C3=ADnn=D0=B5r?= now", "146b03d0d19192c0dcbab60bf2aa899f"),
        ("ＦＲＥＥ B\u0251ckup e\u0301 \u202eredro\u202c", "a7a1b40cd9e7db5f05a0062b7e63f24f"),
    ],
)
def test_the_digest_never_changes(subject, digest):
    raw = f"From: a@example.net\nTo: b@example.org\nSubject: {subject}\n\nsome > text\n".encode()
    assert parse_mail(raw).digest.hex() == digest


def test_characters_are_hashed_as_under_unicode_14():
    """The expected value comes from running this loop in both earlier releases, on Python 3.11."""
    combined = hashlib.sha256()
    for start in (*range(0x80, 0x20000, 32), *range(0x2F800, 0x2FC00, 32), *range(0xE0000, 0xE0200, 32)):
        if not 0xD800 <= start < 0xE000:
            # The marks around each character show its combining class, and neighbours may compose.
            characters = [*map(chr, range(start, start + 32))]
            subject = "".join(characters) + "".join(f"a\u0345{each}\u0307\u0334" for each in characters)
            combined.update(parse_mail(f"Subject: {subject}\n\nbody\n".encode()).digest)
    assert combined.hexdigest() == "d144d30bb14cde3bffa9569580663c17d9c6c925cdaa4d1306c93085f250cc3d"
