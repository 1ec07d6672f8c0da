"""Finds every user's INBOX and Junk from patterns such as /var/vmail/{domain}/{user}/Maildir."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from milter_nb.config import Settings
from milter_nb.errors import SourceError
from milter_nb.owners import OwnerResolver
from milter_nb.sources.decoding import DBOX_FORMAT
from milter_nb.sources.folder import Folder, create_format_error, create_read_error
from milter_nb.sources.maildir import MESSAGE_SUBDIRECTORIES, ConfinedMaildir, open_listing
from milter_nb.sources.special_use import SpecialFolders, is_dbox_directory

_PLACEHOLDER = re.compile(r"(\{user\}|\{domain\}|\*)")


class UserFolder(NamedTuple):
    """A Maildir that a scan pattern matched, and the user it belongs to."""

    user: str  # As written in the path: `user@domain`, or `user`.
    is_junk: bool
    folder: Folder


def find_user_folders(settings: Settings) -> Iterator[UserFolder | SourceError]:
    """Yield the Maildirs that scan_inbox and scan_junk match. An error is yielded, not raised."""
    yield from _search_patterns(settings, "scan_inbox", settings.scan_inbox)
    yield from _search_patterns(settings, "scan_junk", settings.scan_junk)


def find_sent_folders(settings: Settings) -> Iterator[UserFolder | SourceError]:
    """Yield the Maildirs that scan_sent matches. An error is yielded, not raised."""
    return _search_patterns(settings, "scan_sent", settings.scan_sent)


def find_all_folders(settings: Settings) -> Iterator[UserFolder | SourceError]:
    """Yield each Maildir that may hold delivered mail once, including subfolders and Trash."""
    seen_keys = set()
    subfolder_patterns = [pattern + suffix for pattern in settings.scan_inbox for suffix in ("", "/.*")]
    for result in chain(find_user_folders(settings), _search_patterns(settings, "", subfolder_patterns)):
        key = str(result) if isinstance(result, SourceError) else result.folder.identity
        if key not in seen_keys:
            seen_keys.add(key)
            yield result


def _search_patterns(
    settings: Settings, setting_name: str, patterns: Sequence[str]
) -> Iterator[UserFolder | SourceError]:
    for pattern in patterns:
        yield from _PatternSearch(pattern, setting_name, settings).find_folders()


class _PatternSearch:
    """Expands one `pattern` from the setting called `setting_name`."""

    def __init__(self, pattern: str, setting_name: str, settings: Settings) -> None:
        self._pattern, self._setting_name = pattern, setting_name
        self._owners, self._special_folders = OwnerResolver(settings), SpecialFolders(settings)
        self._skipped_owners = {self._owners.get_owner(user) for user in settings.scan_skip_users}
        # The prefix without placeholders is trusted, so symbolic links in it are followed.
        self._root = os.path.dirname(_PLACEHOLDER.split(pattern)[0])
        self._templates = [component for component in pattern[len(self._root) :].split("/") if component]
        self._has_match = False

    def find_folders(self) -> Iterator[UserFolder | SourceError]:
        literal = _PLACEHOLDER.sub("", self._pattern)
        if "{user}" not in self._pattern or "{" in literal or not os.path.isabs(self._root):
            yield SourceError(
                f"the scan pattern {self._pattern} is wrong. Write an absolute path with {{user}} in it, "
                "and optionally {domain} or *, such as /var/vmail/{domain}/{user}/Maildir."
            )
            return
        yield from self._search_below([], {})
        if not self._has_match and self._setting_name == "scan_inbox":  # Junk and Sent may not exist yet.
            yield SourceError(
                f"no Maildir matches {self._pattern}. Correct scan_inbox. "
                f"If Dovecot stores mail as {DBOX_FORMAT}, use IMAP URLs in the settings spam and ham."
            )

    def _search_below(
        self, components: list[str], bindings: dict[str, str]
    ) -> Iterator[UserFolder | SourceError]:
        """Yield the matches below `components`. `bindings` holds the placeholder values matched so far."""
        if self._is_skipped(bindings):
            self._has_match = True
            return
        try:
            if len(components) == len(self._templates):
                path, child_names = os.path.join(self._root, *components), self._list_directory(components)
                if not set(MESSAGE_SUBDIRECTORIES).isdisjoint(child_names):
                    self._has_match = True
                    maildir = ConfinedMaildir(self._root, components)
                    yield UserFolder(_format_user(bindings), self._setting_name == "scan_junk", maildir)
                elif is_dbox_directory(path, child_names):
                    raise create_format_error(path, DBOX_FORMAT)
                return
            for component, new_bindings in self._match_children(components, bindings):
                yield from self._search_below([*components, component], bindings | new_bindings)
        except SourceError as error:
            self._has_match = True
            yield error
        except OSError as error:
            # A non-directory, or a user without this folder, is not an error.
            if not (components and isinstance(error, FileNotFoundError | NotADirectoryError)):
                self._has_match = True
                yield create_read_error(os.path.join(self._root, *components), error)

    def _match_children(
        self, components: list[str], bindings: dict[str, str]
    ) -> list[tuple[str, dict[str, str]]]:
        """Return (name, new bindings) for each child of `components` that matches the next template."""
        template = self._templates[len(components)]
        if not _PLACEHOLDER.search(template):
            return [(template, {})]
        matcher = re.compile(_build_regex(template, bindings))
        matches = [
            *filter(None, map(matcher.fullmatch, filter(str.isprintable, self._list_directory(components))))
        ]
        # Subfolders of one user.
        if self._setting_name == "scan_inbox" and "user" in bindings and "{" not in template:
            matches = [match for match in matches if not self._special_folders.is_not_ham(match[0])]
        return [(match[0], match.groupdict()) for match in matches]

    def _list_directory(self, components: list[str]) -> list[str]:
        descriptor = open_listing(self._root, components)
        try:
            return sorted(os.listdir(descriptor))
        finally:
            os.close(descriptor)

    def _is_skipped(self, bindings: dict[str, str]) -> bool:
        is_user_complete = "user" in bindings and ("domain" in bindings or "{domain}" not in self._pattern)
        return is_user_complete and self._owners.get_owner(_format_user(bindings)) in self._skipped_owners


def _format_user(bindings: dict[str, str]) -> str:
    user = bindings["user"]
    return f"{user}@{bindings['domain']}" if "domain" in bindings and "@" not in user else user


def _build_regex(template: str, bindings: dict[str, str]) -> str:
    """Translate one path component, `template`, to a regex. Placeholders in `bindings` are literals."""
    regex = ""
    for token in _PLACEHOLDER.split(template):
        name = token.strip("{}")
        if token == "*":
            regex += ".*"
        elif not _PLACEHOLDER.fullmatch(token):
            regex += re.escape(token)
        elif name in bindings:
            regex += re.escape(bindings[name])
        else:
            regex += f"(?P={name})" if f"(?P<{name}>" in regex else f"(?P<{name}>[^.].*)"
    return regex
