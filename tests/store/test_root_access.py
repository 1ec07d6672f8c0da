"""Root reads, writes and chowns nothing outside a database directory that another user owns."""

import os
import shutil
import stat
import time
from contextlib import closing
from pathlib import Path

import pytest

from milter_nb.errors import StoreError
from milter_nb.replication.snapshots import ModelSnapshot
from milter_nb.senders.correspondents import CorrespondentStore, create_record
from milter_nb.senders.reputation import publish_reputation, read_reputation
from milter_nb.stats.daily import record_moves
from milter_nb.store import files
from milter_nb.store.backup import create_backup, restore_backup
from milter_nb.store.examples import open_store, peek_metadata
from milter_nb.store.health import read_health, update_health
from milter_nb.store.model_file import ModelSummary, publish_model, read_summary

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

OWNER_UID = 4321
SUMMARY = ModelSummary("fused", 1, 1, 0, 1.0, "", [], {})


def get_state(path):
    status = path.stat()
    return path.read_bytes(), status.st_uid, status.st_mode


def write_store_metadata(directory):
    with open_store(directory) as store, store.begin_transaction():
        store.metadata.model_name = "bernoulli"


def scrub_store(directory):
    with open_store(directory) as store:
        store.scrub()


def replace_by_symlink(path, target):
    path.unlink()
    path.symlink_to(target)


@pytest.fixture
def database(site):
    site.db.mkdir()
    os.chown(site.db, OWNER_UID, OWNER_UID)
    with open_store(site.db):
        publish_model(site.db, SUMMARY, {})
        publish_reputation(site.db, b"content")
        update_health(site.db, damage="text")
    create_backup(site.db, site.root / "backup")
    return site.db


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(lambda db: publish_model(db, SUMMARY, {}), id="table"),
        pytest.param(
            lambda db: ModelSnapshot(db, None)._install_content((db / "table.mdb").read_bytes()), id="relay"
        ),
        pytest.param(lambda db: publish_reputation(db, b"other"), id="opinions"),
        pytest.param(lambda db: update_health(db, damage="other"), id="health"),
        pytest.param(scrub_store, id="scrub"),
        pytest.param(lambda db: create_backup(db, db / "backup"), id="backup"),
        pytest.param(lambda db: restore_backup(db, db.parent / "backup"), id="restore"),
    ],
)
def test_a_temporary_file_that_is_replaced_by_a_symlink_is_not_followed(database, monkeypatch, write):
    (target := database.parent / "target").touch()
    before, real_fchmod, swapped_paths = get_state(target), os.fchmod, []

    def swap_after_creation(descriptor, mode):
        real_fchmod(descriptor, mode)
        swapped_paths.append(Path(os.readlink(f"/proc/self/fd/{descriptor}")))
        replace_by_symlink(swapped_paths[-1], target)

    monkeypatch.setattr(os, "fchmod", swap_after_creation)
    write(database)
    assert swapped_paths[0].suffix == ".new"
    assert get_state(target) == before


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("lock", write_store_metadata),
        ("lessons.mdb", write_store_metadata),
        ("lessons.mdb", lambda db: peek_metadata(db / "lessons.mdb")),
        ("lessons.mdb", lambda db: create_backup(db, db.parent / "backup")),
        ("lessons.mdb", lambda db: restore_backup(db, db / "lessons.mdb", salvage=True)),
        ("table.mdb", read_summary),
        ("table.mdb", lambda db: ModelSnapshot(db, None)._read_content()),
        ("opinions", read_reputation),
        ("health.json", read_health),
    ],
)
def test_a_link_to_a_file_of_root_is_refused(database, name, use, create_link):
    target = (database / name).rename(database.parent / "target")
    os.chown(target, 0, 0)
    before = get_state(target)
    create_link(target, database / name)
    with (
        pytest.raises(StoreError, match="is a link or a special file"),
        files.translate_errors("use", database),
    ):
        use(database)
    assert get_state(target) == before


def test_an_open_store_keeps_its_file_when_the_name_is_replaced(database):
    target = Path(shutil.copy(database / "lessons.mdb", database.parent / "target"))
    before = get_state(target)
    with open_store(database) as store:
        replace_by_symlink(database / "lessons.mdb", target)
        with store.map_excerpts():
            pass
        with store.begin_transaction():
            store.metadata.model_name = "bernoulli"
    assert get_state(target) == before


def test_a_fifo_is_refused_without_blocking(database):
    (database / "table.mdb").unlink()
    os.mkfifo(database / "table.mdb")
    with pytest.raises(StoreError, match="special file"):
        read_summary(database)


def test_a_symlink_in_place_of_live_is_not_followed(site, database):
    (target := site.root / "target").mkdir()
    (database / "live").symlink_to(target)
    record_moves(site.settings, [(1e9, True)])
    assert [*target.iterdir()] == []


def test_correspondents_are_created_in_wal_mode_and_not_opened_through_a_symlink(site, database):
    records = [create_record(b"pair-key", b"owner-id", time.time())]
    with closing(CorrespondentStore(site.settings)) as correspondents:
        correspondents.add_records(records)
        assert (database / "live/correspondents.sqlite-wal").exists()
    (database / "live").symlink_to((database / "live").rename(site.root / "target"))
    with pytest.raises(StoreError, match="is a link"):
        CorrespondentStore(site.settings).add_records(records)


def test_root_gives_a_new_live_directory_to_the_owner(site, database):
    record_moves(site.settings, [(1e9, True)])
    live, moves = (database / "live").stat(), (database / "live/moves-by-day").stat()
    assert (live.st_uid, live.st_gid, stat.S_IMODE(live.st_mode)) == (OWNER_UID, OWNER_UID, 0o2770)
    assert (moves.st_uid, moves.st_gid) == (OWNER_UID, OWNER_UID)


def test_the_directory_and_a_backup_may_be_symlinks(site, database):
    (site.root / "linked-db").symlink_to(database)
    (site.root / "latest").symlink_to("backup")
    write_store_metadata(site.root / "linked-db")
    assert peek_metadata(database / "lessons.mdb").model_name == "bernoulli"
    restore_backup(site.root / "linked-db", site.root / "latest")
    assert peek_metadata(database / "lessons.mdb").model_name == ""


@pytest.mark.parametrize(
    ("directory_uid", "lock_uid", "lock_mode", "expected"),
    [
        (
            OWNER_UID,
            0,
            0o600,
            r"db/lock belongs to root, and you are user 4321\. As root, run `chown -R --from=0",
        ),
        (
            OWNER_UID,
            OWNER_UID,
            0o400,
            r"db/lock, which is yours and has mode 0400\. Run `chmod u\+rwX db/lock`",
        ),
        (0, 0, 0o600, r"db/lock belongs to root, and you are user 4321\. Repeat the command with sudo"),
    ],
)
def test_a_denial_names_the_file_and_its_remedy(
    database, monkeypatch, directory_uid, lock_uid, lock_mode, expected
):
    os.chown(database, directory_uid, -1)
    os.chown(database / "lock", lock_uid, -1)
    (database / "lock").chmod(lock_mode)
    monkeypatch.chdir(database.parent)  # The parents of tmp_path are closed to other users.
    os.seteuid(OWNER_UID)
    try:
        with pytest.raises(StoreError, match=expected):
            write_store_metadata(Path("db"))
    finally:
        os.seteuid(0)
