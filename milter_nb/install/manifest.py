"""Writes and removes installed files, and records their digests to detect manual edits."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from milter_nb.install.dovecot import DIRECTORY, FILING_OFF
from milter_nb.install.templates import SHARE_DIRECTORY, RenderedFile

_MANIFEST_PATH = f"{SHARE_DIRECTORY}/milter-nb/written.json"


class Manifest:
    """The files that `setup` wrote below `root`. `digests` maps each absolute path to its SHA-256."""

    def __init__(self, root: Path = Path("/")) -> None:
        self.root = root
        try:
            digests: dict[str, str] = dict(json.loads(self.resolve_path(_MANIFEST_PATH).read_bytes()))
        # Any file that differs then counts as edited.
        except FileNotFoundError, NotADirectoryError, ValueError:
            digests = {}
        # Postfix defers all mail while a lookup table is missing, so no file of Postfix's is ever removable.
        self.digests = {
            path: digest for path, digest in digests.items() if not path.startswith("/etc/postfix/")
        }

    def resolve_path(self, target_path: str | Path) -> Path:
        return self.root / Path(target_path).relative_to("/")

    def is_up_to_date(self, file: RenderedFile) -> bool:
        path = self.resolve_path(file.path)
        return path.is_file() and path.read_bytes() == file.text.encode()

    def is_edited(self, target_path: str) -> bool:
        """Return whether `target_path` is a symlink, or differs from what was last written there."""
        path = self.resolve_path(target_path)
        return path.is_symlink() or (
            path.exists() and _compute_digest(path.read_bytes()) != self.digests.get(target_path)
        )

    def may_write(self, file: RenderedFile) -> bool:
        return not self.is_edited(file.path) or (
            self.is_up_to_date(file) and not self.resolve_path(file.path).is_symlink()
        )

    @property
    def is_filing(self) -> bool:
        return not self.is_up_to_date(RenderedFile("", f"{DIRECTORY}/junk.sieve", FILING_OFF))

    @property
    def is_unsure_enabled(self) -> bool:
        files = self.resolve_path(DIRECTORY).glob("dovecot-*.conf")
        return any(re.search(rb"(?m)^[^#\n]*/unsure\.sieve", file.read_bytes()) for file in files)

    def write_file(self, file: RenderedFile) -> None:
        if not self.is_up_to_date(file):  # A newer mtime would invalidate Dovecot's compiled script.
            _write_file(self.resolve_path(file.path), file.text)
        self.digests[file.path] = _compute_digest(file.text.encode())
        self._save_digests()

    def remove_file(self, target_path: str) -> None:
        path = self.resolve_path(target_path)
        if path.suffix == ".sieve":
            path.with_suffix(".svbin").unlink(missing_ok=True)
        _delete_file(path)
        self.remove_entry(target_path)

    def remove_entry(self, target_path: str) -> None:
        del self.digests[target_path]
        self._save_digests()

    def _save_digests(self) -> None:
        if self.digests:
            _write_file(self.resolve_path(_MANIFEST_PATH), json.dumps(self.digests, indent=0))
        else:
            _delete_file(self.resolve_path(_MANIFEST_PATH))


def _write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    if text.startswith("#!"):
        path.chmod(0o755)


def _delete_file(path: Path) -> None:
    path.unlink(missing_ok=True)
    if path.parent.name == "milter-nb":
        with suppress(OSError):  # Not empty yet.
            path.parent.rmdir()


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
