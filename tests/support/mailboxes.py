"""Builds small mailboxes on disk."""

import os

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make files of other users")


def build_minimal_message(subject):
    return f"Subject: {subject}\n\nbody\n".encode()


def make_maildir(path, files=None):
    """Create a Maildir. `files` maps names such as `cur/1:2,S` to bytes."""
    for part in ("cur", "new", "tmp"):
        (path / part).mkdir(parents=True, exist_ok=True)
    for name, content in (files or {}).items():
        (path / name).write_bytes(content)
    return path


def call_as_user(uid, action):
    """Return what `action` returns when it runs without root's rights."""
    if os.geteuid() != 0:
        return action()
    os.seteuid(uid)
    try:
        return action()
    finally:
        os.seteuid(0)
