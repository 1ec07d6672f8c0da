"""A site's milter behind a real Postfix, whose verdicts are read from the log. Mail is then discarded."""

import re
from contextlib import contextmanager

from tests.support.messages import KIM
from tests.support.postfix import run_postfix
from tests.support.waiting import find_free_port


class Mx:
    def __init__(self, site, postfix, address):
        self.site, self.postfix, self.address = site, postfix, address

    def _send_and_get_log_line(self, raw, recipients, **session):
        self.postfix.send_message(
            raw, recipients, **{"addr": "192.0.2.7", "name": "relay.example.net"} | session
        )
        return self.milter.read_log().splitlines()[-1]

    def submit_message(self, raw, recipients, login=KIM, sender=KIM):
        """Send as a user who has logged in, and return the milter's line."""
        return self._send_and_get_log_line(raw, recipients, login=login, sender=sender)

    def get_reason(self, raw, recipients=KIM, **session):
        """Send incoming mail, and return the logged reason, or else the verdict."""
        line = self._send_and_get_log_line(raw, recipients, **session)
        return (re.search(r"reason=(\w+)", line) or re.search(r"verdict=(\w+)", line))[1]


@contextmanager
def run_mx(site):
    address = f"inet:127.0.0.1:{find_free_port()}"
    with run_postfix(milter=address) as postfix:
        mx = Mx(site, postfix, address)
        with site.run_milter(listen=address) as mx.milter:
            yield mx
