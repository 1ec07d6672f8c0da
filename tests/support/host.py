"""A whole mail host: Postfix hands mail to a real milter, and delivers it to Dovecot."""

import re
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from milter_nb.scoring.scorer import Scorer
from tests.support.postfix import run_postfix
from tests.support.site import Site
from tests.support.waiting import find_free_port, wait_until

_numbers = count()


def create_user():
    return f"user{next(_numbers)}@example.org"


@dataclass
class Delivered:
    folder: str
    raw: bytes

    @property
    def body(self):
        return self.raw.partition(b"\n\n")[2]

    def get_values(self, name):
        """The values of the headers whose names match the pattern, in any letter case."""
        header = self.raw.partition(b"\n\n")[0].decode("latin-1")
        return re.findall(rf"(?im)^(?:{name})[ \t]*:[ \t]*(.*)", header)

    def __getitem__(self, name):
        [value] = self.get_values(name)
        return value


class Host:
    def __init__(self, site, postfix, dovecot, address):
        self.site, self.postfix, self.dovecot, self.address = site, postfix, dovecot, address

    def wait_for_mail(self, user, expected=1):
        def list_delivered():
            messages = [
                Delivered(folder, raw)
                for folder in ("INBOX", "Junk")
                for raw in self.dovecot.read_messages(user, folder)
            ]
            return len(messages) >= expected and messages

        return wait_until(list_delivered, 30, self.postfix.read_log)

    def deliver_message(self, raw, **envelope):
        """Send one message to a new user, by default from a client on another host."""
        user = create_user()
        self.postfix.send_message(raw, user, **{"addr": "192.0.2.7", "name": "relay.example.net"} | envelope)
        [delivered] = self.wait_for_mail(user)
        return delivered

    def rescore_message(self, delivered):
        """What `milter-nb score` gives the stored file, without the wait for a new process."""
        scorer = Scorer(self.site.settings)
        scorer.refresh()
        return scorer.score(delivered.raw).score


@contextmanager
def run_unfiltered_host(root, db, dovecot, *, inet=False, main_cf=(), **settings):
    """The milter is down. Postfix has the shipped snippet, or with `inet` only the milter's address."""
    site = Site(root, **settings)
    shutil.copytree(db, site.db)
    address = f"inet:127.0.0.1:{find_free_port()}" if inet else None
    with run_postfix(f"lmtp:inet:127.0.0.1:{dovecot.lmtp_port}", address, **dict(main_cf)) as postfix:
        yield Host(site, postfix, dovecot, address or f"unix:{postfix.milter_socket}")


@contextmanager
def run_filtered_host(*arguments, **options):
    with (
        run_unfiltered_host(*arguments, **options) as host,
        host.site.run_milter(listen=host.address) as host.milter,
    ):
        yield host
