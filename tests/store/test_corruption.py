"""Corruption is always detected, and format 1 is migrated without loss."""

import os
import random
import shutil
from pathlib import Path

import pytest

from milter_nb.config import Settings
from milter_nb.dataset.listing import ExampleListing
from milter_nb.dataset.parsing import parse_mail
from milter_nb.doctor.training import check_training_health
from milter_nb.errors import StoreError
from milter_nb.samples import generate_sample_mail
from milter_nb.store.backup import restore_backup
from milter_nb.store.examples import open_store
from milter_nb.store.files import append_checksum, open_lmdb

FORMAT_1 = Path(__file__).with_name("format-1.mdb")


def read_contents(directory):
    with open_store(directory) as store:
        with store.begin_transaction():
            examples = {key: (example, store.get_excerpt(example)) for key, example in store.list_examples()}
        return examples, store.damage_warning


def flip_bit(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.unlink()
    path.write_bytes(data)


def corrupt_one_example(site):
    path = site.db / "lessons.mdb"
    with open_store(site.db) as store:
        store.scrub()  # Removes stale copies from free pages.
    flip_bit(
        path, path.read_bytes().index(parse_mail(generate_sample_mail(True, 1)[0]).compressed_excerpt) + 50
    )


def test_every_flipped_bit_is_detected(trained):
    path, generator = trained.db / "lessons.mdb", random.Random(1)
    original, (before, _) = path.read_bytes(), read_contents(trained.db)
    random_offsets = [generator.randrange(len(original)) for _ in range(40)]
    page_header_offsets = [
        generator.randrange(len(original) // 4096) * 4096 + generator.randrange(32) for _ in range(40)
    ]
    transaction_id_offsets = [144, 4096 + 144]
    repaired_count = 0
    for offset in random_offsets + page_header_offsets + transaction_id_offsets:
        path.write_bytes(original)
        flip_bit(path, offset, generator.randrange(8))
        try:
            after, warning = read_contents(trained.db)
        except StoreError:
            assert len(path.read_bytes()) == len(original)
            continue
        repaired_count += 1
        assert after.items() <= before.items()
        assert ("set aside" if after != before else "damaged") in warning
    assert repaired_count > 70


def test_a_corrupt_example_is_quarantined_and_never_backed_up(trained):
    backup_path = trained.root / "backup"
    trained.run("backup", backup_path)
    valid_backup = backup_path.read_bytes()
    corrupt_one_example(trained)
    assert "damaged in 1 lesson" in trained.run("backup", backup_path, status=1).stderr
    assert backup_path.read_bytes() == valid_backup
    assert ["not been checked" in text for text, _ in check_training_health(trained.settings)] == [True]
    assert "1 lesson set aside" in trained.train().stderr
    assert trained.get_status()["spam"] == 199
    assert ["1 lesson set aside" in text for text, _ in check_training_health(trained.settings)] == [True]
    trained.run("restore", backup_path)
    assert (trained.get_status()["spam"], [*check_training_health(trained.settings)]) == (200, [])


def test_a_truncated_store_is_not_backed_up(trained):
    os.truncate(trained.db / "lessons.mdb", 20 * 4096)
    assert "milter-nb restore" in trained.run("backup", trained.root / "backup", status=1).stderr
    assert not [*trained.root.glob("backup*")]


@pytest.mark.parametrize("is_backup", [False, True])
def test_salvage_recovers_the_intact_records_of_a_truncated_file(trained, is_backup):
    before, path = read_contents(trained.db)[0], trained.db / "lessons.mdb"
    if is_backup:
        trained.run("backup", path := trained.root / "backup")
    os.truncate(path, path.stat().st_size * 4 // 5)
    truncated = path.read_bytes()
    refusal = trained.run("restore", path, status=1) if is_backup else trained.train(status=1)
    assert "--salvage" in refusal.stderr
    stderr = trained.run("restore", "--salvage", path).stderr
    after, warning = read_contents(trained.db)
    assert (stderr, warning) == (f"Salvaged {len(after)} lessons.\n", "")
    assert after.items() <= before.items()
    assert len(after) > len(before) / 2
    assert trained.get_status()["spam"] + trained.get_status()["ham"] == len(after)
    assert (path if is_backup else trained.db / "lessons.mdb.damaged").read_bytes() == truncated


def test_salvage_restores_no_deleted_records_from_free_pages(trained):
    spam = generate_sample_mail(True, 20)
    trained.train("--ham", trained.write_file(b"private"), "--user", "kim")
    trained.train("--erase-user", "kim")
    trained.train("--forget", trained.write_folder(spam[:10]), "--ham", trained.write_folder(spam[10:]))

    def read_records():
        with open_store(trained.db) as store, store.begin_transaction():
            return (store.list_examples(), store.list_tombstones(), store.get_erasure_times())

    before = read_records()
    restore_backup(trained.db, trained.db / "lessons.mdb", salvage=True)
    assert read_records() == before


@pytest.mark.parametrize("content", [b"", b"\2" * 9000, FORMAT_1.read_bytes()[:-4096]], ids=len)
def test_salvage_that_finds_nothing_changes_nothing(trained, content):
    before = read_contents(trained.db)
    with pytest.raises(StoreError, match="no intact lesson"):
        restore_backup(trained.db, trained.write_file(content), salvage=True)
    assert read_contents(trained.db) == before


def test_erasure_removes_the_quarantined_file(trained):
    trained.train("--ham", trained.write_file(b"private"), "--user", "kim")
    corrupt_one_example(trained)
    trained.train("--erase-user", "kim")
    assert not (trained.db / "lessons.mdb.damaged").exists()


@pytest.mark.parametrize("is_backup", [False, True])
def test_migration_from_format_1_keeps_every_example_and_owner(tmp_path, is_backup):
    with open_lmdb(FORMAT_1, readonly=True, max_dbs=9) as environment:
        databases = [environment.open_db(name) for name in (b"lessons", b"excerpts", b"closed")]
        with environment.begin() as txn:
            stored, excerpts, tombstones = (dict(txn.cursor(database)) for database in databases)
    source = shutil.copy(FORMAT_1, tmp_path / ("backup" if is_backup else "lessons.mdb"))
    if is_backup:
        append_checksum(source)
        restore_backup(tmp_path, source)
    examples, warning = read_contents(tmp_path)
    assert not warning
    assert {key: (example[:2], excerpt) for key, (example, excerpt) in examples.items()} == {
        key: (tuple(value[:2]), excerpts[value[-8:]]) for key, value in stored.items()
    }
    with open_store(tmp_path) as store:
        with store.begin_transaction():
            assert dict(store.list_tombstones()).keys() == tombstones.keys()
        [unknown] = {
            example.owner for example in ExampleListing(store, Settings(), "", None).describe_examples()
        } - {""}
        assert any(key.hex().endswith(unknown) for key in stored)
        assert ExampleListing(store, Settings(), unknown, None).describe_examples()
        known = ExampleListing(
            store, Settings(scan_skip_users=("ann@example.org",)), "", None
        ).summarize_users()
        assert [row.name for row in known] == ["ann@example.org", ""]
