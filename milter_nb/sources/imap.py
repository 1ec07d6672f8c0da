"""Reads one folder of an IMAP server, read-only and over verified TLS."""

import atexit
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from imapclient import IMAPClient
from imapclient.exceptions import IMAPClientError

from milter_nb.config import Settings, read_text
from milter_nb.errors import SourceError
from milter_nb.escaping import escape_unprintable
from milter_nb.sources.detection import classify_content
from milter_nb.sources.folder import MAX_READ_BYTES, Entry, Folder, Mail, NotMail
from milter_nb.tls import create_tls_context, get_certificate_remedy

TIMEOUT_SECONDS = 60
_MESSAGES_PER_SEARCH = 20_000  # The SEARCH response is one line, and imaplib rejects lines over 1 MB.
_MESSAGES_PER_BATCH = 100
_MAX_BATCHED_MESSAGE_BYTES = (
    2**18
)  # Bounds the size of a batch. A longer message is fetched again separately.
_URL = re.compile(
    r"imap(?P<implicit_tls>s?)://(?P<user>[^/:\s]+)@(?P<host>[^/:@\[\s]+|\[[\w:.]+\])"
    r"(?::(?P<port>\d{1,5}))?(?:/(?P<folder>.*))?",
    re.IGNORECASE,
)


class ImapFolder(Folder):
    """The IMAP folder at `url`. `settings` names the password file and the CA file.

    An entry's name is its UID, zero-padded so that names sort numerically.
    """

    forkable = False

    def __init__(self, url: str, settings: Settings) -> None:
        url_match = _URL.fullmatch(url)
        if not url_match or int(url_match["port"] or 0) > 65535 or not unquote(url).isprintable():
            raise SourceError(  # The URL is not shown, as it may hold a password.
                "an IMAP URL must be imaps://USER@HOST[:PORT]/FOLDER, with no password in it. "
                "Put the password in a file, and name that file in imap_password_file."
            )
        folder_name = (url_match["folder"] or "").rstrip("/") or "INBOX"
        base_url = url[: url_match.start("folder")] if url_match["folder"] else url.rstrip("/") + "/"
        self.identity = base_url + folder_name
        self._planned_uids: list[int] = []
        self._index_by_uid: dict[int, int] = {}
        self._body_by_uid: dict[int, bytes | None] = {}
        implicit_tls = bool(url_match["implicit_tls"])
        port = int(url_match["port"] or (993 if implicit_tls else 143))
        self._account = _Account(
            url_match["host"].strip("[]"),
            port,
            implicit_tls,
            unquote(url_match["user"]),
            _read_password(settings),
            settings.imap_ca_file,
        )
        self._folder_name = unquote(folder_name)
        self._uid_validity = self._select_folder()[b"UIDVALIDITY"]

    def list_entries(self) -> list[Entry]:
        select_response = self._select_folder()
        self._uid_validity = select_response[b"UIDVALIDITY"]
        uids, unread_uids = set(), set()
        # Search from the end, because a concurrent expunge lowers later sequence numbers.
        for last_number in range(select_response[b"EXISTS"], 0, -_MESSAGES_PER_SEARCH):
            sequence_range = f"{max(last_number - _MESSAGES_PER_SEARCH, 0) + 1}:{last_number}"
            with _translate_errors(self.identity):
                uids.update(_session.client.search(f"{sequence_range} UNDELETED"))
                unread_uids.update(_session.client.search(f"{sequence_range} UNSEEN"))
        return [Entry(f"{uid:010}", b"%d/%d" % (self._uid_validity, uid), uid in unread_uids) for uid in uids]

    def plan_reads(self, entries: Sequence[Entry]) -> None:
        self._planned_uids = [int(entry.name) for entry in entries]
        self._index_by_uid = {uid: index for index, uid in enumerate(self._planned_uids)}

    def read_messages(self, entry: Entry) -> Iterator[Mail | NotMail]:
        uid = int(entry.name)
        if uid not in self._body_by_uid:
            index = self._index_by_uid.get(uid)
            uids = [uid] if index is None else self._planned_uids[index : index + _MESSAGES_PER_BATCH]
            self._body_by_uid = self._fetch_bodies(uids, _MAX_BATCHED_MESSAGE_BYTES)
        raw = self._body_by_uid.pop(uid)
        if raw and len(raw) >= _MAX_BATCHED_MESSAGE_BYTES:
            raw = self._fetch_bodies([uid], MAX_READ_BYTES)[uid]
        if raw:  # The server returns no body for a message that another client has expunged.
            yield classify_content(f"{self.identity}/;UID={uid}", raw, False)

    def get_stored_time(self, entry: Entry) -> float:
        uid = int(entry.name)
        date = self._fetch_item([uid], "INTERNALDATE").get(uid, {}).get(b"INTERNALDATE")
        return float(date.timestamp()) if date else time.time()

    def _select_folder(self) -> Any:
        _session.ensure_connected(self._account, self.identity)
        _session.selected_identity = None
        with _translate_errors(self.identity, "Check the folder's name."):
            select_response = _session.client.select_folder(self._folder_name, readonly=True)
        _session.selected_identity = self.identity
        return select_response

    def _fetch_bodies(self, uids: list[int], max_bytes: int) -> dict[int, bytes | None]:
        fetched = self._fetch_item(uids, f"BODY.PEEK[]<0.{max_bytes}>")
        return {uid: fetched.get(uid, {}).get(b"BODY[]<0>") for uid in uids}

    def _fetch_item(self, uids: list[int], item: str) -> Any:
        if (
            _session.selected_identity != self.identity
            and self._select_folder()[b"UIDVALIDITY"] != self._uid_validity
        ):
            raise SourceError(f"{self.identity} was replaced while it was being read. Repeat the command.")
        with _translate_errors(self.identity):
            return _session.client.fetch(uids, [item])


