"""Remembers the milter's recent SMTP clients, to learn how mail arrives at this site.

`stats.clients` defines the format of the file `live/clients`, which holds only hashes.
Workers update it without a lock: a lost update merely delays what is learned.
"""

import os
import time
from functools import lru_cache
from zlib import crc32

from milter_nb.config import DAY, Settings
from milter_nb.message.connection import WITH_NAME, WITH_TLS, WITHOUT_NAME, WITHOUT_TLS
from milter_nb.message.reader import Message
from milter_nb.message.trace_headers import Hop
from milter_nb.stats.clients import (
    CLIENTS_FILE,
    MIN_DELIVERIES,
    MIN_FORWARDED_DOMAINS,
    RECORD,
    SLOT_COUNT,
    Route,
    read_route,
)
from milter_nb.stats.files import open_for_writing
from milter_nb.store.access import open_descriptor

_FORWARDER_SECONDS = 30 * DAY  # How long an idle forwarder keeps its record against another client.
_REFRESH_SECONDS = 1
_EMPTY_RECORD = bytes(RECORD.size)
TLS_ANNOTATIONS, NAME_ANNOTATIONS = [WITH_TLS, WITHOUT_TLS], [WITH_NAME, WITHOUT_NAME]


class ClientHistory:
    """Reads and updates the file. It is opened on first use, so an instance may be created before a fork."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._path = settings, settings.live_directory / CLIENTS_FILE
        self._descriptor: int | None = None
        self._is_writable = self._is_recorded_hop_forwarder = False
        self._recorded_hop: Hop | None = None  # The last one, whose record need not be read again.
        self._route, self._refresh_at = Route(), 0.0

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._is_writable = None, False

    def get_route(self) -> Route:
        if time.monotonic() >= self._refresh_at:
            self.close()  # In case the file was replaced.
            self._route, self._refresh_at = read_route(self._settings), time.monotonic() + _REFRESH_SECONDS
        return self._route

    def is_forwarder(self, hop: Hop) -> bool:
        """Return whether the client of `hop` relays mail of unrelated domains, as a gateway does."""
        if hop is self._recorded_hop:
            return self._is_recorded_hop_forwarder
        address = _hash_client(hop.client)[0]
        try:
            if self._descriptor is None:
                self._descriptor = open_descriptor(self._path, os.O_RDONLY, is_live=True)
            stored_address, _, _, domains, *_ = _read_record(self._descriptor, address)
        except OSError:
            return False
        return bool(stored_address == address and domains.bit_count() >= MIN_FORWARDED_DOMAINS)

    def record_delivery(self, message: Message, hop: Hop) -> None:
        """Count `message`, which came by `hop`. Write errors are ignored: `doctor` checks the directory."""
        self._recorded_hop = None
        (address, network), now = _hash_client(hop.client), time.time()
        try:
            if self._descriptor is None or not self._is_writable:
                self.close()
                self._descriptor, self._is_writable = open_for_writing(self._path), True
            stored_address, _, last_time, domains, count, _, _ = _read_record(self._descriptor, address)
            if stored_address != address:
                if domains.bit_count() >= MIN_FORWARDED_DOMAINS and now - last_time < _FORWARDER_SECONDS:
                    return
                domains = count = 0
            if message.copied_headers.count(b"Received: from ") > 1:  # It had the message from another host.
                domains |= 1 << crc32(message.author.rpartition(b"@")[2]) % 32
            has_name = hop.client_name != b"unknown"
            record = RECORD.pack(
                address, network, now, domains, min(count + 1, 0xFFFF), hop.has_tls, has_name
            )
            os.pwrite(self._descriptor, record, address % SLOT_COUNT * RECORD.size)
        except OSError:
            return
        self._recorded_hop = hop
        self._is_recorded_hop_forwarder = domains.bit_count() >= MIN_FORWARDED_DOMAINS
        if not self._route.is_known and (not count or self._route.delivery_count < MIN_DELIVERIES):
            self._refresh_at = 0


@lru_cache(maxsize=256)
def _hash_client(client: str) -> tuple[int, int]:
    """Return the hashes of the IP address `client` and of its /16 or /32 network."""
    return crc32(client.encode()), crc32(" ".join(client.replace(":", ".").split(".")[:2]).encode())


def _read_record(descriptor: int, address: int) -> tuple[int, int, float, int, int, bool, bool]:
    data = os.pread(descriptor, RECORD.size, address % SLOT_COUNT * RECORD.size)
    return RECORD.unpack(data if len(data) == RECORD.size else _EMPTY_RECORD)
