import os
import resource
import shutil
import stat
import subprocess
import time
from pathlib import Path

import pytest

from milter_nb.samples import generate_sample_mail
from milter_nb.store.files import open_lmdb

PROBES = generate_sample_mail(True, 2, seed=1) + generate_sample_mail(False, 2, seed=1)


def score_probes(site):
    return [result["score"] for result in site.score_paths(site.write_folder(PROBES))]


def test_a_killed_training_process_loses_nothing(trained):
    directory = trained.write_folder(generate_sample_mail(True, 300, seed=2))
    before = score_probes(trained)
    kill_conditions = [
        lambda: time.sleep(0.1) or True,
        lambda: (trained.db / "lessons.mdb").stat().st_size > size,
        lambda: (trained.db / "table.mdb.new").exists(),
    ]
    size = (trained.db / "lessons.mdb").stat().st_size
    observed_scores = []
    for should_kill in kill_conditions:
        with subprocess.Popen(trained.build_command("milter-nb-train", "--spam", directory)) as process:
            while not should_kill() and process.poll() is None:
                pass
            process.kill()
        observed_scores.append(score_probes(trained))
    trained.train("--spam", directory)
    after = score_probes(trained)
    assert trained.get_status()["spam"] == 500
    assert before != after
    assert all(scores in (before, after) for scores in observed_scores)


def test_concurrent_training_processes_both_succeed(site):
    commands = [
        site.build_command(
            "milter-nb-train", option, site.write_folder(generate_sample_mail(option == "--spam", 300))
        )
        for option in ("--spam", "--ham")
    ]
    processes = [subprocess.Popen(command) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]
    assert site.get_status().items() >= {"spam": 300, "ham": 300}.items()


@pytest.mark.parametrize("spare_bytes", [0, 3 << 20], ids=["store", "model file"])
def test_a_full_disk_is_reported_and_loses_nothing(trained, spare_bytes):
    before, directory = score_probes(trained), trained.write_folder(generate_sample_mail(True, 300, seed=2))
    size_limit = (trained.db / "lessons.mdb").stat().st_size + spare_bytes
    result = subprocess.run(
        trained.build_command("milter-nb-train", "--spam", directory),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "free space" in result.stderr, "Traceback" in result.stderr) == (
        1,
        True,
        False,
    )
    assert score_probes(trained) == before
    trained.train()
    assert trained.get_status()["spam"] == (500 if spare_bytes else 200)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:99_999] + b"\xff" + data[100_000:],
    ],
    ids=["empty", "truncated", "one byte"],
)
def test_a_corrupt_model_file_is_refused_and_rebuilt(trained, corrupt):
    before, model_path = score_probes(trained), trained.db / "table.mdb"
    model_path.write_bytes(corrupt(model_path.read_bytes()))
    assert (
        "damaged. Run milter-nb-train" in trained.run("score", trained.write_folder(PROBES), status=1).stderr
    )
    trained.train()
    assert score_probes(trained) == before


@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.5, 0.9])
def test_a_truncated_store_is_refused(trained, kept_fraction):
    path = trained.db / "lessons.mdb"
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    assert "milter-nb restore" in trained.train("--model", "bernoulli", status=1).stderr
    assert trained.get_status()["spam"] == 200


def test_a_newer_format_is_refused(trained):
    with open_lmdb(trained.db / "lessons.mdb", max_dbs=9) as environment:
        meta = environment.open_db(b"meta")
        with environment.begin(meta, write=True) as transaction:
            transaction.put(b"format", b"99")
    before = (trained.db / "lessons.mdb").read_bytes()
    assert "newer release" in trained.train(status=1).stderr
    assert (trained.db / "lessons.mdb").read_bytes() == before


def test_a_database_of_format_1_opens_without_loss(site):
    """The file holds synthetic mail. Never regenerate it: it represents existing installations."""
    site.db.mkdir()
    shutil.copy(Path(__file__).with_name("format-1.mdb"), site.db / "lessons.mdb")
    site.configure(min_lessons=1, lesson_days=10**6)
    site.train()
    assert site.get_status().items() >= {"spam": 2, "ham": 3, "users": 1, "model": "multinomial"}.items()
    assert (
        site.score_paths(site.write_file(b"cheap pills"))[0]["score"]
        > 0
        > site.score_paths(site.write_file(b"agenda"))[0]["score"]
    )
    known_path = site.write_file(b"From: a@example.net\nSubject: one\n\ncheap pills\n")
    assert site.train("--spam", known_path).stdout.startswith("0 learned, 0 relabelled, 1 already known")


def test_modes_do_not_depend_on_the_umask(site):
    subprocess.run(
        site.build_command("milter-nb-train", "--spam", site.write_file(PROBES[0])), umask=0o077, check=True
    )
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [site.db, *site.db.iterdir()]}
    private = dict.fromkeys(["lock", "lessons.mdb", "health.json"], 0o600)
    assert modes.items() >= (private | {"db": 0o755, "table.mdb": 0o644}).items()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_files_created_by_root_belong_to_the_directory_owner(site):
    site.db.mkdir()
    os.chown(site.db, 4321, 4322)
    site.train("--spam", site.write_file(PROBES[0]))
    assert {(path.stat().st_uid, path.stat().st_gid) for path in site.db.iterdir()} == {(4321, 4322)}


def test_backup_and_restore(trained):
    trained.train("--model", "multinomial")
    before, backup_path = score_probes(trained), trained.root / "my bäckup"
    assert "Name a new file" in trained.run("backup", ".", status=1).stderr
    trained.run("backup", backup_path)
    assert stat.S_IMODE(backup_path.stat().st_mode) == 0o600
    trained.train("--model", "fused", "--ham", trained.write_folder(PROBES))
    trained.run("restore", backup_path)
    assert score_probes(trained) == before
    shutil.rmtree(trained.db)
    trained.run("restore", backup_path)
    assert score_probes(trained) == before
    os.truncate(backup_path, backup_path.stat().st_size - 1)
    assert "not a complete backup" in trained.run("restore", backup_path, status=1).stderr
    assert score_probes(trained) == before


@pytest.mark.parametrize("megabytes", [60, 250])
def test_running_out_of_memory_is_explained(trained, megabytes):
    before = score_probes(trained)
    result = subprocess.run(
        trained.build_command("milter-nb-train", "--spam", trained.write_folder(PROBES)),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20,) * 2),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr[:33]) == (1, "Error: there is not enough memory")
    assert score_probes(trained) == before
