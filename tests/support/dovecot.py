"""A private Dovecot on loopback ports, 2.3 or 2.4, running the settings and scripts that `setup` writes for it.

Every user name exists, with the password PASSWORD. Postfix delivers to it with
`virtual_transport = lmtp:inet:127.0.0.1:{lmtp_port}`.
"""

import os
import pwd
import shutil
import smtplib
import ssl
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from imapclient import IMAPClient

from milter_nb.config import Settings
from milter_nb.host.dovecot import read_doveconf
from milter_nb.install.dovecot import DIRECTORY
from milter_nb.install.steps import build_include_command
from milter_nb.install.templates import render_templates
from tests.support.waiting import find_free_ports, wait_until

CONTRIB = Path(__file__).parents[2] / "contrib" / "dovecot"
MAIL_USER = "nobody"
PASSWORD = "only-for-tests"

needs_dovecot = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ["dovecot", "sievec", "openssl"])),
    reason="needs root, openssl, and Dovecot with imapd, lmtpd and sieve",
)

IS_24 = bool(shutil.which("dovecot")) and not subprocess.getoutput("dovecot --version").startswith("2.3")
SHIPPED_CONFIG = f"dovecot-{'2.4' if IS_24 else '2.3'}.conf"
MDBOX = "mail_driver = mdbox\nmail_path = ~/mdbox" if IS_24 else "mail_location = mdbox:~/mdbox"

_ONLY_23 = """
ssl_cert = <{root}/cert.pem
ssl_key = <{root}/key.pem
mail_location = maildir:~/Maildir
passdb {{
  driver = static
  args = password={password}
}}
userdb {{
  driver = static
  args = uid={uid} gid={gid} home={root}/mail/%d/%n allow_all_users=yes
}}
"""
_ONLY_24 = """
dovecot_config_version = 2.4.0
dovecot_storage_version = 2.4.0
ssl_server_cert_file = {root}/cert.pem
ssl_server_key_file = {root}/key.pem
mail_driver = maildir
mail_path = ~/Maildir
passdb static {{
  password = {password}
}}
userdb static {{
  allow_all_users = yes
  fields {{
    uid = {uid}
    gid = {gid}
    home = {root}/mail/%{{user | domain}}/%{{user | username}}
  }}
}}
"""
_CONFIG = """
base_dir = {root}/run
state_dir = {root}/state
log_path = {root}/dovecot.log
protocols = imap lmtp
listen = 127.0.0.1
auth_failure_delay = 0
mail_fsync = never
service imap-login {{
  chroot =
  inet_listener imap {{
    port = {imap_port}
  }}
  inet_listener imaps {{
    port = {imaps_port}
  }}
}}
service anvil {{
  chroot =
  unix_listener anvil-auth-penalty {{
    mode = 0
  }}
}}
service lmtp {{
  inet_listener lmtp {{
    port = {lmtp_port}
  }}
}}
{extra}
"""
_DEFAULT_LAYOUT = """
namespace inbox {
  inbox = yes
  mailbox Trash {
    auto = create
  }
}
"""


@dataclass(frozen=True)
class Dovecot:
    root: Path
    imap_port: int
    imaps_port: int
    lmtp_port: int

    @property
    def spool(self):
        return self.root / "spool"

    @property
    def config(self):
        return self.root / "dovecot.conf"

    @property
    def log(self):
        return (self.root / "dovecot.log").read_text()

    def build_settings(self, **overrides):
        """Return settings that point milter-nb at this server's mailboxes, spool and IMAP service."""
        return Settings(
            **{
                "imap_password_file": f"{self.root}/password",
                "imap_ca_file": f"{self.root}/cert.pem",
                "scan_inbox": (f"{self.root}/mail/{{domain}}/{{user}}/Maildir",),
                "scan_junk": (f"{self.root}/mail/{{domain}}/{{user}}/Maildir/.Junk",),
                "spool": str(self.spool),
                "spool_trusted_users": (MAIL_USER,),
            }
            | overrides
        )

    def get_maildir(self, user, folder="INBOX"):
        local, _, domain = user.partition("@")
        return self.root / "mail" / domain / local / "Maildir" / ("" if folder == "INBOX" else f".{folder}")

    def read_messages(self, user, folder="INBOX"):
        """Return the bytes of each file in a user's folder."""
        maildir = self.get_maildir(user, folder)
        return [file.read_bytes() for part in ("new", "cur") for file in sorted(maildir.glob(f"{part}/*"))]

    def deliver_messages(self, user, *messages):
        with smtplib.LMTP("127.0.0.1", self.lmtp_port, "localhost", timeout=30) as lmtp:
            for message in messages:
                lmtp.sendmail("sender@example.net", [user], b"\r\n".join([*message.splitlines(), b""]))

    def connect_imap(self, user):
        """Return a logged-in client, to be used in a `with` statement."""
        tls = ssl.create_default_context(cafile=self.root / "cert.pem")
        client = IMAPClient("127.0.0.1", self.imaps_port, ssl_context=tls, timeout=60)
        client.login(user, PASSWORD)
        return client