class _Account(NamedTuple):
    host: str
    port: int
    implicit_tls: bool
    user: str
    password: str
    ca_file: str | None


class _Session:
    """The single connection that all folders share, because Dovecot allows only ten per user."""

    def __init__(self) -> None:
        self.client: Any = None
        self.selected_identity: str | None = None
        self._account: _Account | None = None

    def ensure_connected(self, account: _Account, identity: str) -> None:
        """Log in to `account`, unless it is already connected. `identity` names the folder in errors."""
        if account == self._account:
            with suppress(OSError, IMAPClientError):  # The server may have closed the idle connection.
                self.client.noop()
                return
        self.close()
        host, port, implicit_tls, user, password, ca_file = account
        tls_context = create_tls_context(ca_file, "imap_ca_file", SourceError)
        with _translate_errors(
            identity, "Check the host and port: imaps:// needs TLS there, and imap:// STARTTLS."
        ):
            self.client = IMAPClient(
                host, port, ssl=implicit_tls, ssl_context=tls_context, timeout=TIMEOUT_SECONDS
            )
            if not implicit_tls:
                self.client.starttls(tls_context)
        with _translate_errors(identity, "Check the user name, and the password in imap_password_file."):
            # The LOGIN command carries only ASCII.
            (self.client.login if (user + password).isascii() else self.client.plain_login)(user, password)
        self._account = account

    def close(self) -> None:
        if self.client:
            with suppress(OSError):
                self.client.shutdown()
        self.client = self.selected_identity = self._account = None


_session = _Session()
atexit.register(_session.close)


@contextmanager
def _translate_errors(
    identity: str, remedy: str = "Check the server's log, and try again."
) -> Iterator[None]:
    """Raise network and IMAP errors as SourceError, naming `identity` and `remedy` or a more specific one."""
    try:
        yield
    except (OSError, IMAPClientError, UnicodeError) as error:
        cause = str(error).rstrip(".")
        if certificate_remedy := get_certificate_remedy(error, "imap_ca_file"):
            remedy = certificate_remedy
        elif "[UNAVAILABLE]" in cause or "[LIMIT]" in cause:
            remedy = "The server is busy. Close some of this user's other connections, or try again later."
        raise SourceError(escape_unprintable(f"cannot read {identity}: {cause}. {remedy}")) from error


def _read_password(settings: Settings) -> str:
    if not settings.imap_password_file:
        raise SourceError("IMAP needs a password. Put it in a file, and name that in imap_password_file.")
    return read_text(Path(settings.imap_password_file)).partition("\n")[0]
