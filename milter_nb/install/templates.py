"""The shipped templates: their target paths, and the values substituted for this installation."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from milter_nb.config import DEFAULT_FILE, Settings
from milter_nb.errors import ConfigError
from milter_nb.host.dovecot import Doveconf
from milter_nb.host.systemd import PACKAGE_DIRECTORY, SCRIPTS_DIRECTORY, UNIT_DIRECTORY
from milter_nb.install import dovecot
from milter_nb.sources.special_use import SPECIAL_USE_FILE, list_special_use_folders

SHARE_DIRECTORY = "/usr/local/share"
_SOCKET_DIRECTORY = "/var/spool/postfix/milter-nb"
_TARGET_PATHS = {
    "contrib/config.toml": str(DEFAULT_FILE),
    "contrib/cron": SHARE_DIRECTORY + "/milter-nb/{}",
    "contrib/postfix/main.cf": SHARE_DIRECTORY + "/milter-nb/{}",
    "contrib/dovecot/*": dovecot.DIRECTORY + "/{}",
    "systemd/milter-nb*": UNIT_DIRECTORY + "/{}",
    "systemd/sysusers.conf": "/usr/local/lib/sysusers.d/milter-nb.conf",
    "systemd/tmpfiles.conf": "/usr/local/lib/tmpfiles.d/milter-nb.conf",
}


class RenderedFile(NamedTuple):
    """A rendered template: its `name` for `setup --print`, its absolute target `path` and its `text`."""

    name: str
    path: str
    text: str


def render_templates(
    settings: Settings, site: Doveconf | None, *, filing: bool = True, unsure: bool = False
) -> Iterator[RenderedFile]:
    """Yield each file to install. `site` is Dovecot's configuration without milter-nb's.

    Without `filing`, no Sieve rule moves mail to Junk. With `unsure`, mail with that verdict is filed into a
    separate mailbox.
    """
    site = site or Doveconf("", "", "")
    paths = _build_path_substitutions(settings)
    # A wheel carries the files inside the package, and a checkout beside it.
    template_root = (
        PACKAGE_DIRECTORY / "shipped"
        if (PACKAGE_DIRECTORY / "shipped").is_dir()
        else PACKAGE_DIRECTORY.parent
    )
    for pattern, target_path in _TARGET_PATHS.items():
        for source in sorted(template_root.glob(pattern)):
            name, text = source.name, source.read_text(encoding="utf-8")
            if name == DEFAULT_FILE.name:
                text = _render_config(text, settings)
            else:
                text = _substitute_values(text, paths | {Settings.header_prefix: settings.header_prefix})
            if source.parent.name == "dovecot":
                text = dovecot.adapt_template(name, text, settings, site, unsure=unsure)
            if name == "junk.sieve" and not filing:
                text = dovecot.FILING_OFF
            yield RenderedFile(name, target_path.format(name), text)
            if name == dovecot.HOOK and (
                pipe_directory := site.get_sieve_setting("sieve_pipe_bin_dir")
            ).startswith("/"):
                yield RenderedFile(f"{name}.shared", os.path.join(pipe_directory, name), text)
    special_uses = "".join(f"{use} {name}\n" for use, name in list_special_use_folders(site))
    yield RenderedFile(SPECIAL_USE_FILE.name, str(SPECIAL_USE_FILE), special_uses)


def _build_path_substitutions(settings: Settings) -> dict[str, str]:
    paths = {
        "/opt/milter-nb/bin": SCRIPTS_DIRECTORY,
        Settings.db: settings.db,
        Settings.spool: settings.spool,
    }
    directory = os.path.dirname(settings.listen.removeprefix("unix:"))
    # tmpfiles gives this directory to the milter, so it must be one that nothing else uses.
    if "milter-nb" in os.path.basename(directory) and directory not in map(os.path.normpath, paths.values()):
        paths[_SOCKET_DIRECTORY] = directory
    for path in paths.values():
        if not re.fullmatch(r"/[\w./+@-]+", path):
            raise ConfigError(
                f"{path} cannot be written into a unit or a script. "
                "Use an absolute path with no spaces, quotes or other special characters."
            )
    return paths


def _render_config(text: str, settings: Settings) -> str:
    if settings.header_prefix == Settings.header_prefix:
        return text
    return re.sub(r"(?m)^#header_prefix = .*", f'header_prefix = "{settings.header_prefix}"', text)


def _substitute_values(text: str, values: dict[str, str]) -> str:
    return re.sub("|".join(map(re.escape, values)), lambda match: values[match[0]], text)
