"""Reads Postfix's settings by running postconf, and finds milter-nb's entries in them."""

import os
import re
import shlex
import stat
import subprocess
from pathlib import Path
from typing import NamedTuple

from milter_nb.errors import ConfigError
from milter_nb.host.dovecot import find_program
lazy from milter_nb.sockets import resolve_socket_address

_ITEM = re.compile(r"(?:[^\s,{}]|\{(?:[^{}]|\{[^{}]*\})*\})+")  # An inline table nests braces.
_LISTABLE_TYPES = ("btree", "cdb", "dbm", "hash", "inline", "lmdb", "sdbm", "texthash")


class TableError(Exception):
    """A lookup table cannot be listed. The message is the cause."""


class Service(NamedTuple):
    """A line of master.cf."""

    name: str
    is_chrooted: bool
    settings: dict[str, str]  # main.cf's settings, overridden by the service's -o options.

    def find_own_entries(self, listen: str, setting: str = "smtpd_milters") -> list[str]:
        """Return the entries of the milter list `setting` that refer to the socket `listen`."""
        return [
            entry
            for entry in split_list(self.settings[setting])
            if self._is_same_socket(listen, parse_entry_address(entry))
        ]

    def _is_same_socket(self, listen: str, entry_address: str) -> bool:
        kind, _, location = entry_address.partition(":")
        if listen.startswith("unix:"):
            path = Path(
                self.settings["queue_directory"], location.lstrip("/") if self.is_chrooted else location
            )
            return kind in ("unix", "local") and os.path.realpath(path) == os.path.realpath(listen[5:])
        if kind != "inet" or location.rpartition(":")[2] != listen.rpartition(":")[2]:
            return False
        try:
            return resolve_socket_address(listen)[1][0] in (
                "0.0.0.0",
                "::",
                resolve_socket_address(entry_address)[1][0],
            )
        except OSError:
            return False


def split_list(value: str) -> list[str]:
    """Split a list at commas and spaces, except inside braces."""
    return _ITEM.findall(value)


def parse_entry_address(entry: str) -> str:
    """Return the socket address of a milter list `entry`, without its options."""
    return "".join(split_list(entry.strip("{}"))[:1])


def format_milter_entry(listen: str, queue: str = "/var/spool/postfix") -> str:
    """Return the smtpd_milters entry for `listen`. A socket below `queue` gets a relative path."""
    return f"{{ {listen.replace(f'unix:{queue}/', 'unix:')}, default_action=accept }}"


class Postconf:
    """The Postfix configuration in `directory`, or in the default directory if that is None."""

    def __init__(self, directory: str | None) -> None:
        self._config_arguments = ["-c", directory] if directory else []
        self.main = self._run_postconf("-x")
        self.unexpanded = self._run_postconf("-n")  # As written in main.cf, with $name unexpanded.
        has_master_cf = Path(directory or self.main["config_directory"], "master.cf").exists()
        self.overrides, self._fields = (
            (self._run_postconf("-xP"), self._run_postconf("-F")) if has_master_cf else ({}, {})
        )
        option = "" if directory in (None, "/etc/postfix") else f" {shlex.join(self._config_arguments)}"
        self.postconf_command, self.reload_command = (
            f"postconf{option}",
            f"postfix{option} reload",
        )  # For printed commands.
        self.global_service = Service("main.cf", False, self.main)

    def list_smtp_servers(self) -> list[Service]:
        fields = self._fields
        chrooted = ("y", "-") if self.main["compatibility_level"] == "0" else ("y",)
        servers = []
        for field, value in fields.items():
            name, _, column = field.rpartition("/")
            if column == "command" and value.split()[:1] == ["smtpd"]:
                overrides = {key.removeprefix(f"{name}/"): option for key, option in self.overrides.items()}
                servers.append(Service(name, fields[f"{name}/chroot"] in chrooted, self.main | overrides))
        return servers

    def read_table(self, table: str) -> dict[str, str]:
        """Return the entries of the lookup `table`. Raises TableError if they cannot or may not be copied."""
        kind, _, name = table.removeprefix("proxy:").partition(":")
        if kind not in _LISTABLE_TYPES:
            raise TableError("this type of table cannot be listed")
        files = [name + suffix for suffix in ("", ".db", ".lmdb", ".cdb", ".pag")]
        if any(os.path.exists(file) and not os.stat(file).st_mode & stat.S_IROTH for file in files):
            raise TableError("it is not world-readable, as the copy would be")
        command = [find_program("postmap") or "postmap", *self._config_arguments, "-s", f"{kind}:{name}"]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        if result.returncode:
            raise TableError(result.stderr.rpartition("fatal: ")[2].strip())
        return dict(line.partition("\t")[::2] for line in result.stdout.splitlines())

    def build_removal_command(self, listen: str, setting: str) -> str:
        """Return the command that removes the socket `listen` from the milter list `setting`."""
        own_entries = self.global_service.find_own_entries(listen, setting)
        return self._build_assignment_command(
            setting, ", ".join(entry for entry in split_list(self.main[setting]) if entry not in own_entries)
        )

    def _build_assignment_command(self, name: str, value: str) -> str:
        """Return a postconf command. Double quotes allow a line continuation inside the value."""
        quoted = re.sub(r'["$`\\]', r"\\\g<0>", f"{name} = {value}".strip())
        return f'{self.postconf_command} "{quoted}"'

    def _run_postconf(self, option: str) -> dict[str, str]:
        command = [find_program("postconf") or "postconf", *self._config_arguments, option]
        result = subprocess.run(command, capture_output=True, errors="replace")
        if result.returncode:
            cause = result.stderr.rpartition("fatal: ")[2].strip()
            raise ConfigError(f"postconf: {cause}. Fix that, or name another main.cf with --postfix-config.")
        pairs = (line.partition(" =") for line in result.stdout.splitlines())
        return {name: value.strip() for name, _, value in pairs}
