"""The training problems that `doctor` reports."""

import shutil
import subprocess
import sys

import pytest

from milter_nb.doctor.training import check_training_health
from milter_nb.samples import generate_sample_mail
from milter_nb.store.keys import compute_owner_id
from milter_nb.training import fitting, publishing, run

SPAM = generate_sample_mail(True, 6)


def list_problems(site):
    return [text for text, _ in check_training_health(site.settings)]


def raise_memory_error(*_):
    raise MemoryError


def test_repeated_nightly_failures_are_not_cleared_by_a_correction_run(fitting_site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(run, "update_model_file", raise_memory_error)
        for _ in range(2):
            with pytest.raises(MemoryError):
                fitting_site.run_nightly()
    fitting_site.run_training(corrections=True)
    [text] = list_problems(fitting_site)
    assert text.startswith("The last 2 nightly training runs did not finish: there is not enough memory")
    fitting_site.run_nightly()
    assert list_problems(fitting_site) == []


def test_a_run_is_reported_once_it_is_killed_but_not_while_it_is_running(trained):
    code = "import sys, pathlib, milter_nb.store.examples as m\nwith m.open_store(pathlib.Path(sys.argv[1]), run='other'): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, trained.db], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        assert list_problems(trained) == []
        process.kill()
    assert ["it was killed" in text for text in list_problems(trained)] == [True]


def test_a_missed_nightly_run_and_a_stale_model_file_are_reported(fitting_site, set_clock):
    training_site, old_model_path = fitting_site, fitting_site.root / "old"
    training_site.run_nightly()
    shutil.copy(training_site.db / "table.mdb", old_model_path)
    training_site.run_training(spam=[training_site.write_folder(SPAM)])
    assert list_problems(training_site) == []
    shutil.copy(old_model_path, training_site.db / "table.mdb")
    set_clock(1.25)
    stale_text, missed_text = list_problems(training_site)
    assert ("table is behind" in stale_text, "in 30 hours" in missed_text) == (True, True)


def test_excluded_examples_are_recorded_and_their_user_is_reported(fitting_site, monkeypatch):
    def fit_and_exclude_ann(directory, examples, *rest):
        real_fit(directory, examples, *rest)
        return {
            example.key: "it looks like ham"
            for example in examples
            if example.key.endswith(compute_owner_id("ann@example.org"))
        }

    training_site, real_fit = fitting_site, fitting.fit_and_publish
    monkeypatch.setattr(publishing, "fit_and_publish", fit_and_exclude_ann)
    training_site.spool_moves("ann", "spam", *SPAM[:4])
    training_site.spool_moves("bob", "spam", *SPAM[4:])
    training_site.run_training(corrections=True)
    assert list_problems(training_site) == [
        "The shared model leaves out 4 of the 4 lessons from ann@example.org."
    ]
    assert [example.exclusion_reason for example in training_site.list_examples()] == [
        "it looks like ham"
    ] * 4 + [""] * 2
    training_site.run_training(user="ann@example.org", undo_since=0)
    assert list_problems(training_site) == []


def test_a_missing_source_does_not_stop_the_nightly_run(training_site):
    training_site.configure(ham=[training_site.root / "gone"])
    training_site.deliver_message("ann", SPAM[0], ".Junk")
    assert ["gone" in str(failure) for failure in training_site.run_nightly().failures] == [True]
    assert training_site.list_labels() == ["spam scan"]
