"""Backs up the example store to one checksummed file, and restores it. The model file is refitted."""

from os.path import realpath
from pathlib import Path

from milter_nb.errors import StoreError
from milter_nb.store.access import open_for_reading
from milter_nb.store.examples import DAMAGED_FILE, STORE_FILE, quarantine_store_file
from milter_nb.store.files import (
    CACHE_PREFIX,
    PRIVATE_MODE,
    has_valid_checksum,
    lock_directory,
    remove_cache_files,
    replace_atomically,
    translate_errors,
)
from milter_nb.store.health import update_health
from milter_nb.store.rebuild import LostRecords, copy_store, validate_store


def create_backup(directory: Path, backup_path: Path) -> None:
    """Copy the store in `directory` to `backup_path`, which is replaced only by a verified copy."""
    source = directory / STORE_FILE
    with translate_errors("read", directory):
        if not source.exists():
            raise StoreError(f"{directory} holds no lessons. Name the database with --db.")
        if backup_path.is_dir() or backup_path.name == "-" or _is_database_file(directory, backup_path):
            raise StoreError(f"cannot back up to {backup_path}. Name a new file, or an earlier backup.")
    with (
        lock_directory(directory),
        replace_atomically(backup_path, PRIVATE_MODE, adopt=False) as temporary_path,
    ):
        if any(loss := copy_store(source, temporary_path)):
            raise StoreError(
                f"{source} is damaged in {loss}, so {backup_path} was left as it is. Either restore a backup "
                "with `milter-nb restore`, or run `milter-nb-train` to set the damage aside."
            )
        if any(validate_store(temporary_path)):
            raise StoreError(
                f"the new backup failed verification, so {backup_path} was left as it is. Check the disk."
            )


def restore_backup(directory: Path, backup_path: Path, *, salvage: bool = False) -> LostRecords:
    """Replace the store in `directory` with `backup_path`, and return the counts of corrupt records.

    A valid backup can contain some, because format 1 had no record checksums. With `salvage`, accept a
    corrupt file and recover its intact records.
    """
    if backup_path.is_symlink() and realpath(backup_path.parent) != realpath(directory):
        backup_path = Path(realpath(backup_path))  # The user's own link, such as one to the latest backup.
    with translate_errors("read", backup_path), open_for_reading(backup_path) as file:
        if not (salvage or has_valid_checksum(file.fileno())):
            raise StoreError(
                f"{backup_path} is not a complete backup from `milter-nb backup`. Nothing was changed. "
                "If there is no better one, --salvage recovers its intact records."
            )
    with lock_directory(directory):
        with replace_atomically(directory / STORE_FILE, PRIVATE_MODE) as temporary_path:
            loss = copy_store(backup_path, temporary_path, salvage=salvage)
            if salvage and realpath(backup_path) == realpath(directory / STORE_FILE):
                quarantine_store_file(directory)
        remove_cache_files(directory)
        if not salvage:
            with translate_errors("write to", directory):
                (directory / DAMAGED_FILE).unlink(missing_ok=True)
        update_health(directory, damage="")
    return loss


def _is_database_file(directory: Path, path: Path) -> bool:
    reserved_prefixes = ("lessons.", "table.", "opinions", "logins.", "health.", "lock", "live", CACHE_PREFIX)
    return realpath(path.parent) == realpath(directory) and path.name.startswith(reserved_prefixes)
