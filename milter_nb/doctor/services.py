"""Checks the trainer's schedule, the milter's unit, the DNS configuration, and that `setup` is current."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from milter_nb.config import Settings
from milter_nb.doctor.findings import SETUP_REMEDY, Finding, make_error, make_ok, make_warning
from milter_nb.doctor.rights import is_writable_by_user
from milter_nb.host import systemd
from milter_nb.host.dovecot import read_doveconf
from milter_nb.install.manifest import Manifest
from milter_nb.install.templates import render_templates
from milter_nb.server.resolver import probe_nameservers

_TRIGGERS = {
    "milter-nb-train.timer": "there is no nightly training",
    "milter-nb-corrections.path": "moves are not learned at once",
}


def check_schedule(settings: Settings) -> Iterator[Finding]:
    units = {"milter-nb.service": "mail is not filtered after the next boot"}
    if settings.redis_url:
        units["milter-nb-relay.service"] = "the hosts share nothing"
    if crontab := _find_trainer_crontab():
        yield make_ok(f"{crontab} runs the trainer.")
    else:
        units |= _TRIGGERS
    for unit, effect in units.items():
        enabled, active = (
            systemd.query_unit_state("is-enabled", unit),
            systemd.query_unit_state("is-active", unit),
        )
        if enabled in ("", "not-found") and not systemd.read_unit_settings(unit):
            yield make_warning(
                f"There is no {unit}. Unless something stands in for it, {effect}.", SETUP_REMEDY
            )
        elif enabled != "enabled" or active in ("inactive", "failed"):
            yield make_error(f"{unit} is off, so {effect}.", f"`systemctl enable --now {unit}`")
        else:
            yield make_ok(f"{unit} is on.")
    for unit in ("milter-nb-train", "milter-nb-corrections"):
        if systemd.query_unit_state("is-active", f"{unit}.service") == "failed":
            yield make_error(f"The last run of {unit}.service failed.", f"See `journalctl -u {unit}`.")


def check_sandbox(settings: Settings) -> Iterator[Finding]:
    unit = systemd.read_unit_settings("milter-nb.service")
    if not unit:
        return
    if error := systemd.diagnose_interpreter(unit):
        yield make_error(error, systemd.INTERPRETER_REMEDY)
    user = unit.get("User", [])[-1:] or ["root"]

    def is_writable(directory: Path) -> bool:
        return (
            systemd.may_write(unit, directory) and is_writable_by_user(user[0], str(directory)) is not False
        )

    directory = Path(settings.listen.removeprefix("unix:")).parent
    if settings.listen.startswith("unix:") and not is_writable(directory):
        yield make_error(
            f"milter-nb.service may not write in {directory}, so it cannot make its socket.",
            f"Have listen name a socket in a directory called milter-nb. {SETUP_REMEDY}",
        )
    if is_writable(settings.live_directory):
        yield make_ok(f"milter-nb.service may write in {settings.live_directory}.")
    else:
        yield make_error(
            f"milter-nb.service may not write in {settings.live_directory}. It filters mail, "
            "but recognises no replies, and counts nothing for `milter-nb report`.",
            f"{SETUP_REMEDY} If you edited the unit, add that directory to ReadWritePaths.",
        )


def check_resolver(settings: Settings) -> Iterator[Finding]:
    """Raises ConfigError if the milter authenticates senders and has no name server."""
    if not settings.dkim or settings.trusted_authserv_ids:
        return
    if probe_nameservers(settings.nameservers):
        yield make_ok("A name server answers, for DKIM, SPF and DMARC.")
    else:
        yield make_warning(
            "No name server answers. Mail waits up to 2 seconds, and no sender is authenticated.",
            "Repair the resolver, list a working one in nameservers, or set dkim = false.",
        )


def check_files(settings: Settings, dovecot_file: str | None) -> Iterator[Finding]:
    manifest = Manifest()
    if not manifest.digests:
        return
    site = read_doveconf(dovecot_file, without="milter-nb")
    files = render_templates(settings, site, filing=manifest.is_filing, unsure=manifest.is_unsure_enabled)
    outdated = [
        file.name
        for file in files
        if file.name != "config.toml"
        and not manifest.is_up_to_date(file)
        and not manifest.is_edited(file.path)
    ]
    if outdated:
        text = f"These files do not fit this release, or the present settings: {', '.join(outdated)}."
        yield make_warning(text, SETUP_REMEDY)
    else:
        yield make_ok("The files that setup wrote are up to date.")


def _find_trainer_crontab() -> Path | None:
    for file in (
        Path("/etc/crontab"),
        *Path("/etc/cron.d").glob("[!.]*"),
        *Path("/var/spool/cron").glob("*/*"),
    ):
        is_readable = file.is_file() and os.access(file, os.R_OK)
        if is_readable and re.search(rb"(?m)^[ \t]*[\d*@].*milter-nb-train", file.read_bytes()):
            return file
    return None
