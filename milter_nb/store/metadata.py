"""Typed access to the `meta` sub-database, which holds the state that one run leaves for the next."""

import json
import os
from collections.abc import Callable


class _Field[Value]:
    """A descriptor for the record `key`. For `parse` and `dump`, "" stands for a missing record."""

    def __init__(self, key: bytes, parse: Callable[[str], Value], dump: Callable[[Value], str] = str) -> None:
        self._key, self._parse, self._dump = key, parse, dump

    def __get__(self, metadata: Metadata, _: type) -> Value:
        return self._parse(metadata.read_record(self._key).decode())

    def __set__(self, metadata: Metadata, value: Value) -> None:
        metadata.write_record(self._key, self._dump(value).encode())


class Metadata:
    """The store's metadata, as attributes. `read_record` and `write_record` access the raw values by key."""

    # A random token that changes whenever examples, tombstones or the undo log change.
    revision = _Field(b"revision", str)
    # A random token that changes only with the examples. Empty if nothing was ever learned.
    examples_revision = _Field(b"taught", str)
    # The model type that was last chosen. Empty for the default.
    model_name = _Field(b"model", str)
    # The fingerprint of the last fit whose exclusions were stored.
    fit_fingerprint = _Field(b"fitted", str)
    # `examples_revision` and the header of the sender reputation file, when that file was last published.
    reputation_stamp = _Field(b"opinions", str)
    # Whether freed pages may still hold the text of an erased user.
    is_scrub_due = _Field[bool](b"scrub", bool, lambda is_due: "due" if is_due else "")
    # The number of examples after the last eviction pass.
    retained_count = _Field[int](b"settled", lambda text: int(text or 0))
    # A lower bound on the time at which any example was stored.
    min_stored_at = _Field[float](b"oldest", lambda text: float(text or 0))
    # The time and the net number of examples lost, for each eviction pass of the last day.
    eviction_log = _Field[list[tuple[float, int]]](
        b"shrunk", lambda text: json.loads(text or "[]"), json.dumps
    )
    # The owner id in hex, start time and end time of each recent undo, oldest first.
    undo_log = _Field[list[tuple[str, float, float]]](
        b"undos", lambda text: json.loads(text or "[]"), json.dumps
    )

    __slots__ = ("read_record", "write_record")  # Assigning to a misspelled field raises AttributeError.

    def __init__(
        self, read_record: Callable[[bytes], bytes], write_record: Callable[[bytes, bytes], None]
    ) -> None:
        self.read_record, self.write_record = read_record, write_record

    def renew_revision(self, *, examples_changed: bool) -> None:
        """Replace `revision`, and with `examples_changed` also `examples_revision`."""
        self.revision = os.urandom(8).hex()
        if examples_changed:
            self.examples_revision = os.urandom(8).hex()