@contextmanager
def run_dovecot(
    *, unsure=False, layout=_DEFAULT_LAYOUT, extra="", files=(), filing=True, before_start=None, **settings
):
    """Start Dovecot. `unsure` turns the optional Sieve rule on, and further keywords are milter-nb's settings.

    `layout` and `extra` are the site's own configuration, and `files` maps names to what it needs. In all three,
    ROOT is the root. `before_start` is called with the server once its configuration is written.
    """
    # Not pytest's tmp_path: the mail user could not enter it, and socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="dovecot-") as directory:
        server = Dovecot(Path(directory), *find_free_ports(3))
        _write_config(server, f"{layout}\n{extra}", dict(files))
        install_shipped_files(server, unsure=unsure, filing=filing, **settings)
        if before_start:
            before_start(server)
        process = subprocess.Popen(["dovecot", "-F", "-c", server.config])
        try:
            wait_until(lambda: process.poll() is not None or _is_accepting(server), 30)
            assert process.poll() is None, "Dovecot did not start: see its standard error"
            for scripts in filter(Path.exists, [server.root / "milter-nb", server.root / "before"]):
                subprocess.run(["sievec", "-c", server.config, scripts], check=True)
            yield server
        finally:
            process.terminate()
            process.wait(30)


def install_shipped_files(server, *, unsure=False, filing=True, **settings):
    """Write what `setup` would, but under the server's root, and run its command that includes our file."""
    site = read_doveconf(str(server.config), without="milter-nb")
    for file in render_templates(server.build_settings(**settings), site, filing=filing, unsure=unsure):
        if file.path.startswith((DIRECTORY, str(server.root))):
            path, text = (each.replace(DIRECTORY, f"{server.root}/milter-nb") for each in file[1:])
            _write_file(Path(path), text)
    command = build_include_command(site).replace(DIRECTORY, f"{server.root}/milter-nb")
    subprocess.run(command, shell=True, check=True)


def _write_file(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755 if text.startswith("#!") else 0o644)


def _write_config(server, extra, files):
    root, account = server.root, pwd.getpwnam(MAIL_USER)
    for name, mode in [(".", 0o755), ("milter-nb", 0o755), ("mail", 0o700), ("spool", 0o1733)]:
        (root / name).mkdir(exist_ok=True)
        (root / name).chmod(mode)
    os.chown(root / "mail", account.pw_uid, account.pw_gid)
    for name, text in files.items():
        _write_file(root / name, text.replace("ROOT", str(root)))
    (root / "password").write_text(f"{PASSWORD}\n")
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(request.split(), cwd=root, check=True, capture_output=True)
    values = {"uid": account.pw_uid, "gid": account.pw_gid, "password": PASSWORD}
    template = (_ONLY_24 if IS_24 else _ONLY_23) + _CONFIG
    _write_file(
        server.config, template.format(**vars(server), **values, extra=extra.replace("ROOT", str(root)))
    )


def _is_accepting(server):
    with suppress(ConnectionRefusedError):
        return smtplib.LMTP("127.0.0.1", server.lmtp_port, "localhost", timeout=30).quit()
    return None
