import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import zstandard

from milter_nb.store.examples import open_store
from milter_nb.training.background import EXCERPTS_PATH
from milter_nb.training.background.building import build_excerpts
from tests.support.site import Site

REPOSITORY = Path(__file__).parents[2]


def count_examples(directory):
    with open_store(directory) as store, store.begin_transaction():
        return len([*store.list_examples()])


def test_background_ham_is_not_in_status_lessons_or_a_backup(site, tmp_path):
    site.train_samples("--user", "kim@example.org", count=60)
    status = site.get_status()
    assert (status["spam"], status["ham"], status["users"]) == (60, 60, 1)
    assert len(site.run("lessons", "--json").stdout.splitlines()) == 120
    copy = Site(tmp_path / "copy")
    site.run("backup", tmp_path / "backup")
    copy.run("restore", tmp_path / "backup")
    assert count_examples(site.db) == count_examples(copy.db) == 120


def test_the_stored_excerpts_match_the_texts_and_the_reader():
    is_current = zstandard.decompress(EXCERPTS_PATH.read_bytes()) == build_excerpts()
    assert is_current, "Run `python -m milter_nb.training.background.building`."


def test_a_wheel_contains_the_data_files(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(command, cwd=REPOSITORY, check=True, capture_output=True)
    [path] = tmp_path.glob("*.whl")
    with ZipFile(path) as wheel:
        assert set(wheel.namelist()) >= {
            "milter_nb/samples/phrases.toml",
            "milter_nb/scoring/base_weights.toml",
            "milter_nb/training/background/bulk.toml",
            "milter_nb/training/background/excerpts.zst",
            "milter_nb/training/background/personal.toml",
        }
