"""Fixtures that run `milter-nb doctor` against a real milter, Postfix and Dovecot."""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.doctor import split_findings
from tests.support.dovecot import install_shipped_files, run_dovecot
from tests.support.mailboxes import make_maildir
from tests.support.postfix import POSTFIX, run_postfix


class DoctorSite:
    """A milter-nb `site`, with the `postfix` and `dovecot` servers that doctor checks."""

    def __init__(self, site, postfix, dovecot):
        self.site, self.postfix, self.dovecot = site, postfix, dovecot

    def run_doctor(self, *arguments, status):
        server_options = "--postfix-config", self.postfix.config_dir, "--dovecot-config", self.dovecot.config
        return "\n".join(
            split_findings(self.site.run("doctor", *server_options, *arguments, status=status).stdout)
        )

    def get_error(self, *arguments):
        """Return the only FAULT line, with its remedy."""
        (error,) = re.findall(r"(?m)^FAULT (.*)", self.run_doctor(*arguments, status=1))
        return error

    def apply_remedy(self):
        """Run the remedy of the only FAULT, and assert that doctor then passes."""
        subprocess.run(self.get_error().partition("Cure: ")[2].replace("`", ""), shell=True, check=True)
        self.run_doctor(status=0)

    def run_postconf(self, *arguments):
        directory = self.postfix.config_dir
        subprocess.run([Path(POSTFIX).with_name("postconf"), "-c", directory, *arguments], check=True)
        for file in directory.glob("*.cf"):
            os.utime(file, (0, 0))  # Postfix delays reading a recently modified file.

    def write_message(self, number, headers):
        """Store a message with `headers` in the user's INBOX. A higher `number` makes it newer."""
        path = self.site.root / f"mail/kim/new/{number}"
        path.write_bytes(headers + b"Subject: a\n\nX-Spam-Flag: quoted in the body\n")
        os.utime(path, (time.time() - 100 + number,) * 2)


@pytest.fixture(scope="module")
def dovecot():
    with run_dovecot() as server:
        yield server


@pytest.fixture
def stopped_site(trained, dovecot):
    """A correct installation whose milter is not running."""
    with run_postfix(f"lmtp:inet:127.0.0.1:{dovecot.lmtp_port}") as postfix:
        make_maildir(trained.root / "mail/kim")
        (trained.root / "spool").mkdir()
        (trained.root / "spool").chmod(0o1733)
        trained.configure(
            listen=f"unix:{postfix.milter_socket}",
            scan_inbox=[f"{trained.root}/mail/{{user}}"],
            owner_domain="example.org",
        )
        install_shipped_files(dovecot, spool=trained.settings.spool)
        yield DoctorSite(trained, postfix, dovecot)


@pytest.fixture
def doctor_site(stopped_site):
    with stopped_site.site.run_milter(listen=stopped_site.site.settings.listen):
        yield stopped_site
