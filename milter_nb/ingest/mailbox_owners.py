"""Maps mail folders to their users, so that erasure also covers mail that was learned without an owner."""

import os
import pwd
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from milter_nb.config import Settings
from milter_nb.errors import SourceError
from milter_nb.owners import OwnerResolver
from milter_nb.sources import Folder, open_source
from milter_nb.sources.scan import find_all_folders

_DOMAIN, _USER = r"(?P<domain>[^/.@]+(?:\.[^/.@]+)+)", r"(?P<user>[^/.][^/]*)"
# Common mailbox path layouts, the least ambiguous first.
_COMMON_LAYOUTS = [
    r"^imaps?://(?P<user>[^/]+)@[^/@]+(?:/|$)",
    r"/(?P<user>[^/.@][^/@]*@[^/@]+\.[^/@]+)/",
    rf"/(?:vmail|vhosts|mail|users)/{_DOMAIN}/{_USER}/",
    rf"/home/{_USER}/(?:\.?[Mm]ail(?:dir)?|mbox)/",
    rf"/{_DOMAIN}/{_USER}/Maildir/",
    rf"/{_USER}/Maildir/",
    rf"/(?:var/mail|var/spool/mail|vmail)/{_USER}/",
]


class MailboxOwners:
    """Maps folders to users and back, by the scan patterns and sources in `settings`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._owners = settings, OwnerResolver(settings)

    @cached_property
    def _scanned_folders(self) -> list[tuple[str, Folder]]:
        results = find_all_folders(replace(self._settings, scan_skip_users=()))
        return [
            (self._owners.get_owner(result.user), result.folder)
            for result in results
            if not isinstance(result, SourceError)
        ]

    @cached_property
    def _user_by_path(self) -> dict[str, str]:
        return {os.path.realpath(folder.identity): user for user, folder in self._scanned_folders}

    def find_folders(self, user_names: set[str]) -> list[Folder]:
        """Return the folders of the users in `user_names`, from the scan patterns and the configured sources.

        If no scan pattern matches these users, include the Maildirs in their home directories.
        """
        folders = {folder.identity: folder for user, folder in self._scanned_folders if user in user_names}
        home_maildirs = () if folders else (path for name in user_names for path in _list_home_maildirs(name))
        for path in (*self._settings.spam, *self._settings.ham, *home_maildirs):
            with suppress(SourceError):  # The nightly training run reports this error.
                for folder in open_source(path, self._settings):
                    if self.find_user(folder.identity) in user_names:
                        folders.setdefault(folder.identity, folder)
        return [*folders.values()]

    def find_user(self, identity: str) -> str:
        """Return the user of the folder `identity`, or "". Try the scan patterns, then common layouts."""
        path = os.path.realpath(identity) if os.path.isabs(identity) else "/"
        while path != "/":
            if user := self._user_by_path.get(path):
                return user
            path = os.path.dirname(path)
        for layout in _COMMON_LAYOUTS:
            if match := re.search(layout, identity + "/"):
                user, domain = unquote(match["user"]), match.groupdict().get("domain")
                return self._owners.get_owner(f"{user}@{domain}" if domain and "@" not in user else user)
        return ""


def _list_home_maildirs(user: str) -> list[str]:
    try:
        maildir = Path(pwd.getpwnam(user.partition("@")[0]).pw_dir, "Maildir")
        return [*map(str, (maildir, *maildir.glob(".*/")))]
    except KeyError, OSError:
        return []
