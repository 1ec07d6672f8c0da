"""Transfers the model file and the sender reputation file from the trainer to the members."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import zstandard

from milter_nb.errors import StoreError
from milter_nb.replication.protocol import SNAPSHOTS_KEY, decompress_frame
from milter_nb.senders.addresses import HASH_BYTES
from milter_nb.senders.reputation import has_valid_checksum, publish_reputation, read_reputation
from milter_nb.store.access import read_bytes
from milter_nb.store.files import READABLE_MODE, lock_directory, replace_atomically, translate_errors
from milter_nb.store.model_file import MODEL_FILE, ModelFile, read_summary

MAX_SNAPSHOT_BYTES = 256 << 20


class ModelSnapshot:
    """Publishes or downloads the model file in `directory`, through the Redis `client`."""

    name, id_field, data_field = "table", "id", "data"

    def __init__(self, directory: Path, client: Any) -> None:
        self._directory, self._redis = directory, client
        self._last_attempt: tuple[bytes, bytes] | None = (
            None  # (published id, local id) after the last download.
        )

    def publish_if_changed(self) -> bool:
        """Upload the local file unless Redis already has it. Return whether it was uploaded."""
        if self._read_local_id() in (b"", self._redis.hget(SNAPSHOTS_KEY, self.id_field)):
            return False
        with lock_directory(self._directory), translate_errors("read", self._directory):
            local_id, content = self._read_local_id(), self._read_content()
        self._redis.hset(
            SNAPSHOTS_KEY, mapping={self.id_field: local_id, self.data_field: zstandard.compress(content)}
        )
        return True

    def download_if_changed(self) -> bool:
        """Install the published file if it is new, and return whether it was.

        An invalid file raises ValueError, and is not downloaded again.
        """
        published_id, local_id = self._redis.hget(SNAPSHOTS_KEY, self.id_field), self._read_local_id()
        if published_id in (None, local_id) or (published_id, local_id) == self._last_attempt:
            return False
        published_id, compressed = self._redis.hmget(SNAPSHOTS_KEY, self.id_field, self.data_field)
        try:
            content = decompress_frame(compressed or b"", MAX_SNAPSHOT_BYTES)
            with lock_directory(self._directory):
                self._install_content(content)
        except ValueError:
            self._last_attempt = published_id, local_id
            raise
        self._last_attempt = published_id, self._read_local_id()
        return True

    def _read_local_id(self) -> bytes:
        """Return the id of the local file, or b"" if it is missing or corrupt."""
        with suppress(StoreError):
            if summary := read_summary(self._directory):
                return repr(summary.published).encode()
        return b""

    def _read_content(self) -> bytes:
        return read_bytes(self._directory / MODEL_FILE)

    def _install_content(self, content: bytes) -> None:
        with replace_atomically(self._directory / MODEL_FILE, READABLE_MODE) as temporary_path:
            temporary_path.write_bytes(content)
            try:
                ModelFile(temporary_path).close()
            except (StoreError, TypeError) as error:
                raise ValueError from error


class ReputationSnapshot(ModelSnapshot):
    """Publishes or downloads the sender reputation file."""

    name, id_field, data_field = "set of opinions", "opinions-id", "opinions"

    def _read_local_id(self) -> bytes:
        return self._read_content()[:HASH_BYTES]

    def _read_content(self) -> bytes:
        return read_reputation(self._directory)

    def _install_content(self, content: bytes) -> None:
        if not has_valid_checksum(content):
            raise ValueError
        publish_reputation(self._directory, content)
