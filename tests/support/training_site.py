"""A site whose training runs in the test process, and its fixtures."""

import os
import time
from itertools import count

import pytest

from milter_nb.dataset.listing import ExampleListing
from milter_nb.store.examples import open_store
from milter_nb.training import publishing
from milter_nb.training.run import TrainingRequest, run_training
from tests.support.site import Site


class TrainingSite(Site):
    """A site under `root` with scanned mailboxes and a spool. It is also the observer of its runs."""

    def __init__(self, root):
        pattern = f"{root}/users/{{domain}}/{{user}}"
        trusted = [str(os.getuid())]
        super().__init__(
            root, scan_inbox=[pattern], scan_junk=[pattern + "/.Junk"], spool_trusted_users=trusted
        )
        (self.root / "spool").mkdir()
        self.warnings, self._file_numbers = [], count(1)
        self.create_maildir("nobody")

    def add_total(self, entries):
        pass

    add_progress = add_total

    def warn(self, text):
        self.warnings.append(text)

    def create_maildir(self, user, folder=""):
        path = self.root / "users/example.org" / user / folder
        for subdirectory in ("cur", "new", "tmp"):
            (path / subdirectory).mkdir(parents=True, exist_ok=True)
        return path

    def deliver_message(self, user, raw, folder="", *, days_ago=4, flags="S"):
        self.create_maildir(user)
        return self._write_aged_file(
            self.create_maildir(user, folder) / f"cur/{next(self._file_numbers)}:2,{flags}",
            raw,
            days_ago * 86_400,
        )

    def spool_moves(self, user, label, *messages, appended=False, seconds_ago=0):
        """Write `messages` to the spool, as Dovecot's hook does when `user` moves them."""
        for raw in messages:
            line = f"milter-nb {label}{'-append' * appended} {user}@example.org\n"
            self._write_aged_file(
                self.root / f"spool/ready.{next(self._file_numbers)}.x", line.encode() + raw, seconds_ago
            )

    def run_training(self, **request):
        for name in ("spam", "ham", "forget"):
            request[name] = [str(path) for path in request.get(name, ())]
        return run_training(TrainingRequest(**request), self.settings, self)

    def run_nightly(self):
        return self.run_training(scan=True, corrections=True, spam=self.settings.spam, ham=self.settings.ham)

    def list_examples(self, user=""):
        with open_store(self.db) as store:
            return ExampleListing(
                store, self.settings, user and f"{user}@example.org", None
            ).describe_examples()

    def list_labels(self, user=""):
        """Return the label and the label source of each example, sorted."""
        return sorted(
            f"{'spam' if example.is_spam else 'ham'} {example.label_source}"
            for example in self.list_examples(user)
        )

    def _write_aged_file(self, path, content, seconds_ago):
        path.write_bytes(content)
        os.utime(path, (time.time() - seconds_ago,) * 2)
        return path


@pytest.fixture
def fitting_site(tmp_path):
    return TrainingSite(tmp_path / "site")


@pytest.fixture
def training_site(fitting_site, monkeypatch):
    """A TrainingSite that skips the model fit, for speed."""
    monkeypatch.setattr(publishing, "_refit_if_stale", lambda *_: None)
    return fitting_site


@pytest.fixture
def set_clock(monkeypatch):
    """Return a function that offsets `time.time` by a number of days."""
    real_time = time.time
    return lambda days: monkeypatch.setattr(time, "time", lambda: real_time() + days * 86_400)
