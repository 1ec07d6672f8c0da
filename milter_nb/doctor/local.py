"""Checks milter-nb's own files: the settings, the database, what is learned, and the spool."""

import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from milter_nb.config import DAY, DEFAULT_FILE, Settings
from milter_nb.doctor.findings import Finding, make_error, make_ok, make_warning
from milter_nb.doctor.hijacked import check_hijacked_logins
from milter_nb.doctor.readiness import assess_readiness
from milter_nb.doctor.training import check_training_health
from milter_nb.owners import OwnerResolver
from milter_nb.senders.access_lists import AccessLists
from milter_nb.senders.policy import PolicyRules
from milter_nb.senders.reputation import SenderReputation
from milter_nb.server.resolver import parse_nameserver
from milter_nb.store.examples import STORE_FILE
from milter_nb.store.model_file import read_summary

_STALE_DAYS = 14
_OVERDUE_MINUTES = 10
_TRAIN_REMEDY = "`milter-nb-train --spam FOLDER --ham FOLDER`, or set scan_inbox and scan_junk and wait."
_CREATE_SPOOL_REMEDY = "`systemd-tmpfiles --create milter-nb.conf`"


def check_settings(settings: Settings, config: str | None) -> Iterator[Finding]:
    OwnerResolver(settings)
    AccessLists(settings)
    PolicyRules(settings, SenderReputation(Path(settings.db)))
    for nameserver in settings.nameservers:
        parse_nameserver(nameserver)
    yield make_ok("The settings are valid.")
    url = settings.redis_url or ""
    config_with_password = (config or DEFAULT_FILE) if "@" in url or "password=" in url else None
    for file in filter(None, (config_with_password, settings.imap_password_file)):
        if Path(file).stat().st_mode & stat.S_IROTH:
            group = "milter-nb" if file == config_with_password else "milter-nb-train"
            yield make_error(
                f"Anyone can read the password in {file}.", f"`chgrp {group} {file};` `chmod 640 {file}`"
            )


def check_database(settings: Settings) -> Iterator[Finding]:
    db = Path(settings.db)
    if not db.exists():
        return  # `check_training` reports this.
    errors, status = [], db.stat()
    if status.st_mode & stat.S_IWOTH:
        errors.append(make_error(f"Anyone can replace the table in {db}.", f"`chmod o-w {db}`"))
    for path in (db / STORE_FILE, db / "lock"):
        if path.exists() and path.stat().st_uid != status.st_uid:
            text = f"{path} does not belong to the owner of {db}, who therefore cannot train."
            errors.append(make_error(text, f"`chown --reference={db} {path}`"))
    if (examples_path := db / STORE_FILE).exists() and examples_path.stat().st_mode & 0o077:
        errors.append(
            make_error(f"Others can read the users' text in {examples_path}.", f"`chmod 600 {examples_path}`")
        )
    yield from errors or [make_ok(f"Only the trainer can read the lessons in {db}.")]
    yield from check_hijacked_logins(settings)


def check_training(settings: Settings) -> Iterator[Finding]:
    summary = read_summary(Path(settings.db))
    is_member = settings.is_member
    relay_remedy = "See `journalctl -u milter-nb-relay`, here and on the trainer's host." if is_member else ""
    spam, ham = (summary.spam, summary.ham) if summary else (0, 0)
    readiness = assess_readiness(settings, summary)
    text = f"{spam} spam and {ham} ham are learned. {readiness.description}".strip()
    remedy = relay_remedy or _TRAIN_REMEDY
    if readiness.is_blocked:
        yield make_error(text, remedy)
    elif readiness.flagging == "site_model":
        yield make_ok(text)
    else:
        yield make_warning(text, remedy)
    yield from readiness.findings
    if summary and (days := int(time.time() - summary.published) // DAY) >= _STALE_DAYS:
        yield make_error(
            f"Nothing new was learned in {days} days.",
            relay_remedy
            or "`systemctl enable --now milter-nb-train.timer`, and see `journalctl -u milter-nb-train`.",
        )
    elif summary:
        yield make_ok(
            f"The table was fitted {time.strftime('%Y-%m-%d %H:%M', time.localtime(summary.published))}."
        )
    yield from (make_error(text, remedy) for text, remedy in check_training_health(settings))
    if not (is_member or settings.spam or settings.ham or settings.scan_inbox or settings.scan_junk):
        yield make_warning("The nightly training has no mail to read.", "Set scan_inbox and scan_junk.")


def check_spool(settings: Settings) -> Iterator[Finding]:
    spool, db = Path(settings.spool), Path(settings.db)
    if not spool.exists():
        yield make_warning(
            f"There is no {spool}, so moving mail teaches nothing at once.", _CREATE_SPOOL_REMEDY
        )
        return
    errors, status = [], spool.stat()
    if stat.S_IMODE(status.st_mode) != 0o1733:
        text = f"{spool} must let mail users add files, and neither list nor remove them."
        errors.append(make_error(text, f"`chmod 1733 {spool}`"))
    if db.exists() and db.stat().st_uid not in (0, status.st_uid):
        errors.append(make_error(f"The trainer cannot empty {spool}.", f"`chown --reference={db} {spool}`"))
    overdue_count = 0
    for path in spool.iterdir():
        with suppress(FileNotFoundError):
            is_old = time.time() - path.lstat().st_mtime > 60 * _OVERDUE_MINUTES
            overdue_count += is_old and path.name.startswith("ready.")
    if overdue_count:
        errors.append(
            make_error(
                f"{overdue_count} corrections have waited in {spool} for over {_OVERDUE_MINUTES} minutes.",
                "`systemctl enable --now milter-nb-corrections.path`, "
                "and see `journalctl -u milter-nb-corrections`.",
            )
        )
    yield from errors or [make_ok(f"No correction is overdue in {spool}.")]
