"""Checks that Dovecot accepts logins, keeps its plugins, files flagged mail and reports users' moves."""

import os
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from milter_nb.config import Settings
from milter_nb.doctor.findings import SETUP_REMEDY, Finding, make_error, make_ok, make_warning
from milter_nb.host.dovecot import Doveconf, find_program, read_doveconf
from milter_nb.install.dovecot import HOOK, LEGACY_LINK, list_numbered_settings

_OVERRIDE_REMEDY = (
    f"{SETUP_REMEDY} If this stays, look for a later file that overrides ours, in `doveconf -n`."
)
_REINSTALL_REMEDY = (
    f"{SETUP_REMEDY} If it keeps an edited Dovecot file, or {LEGACY_LINK}, move that aside first."
)
_LEARNING_SCRIPTS = ("learn-spam.sieve", "learn-ham.sieve")


def check_dovecot(settings: Settings, file: str | None) -> Iterator[Finding]:
    dovecot = read_doveconf(file)
    if not dovecot:
        yield make_warning("Dovecot is not on this host, so it was not checked.", "Run doctor where it is.")
        return
    yield from _check_namespaces(dovecot)
    yield from _check_plugins(dovecot)
    yield _check_filing(settings, dovecot)
    yield _check_learning(settings, dovecot)


def _check_namespaces(dovecot: Doveconf) -> Iterator[Finding]:
    """Dovecot validates namespaces only at login and delivery, so doveconf exits 0 on these errors."""
    namespaces = dovecot.list_namespaces()
    inbox_count = sum(dovecot.get(section, "inbox") == "yes" for section in namespaces)
    prefix_counts = Counter(dovecot.get(section, "prefix") for section in namespaces)
    if duplicates := [prefix for prefix, count in prefix_counts.items() if count > 1]:
        cause = f'two namespaces have the prefix "{duplicates[0]}"'
    elif namespaces and inbox_count != 1:
        cause = f"{inbox_count} namespaces have inbox = yes, and exactly 1 must"
    else:
        return
    yield make_error(
        f"Dovecot refuses every login and delivery, because {cause}.",
        f"{_REINSTALL_REMEDY} If this stays, correct your own namespaces, which `doveconf -n` shows.",
    )


def _check_plugins(dovecot: Doveconf) -> Iterator[Finding]:
    """In 2.3, our protocol blocks copy mail_plugins as it is at that line. 2.4 merges the lists instead."""
    if dovecot.version != "2.3":
        return
    for protocol in ("imap", "lmtp", "lda"):
        expected = _read_plugins(dovecot, protocol, without="milter-nb")
        if missing := sorted(expected - _read_plugins(dovecot, protocol)):
            yield make_error(
                f"Dovecot's {protocol} does not load {', '.join(missing)}, "
                "because mail_plugins is set after milter-nb's file is included.",
                _REINSTALL_REMEDY,
            )


def _check_filing(settings: Settings, dovecot: Doveconf) -> Finding:
    flag = f"{settings.header_prefix}Flag"
    scripts = [path for path in _iter_delivery_scripts(dovecot) if flag.lower() in _read_script(path).lower()]
    if not scripts:
        text = f"No Sieve rule of Dovecot's tests {flag}, so flagged mail stays in the INBOX."
        if settings.header_prefix != Settings.header_prefix:
            return make_warning(text, "That suits a trial. After it, run `milter-nb setup --write --filing`.")
        return make_error(text, SETUP_REMEDY.replace("--write", "--write --filing"))
    if not any("sieve" in _read_plugins(dovecot, protocol) for protocol in ("lmtp", "lda")):
        return make_error("Dovecot does not load the sieve plugin at delivery.", _OVERRIDE_REMEDY)
    return _check_compilation(dovecot, scripts) or make_ok(f"Dovecot {dovecot.version} acts on {flag}.")


