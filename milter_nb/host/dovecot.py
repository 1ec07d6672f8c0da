"""Reads Dovecot's settings by running doveconf, in the syntax of 2.3 or 2.4."""

import glob
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from milter_nb.errors import ConfigError

UNNAMED_NAMESPACE = "namespace #"
_HEADING = re.compile(r"# (?P<version>\d+\.\d+)\S*(?: \(\w+\))?: (?P<file>.+)")
_INCLUDE = re.compile(r"\s*!include(?:_try)?\s+(.+?)\s*")


class Mailbox(NamedTuple):
    """A mailbox with special-use attributes. `is_automatic` is true if Dovecot creates it."""

    name: str  # As clients see it, with its namespace's prefix.
    special_uses: list[str]  # Such as \junk, in lower case.
    is_automatic: bool


class Doveconf:
    """The parsed output `text` of `doveconf -n`, for Dovecot `version` and the configuration `file`.

    `values` maps a path such as ("namespace inbox", "prefix") to each non-default value.

    An unnamed namespace is keyed by its line number, as in "namespace #12", because there may be several.
    """

    def __init__(self, version: str, file: str, text: str) -> None:
        self.version, self.file = version, file
        self.values: dict[tuple[str, ...], str] = {}
        sections: list[str] = []
        for line_number, line in enumerate(map(str.strip, text.splitlines())):
            name, equals, value = line.partition(" =")
            if equals:
                self.values[*sections, name] = _unquote_value(value.strip())
            elif line == "namespace {":
                sections.append(f"{UNNAMED_NAMESPACE}{line_number}")
            elif line.endswith("{"):
                kind, _, label = line[:-1].strip().partition(" ")
                sections.append(f"{kind} {_unquote_value(label)}".strip())
            elif line == "}":
                sections.pop()

    def get(self, *path: str) -> str:
        return self.values.get(path, "")

    def get_list(self, *path: str) -> str:
        """Return the list setting at `path`, space-separated. 2.4 writes it as a section of `word = yes`."""
        enabled_words = (key[-1] for key, value in self.values.items() if key[:-1] == path and value == "yes")
        return self.get(*path) or " ".join(enabled_words)

    def get_sieve_setting(self, name: str) -> str:
        """Return the Sieve setting `name`, which 2.3 keeps in its plugin section."""
        return self.get("plugin", name) or self.get_list(name)

    def list_namespaces(self) -> list[str]:
        """Return the sections of the enabled namespaces."""
        sections = dict.fromkeys(path[0] for path in self.values if path[0].startswith("namespace "))
        return [section for section in sections if self.get(section, "disabled") != "yes"]

    @property
    def inbox_namespace(self) -> str:
        sections = (section for section in self.list_namespaces() if self.get(section, "inbox") == "yes")
        return next(sections, "namespace inbox")

    def iter_special_mailboxes(self) -> Iterator[Mailbox]:
        """Yield the mailboxes that have a special_use setting."""
        for (*sections, name), value in self.values.items():
            if name == "special_use":
                namespace = sections[0] if sections[0].startswith("namespace ") else self.inbox_namespace
                full_name = self.get(namespace, "prefix") + sections[-1].removeprefix("mailbox ")
                yield Mailbox(full_name, value.lower().split(), self.get(*sections, "auto") not in ("", "no"))


def read_doveconf(file: str | None = None, *, without: str = "", protocol: str = "") -> Doveconf | None:
    """Return the configuration in `file`, or None if Dovecot is not configured on this host.

    Included files with `without` in their path are skipped. With `protocol`, the top-level values are those
    that apply to that protocol.
    """
    if not (program := find_program("doveconf")):
        return None
    command = [program, "-n", *(["-f", f"protocol={protocol}"] if protocol else [])]
    result = _run_doveconf(command, file)
    heading = _HEADING.match(result.stdout)
    if heading and not file and result.returncode and not os.path.exists(heading["file"]):
        return None
    if heading and without and without in result.stdout + result.stderr:
        with tempfile.NamedTemporaryFile("w", errors="surrogateescape") as flattened_file:
            flattened_file.writelines(_expand_includes(Path(heading["file"]), without))
            flattened_file.flush()
            result = _run_doveconf(command, flattened_file.name)
    if result.returncode or not heading:
        cause = result.stderr.rpartition("Fatal: ")[2].strip().rstrip(".")
        raise ConfigError(f"doveconf: {cause}. Fix that, or name another file with --dovecot-config.")
    return Doveconf(heading["version"], heading["file"], result.stdout)


def find_program(name: str) -> str | None:
    """Search PATH and the sbin directories, which cron and `su` omit from PATH."""
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"]))


def _run_doveconf(command: list[str], file: str | None) -> subprocess.CompletedProcess[str]:
    command = [*command, *(["-c", file] if file else [])]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")


def _expand_includes(file: Path, without: str) -> Iterator[str]:
    """Yield the lines of `file` with includes expanded, except those with `without` in their path."""
    for line in file.read_text(errors="surrogateescape").splitlines():
        if include := _INCLUDE.fullmatch(line):
            for name in sorted(glob.glob(_unquote_value(include[1]), root_dir=file.parent)):
                path = file.parent / name
                if not any(without in part for part in (path.name, path.resolve().parent.name)):
                    yield from _expand_includes(path, without)
        else:
            yield f"{line}\n"


def _unquote_value(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if text.startswith('"') else text
