"""Replicates correspondents: each host appends its own records to one stream, and reads all records.

This bypasses the trainer, because a reply may reach another host within seconds of the original message.
"""

import struct
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from milter_nb.config import DAY, Settings
from milter_nb.replication.protocol import CORRESPONDENTS_KEY, read_epoch
from milter_nb.senders.correspondents import RETENTION_DAYS, CorrespondentRecord, CorrespondentStore

_RECORD_FORMAT = struct.Struct(">8s8sdq")
_MAX_STREAM_ENTRIES = 500_000
_BATCH_SIZE = 1000  # Maximum records in one stream entry.
_ENTRIES_PER_READ = 20
_BLOCK_MILLISECONDS = 30  # An idle Redis rounds this up to its timer interval of 100 ms.
_SEND_CHECKPOINT, _READ_CHECKPOINT = "relayed up to", "read up to"


class CorrespondentReplicator:
    """Sends and receives correspondent records through the Redis `client`. `log` receives warnings."""

    def __init__(self, settings: Settings, client: Any, log: Callable[[str], None]) -> None:
        self._correspondents, self._redis, self._log = CorrespondentStore(settings), client, log
        self._is_trainer = not settings.is_member
        self._next_trim_at = 0.0

    def run_once(self) -> None:
        """Send one batch of local records and apply one batch of stream entries. The trainer also trims."""
        epoch = read_epoch(self._redis)
        has_sent = self._send_batch(epoch)
        block_milliseconds = None if has_sent else _BLOCK_MILLISECONDS
        for _, entries in self._redis.xread(
            {CORRESPONDENTS_KEY: self._get_position(_READ_CHECKPOINT, epoch)},
            _ENTRIES_PER_READ,
            block_milliseconds,
        ):
            for entry_id, fields in entries:
                self._apply_entry(entry_id, fields)
            self._correspondents.set_checkpoint(_READ_CHECKPOINT, epoch + entries[-1][0])
        if self._is_trainer and time.monotonic() >= self._next_trim_at:
            min_entry_id = int(time.time() - RETENTION_DAYS * DAY) * 1000
            self._redis.xtrim(CORRESPONDENTS_KEY, minid=min_entry_id, approximate=False)
            self._next_trim_at = time.monotonic() + 3600

    def _get_position(self, checkpoint_name: str, epoch: bytes) -> bytes:
        """Return the position stored in `checkpoint_name`, or b"0" if it is from another `epoch`."""
        checkpoint = self._correspondents.get_checkpoint(checkpoint_name)
        return checkpoint[len(epoch) :] if checkpoint.startswith(epoch) else b"0"

    def _send_batch(self, epoch: bytes) -> bool:
        """Send one batch of local records, and return whether the checkpoint advanced."""
        start = int(self._get_position(_SEND_CHECKPOINT, epoch))
        records, end = self._correspondents.read_local_records(start, _BATCH_SIZE)
        # One stream entry per owner, so that an erasure can delete whole entries.
        data_by_owner: defaultdict[bytes, bytes] = defaultdict(bytes)
        for record in records:
            data_by_owner[record.owner] += _RECORD_FORMAT.pack(*record)
        with self._redis.pipeline(transaction=False) as pipeline:
            for data in data_by_owner.values():
                pipeline.xadd(CORRESPONDENTS_KEY, {"records": data}, maxlen=_MAX_STREAM_ENTRIES)
            pipeline.execute()
        if end != start:
            self._correspondents.set_checkpoint(_SEND_CHECKPOINT, b"%s%d" % (epoch, end))
        return end != start

    def _apply_entry(self, entry_id: bytes, fields: dict[bytes, bytes]) -> None:
        if not (records := _parse_records(fields)):
            self._log(
                f"warning: skipped the entry {entry_id.decode()} of {CORRESPONDENTS_KEY}. Check all clocks."
            )
            return
        self._correspondents.add_records(records, are_local=False)
        for record in records:
            if self._is_trainer and record.is_erasure:
                self._delete_erased_entries(record)

    def _delete_erased_entries(self, erasure: CorrespondentRecord) -> None:
        start = b"-"
        while entries := self._redis.xrange(CORRESPONDENTS_KEY, start, "+", _BATCH_SIZE):
            if erased_ids := [
                entry_id for entry_id, fields in entries if _is_erased(_parse_records(fields), erasure)
            ]:
                self._redis.xdel(CORRESPONDENTS_KEY, *erased_ids)
            start = b"(" + entries[-1][0]


def _parse_records(fields: dict[bytes, bytes]) -> list[CorrespondentRecord]:
    """Return the records in `fields`, or [] if they are malformed or dated far enough ahead to survive an
    erasure.
    """
    data, max_timestamp = fields.get(b"records", b""), time.time() + DAY
    if len(data) % _RECORD_FORMAT.size:
        return []
    records = [*map(CorrespondentRecord._make, _RECORD_FORMAT.iter_unpack(data))]
    return (
        records
        if all(
            record.created_at < max_timestamp > record.expires_at - RETENTION_DAYS * DAY for record in records
        )
        else []
    )


def _is_erased(records: list[CorrespondentRecord], erasure: CorrespondentRecord) -> bool:
    return bool(records) and all(
        record.owner == erasure.owner and record.created_at < erasure.created_at for record in records
    )
