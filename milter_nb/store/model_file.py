"""The model file, known to users as the table: an LMDB file that is replaced atomically, never modified."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from milter_nb.errors import StoreError
from milter_nb.store.access import get_descriptor_path, open_for_reading
from milter_nb.store.files import (
    READABLE_MODE,
    append_checksum,
    has_valid_checksum,
    open_lmdb,
    replace_atomically,
    translate_errors,
)

MODEL_FILE = "table.mdb"
FORMAT_VERSION = (
    3  # Also covers feature extraction and hashing. Training rebuilds a file of any other format.
)
_REBUILD_REMEDY = "Run milter-nb-train to rebuild it from the lessons."


class ModelSummary(NamedTuple):
    """The description stored in a model file. The field names are its JSON keys."""

    model: str
    spam: int
    ham: int
    users: int
    published: float
    fingerprint: str  # Identifies the examples and settings of the fit.
    phrases: list[str]
    parameters: dict[str, Any]  # Empty until each class has an example.


class ModelFile:
    """The validated, memory-mapped model file at `path`. Its arrays are valid until `close`."""

    def __init__(self, path: Path) -> None:
        with translate_errors("read", path), ExitStack() as stack:
            descriptor = stack.enter_context(open_for_reading(path)).fileno()
            if not has_valid_checksum(descriptor):
                raise StoreError(f"{path} is damaged. {_REBUILD_REMEDY}")
            # Open by descriptor, to get the validated file even if `path` has been replaced since.
            environment = stack.enter_context(open_lmdb(get_descriptor_path(descriptor), readonly=True))
            self._transaction = stack.enter_context(environment.begin(buffers=True))
            if bytes(self.get_array("format")) != b"%d" % FORMAT_VERSION:
                raise StoreError(f"{path} was made by another release of milter-nb. {_REBUILD_REMEDY}")
            self.summary = ModelSummary(**json.loads(bytes(self.get_array("summary"))))
            self.close = stack.pop_all().close

    def get_array(self, name: str) -> memoryview:
        return memoryview(self._transaction.get(name.encode()) or b"")


def read_summary(directory: Path) -> ModelSummary | None:
    """Validate the model file in `directory` and return its summary, or None if there is no file."""
    with translate_errors("read", directory):
        try:
            (directory / MODEL_FILE).stat()
        except FileNotFoundError:
            return None
    model_file = ModelFile(directory / MODEL_FILE)
    model_file.close()
    return model_file.summary


def publish_model(directory: Path, summary: ModelSummary, arrays: Mapping[str, memoryview]) -> None:
    """Atomically replace the model file. The caller holds the lock on `directory`."""
    values: dict[str, bytes | memoryview] = {
        "format": b"%d" % FORMAT_VERSION,
        "summary": json.dumps(summary._asdict()).encode(),
        **arrays,
    }
    with replace_atomically(directory / MODEL_FILE, READABLE_MODE) as temporary_path:
        with (
            open_lmdb(temporary_path, map_size=1 << 30, sync=False) as environment,
            environment.begin(write=True) as txn,
        ):
            for name, value in values.items():
                txn.put(name.encode(), value)
        append_checksum(temporary_path)
