"""A private, chrooted Postfix on loopback. It uses no DNS and delivers to one local destination."""

import os
import re
import shutil
import smtplib
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.waiting import find_free_port, wait_until

POSTFIX = shutil.which("postfix") or shutil.which("postfix", path="/usr/sbin")
SNIPPET = Path(__file__).parents[2] / "contrib/postfix"
CHROOTED_MILTER = "unix:milter-nb/milter.sock"  # Postfix's name for `Postfix.milter_socket`.

needs_postfix = pytest.mark.skipif(not POSTFIX or os.geteuid() != 0, reason="needs Postfix and root")

_LOCAL_DESTINATION = r"discard:|lmtp:unix:/.+|lmtp:inet:127\.0\.0\.1:\d+|smtp:\[127\.0\.0\.1\]:\d+"
_MAIN = """\
compatibility_level = 3.6
queue_directory = {root}/queue
data_directory = {root}/data
maillog_file = {root}/maillog
maillog_file_prefixes = {root}
myhostname = mx.example.org
inet_interfaces = 127.0.0.1
inet_protocols = all
mynetworks = 127.0.0.0/8
mydestination =
alias_maps =
alias_database =
relay_domains = static:all
relay_transport = {destination}
default_transport = {destination}
smtpd_peername_lookup = no
smtp_dns_support_level = disabled
lmtp_dns_support_level = disabled
smtpd_authorized_xclient_hosts = 127.0.0.1
local_header_rewrite_clients =
in_flow_delay = 0
milter_default_action = tempfail
"""
_MASTER = """\
127.0.0.1:{port} inet n - y - - smtpd
pickup unix n - y 60 1 pickup
cleanup unix n - y - 0 cleanup
qmgr unix n - n 300 1 qmgr
rewrite unix - - y - - trivial-rewrite
bounce unix - - y - 0 bounce
defer unix - - y - 0 bounce
trace unix - - y - 0 bounce
flush unix n - y - 0 flush
proxymap unix - - n - - proxymap
showq unix n - y - - showq
error unix - - y - - error
retry unix - - y - - error
discard unix - - y - - discard
smtp unix - - n - - smtp
lmtp unix - - n - - lmtp
anvil unix - - y - 1 anvil
tlsmgr unix - - y 1000? 1 tlsmgr
scache unix - - y - 1 scache
postlog unix-dgram n - n - 1 postlogd
"""


class Postfix:
    def __init__(self, root):
        self.config_dir = root / "etc"
        self.milter_socket = root / "queue/milter-nb/milter.sock"  # Give it the group `postfix`.
        self._maillog = root / "maillog"
        self.port = find_free_port()

    def read_log(self):
        return self._maillog.read_text(errors="replace") if self._maillog.exists() else ""

    def wait_for_log(self, pattern, count=1):
        wait_until(lambda: len(re.findall(pattern, self.read_log())) >= count, 20, self.read_log)

    @contextmanager
    def open_session(self, helo="client.example.net", **xclient):
        """Yield a greeted smtplib.SMTP. Keywords are XCLIENT's: addr (IPV6:... too), name, login."""
        with smtplib.SMTP("127.0.0.1", self.port, local_hostname=helo, timeout=60) as smtp:
            if xclient:
                reply = smtp.docmd("XCLIENT", " ".join(f"{key}={value}" for key, value in xclient.items()))
                assert reply[0] == 220, reply
            smtp.ehlo()
            yield smtp

    def send_message(self, message, recipients="kim@example.org", sender="sender@example.net", **session):
        with self.open_session(**session) as smtp:
            smtp.sendmail(sender, recipients, re.sub(rb"\r?\n", b"\r\n", message))


@contextmanager
def run_postfix(destination="discard:", milter=None, **settings):
    """Run Postfix with all mail going to `destination`, a transport such as lmtp:unix:/PATH.

    `milter` is inet:127.0.0.1:PORT, CHROOTED_MILTER, or "" for none; while it is down, mail is deferred.
    Without it, the shipped snippet is used as it stands. Keywords are further main.cf settings.
    """
    assert re.fullmatch(_LOCAL_DESTINATION, destination), f"{destination} is not on this machine"
    # Not under pytest's tmp_path, which the postfix user cannot enter.
    with tempfile.TemporaryDirectory(prefix="postfix-") as directory:
        root = Path(directory)
        root.chmod(0o755)
        postfix = Postfix(root)
        postfix.milter_socket.parent.mkdir(parents=True)
        postfix.config_dir.mkdir()
        main = _MAIN.format(root=root, destination=destination)
        main += (SNIPPET / "main.cf").read_text() if milter is None else f"smtpd_milters = {milter}\n"
        main += "".join(f"{name} = {value}\n" for name, value in settings.items())
        for name, text in ("main.cf", main), ("master.cf", _MASTER.format(port=postfix.port)):
            (postfix.config_dir / name).write_text(text)
            os.utime(postfix.config_dir / name, (0, 0))  # Postfix waits for a fresh file to settle.
        with _run_master(postfix):
            yield postfix


@contextmanager
def _run_master(postfix):
    def run_command(*command):
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr + postfix.read_log()
        return result.stdout.strip()

    config = ("-c", postfix.config_dir)
    run_command(POSTFIX, *config, "post-install", "create-missing")
    daemons = run_command(Path(POSTFIX).with_name("postconf"), *config, "-h", "daemon_directory")
    # The master leads its own process group, and takes it along when it ends.
    with subprocess.Popen([Path(daemons, "master"), *config]) as master:
        try:
            postfix.wait_for_log("daemon started")
            yield
        finally:
            master.terminate()
