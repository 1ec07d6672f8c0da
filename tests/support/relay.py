"""A test site that runs a real relay process, and sample mail to train it with."""

import os
import subprocess
import sys
import time
from contextlib import closing

from milter_nb.samples import generate_sample_mail
from milter_nb.senders.addresses import hash_parts
from milter_nb.senders.correspondents import CorrespondentStore, create_record
from milter_nb.store.examples import open_store
from milter_nb.store.keys import compute_owner_id
from milter_nb.store.model_file import read_summary
from tests.support.site import Site
from tests.support.waiting import wait_until

SPAM, HAM = generate_sample_mail(True, 60), generate_sample_mail(False, 60)

# The other replication modules copy POLL_SECONDS when they are imported, so it is set first.
_FAST_POLLING_SCRIPT = """
from milter_nb.replication import protocol
assert protocol.POLL_SECONDS
protocol.POLL_SECONDS = 0.1
from milter_nb.cli import main
main()
"""


def train_slice(site: Site, sample_slice, *arguments):
    """Train `site` on `sample_slice` of both SPAM and HAM, with further command-line `arguments`."""
    site.train(
        "--spam",
        site.write_folder(SPAM[sample_slice]),
        "--ham",
        site.write_folder(HAM[sample_slice]),
        *arguments,
    )


class RelayHost(Site):
    """A site with a `milter-nb relay` process, which logs to relay.log."""

    process = None

    def start_relay(self, *, polls_fast=True):
        """Start the relay and return self. With `polls_fast`, it polls Redis every 0.1 s instead of 1 s."""
        command = self.build_command("milter-nb", "relay")
        environment = None
        if polls_fast:
            command[:1] = [sys.executable, "-c", _FAST_POLLING_SCRIPT]
            # The script may import NumPy before `main` sets this variable.
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        with (self.root / "relay.log").open("ab") as log_file:
            self.process = subprocess.Popen(command, stderr=log_file, env=environment)
        return self

    def kill_relay(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def read_log(self):
        return (self.root / "relay.log").read_text()

    def wait_for_log(self, text):
        wait_until(lambda: text in self.read_log() or self.process.poll() is not None)
        assert text in self.read_log()

    def wait_for_model(self, spam_count, ham_count):
        expected = spam_count, ham_count
        wait_until(lambda: (summary := read_summary(self.db)) and (summary.spam, summary.ham) == expected)

    def add_correspondent(self, address, owner="kim"):
        with closing(CorrespondentStore(self.settings)) as correspondents:
            correspondents.add_records(
                [create_record(hash_parts(address), compute_owner_id(owner), time.time())]
            )

    def wait_for_correspondent(self, address, is_present=True):
        with closing(CorrespondentStore(self.settings)) as correspondents:
            wait_until(
                lambda: correspondents.has_record(hash_parts(address)) == is_present, 60, self.read_log
            )

    def read_examples(self):
        """Return {key: (example, excerpt)}, without the serial numbers, which differ between hosts."""
        with open_store(self.db) as store, store.begin_transaction():
            return {
                key: (example._replace(serial=0), store.get_excerpt(example))
                for key, example in store.list_examples()
            }