def _check_learning(settings: Settings, dovecot: Doveconf) -> Finding:
    scripts = {path: causes for path, causes in _iter_imap_scripts(dovecot) if path.name in _LEARNING_SCRIPTS}
    if len(scripts) < len(_LEARNING_SCRIPTS) or "imap_sieve" not in _read_plugins(dovecot, "imap"):
        return make_error(
            "Dovecot does not run our rules when mail is moved, so moves teach nothing.", _OVERRIDE_REMEDY
        )
    hook = Path(dovecot.get_sieve_setting("sieve_pipe_bin_dir"), HOOK)
    if not (hook.is_absolute() and hook.is_file() and hook.stat().st_mode & 0o005 == 0o005):
        return make_error(
            f"Dovecot cannot run {hook}, so moves teach nothing.", f"{SETUP_REMEDY} It needs mode 755."
        )
    if settings.spool not in _read_script(hook):
        return make_error(f"{hook} does not leave moves in {settings.spool}.", SETUP_REMEDY)
    if finding := _check_compilation(dovecot, list(scripts)):
        return finding
    if not all(
        "append" in causes.lower() and "-append" in _read_script(path) for path, causes in scripts.items()
    ):
        return make_warning(
            "Dovecot has our rules of an earlier release, which miss or misread some moves.",
            "Move aside the Dovecot files that `milter-nb setup --write` calls edited, and run it again.",
        )
    return make_ok("Dovecot reports moves into Junk, and from there to the INBOX.")


def _check_compilation(dovecot: Doveconf, scripts: list[Path]) -> Finding | None:
    """Return an error if sievec, which knows the enabled plugins and extensions, rejects a script."""
    sievec = find_program("sievec")
    if not sievec:
        return make_error("Dovecot's Sieve is not installed.", "Install it: on Debian, dovecot-sieve.")
    with tempfile.TemporaryDirectory() as output_directory:
        for script in scripts:
            command = [sievec, "-c", dovecot.file, str(script), f"{output_directory}/out.svbin"]
            result = subprocess.run(command, capture_output=True, errors="replace")
            if result.returncode:
                cause = result.stderr.partition("\n")[0].rstrip(".")
                return make_error(f"Dovecot cannot compile {script}: {cause}.", _OVERRIDE_REMEDY)
    return None


def _iter_delivery_scripts(dovecot: Doveconf) -> Iterator[Path]:
    settings = [
        *list_numbered_settings(dovecot, "sieve_before{}"),
        *list_numbered_settings(dovecot, "sieve_after{}"),
        "sieve_default",
    ]
    locations = [dovecot.get_sieve_setting(setting) for setting in settings]
    locations += (location for location, causes in _iter_script_sections(dovecot) if "delivery" in causes)
    for path in map(_parse_location, filter(None, locations)):
        yield from sorted(path.glob("*.sieve")) if path.is_dir() else [path]


def _iter_imap_scripts(dovecot: Doveconf) -> Iterator[tuple[Path, str]]:
    """Yield each script that IMAP may run, with its causes."""
    for name in list_numbered_settings(dovecot, "imapsieve_mailbox{}_name"):
        rule = name.removesuffix("name")
        for phase in ("before", "after"):
            yield (
                _parse_location(dovecot.get_sieve_setting(rule + phase)),
                dovecot.get_sieve_setting(f"{rule}causes") or "copy append",
            )
    yield from (
        (_parse_location(location), causes)
        for location, causes in _iter_script_sections(dovecot)
        if "copy" in causes
    )


def _iter_script_sections(dovecot: Doveconf) -> Iterator[tuple[str, str]]:
    """Yield the path and causes of each sieve_script section of Dovecot 2.4."""
    for (*sections, name), location in dovecot.values.items():
        if name == "path" and sections and sections[-1].startswith("sieve_script "):
            yield location, dovecot.get_list(*sections, "cause") or "delivery"


def _read_plugins(dovecot: Doveconf, protocol: str, without: str = "") -> set[str]:
    filtered = read_doveconf(dovecot.file, without=without, protocol=protocol)
    return set(filtered.get_list("mail_plugins").replace(",", " ").split()) if filtered else set()


def _parse_location(location: str) -> Path:
    return Path(location.removeprefix("file:").partition(";")[0])


def _read_script(script: Path) -> str:
    """Return the text of `script` without comments, or "" if it does not exist."""
    lines = script.read_text(errors="replace").splitlines() if os.path.isfile(script) else []
    return "\n".join(line for line in lines if not line.lstrip().startswith("#"))
