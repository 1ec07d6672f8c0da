"""Escapes untrusted text, to prevent terminal control sequences and log injection."""


def escape_unprintable(text: str) -> str:
    """Return `text` on one line, with control and bidirectional characters escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
