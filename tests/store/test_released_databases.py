"""Databases that the earlier releases wrote on Python 3.11 open without loss.

Each archive holds synthetic mail, the database and backup that the release made of it, and its scores.
They represent existing installations, so never regenerate them.
Format 1 is from commit fe769ca, and format 2 from 5bd77de.
"""

import shutil
import tarfile
import time
from datetime import date
from pathlib import Path

import pytest

from milter_nb.report.figures import make_report
from milter_nb.senders.correspondents import CorrespondentStore

# Unicode 17 normalizes these subjects differently: NFKC, category Cf, combining class and composition.
AFFECTED_NAMES = ("outlined", "format", "combining", "composed")


def extract_release(site, format_number):
    with tarfile.open(Path(__file__).with_name(f"released-format-{format_number}.tar.xz")) as archive:
        archive.extractall(site.root)
    site.configure(min_lessons=1, lesson_days=10**6)


@pytest.mark.parametrize("is_backup", [False, True], ids=["store", "backup"])
@pytest.mark.parametrize("format_number", [1, 2])
def test_examples_are_found_by_their_messages(site, format_number, is_backup):
    extract_release(site, format_number)
    if is_backup:
        shutil.rmtree(site.db)
        assert site.run("restore", site.root / "backup").stderr == ""
    paths = [site.root / f"mail/{name}.eml" for name in AFFECTED_NAMES]
    owned_path, *shared_paths = paths[1], paths[0], *paths[2:]
    relearned = site.train("--spam", *shared_paths)
    assert (relearned.stdout, relearned.stderr) == (
        "0 learned, 0 relabelled, 3 already known, 0 skipped\n",
        "",
    )
    assert site.get_status().items() >= {"spam": 5, "ham": 2, "users": 1}.items()
    relabeled = site.train("--user", "ann@example.org", "--ham", owned_path)
    assert relabeled.stdout.startswith("0 learned, 1 relabelled")
    site.configure(spam=[site.root / "mail/forgotten.eml"])
    assert site.train().stdout.startswith("0 learned")
    assert site.train("--forget", *paths).stdout.endswith(" 4 forgotten\n")
    assert site.get_status().items() >= {"spam": 1, "ham": 2}.items()


@pytest.mark.parametrize("format_number", [1, 2])
def test_a_released_model_file_is_refused_until_it_is_rebuilt(site, format_number):
    extract_release(site, format_number)
    assert "Run milter-nb-train" in site.run("score", site.root / "mail", status=1).stderr
    with site.run_milter() as milter:
        raw = (site.root / "mail/plain.eml").read_bytes()
        assert "reason=table" in milter.tag_message(raw)["X-Spam-Status"]
        assert "Run milter-nb-train" in milter.read_log()
        site.train()
        assert "unscored" not in milter.tag_message(raw)["X-Spam-Status"]
    spam, ham = (site.score_paths(site.root / f"mail/{name}.eml")[0] for name in ("plain", "agenda"))
    assert spam["score"] > ham["score"]


def test_the_live_directory_keeps_its_counts_logins_and_correspondents(site, monkeypatch):
    extract_release(site, 2)
    report = make_report(site.settings, 3, date(2027, 1, 5))
    assert (report.total.scored, report.total.flagged, report.total.rescued) == (10, 3, 1)
    assert report.suspect_logins == [("ann@example.org", date(2027, 1, 4), 3, 3)]
    monkeypatch.setattr(time, "time", lambda: 1_799_100_000)  # Before the record expires.
    correspondents = CorrespondentStore(site.settings)
    assert [correspondents.has_record(key) for key in (b"pair-key", b"other-key")] == [True, False]
    correspondents.close()
